"""A manager's run of format version 1, as first released. It is never regenerated."""

import json
import pickle
import shutil
from pathlib import Path

import tensorquay as tq
from tests.support.command import run
from tests.support.saves import state, version_of

GOLDEN_RUN = Path(__file__).parent.parent / "golden" / "v1" / "run"


def test_its_steps_and_metrics_are_read():
    manager = tq.CheckpointManager(GOLDEN_RUN, best_metric="loss")
    assert (manager.steps(), manager.best_step()) == ([0, 20, 100_000_000], 20)
    assert [version_of(manager.load(step, verify=True)) for step in (0, 20, None)] == [1, 2, 3]
    listed = json.loads(run("steps", GOLDEN_RUN, "--json").stdout)
    assert [step["metrics"] for step in listed] == [
        {},
        {"loss": 0.25, "rate": 0.001},
        {"loss": "nan", "rate": "-inf"},
    ]


def test_training_goes_on_in_a_copy_of_it(tmp_path):
    folder = shutil.copytree(GOLDEN_RUN, tmp_path / "run")
    manager = tq.CheckpointManager(folder, keep=1, best_metric="loss")
    manager.save(100_000_001, state(4), metrics={"loss": 0.5})
    assert sorted(path.name for path in folder.iterdir()) == ["step-00000020", "step-100000001"]


def test_a_manager_that_an_earlier_release_pickled_goes_on():
    manager = pickle.loads((GOLDEN_RUN.parents[1] / "pickles-v2" / "manager.pickle").read_bytes())
    for step in (1, 2, 3):
        manager.save(step, state(step))
    assert (manager.steps(), version_of(manager.load())) == ([3], 3)
