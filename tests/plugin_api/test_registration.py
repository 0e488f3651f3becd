import gc
import sys
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.plugin_api._validation import TABLES
from tests.support.entry_points import WORKING_PLUGIN, install_plugin
from tests.support.vault import changed, vault


def test_a_plugin_of_seven_functions_serves_tensors(tmp_path):
    weights = np.arange(12, dtype=np.float32).reshape(3, 4)
    tq.save(tmp_path / "model.safetensors", {"w": weights})
    stored = (tmp_path / "model.safetensors").read_bytes()
    tq.register_filesystem("vault", vault({"/model.safetensors": stored}))
    np.testing.assert_array_equal(tq.load("vault:///model.safetensors")["w"], weights)


@pytest.mark.parametrize("scheme", ["1a", "a_b", "a b", "a://", "é", "a\n", None])
def test_an_invalid_scheme_is_refused(scheme):
    with pytest.raises(tq.InvalidArgumentError, match="not a valid scheme"):
        tq.register_filesystem(scheme, vault())


def test_a_scheme_has_no_case():
    tq.register_filesystem("My+Vault-1.0", vault())
    assert "my+vault-1.0" in tq.schemes()
    assert tq.fs.stat("MY+vault-1.0:///a").size == 5


@pytest.mark.parametrize("scheme", ["vault", "VAULT", "s3", "file", ""])
def test_a_scheme_that_is_taken_needs_replace(scheme):
    tq.register_filesystem("vault", vault())
    with pytest.raises(tq.AlreadyExistsError, match="replace=True"):
        tq.register_filesystem(scheme, vault())
    tq.register_filesystem(scheme, vault({"/a": b"x"}), replace=True)
    assert tq.fs.stat(f"{scheme}:///a" if scheme else "/a").size == 1


def test_unregistering_leaves_open_files_working():
    tq.register_filesystem("vault", vault())
    with tq.open_random_access("vault:///a") as file:
        tq.unregister_filesystem("vault")
        assert file.read(0, 5) == b"hello"
    with pytest.raises(tq.UnimplementedError, match="vault"):
        tq.fs.stat("vault:///a")
    with pytest.raises(tq.NotFoundError):
        tq.unregister_filesystem("vault")


async def _coroutine(fs, path):
    return None


@pytest.mark.parametrize(
    ("ops", "problem"),
    [
        ({}, "expected PluginOps, not dict"),
        (replace(vault(), filesystem=None), "filesystem must be FilesystemOps"),
        (replace(vault(), writable_file=vault().filesystem), "must be WritableFileOps"),
        (replace(vault(), capabilities={}), "capabilities must be Capabilities"),
        (replace(vault(), random_access_file=None), "needs the random_access_file table"),
        (changed(new_writable_file=lambda *a: 0), "needs the writable_file table"),
        (changed(new_appendable_file=lambda *a: 0), "needs the writable_file table"),
        (changed(new_read_only_memory_region_from_file=lambda *a: 0), "read_only_memory_region"),
        (changed(stat="stat"), "filesystem.stat is not callable"),
        (changed(stat=lambda path: 0), "cannot be called with 2"),
        (changed(stat=lambda fs, path, *, more: 0), "cannot be called with 2"),
        (changed(stat=_coroutine), "is async"),
        (changed(abi_version=2), "filesystem has ABI 2"),
        (changed("random_access_file", abi_version=0), "random_access_file has ABI 0"),
    ],
)
def test_a_broken_table_is_refused_and_not_registered(ops, problem):
    with pytest.raises(tq.FailedPreconditionError, match=problem):
        tq.register_filesystem("vault", ops)
    assert "vault" not in tq.schemes()


def test_one_error_lists_every_missing_operation():
    empty = tq.PluginOps(**{name: table() for name, (table, _) in TABLES.items()})
    with pytest.raises(tq.FailedPreconditionError) as caught:
        tq.register_filesystem("vault", empty)
    assert [
        problem.removesuffix(" is required") for problem in caught.value.payload["problems"]
    ] == [
        *("filesystem.init", "filesystem.cleanup"),
        *(f"random_access_file.{name}" for name in ("read", "stat", "cleanup")),
        *(f"writable_file.{name}" for name in ("append", "close", "cleanup")),
        *(f"read_only_memory_region.{name}" for name in ("data", "length", "cleanup")),
    ]


def test_another_api_version_warns_and_loads():
    with pytest.warns(UserWarning, match="plugin API 2") as caught:
        tq.register_filesystem("vault", changed(api_version=2))
    assert caught[0].filename == __file__
    assert tq.fs.exists("vault:///a")


def test_tables_are_frozen_and_keyword_only():
    with pytest.raises(FrozenInstanceError):
        vault().filesystem.stat = None
    with pytest.raises(TypeError):
        tq.FilesystemOps(print, print)


def test_init_gets_the_scheme_the_options_and_a_timeout_that_follows_the_settings():
    contexts = []
    tq.register_filesystem("vault", changed(init=lambda context: contexts.append(context) or {}))
    for _ in range(2):
        tq.fs.exists("vault:///a", storage_options={"room": 1})
    tq.configure(io={"timeout": "7s"})
    assert [(c.scheme, dict(c.options), c.timeout) for c in contexts] == [("vault", {"room": 1}, 7)]


def test_cleanup_waits_for_the_last_open_file():
    cleaned = []
    tq.register_filesystem("vault", changed(cleanup=cleaned.append))
    file = tq.open_random_access("vault:///a")
    tq.unregister_filesystem("vault")
    gc.collect()
    assert cleaned == []
    file.close()
    del file
    gc.collect()
    assert cleaned == [{"/a": b"hello"}]


@pytest.mark.parametrize("ending", ["", "tables = plugin\nplugin = lambda: tables"])
def test_an_entry_point_is_loaded_on_first_use(tmp_path, monkeypatch, ending):
    module = install_plugin(tmp_path, monkeypatch, "Found", WORKING_PLUGIN + ending)
    assert "found" in tq.schemes()
    assert module not in sys.modules
    assert tq.fs.stat("found://a").size == 7


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import absent_package", "absent_package"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "no attribute 'plugin'"),
        ("plugin = 42", "expected PluginOps, not int"),
    ],
)
def test_an_entry_point_that_fails_affects_no_other_scheme(tmp_path, monkeypatch, source, problem):
    install_plugin(tmp_path, monkeypatch, "bad", source)
    install_plugin(tmp_path, monkeypatch, "good", WORKING_PLUGIN)
    with pytest.raises(tq.FailedPreconditionError, match=problem):
        tq.fs.stat("bad://a")
    assert tq.fs.stat("good://a").size == 7


def test_a_package_cannot_take_over_a_built_in_scheme(tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, "memory", WORKING_PLUGIN)
    assert not tq.fs.exists("memory://never-written")
