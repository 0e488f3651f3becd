import json
import math
import os

import tensorquay as tq
from tests.support.command import run
from tests.support.saves import INDEX, state
from tests.support.saves import root as root


def test_the_table_has_each_committed_step_with_its_time_size_and_metrics(tmp_path):
    manager = tq.CheckpointManager(tmp_path)
    manager.save(5, state(5))
    manager.save(100, state(100), metrics={"loss": 0.25, "\x1b[2Jaccuracy": 1})
    for step in (200, 300):
        manager.save(step, state(step))
    (tmp_path / "step-00000200" / INDEX).write_bytes(b"")
    (tmp_path / "step-00000300" / INDEX).unlink()
    for index in tmp_path.glob(f"*/{INDEX}"):
        os.utime(index, (0, 86400))
    assert run("steps", tmp_path).stdout.splitlines() == [
        "STEP  SAVED                  SIZE  METRICS",
        "   5  1970-01-02T00:00:00Z  128 B",
        r" 100  1970-01-02T00:00:00Z  128 B  loss=0.25 \x1b[2Jaccuracy=1",
        " 200  1970-01-02T00:00:00Z      -  (its index is damaged, or another tool's)",
    ]


def test_json_is_strict_and_its_urls_load(root):
    tq.CheckpointManager(root).save(7, state(7), metrics={"loss": math.nan, "rate": 0.1})
    [step] = json.loads(run("steps", root, "--json").stdout)
    assert step.pop("saved").endswith("Z")
    assert tq.load(step.pop("url"))["a"][0] == 7
    assert step == {"step": 7, "size": 128, "metrics": {"loss": "nan", "rate": 0.1}}


def test_an_empty_run_is_told_from_a_mistyped_url(root):
    empty, mistyped = run("steps", root), run("steps", f"{root}/absent")
    assert (empty.exit_code, empty.stdout) == (0, "No step has been saved here.\n")
    assert json.loads(run("steps", root, "--json").stdout) == []
    assert (mistyped.exit_code, mistyped.stdout) == (2, "")
    assert "absent" in mistyped.stderr
