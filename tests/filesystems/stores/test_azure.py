"""What is particular to Azure: its accounts, its directories and its slow copies."""

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._plugins.azure import plugin
from tests.support import command
from tests.support.requirements import need_module
from tests.support.servers.azure import ACCOUNT, KEY, connection_string

pytestmark = pytest.mark.parametrize("store", ["azure"], indirect=True)


def is_copy(request):
    return "x-ms-copy-source" in request.headers


def copy_status(status):
    return lambda reply: reply.headers.update({"x-ms-copy-status": status})


@pytest.mark.parametrize("given", ["environment", "account_key", "sas_token"])
def test_credentials_come_from_the_usual_places(store, content, given, monkeypatch):
    tq.configure(filesystems={"az": None})
    options = {}
    if given != "environment":
        other = connection_string(store.endpoint, "b3V0cmFua2Vk")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", other)
        expiry = datetime.now(UTC) + timedelta(hours=1)
        sas = need_module("azure.storage.blob").generate_container_sas(
            ACCOUNT, store.bucket, KEY, permission="rcwdl", expiry=expiry
        )
        options = {"account_name": ACCOUNT, "account_host": f"{store.endpoint}/{ACCOUNT}"}
        options[given] = KEY if given == "account_key" else f"?{sas}"
    with tq.open_writable(store / "file", storage_options=options) as file:
        file.append(content)
    tq.fs.copy(store / "file", store / "copy", storage_options=options)
    with tq.open(store / "copy", "rb", storage_options=options) as file:
        assert file.read() == content


def sign_for(store, scope, permission, hours=1):
    """Configures a signature for one blob, or for one directory if `scope` ends with a slash.

    The service checks a signature against the path of each request, so elsewhere it does not match.
    Azurite has another code for that, and no signatures for directories, so the relay answers.
    """

    def is_outside(request):
        path = request.path.partition(f"/{store.bucket}")[2][1:] or request.query.get("prefix", "")
        return not (f"{path}/".startswith(scope) if scope.endswith("/") else is_blob(request))

    def is_blob(request):
        return request.path.endswith(f"/{store.bucket}/{scope}")

    sdk = need_module("azure.storage.blob")
    terms = {"account_key": KEY, "permission": permission}
    terms["expiry"] = datetime.now(UTC) + timedelta(hours=hours)
    if scope.endswith("/"):
        sas = sdk.generate_container_sas(ACCOUNT, store.bucket, **terms)
    else:
        sas = sdk.generate_blob_sas(ACCOUNT, store.bucket, scope, **terms)
    refusal = {"status": 403, "headers": {"x-ms-error-code": "AuthenticationFailed"}}
    store.inject("status", when=is_outside, times=math.inf, **refusal)
    account = {"account_name": ACCOUNT, "account_host": f"{store.endpoint}/{ACCOUNT}"}
    tq.configure(filesystems={"az": None})
    tq.configure(filesystems={"az": {**account, "sas_token": sas}})


@pytest.mark.parametrize("permission", ["w", "rcw"])
def test_a_signature_for_one_blob_writes_it_and_no_other(store, content, permission):
    sign_for(store, "team/run/file", permission)
    with tq.open_writable(store / "team/run/file") as file:
        file.append(content)
    assert store.get("team/run/file") == content
    with pytest.raises(tq.PermissionDeniedError), tq.open_writable(store / "team/other") as file:
        file.append(content)
    with pytest.raises(tq.PermissionDeniedError):
        tq.fs.exists(store / "team/other")
    assert store.keys() == ["team/run/file"]


def test_a_signature_for_one_blob_saves_and_loads_a_checkpoint(store):
    sign_for(store, "team/run/model.safetensors", "rcw")
    with pytest.raises(tq.NotFoundError):
        tq.load(store / "team/run/model.safetensors")
    for step in 1, 2:
        tq.save(store / "team/run/model.safetensors", {"weight": np.full(3, step)})
        assert tq.load(store / "team/run/model.safetensors")["weight"].tolist() == [step] * 3


