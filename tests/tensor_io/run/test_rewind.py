import os
import shutil

import pytest

import tensorquay as tq
from tests.support.folder_steps import cache_home as cache_home
from tests.support.folder_steps import save, save_tensors, versions
from tests.support.mirrors import MANIFEST, model, put, tree
from tests.support.mirrors import quick as quick
from tests.support.saves import INDEX, flip_last_byte, shards_in, state, version_of
from tests.support.saves import root as root
from tests.tensor_io.ranks.threads import outcomes


def filled(url, **options):
    run = tq.CheckpointManager(url, **options)
    for step in range(1, 5):
        (save if step % 2 else save_tensors)(run, step, step)
    return run


def test_the_later_steps_go_and_training_goes_on(root):
    run = filled(root, keep=4)
    run.save_async(5, state(5))
    run.rewind(2)
    assert (version_of(run.load()), tq.fs.listdir(root)) == (2, ["step-00000002"])
    run.rewind(2)
    save(run, 3, 7)
    assert versions(run) == {2: 2, 3: 7}


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (0, tq.NotFoundError),
        (1, tq.DataLossError),
        (2, tq.DataLossError),
        (None, tq.InvalidArgumentError),
    ],
)
def test_nothing_goes_unless_the_step_is_there_and_verifies(tmp_path, step, kind):
    run = filled(tmp_path)
    for number in 1, 2:
        flip_last_byte(shards_in(tmp_path / f"step-0000000{number}")[0])
    before = tree(tmp_path, manifests=True)
    with pytest.raises(kind):
        run.rewind(step)
    assert tree(tmp_path, manifests=True) == before


def test_damaged_and_half_replaced_steps_go_too(tmp_path):
    run = filled(tmp_path)
    shutil.copytree(tmp_path / "step-00000002", tmp_path / "step-00000002.old")
    shutil.copytree(tmp_path / "step-00000003", tmp_path / "step-00000005.old")
    flip_last_byte(tmp_path / "step-00000003" / MANIFEST)
    flip_last_byte(tmp_path / "step-00000004" / INDEX)
    run.rewind(1)
    assert os.listdir(tmp_path) == ["step-00000001"]


@pytest.mark.parametrize("what", ["another tool's", "linked"])
def test_a_later_step_that_is_not_ours_stops_it_before_any_deletion(tmp_path, what):
    run = filled(tmp_path / "run")
    shutil.move(step := tmp_path / "run" / "step-00000003", tmp_path / "elsewhere")
    step.symlink_to(tmp_path / "elsewhere") if what == "linked" else put(step, model(3))
    with pytest.raises(tq.FailedPreconditionError, match="step 3 has to be removed by hand"):
        run.rewind(1)
    assert run.steps() == [1, 2, 3, 4]


def test_ranks_rewind_together_and_must_agree(tmp_path):
    run = filled(tmp_path)

    def rewind(steps):
        def work(c):
            (own := tq.CheckpointManager(tmp_path, coordinator=c)).rewind(steps[c.rank])
            return own.steps()

        return outcomes(2, work)

    assert [type(it) for it in rewind([1, 2])] == [tq.InvalidArgumentError] * 2
    assert [type(it) for it in rewind([0, 0])] == [tq.NotFoundError] * 2
    assert run.steps() == [1, 2, 3, 4]
    assert rewind([2, 2]) == [[1, 2]] * 2
