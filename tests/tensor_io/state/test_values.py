"""The standard library's values come back as themselves, through every way of storing a tree."""

import datetime as dt
import json
import os
import subprocess
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

import tensorquay as tq
from tests.support import command
from tests.support.states import split_safetensors
from tests.support.values import Color, Config, assert_identical, standard_values, user_values
from tests.tensor_io.ranks.threads import outcomes, run

ONES = np.ones(2)


def stored_metadata(tmp_path, state):
    tq.save(file := tmp_path / "one.safetensors", state)
    return split_safetensors(file.read_bytes())[0]["__metadata__"]


@pytest.mark.parametrize("format", ["safetensors", "safetensors-sharded", "npz", "tensorflow"])
def test_values_come_back_as_themselves(tmp_path, format):
    tq.save(tmp_path / "c", standard_values(), format=format)
    assert_identical(tq.load(tmp_path / "c"), standard_values())


@pytest.mark.parametrize("key", standard_values())
def test_a_value_can_be_the_whole_state(key):
    tq.save("memory://c", standard_values()[key])
    assert_identical(tq.load("memory://c"), standard_values()[key])


def test_tensors_inside_have_ordinary_names():
    tq.save("memory://c", standard_values() | user_values())
    with tq.open_checkpoint("memory://c") as checkpoint:
        assert list(checkpoint) == [
            *("args/weight", "simple/inner/bias", "recent/1", "groups/a/0", "keys/0.5"),
            *("keys/(1, 'a')", "moments/mu/w", "by color/RED"),
        ]


def test_a_tensor_stays_tied_across_containers():
    tq.save("memory://c", [Namespace(w=ONES), deque([ONES])])
    args, recent = tq.load("memory://c")
    assert args.w is recent[0]


@pytest.mark.parametrize("key", [True, None, 0.5, (1, 2), Color.RED, Path("a")], ids=repr)
def test_keys_that_read_alike_are_refused(key):
    text = key.name if key is Color.RED else str(key)
    with pytest.raises(tq.InvalidArgumentError, match="have this one name"):
        tq.save("memory://c", {"a": Namespace(b={key: ONES, text: -ONES})})


def test_a_per_rank_tensor_cannot_take_the_name_of_another():
    with pytest.raises(tq.InvalidArgumentError, match=r"'a/0'.*have this one name"):
        tq.save("memory://c", {"a": tq.PerRank(ONES), "a/0": -ONES})


def test_only_a_state_with_new_nodes_is_version_2(tmp_path):
    old = OrderedDict(w=ONES, value=["instance", (b"", 2**80)], n=Counter({np.int8(1): np.int8(2)}))
    assert stored_metadata(tmp_path, old)["tensorquay.version"] == "1"
    for new in (*standard_values().values(), *user_values().values(), {True: 1}, {(): 1}):
        assert stored_metadata(tmp_path, [new])["tensorquay.version"] == "2"


def test_a_per_rank_value_of_any_rank_makes_it_version_2(tmp_path):
    values = [1, standard_values()]
    run(2, lambda c: tq.save(tmp_path, {"own": tq.PerRank(values[c.rank])}, coordinator=c))
    index = json.loads((tmp_path / "tensorquay.index.json").read_text())
    assert index["metadata"]["tensorquay.version"] == "2"
    assert_identical(run(2, lambda c: tq.load(tmp_path, coordinator=c)["own"].value), values)


def test_ranks_save_values_together_and_must_agree(tmp_path):
    run(2, lambda c: tq.save(tmp_path, standard_values(), coordinator=c))
    assert_identical(run(2, lambda c: tq.load(tmp_path, coordinator=c))[1], standard_values())

    def save(c):
        tq.save(tmp_path, Namespace(by={(1, 2): Path(str(c.rank))}), coordinator=c)

    for error in outcomes(2, save):
        assert type(error) is tq.InvalidArgumentError
        assert "by/(1, 2)" in str(error)


