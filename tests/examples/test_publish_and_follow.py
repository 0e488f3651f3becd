import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import tensorquay as tq
from tests.support import command
from tests.support.requirements import need_module

EXAMPLE = Path(__file__).parents[2] / "examples" / "publish_and_follow.py"


def test_the_follower_ends_with_the_trainers_weights_and_fetches_a_small_share(s3, monkeypatch):
    torch, example = need_module("torch"), runpy.run_path(str(EXAMPLE))
    follow = [sys.executable, EXAMPLE, "follow", s3.url, "--steps", "4"]
    lines, save = [], tq.CheckpointManager.save_async

    def save_in_step_with_the_follower(run, *arguments, **options):
        save(run, *arguments, **options).result()
        lines.append(follower.stdout.readline())

    monkeypatch.setattr(tq.CheckpointManager, "save_async", save_in_step_with_the_follower)
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as follower:
        try:
            example["train"](s3.url, 4)
            assert follower.wait(60) == 0
        finally:
            follower.kill()
    shares = [float(re.search(r"fetched (.*)%", line)[1]) for line in lines]
    assert shares[0] >= 100 > 5 > max(shares[1:])
    steps = json.loads(command.run("steps", s3.url, "--json").stdout)
    assert [step["step"] for step in steps if step["added"] < 0.05 * step["size"]] == [2, 3, 4]
    model = example["build_model"]().bfloat16()
    model.load_state_dict(tq.CheckpointManager(s3.url).load())
    assert lines[-1].endswith(f" {model(torch.arange(8)).float().sum().item()}\n")
