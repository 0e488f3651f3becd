from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorquay as tq
from tensorquay.config._values import (
    format_duration,
    format_size,
    parse_count,
    parse_duration,
    parse_path,
    parse_size,
)

SIZES = [
    (2 << 30, ["2GiB", "2gib", "2 GIB", "2G", "2Gi", " '2GiB' ", "2\N{NO-BREAK SPACE}GiB"]),
    (2_000_000_000, ["2 gb", "2GB", "2,000MB", "2e9", 2e9]),
    (512 << 20, ["512M", "512m", ".5G", np.int64(512 << 20)]),
    (3 << 29, ["1.5G", "1.50 GiB"]),
    (1_000_000, ["1_000_000", "1,000,000", "1000000 bytes", 1_000_000]),
    (0, ["off", "OFF", "none", "0", "0B", 0, False]),
]
DURATIONS = [
    (30, ["30s", "30S", "30 seconds", "30", 30, timedelta(seconds=30)]),
    (300, ["5m", "5M", "5 min"]),
    (0.25, ["250ms", "0.25", 0.25]),
    (5400, ["1h30m", "1h 30m", "1.5h"]),
    (0, ["off", "Never", "0s", False]),
]
NEVER_VALID = [
    "",
    "lots",
    "-1",
    -1,
    "1,5",
    "0,500",
    True,
    float("nan"),
    float("inf"),
    [1],
    10**5000,
]


@pytest.mark.parametrize(
    ("parse", "expected", "spellings"),
    [(parse_size, *row) for row in SIZES] + [(parse_duration, *row) for row in DURATIONS],
)
def test_values_are_read_as_people_type_them(parse, expected, spellings):
    assert [parse(spelling, "here") for spelling in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "values"),
    [
        (parse_size, ["1,5G", "2GG", "2 G B", "1G1M", "30s", "1.5", 0.5, "50%", "9999999P"]),
        (parse_duration, ["1h30", "2GiB", "5 months", "999999d", timedelta(seconds=-1)]),
        (parse_count, ["2.5", 2.5, "4k"]),
    ],
)
def test_an_impossible_value_is_refused_with_its_source_and_an_example(parse, values):
    for value in values + NEVER_VALID:
        with pytest.raises(tq.InvalidArgumentError, match=r"^here: .* write it like"):
            parse(value, "here")


def test_paths_are_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    spellings = ["~/cache", "$HOME/cache", '"${HOME}/cache" ', "file:///home/me/cache"]
    assert {parse_path(path, "here") for path in [*spellings, Path("~/cache")]} == {
        "/home/me/cache"
    }
    assert {parse_path(path, "here") for path in ("off", "Off", "", False)} == {None}


@pytest.mark.parametrize(
    "path",
    [
        "s3://b/cache",
        Path("s3://b/cache"),
        "$UNSET/cache",
        "/mnt/${UNSET}/cache",
        "~no-one/x",
        "a\0b",
        5,
        True,
    ],
)
def test_what_is_not_a_local_path_is_refused(path, monkeypatch):
    monkeypatch.delenv("UNSET", raising=False)
    with pytest.raises(tq.InvalidArgumentError, match=r"^here: "):
        parse_path(path, "here")


@given(st.integers(0, 2**20), st.sampled_from([1, 1000, 1024, 10**9, 2**30, 2**40]))
def test_a_value_that_is_shown_reads_back_the_same(count, unit):
    assert parse_size(format_size(count * unit), "here") == count * unit
    assert parse_duration(format_duration(count / 1000), "here") == count / 1000


@given(st.text("0123456789.,_-+e kmgibshd'\"\N{SUPERSCRIPT TWO}", max_size=12) | st.floats())
def test_any_value_is_read_or_refused_with_a_typed_error(value):
    for parse in (parse_size, parse_duration, parse_count):
        try:
            amount = parse(value, "here")
        except tq.InvalidArgumentError:
            continue
        assert 0 <= amount <= 2**63
