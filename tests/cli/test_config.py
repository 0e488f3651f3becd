import json

import pytest

from tensorquay.config._settings import KINDS
from tests.support.command import run

TOML = """
cache = { max_bytes = "2 gb", block_size = "1M" }
[filesystems.store]
protocol = "s3"
key = "hunter2-key"
endpoint_url = "http://me:hunter2@127.0.0.1:9/?sig=hunter2"
client_kwargs = { region_name = "north", aws_secret_access_key = "hunter2" }
cache.max_staleness = "5m"
[filesystems.https]
headers = { X-Team = "hunter2" }
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    (path := tmp_path / "settings.toml").write_text(TOML)
    monkeypatch.setenv("TENSORQUAY_CONFIG", str(path))
    monkeypatch.setenv("TENSORQUAY_CACHE_BLOCK_SIZE", "4m")
    monkeypatch.setenv("TENSORQUAY_FILESYSTEMS_STORE_SECRET", "hunter2")
    return path


def test_without_a_file_every_setting_is_a_default():
    report = json.loads(run("config", "--json").stdout)
    assert not report["file_exists"]
    sources = {key: setting["source"] for key, setting in report["settings"].items()}
    assert sources == {f"{table}.{key}": "default" for table in KINDS for key in KINDS[table]}
    assert f"file: {report['file']} (not present)" in run("config").stdout


def test_each_value_is_shown_with_its_source(path):
    result = run("config")
    assert result.stderr == ""
    assert {" ".join(line.split()) for line in result.stdout.splitlines()} > {
        f"file: {path}",
        f"cache.max_bytes 2GB {path}",
        "cache.block_size 4MiB TENSORQUAY_CACHE_BLOCK_SIZE",
        "io.timeout 60s default",
        f"filesystems.store.cache.max_staleness 300s {path}",
        "filesystems.store.secret *** TENSORQUAY_FILESYSTEMS_STORE_SECRET",
    }
    settings = json.loads(run("config", "--json").stdout)["settings"]
    assert settings["cache.max_bytes"] == {"value": 2_000_000_000, "source": str(path)}


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_secrets_are_hidden_at_any_depth(path, flags):
    shown = run("config", *flags).stdout
    assert "hunter2" not in shown
    assert "north" in shown
    assert "127.0.0.1" in shown


def test_a_table_for_a_scheme_that_nothing_serves_is_pointed_out(path):
    path.write_text("[filesystems.htps]\nanon = true")
    result = run("config")
    assert result.exit_code == 0
    assert "filesystems.htps" in result.stderr
    assert "the nearest is https" in result.stderr


def test_a_mistake_is_one_line_that_names_the_file(path):
    path.write_text("[cache]\nmax_byts = 1")
    result = run("config")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert f"{path}; the nearest valid key is cache.max_bytes" in result.stderr