def test_the_command_copies_to_the_blob_of_a_signature(store, tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    sign_for(store, "team/run/file", "cw")
    assert command.run("cp", tmp_path / "file", store / "team/run/file").exit_code == 0
    assert store.get("team/run/file") == b"data"


def test_a_signature_for_one_directory_runs_the_resume_loop(store):
    sign_for(store, "team/run/", "rcwdl")
    run = tq.CheckpointManager(store / "team/run", keep=1)
    assert run.latest_step() is None
    for load in run.load, lambda: tq.load(store / "team/run/"):
        with pytest.raises(tq.NotFoundError):
            load()
    for step in 1, 2:
        run.save(step, {"weight": np.full(3, step)})
    assert (run.latest_step(), run.load()["weight"].tolist()) == (2, [2] * 3)
    assert tq.fs.listdir(store / "team/run") == ["step-00000002"]
    with pytest.raises(tq.PermissionDeniedError):
        tq.CheckpointManager(store / "team/other").latest_step()


def test_a_signature_for_one_directory_saves_a_checkpoint_as_that_directory(store):
    sign_for(store, "team/run/", "rcwdl")
    for step in 1, 2:
        tq.save(store / "team/run", {"weight": np.full(3, step)})
    assert (tq.load(store / "team/run")["weight"].tolist(), len(store.keys())) == ([2] * 3, 2)


@pytest.mark.parametrize(
    ("hours", "error", "advice"),
    [(1, tq.PermissionDeniedError, "does not cover"), (-1, tq.UnauthenticatedError, "renew")],
)
def test_a_refused_signature_is_out_of_scope_unless_it_has_expired(store, hours, error, advice):
    sign_for(store, "file", "rcw", hours)
    for operation in tq.load, lambda url: tq.open_writable(url).close():
        with pytest.raises(error, match=advice):
            operation(store / "other")


def test_a_url_may_name_its_account_but_not_another(store):
    store.put("file", b"data")
    assert tq.fs.stat(f"abfss://{store.bucket}@{ACCOUNT}/file").size == 4
    with pytest.raises(tq.InvalidArgumentError, match="two accounts"):
        tq.fs.stat(f"abfss://{store.bucket}@other/file")


def test_a_directory_is_marked_as_hierarchical_accounts_show_one(store):
    tq.fs.mkdir(store / "folder")
    marker = store.client.get_blob_client("folder").get_blob_properties()
    assert (marker.size, marker.metadata["hdi_isfolder"]) == (0, "true")
    store.put("folder/file", b"x")
    assert tq.fs.scandir(store.url) == {"folder": tq.FileStat(is_directory=True)}
    tq.fs.rmtree(store / "folder")
    assert store.keys() == []


def test_a_listing_follows_every_page(store):
    keys = [f"folder/{number}" for number in range(5)]
    for key in keys:
        store.put(key, b"")
    scan = runtime.backend("az").fs.store.scan
    assert [key for key, _ in scan(store.bucket, "folder/", recursive=False, page_size=2)] == keys


@pytest.mark.parametrize("outcome", ["success", "failed"])
def test_a_move_waits_for_its_copy(store, outcome, monkeypatch):
    def is_poll(request):
        return request.method == "HEAD" and any(map(is_copy, store.requests))

    monkeypatch.setattr(plugin, "_COPY_POLL_SECONDS", 0)
    store.put("source", b"data")
    store.inject("reply", when=is_copy, edit=copy_status("pending"))
    store.inject("reply", when=is_poll, edit=copy_status("pending"), times=2)
    store.inject("reply", when=is_poll, edit=copy_status(outcome), times=2)
    if outcome == "success":
        tq.fs.rename(store / "source", store / "target")
        methods = [request.method for request in store.requests]
        assert methods[methods.index("PUT") :][:4] == ["PUT", "HEAD", "HEAD", "HEAD"]
        assert store.keys() == ["target"]
    else:
        with pytest.raises(tq.AbortedError, match="did not finish the copy"):
            tq.fs.rename(store / "source", store / "target")
        assert store.keys() == ["source"]


def test_a_file_that_is_still_being_copied_is_not_read(store):
    store.put("file", b"data")
    store.inject("reply", method="HEAD", edit=copy_status("pending"))
    with pytest.raises(tq.FailedPreconditionError, match="still copying"):
        tq.open_random_access(store / "file")


def test_the_server_never_copies_over_an_existing_file(store):
    """It would empty the target first, and may fail afterwards."""
    store.put("source", b"new")
    store.put("target", b"old")
    tq.fs.copy(store / "source", store / "target")
    assert store.get("target") == b"new"
    assert [request.headers["if-none-match"] for request in store.sent(is_copy)] == ["*"]
