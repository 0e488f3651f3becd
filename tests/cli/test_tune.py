import json
import tomllib

import pytest

from tensorquay.cache._tuning.trace import HEADER
from tests.support.command import run

# Three passes over 40 small records that lie far apart.
READS = [f"read 7 1 f {1 << 30} {record * 20_971_520 + 20_000} 100" for record in range(40)] * 3
TRACE = "\n".join([HEADER, *READS, ""])


@pytest.fixture
def tune(tmp_path):
    def tune(*flags, content=TRACE):
        path = tmp_path / "reads.trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return run("tune", path, *flags)

    return tune


def test_it_prints_a_table_a_chart_and_the_settings_to_use(tune):
    summary, table, chart, settings = tune().stdout.split("\n\n")
    assert summary == "120 reads of 11.7 KiB from 1 file"
    rows = [" ".join(row.split()) for row in table.splitlines()]
    assert rows[:3] == [
        "BLOCK CAPACITY HIT RATE REQUESTS FETCHED WAITING",
        "- off 0.0% 120 11.7 KiB 3.60 s",
        "16KiB 16MiB 66.7% 40 640.0 KiB 1.21 s",
    ]
    bars = chart.splitlines()[1:]
    assert len(bars) == len(rows) - 1
    assert [bar.endswith("<- advised") for bar in bars].index(True) == 1
    assert bars[0].count("#") == 3 * bars[1].count("#")
    assert tomllib.loads(settings) == {"cache": {"block_size": "16KiB", "max_bytes": "16MiB"}}


def test_reads_that_never_repeat_get_no_cache(tune):
    report = json.loads(tune("--json", "--events", 40).stdout)
    assert (report["reads"], report["complete"]) == (40, False)
    assert report["toml"] == '[cache]\nmax_bytes = "off"\n'


def test_flags_narrow_the_search_and_set_the_prices(tune):
    flags = [
        "--block-size",
        "1m",
        "--max-memory",
        "50MiB",
        "--latency",
        "1s",
        "--bandwidth",
        "1MiB/S",
    ]
    report = json.loads(tune("--json", *flags).stdout)
    tried = [(it["block_size"] >> 20, it["max_bytes"] >> 20) for it in report["outcomes"]]
    assert tried == [(1, 0), (1, 16), (1, 50)]
    assert report["advice"]["seconds"] == 80


SAVED = {
    "CRLF and a BOM": TRACE.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TRACE.encode("utf-16"),
    "blank lines and tabs": "\n" + TRACE.replace("\n", " \n\n").replace(" f ", "\tf\t"),
    "no-break spaces": TRACE.replace(" ", "\N{NO-BREAK SPACE}"),
    "a note after the header": TRACE.replace("trace 1", "trace 1 (first epoch)"),
    "two traces joined": TRACE.replace("\n", f"\n{HEADER}\n", 1),
    "last line cut short": TRACE + "read 7 1",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_trace_is_read_however_it_was_copied(tune, content):
    assert tune("--json", content=content).stdout == tune("--json").stdout


BAD_TRACES = {
    "not a read trace": b"\x93NUMPY\xff" * 999,
    "another version": TRACE.replace("trace 1", "trace 2"),
    "holds no reads": HEADER,
    "line 122 is not an event": TRACE + "read 7 1 f 100 99 2\n",
    "line 2 is not an event": TRACE.replace("read 7", "write 7"),
}


@pytest.mark.parametrize(("problem", "content"), BAD_TRACES.items(), ids=BAD_TRACES)
def test_a_bad_trace_is_named_with_its_problem(tune, problem, content):
    result = tune(content=content)
    assert (result.exit_code, result.stdout) == (2, "")
    assert problem in result.stderr
    assert "reads.trace" in result.stderr


@pytest.mark.parametrize(
    "flag", ["--block-size=16", "--max-memory=lots", "--bandwidth=0", "--latency=1GB"]
)
def test_a_bad_flag_is_named(tune, flag):
    result = tune(flag)
    assert result.exit_code == 2
    assert flag.partition("=")[0] in result.stderr


def test_one_read_and_one_request_are_counted_in_the_singular(tune):
    printed = tune("--events", "1").stdout
    assert printed.startswith("1 read of 100 B from 1 file\nOnly the first event is replayed;")
    assert "# Now: 1 request, " in printed
