"""Runs the two programs of docs/serving.md, with a real model from the Hub."""

import os
import subprocess
import sys

import pytest

import tensorquay as tq
from tests.support.requirements import missing, need_module
from tests.support.servers.s3 import run_s3_server
from tests.test_docs import BLOCK, ROOT


@pytest.mark.long
def test_a_mirrored_model_generates_text_again_with_its_storage_stopped(tmp_path):
    for module in ("torch", "transformers", "huggingface_hub"):
        need_module(module)
    tq.configure(io={"retries": 1, "timeout": 20})
    try:
        tq.fs.stat("hf://distilbert/distilgpt2/config.json")
    except OSError:
        missing("a connection to the Hugging Face Hub")
    mirror, serve = (code for *_, code in BLOCK.findall((ROOT / "docs/serving.md").read_text()))

    def run(code, **settings):
        environment = {**os.environ, **bucket.environment, "XDG_CACHE_HOME": str(tmp_path)}
        result = subprocess.run(
            [sys.executable, "-c", code],
            env=environment | settings,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout, result.stderr.count("using the cached version")

    with run_s3_server() as server:
        bucket = server.new_bucket("models")
        run(mirror)
        text, warnings = run(serve, HF_HUB_OFFLINE="1")  # Nothing may come from the Hub now.
    assert (text.startswith("The quay was "), len(text.split()) > 6, warnings) == (True, True, 0)
    assert run(serve, HF_HUB_OFFLINE="1") == (text, 1)
