"""A password in a URL shows nowhere. Every URL leads to loopback, and no name is looked up."""

import pickle
import socket
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.cli import main
from tensorquay.filesystems._plugins import memory
from tensorquay.plugin_api._redaction import redact, redact_url
from tests.support.requirements import need_module
from tests.support.servers.azure import connection_string
from tests.support.vault import changed, raising

HEAD, TAIL = "Hun" + "ter", "zq" + "x7"  # In parts, so that no line in a traceback holds them.
PASSWORDS = [f"{HEAD}{middle}{TAIL}" for middle in (*"/@:?# ", "", "@/", "/@", "::", "%2F", "//")]
NOWHERE = "127.0.0.1:9"
OPTIONS = {
    "s3": {"endpoint_url": f"http://{NOWHERE}", "anon": True},
    "gs": {"endpoint_url": f"http://{NOWHERE}", "token": "anon"},
    "az": {"connection_string": connection_string(f"http://{NOWHERE}")},
    "hf": {"endpoint": f"http://{NOWHERE}"},
}
SCHEMES = [*OPTIONS, "http", "https", "sftp", "ftp", "unheard", "memory", "quoting"]
SCHEMES += ["zip://a::http", "tar://a::sftp", "zip://a::s3", "simplecache://::ftp"]


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def getaddrinfo(host, *others, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, f"{host} is unknown")
        return resolve(host, *others, **options)

    def quote_back(fs, path, *others):
        error = tq.UnknownError(f"no host {path.split('/')[0].lower()}", payload={"at": [path]})
        error.add_note(f"asked for {path!r}")
        raise error from ValueError(path)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setenv("no_proxy", "*")
    tq.configure(io={"retries": 0}, filesystems=OPTIONS)
    tq.register_filesystem("quoting", changed(stat=quote_back, new_random_access_file=quote_back))


def assert_hidden(*things):
    shown = " ".join(map(str, things)).lower()
    assert HEAD.lower() not in shown
    assert TAIL not in shown


