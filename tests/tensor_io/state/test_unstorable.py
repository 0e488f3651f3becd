"""One error lists every value that cannot be stored."""

import datetime as dt
from argparse import Namespace
from collections import deque

import numpy as np
import pytest

import tensorquay as tq
from tests.support.values import Config
from tests.tensor_io.ranks.threads import outcomes


class Zone(dt.tzinfo):
    pass


def bad_state():
    return {
        "fine": np.ones(1),
        "args": Namespace(act=lambda x: x, kind=Zone),
        "config": Config(object(), None),
        "sets": deque([{object()}]),
        "when": dt.datetime(2024, 1, 1, tzinfo=Zone()),
        "record": np.dtype([("a", "i4")]),
        "keys": {object(): 1},
        "long": np.longdouble(1),
        "masked": np.ma.masked_array([1]),
        "strings": np.array([None]),
        "text": ["\ud83d\ude00"],
        "clash": {1: np.ones(1), "1": np.ones(1)},
    }


PLACES = {
    *("args/act", "args/kind", "config/rate", "sets/0", "when", "record", "keys/<object 0>"),
    *("masked", "strings", "text/0", "clash/1", "long"),
}


def refusal(url, state):
    with pytest.raises(tq.InvalidArgumentError) as caught:
        tq.save(url, state)
    return caught.value


def places(payload):
    return ["/".join(map(str, value["path"])) for value in payload["values"]]


@pytest.mark.parametrize("name", ["one.safetensors", "one.npz", "folder"])
def test_one_error_names_every_place(tmp_path, name):
    error = refusal(tmp_path / name, bad_state())
    assert sorted(places(error.payload)) == sorted(PLACES)
    assert [place for place in PLACES if repr(place) not in str(error)] == []
    assert "register_type" in str(error)
    assert list(tmp_path.iterdir()) == []


def test_the_payload_of_one_value_is_its_path():
    payload = refusal("memory://c", {"a": {np.int64(3): object()}}).payload
    assert payload == {"path": ["a", 3]}


def test_the_message_is_bounded_and_shows_each_reason():
    error = refusal("memory://c", {"many": [object()] * 5000, "last": print})
    assert len(error.payload["values"]) == 5001
    assert len(str(error)) <= 1400
    assert all(text in str(error) for text in ("5,001 values", "'many/0'", "'last'", "more"))


def test_every_rank_hears_of_every_value(tmp_path):
    def save(c):
        own = tq.PerRank([print, object()] if c.rank else 1)
        tq.save(tmp_path / "c", {"own": own, "more": bad_state() if c.rank else 1}, coordinator=c)

    other, own = outcomes(2, save)
    assert set(places(own.payload)) == {"own/1/0", "own/1/1", *(f"more/{it}" for it in PLACES)}
    assert type(other) is tq.AbortedError
    assert "'own/1/0'" in str(other)
    assert places(other.payload["details"]) == places(own.payload)


def test_a_module_or_optimizer_is_refused_with_the_remedy():
    model = type("Model", (), {"state_dict": dict})()
    assert "save its state_dict()" in str(refusal("memory://c", {"model": model}))


def test_a_cycle_is_named():
    args = Namespace(recent=deque())
    args.recent.append(Config(0.1, args))
    error = refusal("memory://c", {"args": args, "other": print})
    assert places(error.payload) == ["args/recent/0/color", "other"]
    assert "'args' contains itself" in str(error)
    assert (error.payload["limit"], error.payload["most"]) == ("tree depth", 100)


def test_a_web_of_cycles_is_refused_without_walking_every_path():
    nodes = [[] for _ in range(40)]
    for node in nodes:
        node += nodes
    assert "contains itself" in str(refusal("memory://c", nodes))


def test_what_could_not_be_loaded_is_not_saved():
    colliding = [at * (2**61 - 1) for at in range(100)]
    for value in (set(colliding), dict.fromkeys([*colliding, None])):
        assert "keys with one hash" in str(refusal("memory://c", value))
    assert "size in bits" in str(refusal("memory://c", range(1 << 70_000)))