def test_a_set_is_stored_alike_under_any_hash_seed(tmp_path):
    program = (
        "import sys, tensorquay as tq\n"
        "names = set('abcdefgh')\n"
        "tq.save(sys.argv[1], [names, names | {None, 1}, {frozenset(names): 1}])"
    )
    for seed in "12":
        arguments = [sys.executable, "-c", program, tmp_path / f"{seed}.safetensors"]
        subprocess.run(arguments, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert (tmp_path / "1.safetensors").read_bytes() == (tmp_path / "2.safetensors").read_bytes()


def test_a_background_save_keeps_the_values_as_they_were():
    state = Namespace(seen={1}, data=bytearray(b"a"), recent=deque([1]))
    saving = tq.save_async("memory://c", state)
    state.seen.add(2), state.data.append(0), state.recent.append(2)
    saving.result()
    assert tq.load("memory://c") == Namespace(seen={1}, data=b"a", recent=deque([1]))


def test_a_factory_that_is_code_is_left_to_a_template():
    tq.save("memory://c", defaultdict(lambda: 7, a=1))
    with pytest.warns(UserWarning, match="defaultdict.*like="):
        assert_identical(tq.load("memory://c"), {"a": 1})
    assert tq.load("memory://c", like=defaultdict(lambda: 7, a=0))["new"] == 7


def test_what_this_machine_cannot_make_has_a_stand_in(tmp_path, load_tree):
    path = ["value", "pathlib.WindowsPath", "C:\\a"]
    assert_identical(load_tree(path), PureWindowsPath("C:/a"))
    when = ["value", "datetime.datetime", ["tuple", ["2024-01-02T03:00:00", "Mars/Gale", 0]]]
    with pytest.warns(UserWarning, match="this installation cannot make"):
        assert load_tree(when) == "2024-01-02T03:00:00[Mars/Gale]"


class TestTools:
    @pytest.fixture
    def source(self, tmp_path):
        tq.save(tmp_path / "source", standard_values() | user_values())
        return tmp_path / "source"

    @staticmethod
    def tree_of(url):
        with tq.open_checkpoint(url) as checkpoint:
            return repr(checkpoint._index.tree)

    @pytest.mark.parametrize("name", ["one.safetensors", "one.npz", "folder"])
    def test_convert_carries_every_node(self, source, tmp_path, name):
        result = command.run("convert", source, tmp_path / name)
        assert (result.exit_code, result.stderr) == (0, "")
        assert self.tree_of(tmp_path / name) == self.tree_of(source)
        assert command.run("diff", source, tmp_path / name).exit_code == 0

    def test_convert_says_what_a_selection_leaves_behind(self, source, tmp_path):
        result = command.run("convert", source, tmp_path / "part", "-n", "args/*")
        assert "without these values: args/rate, args/out" in result.stderr
        assert "without these classes: argparse.Namespace" in result.stderr

    def test_an_open_checkpoint_is_saved_with_every_node(self, source, tmp_path):
        with tq.open_checkpoint(source) as checkpoint:
            tq.save(tmp_path / "copy", checkpoint)
        assert self.tree_of(tmp_path / "copy") == self.tree_of(source)

    @pytest.mark.parametrize(
        ("first", "second", "line"),
        [
            (Path("a"), Path("b"), "x: value pathlib.PosixPath('a') -> pathlib.PosixPath('b')"),
            (Path("a"), "a", "x: value pathlib.PosixPath('a') -> 'a'"),
            ({1, 2}, {1, 3}, "x: value set({1, 2}) -> set({1, 3})"),
            (Fraction(1, 2), Fraction(1, 3), "x: value fractions.Fraction(1, 2) -> "),
            (dt.time(1), dt.time(1, fold=1), "x: value datetime.time("),
            (Namespace(a=1), {"a": 1}, "x: container argparse.Namespace -> dict"),
            (Namespace(a=ONES), Namespace(a=-ONES), "x/a: 2 of 2 elements differ"),
            (deque([1], 2), deque([1], 3), "x: container collections.deque(2) -> "),
            (Config(1, Color.RED), Config(1, Color.BLUE), "x/color: value tests.support.values."),
            ({True: 1}, {"True": 1}, "x/True: key True -> 'True'"),
            ({(1, 2): 1}, {(1, 2): 2}, "x/(1, 2): value 1 -> 2"),
        ],
    )
    def test_diff_finds_the_one_difference(self, tmp_path, first, second, line):
        tq.save(tmp_path / "a", {"x": first})
        tq.save(tmp_path / "b", {"x": second})
        (found,) = command.run("diff", tmp_path / "a", tmp_path / "b").stdout.splitlines()
        assert found.startswith(line)


def test_numpys_strings_name_tensors_as_other_strings_do():
    tq.save("memory://c", state := dict.fromkeys(np.unique(["cat", "é"]), np.ones(1)))
    assert list(tq.load("memory://c", names="*")) == ["cat", "é"]
    assert_identical(tq.load("memory://c"), state)


def test_numpys_empty_scalars_load():
    tq.save("memory://c", state := [np.str_(""), np.bytes_(b""), np.void(b"")])
    assert_identical(tq.load("memory://c"), state)