def all_of(error):
    yield from ("".join(traceback.format_exception(error)), pickle.dumps(error))
    while error is not None:
        yield from (repr(error), vars(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_error_trace_or_command_shows_a_password(scheme, capsys):
    need_module("aiohttp"), need_module("paramiko")
    for password in PASSWORDS:
        url, events = f"{scheme}://ada:{password}@{NOWHERE}/run/model", []
        for call in (tq.load, tq.fs.stat, tq.fs.listdir, tq.open_random_access):
            with tq.trace(events.append), pytest.raises(tq.Error) as caught:
                call(url)
            assert_hidden(*all_of(caught.value), events)
        for command in ("ls", "stat", "cat", "inspect", "verify", "steps", "gc", "rm"):
            with pytest.raises(SystemExit):
                main([command, url])
            assert_hidden(*capsys.readouterr())


@pytest.mark.parametrize("password", PASSWORDS)
def test_a_save_that_works_shows_no_password(password, capsys):
    url, events = f"memory://ada:{password}@{NOWHERE}/run", []
    with tq.trace(events.append):
        run = tq.CheckpointManager(url)
        run.save(1, {"w": np.ones(2)})
        tq.save(file := f"{url}/a.safetensors", {"w": np.ones(2)})
        with tq.open(file, "rb") as stream, tq.open_random_access(file) as opened:
            assert_hidden(repr(run), repr(stream), repr(opened), stream.name, events)
    for line in (["ls", url], ["ls", "-r", url], ["stat", file], ["inspect", file], ["steps", url]):
        for flags in ([], ["--json"]):
            with pytest.raises(SystemExit):
                main([*line, *flags])
            assert_hidden(*capsys.readouterr())


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("scheme", ["folders", "sftp"])
def test_the_folders_above_a_save_show_no_password(scheme, password):
    def create_dir(fs, path):
        raise (FileNotFoundError if "/" in path else PermissionError)(path)

    missing = raising(FileNotFoundError)
    operations = changed(create_dir=create_dir, stat=missing, new_writable_file=missing)
    tables = {"writable_file": memory.plugin("memory").writable_file}
    capabilities = replace(operations.capabilities, real_directories=True)
    tq.register_filesystem("folders", replace(operations, capabilities=capabilities, **tables))
    events = []
    with tq.trace(events.append), pytest.raises(tq.Error) as caught:
        tq.save(f"{scheme}://ada:{password}@{NOWHERE}/a.safetensors", {"w": np.ones(2)})
    assert_hidden(*all_of(caught.value), events)


@pytest.mark.parametrize("scheme", ["s3", "http", "sftp", "memory", "unheard"])
@pytest.mark.parametrize("command", ["cp", "mv", "diff", "convert"])
def test_a_command_with_two_urls_shows_no_password(scheme, command, tmp_path, capsys):
    for password in (f"{HEAD}/{TAIL}", f"{HEAD} {TAIL}", f"{HEAD}@{TAIL}"):
        tq.save(local := f"{tmp_path}/a.safetensors", {"w": np.ones(2)})
        url = f"{scheme}://ada:{password}@{NOWHERE}/{command}.safetensors"
        for urls in ([url, local], [local, url], [url, url]):
            with pytest.raises(SystemExit):
                main([command, *urls])
            assert_hidden(*capsys.readouterr())


def test_the_password_of_a_copy_s_target_is_hidden():
    def refuse(fs, source, target):
        raise OSError(f"cannot reach {target}")

    tq.register_filesystem("vault", changed(rename_file=refuse))
    with pytest.raises(tq.Error, match="cannot reach") as caught:
        tq.fs.rename("vault:///a", f"vault://ada:{HEAD}@{NOWHERE}/b")
    assert_hidden(*all_of(caught.value))


@pytest.mark.parametrize(
    "login", ["ada@example.org:{}", "ada:12/{}", ":{}", "ada:/{}", "a:99999/{}"]
)
@pytest.mark.parametrize("hide", [redact, redact_url])
def test_an_odd_login_is_hidden(login, hide):
    assert hide(f"ftp://{login.format(HEAD)}@{NOWHERE}/a").endswith(f":***@{NOWHERE}/a")


@pytest.mark.parametrize(
    "url",
    [
        "hf://owner/name@main/a:b@c",
        "abfss://box@account.dfs.core.windows.net/a:b@c",
        "sftp://ada@host:22/a@b",
        "sftp://ada@[::1]:22/a@b",
        "http://[::1]:80/a@b",
        "http://store:9000/model@v1.2/a",
        "https://example.org:8443/ada@example.org/a",
        "s3://arn:aws:s3:us-east-1:1:accesspoint/point/a@b",
        "zip://a::hf://owner/name@main/a.zip",
        "zip://a:b::/data/v@1/a.zip",
        "tar://::v@1.tar",
    ],
)
def test_an_ordinary_url_stays_readable(url):
    assert (redact(f"{url}: no tensor 'a@b'"), redact_url(url)) == (f"{url}: no tensor 'a@b'", url)


@pytest.mark.parametrize(("scheme", "remedy"), [("s3", "storage_options"), ("sftp", "%2F")])
def test_a_password_that_would_be_sent_as_a_name_is_refused(scheme, remedy):
    with pytest.raises(tq.InvalidArgumentError, match=remedy):
        tq.fs.exists(f"{scheme}://ada:{HEAD}/{TAIL}@{NOWHERE}/a")


@pytest.mark.parametrize("start", [[], ["diff", "a", "b"], ["convert", "a", "b", "--format"]])
@pytest.mark.parametrize("password", PASSWORDS)
def test_a_url_in_the_wrong_place_shows_no_password(start, password, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*start, f"http://ada:{password}@{NOWHERE}/a"])
    assert_hidden(*capsys.readouterr())


@pytest.mark.parametrize("scheme", ["http", "sftp", "ftp", "memory", "quoting", "file"])
@pytest.mark.parametrize("host", ["nas", "gpu-1.rack2", "nas.example.org"])
@pytest.mark.parametrize("password", [f"12/{TAIL}", f"p@{HEAD}/{TAIL}"])
def test_a_password_that_reads_as_a_port_or_a_host_is_hidden(
    scheme, host, password, tmp_path, monkeypatch
):
    need_module("aiohttp"), need_module("paramiko")
    monkeypatch.chdir(tmp_path)
    url, events = f"{scheme}://ada:{password}@{host}/a.npz", []
    for call in (tq.load, tq.fs.makedirs, lambda url: tq.save(url, {"w": np.ones(2)})):
        try:
            with tq.trace(events.append):
                call(url)
        except tq.Error as error:
            assert_hidden(*all_of(error))
    assert_hidden(events)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["https", "zip://a::https"])
def test_a_url_that_pathlib_has_collapsed_shows_no_password(scheme):
    with pytest.raises(tq.InvalidArgumentError, match="one slash") as caught:
        tq.load(Path(f"{scheme}://ada:{HEAD}/{TAIL}@{NOWHERE}/a"))
    assert_hidden(*all_of(caught.value))
