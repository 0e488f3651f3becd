import gc
import getpass
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

import tensorquay as tq
from tests.support.reading import everything_shown_by, read, write
from tests.support.requirements import need_module
from tests.support.servers.sftp import Wire, make_key, run_sshd

paramiko = need_module("paramiko")

MIB = 1 << 20


@pytest.fixture
def url(sftp):
    tq.configure(filesystems={"sftp": sftp.options})
    return sftp.url


@pytest.fixture
def wire(sftp, tmp_path):
    """`url` is the test's folder, reached through the relay."""
    with closing(Wire(sftp.server.port)) as wire:
        (tmp_path / "known").write_text(sftp.server.known_hosts_line(wire.port))
        options = sftp.options | {"known_hosts": str(tmp_path / "known")}
        tq.configure(filesystems={"sftp": options})
        wire.url = sftp.server.url_of(sftp.root, wire.port)
        yield wire


def replace_unnoticeably(path, content):
    """The same size in the same second, which is all that SFTP shows of a file."""
    (staged := path.with_name("staged")).write_bytes(content)
    shutil.copystat(path, staged)
    staged.replace(path)


def test_a_sharded_checkpoint_makes_the_round_trip(url):
    state = {name: np.arange(400_000, dtype=np.float32) + ord(name) for name in "abc"}
    tq.save(f"{url}/run/model", state, max_shard_size="2MB")
    np.testing.assert_equal(tq.load(f"{url}/run/model"), state)


def test_many_threads_use_a_bounded_number_of_connections(wire, data):
    tq.configure(filesystems={"sftp": {"max_connections": 2}})

    def work(number):
        content = data[number:200_000]
        write(f"{wire.url}/{number}", content)
        return read(f"{wire.url}/{number}") == content and str(number) in tq.fs.listdir(wire.url)

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(work, range(36)))
    assert wire.connections == 2


def test_reads_and_writes_are_pipelined(url, data, monkeypatch):
    from tensorquay.filesystems._plugins.sftp.protocol import Session

    depths, next_packet = [], Session._next_packet

    def watched(session):
        depths.append(len(session._awaited))
        return next_packet(session)

    monkeypatch.setattr(Session, "_next_packet", watched)
    for transfer in (lambda: write(f"{url}/file", data), lambda: read(f"{url}/file")):
        depths.clear()
        transfer()
        assert max(depths) >= len(data) // (255 << 10)


def test_every_thread_reads_the_opened_version_after_an_unnoticeable_replacement(url, sftp, data):
    (sftp.root / "file").write_bytes(data)
    with tq.open_random_access(f"{url}/file") as file:
        replace_unnoticeably(sftp.root / "file", data[::-1])
        parts = file.read_ranges([(offset, 8) for offset in range(0, len(data), MIB)])
    assert parts == [data[offset : offset + 8] for offset in range(0, len(data), MIB)]
    assert read(f"{url}/file", 0, 8) == data[::-1][:8]


def test_a_new_connection_does_not_continue_with_another_version(wire, sftp, data):
    (sftp.root / "file").write_bytes(data)
    with tq.open_random_access(f"{wire.url}/file") as file:
        file.read(0, 8)
        replace_unnoticeably(sftp.root / "file", data[::-1])
        wire.cut()
        with pytest.raises(tq.AbortedError):
            file.read(3 * MIB, 8)


def test_a_file_changed_in_place_aborts(url, sftp, data):
    (sftp.root / "file").write_bytes(data)
    with tq.open_random_access(f"{url}/file") as file:
        os.truncate(sftp.root / "file", 3 * MIB + 1)
        for offset in (0, 3 * MIB):
            with pytest.raises(tq.AbortedError):
                file.read(offset, 8)


def test_quick_rewrites_of_one_size_can_be_told_apart(url):
    stats = set()
    for content in (b"1", b"2", b"3"):
        write(f"{url}/file", content)
        stats.add(tq.fs.stat(f"{url}/file"))
    assert len(stats) == 3


def test_a_read_resumes_after_a_cut(wire, sftp, data):
    (sftp.root / "file").write_bytes(data)
    with tq.open_random_access(f"{wire.url}/file") as file:
        wire.cut_after = 2 * MIB
        assert file.read(0, file.size) == data
    assert (wire.connections, tq.stats().fetched_bytes) == (2, len(data))


def test_a_write_carries_on_after_a_cut(wire, sftp, data):
    wire.cut_after = 5 * MIB
    with tq.open_writable(f"{wire.url}/file") as file:
        for piece in (b"start", data + data, data, b"end"):
            file.append(piece)
    assert (sftp.root / "file").read_bytes() == b"start" + data * 3 + b"end"
    assert (wire.connections, os.listdir(sftp.root)) == (2, ["file"])


def test_a_silent_connection_is_replaced(wire, sftp):
    (sftp.root / "file").write_bytes(b"abc")
    with tq.open_random_access(f"{wire.url}/file") as file:
        tq.configure(io={"timeout": "0.5s", "retries": 20})
        wire.mute()
        assert file.read(0, 3) == b"abc"
    assert wire.connections >= 2


@pytest.mark.parametrize("ending", ["exception", "dropped", "cut"])
def test_an_unfinished_write_leaves_the_old_file_and_nothing_else(wire, sftp, ending):
    (sftp.root / "file").write_bytes(b"old")
    file = tq.open(f"{wire.url}/file", "wb")
    file.write(bytes(5 * MIB))
    assert len(os.listdir(sftp.root)) == 2
    if ending == "dropped":
        with pytest.warns(RuntimeWarning):  # noqa: PT031
            del file
            gc.collect()
    else:
        tq.configure(io={"retries": 0})
        wire.cut_after = 1 if ending == "cut" else None
        with suppress(KeyError, tq.UnavailableError), file:
            file.write(bytes(5 * MIB))
            raise KeyError
    assert {path.name: path.read_bytes() for path in sftp.root.iterdir()} == {"file": b"old"}


def test_permissions_are_kept_and_new_files_follow_the_umask(url, sftp):
    write(f"{url}/file", b"old")
    assert (sftp.root / "file").stat().st_mode & 0o777 == 0o644
    (sftp.root / "file").chmod(0o660)
    write(f"{url}/file", b"new")
    assert (sftp.root / "file").stat().st_mode & 0o777 == 0o660


def test_links_are_written_through_and_not_followed_by_rmtree(url, sftp):
    (sftp.root / "kept").mkdir()
    (sftp.root / "links").mkdir()
    (sftp.root / "links/file").symlink_to("../kept/file")
    (sftp.root / "links/folder").symlink_to("../kept")
    write(f"{url}/links/file", b"abc")
    assert (sftp.root / "links/file").is_symlink()
    tq.fs.rmtree(f"{url}/links")
    assert os.listdir(sftp.root) == ["kept"]
    assert (sftp.root / "kept/file").read_bytes() == b"abc"


def test_a_name_that_is_not_utf8_is_listed_and_read(url, sftp):
    name = os.fsdecode(b"caf\xe9")
    (sftp.root / name).write_bytes(b"abc")
    assert tq.fs.listdir(url) == [name]
    assert read(f"{url}/{name}") == b"abc"


def test_a_pipe_is_refused_and_not_waited_for(url, sftp):
    os.mkfifo(sftp.root / "pipe")
    with pytest.raises(tq.FailedPreconditionError, match="pipe"):
        read(f"{url}/pipe")


def test_of_racing_exclusive_writers_one_wins(url, sftp):
    barrier = threading.Barrier(4)

    def race(number):
        with suppress(tq.AlreadyExistsError):
            with tq.open_writable(f"{url}/lock", exclusive=True) as file:
                file.append(b"%d" % number)
                barrier.wait()
            return b"%d" % number

    with ThreadPoolExecutor(4) as pool:
        winners = list(filter(None, pool.map(race, range(4))))
    assert winners == [path.read_bytes() for path in sftp.root.iterdir()]
    assert len(winners) == 1


def test_a_server_without_extensions_refuses_what_it_cannot_do_safely(tmp_path, data):
    (root := tmp_path / "root").mkdir()
    with run_sshd(tmp_path, "-P posix-rename,hardlink,fsync,limits") as server:
        url = server.url_of(root)
        write(f"{url}/file", data, **server.options)
        with pytest.raises(tq.UnimplementedError, match="one step"):
            write(f"{url}/file", b"new", **server.options)
        with pytest.raises(tq.UnimplementedError, match="hard links"):
            tq.open_writable(f"{url}/lock", exclusive=True, storage_options=server.options)
        assert read(f"{url}/file", **server.options) == data
    assert os.listdir(root) == ["file"]


def test_a_refused_write_is_reported_and_publishes_nothing(tmp_path, data):
    (root := tmp_path / "root").mkdir()
    with run_sshd(tmp_path, "-P write") as server, pytest.raises(tq.PermissionDeniedError):
        write(server.url_of(root / "file"), data, **server.options)
    assert os.listdir(root) == []


def known_hosts_variants(line, stranger):
    key = line.split(maxsplit=1)[1]
    return {
        "empty": ("", "not in known_hosts"),
        "changed": (f"{line.split()[0]} {stranger}", "impersonating"),
        "revoked": (f"{line}@revoked * {key}", "not in known_hosts"),
    }


@pytest.mark.parametrize("kind", ["empty", "changed", "revoked"])
def test_a_host_whose_key_is_not_known_is_refused(sftp, tmp_path, kind):
    make_key(tmp_path / "stranger")
    stranger = (tmp_path / "stranger.pub").read_text()
    text, message = known_hosts_variants(sftp.server.known_hosts_line(), stranger)[kind]
    (tmp_path / "known").write_text(text)
    options = sftp.options | {"known_hosts": tmp_path / "known"}
    with pytest.raises(tq.FailedPreconditionError, match=message):
        tq.fs.exists(sftp.url, storage_options=options)
    assert tq.stats().retries == 0


def test_an_unknown_host_is_accepted_only_on_request(sftp):
    options = sftp.options | {"known_hosts": os.devnull, "host_key_policy": "auto_add"}
    assert tq.fs.isdir(sftp.url, storage_options=options)


def test_a_known_hosts_file_as_ssh_keeps_it_is_understood(sftp, tmp_path):
    known, line = tmp_path / "known", sftp.server.known_hosts_line()
    known.write_text(line)
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", known], check=True, capture_output=True)
    clutter = f"# note\n\n@cert-authority *.example {line.split(maxsplit=1)[1]}a ssh-rsa !!\n"
    known.write_text(clutter + known.read_text(), newline="\r\n")
    assert tq.fs.isdir(sftp.url, storage_options=sftp.options | {"known_hosts": known})


SAVED = {
    "with a BOM": lambda text: text.encode("utf-8-sig"),
    "after a Latin-1 comment": lambda text: b"# caf\xe9\n" + text.encode(),
    "after a line of zeros": lambda text: bytes(64) + b"\n" + text.encode(),
    "as UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "appended to UTF-16": lambda text: "# note\r\n".encode("utf-16") + b"\n" + text.encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_known_and_revoked_keys_are_read_however_they_were_saved(sftp, tmp_path, save):
    line = sftp.server.known_hosts_line()
    (tmp_path / "known").write_bytes(save(line))
    (tmp_path / "revoked").write_bytes(save(f"{line}@revoked * {line.split(maxsplit=1)[1]}"))
    assert tq.fs.isdir(sftp.url, storage_options=sftp.options | {"known_hosts": tmp_path / "known"})
    with pytest.raises(tq.FailedPreconditionError, match="not in known_hosts"):
        tq.fs.isdir(sftp.url, storage_options=sftp.options | {"known_hosts": tmp_path / "revoked"})


@pytest.mark.parametrize("offer", ["key", "password", "nothing"])
def test_a_refused_login_is_not_retried_and_shows_no_secret(sftp, tmp_path, offer):
    make_key(tmp_path / "stranger")
    options = sftp.options | {"key_filename": tmp_path / "stranger" if offer == "key" else None}
    url = sftp.url.replace("@", ":SECRET@") if offer == "password" else sftp.url
    with pytest.raises(tq.UnauthenticatedError, match="key_filename") as caught:
        tq.fs.exists(url, storage_options=options)
    assert "SECRET" not in everything_shown_by(caught.value)
    assert tq.stats().retries == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_an_alias_in_the_ssh_config_supplies_the_login(sftp, tmp_path, encoding):
    (tmp_path / "config").write_text(
        f"Host box\n HostName 127.0.0.1\n Port {sftp.server.port}\n User {getpass.getuser()}\n"
        f" IdentityFile {sftp.options['key_filename']}\n"
        f" UserKnownHostsFile {sftp.options['known_hosts']}\n# café\n",
        encoding,
    )
    options = {"ssh_config": tmp_path / "config", "allow_agent": False, "look_for_keys": False}
    assert tq.fs.isdir(f"ssh://box{sftp.root}", storage_options=options)


def test_a_tilde_is_the_folder_in_which_the_login_starts(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    with run_sshd(tmp_path, f"-d {tmp_path}") as server:
        assert read(server.url_of("/~/file"), **server.options) == b"abc"


def test_an_fsspec_instance_is_served_by_our_plugin_with_its_options(sftp):
    from fsspec.implementations.sftp import SFTPFileSystem

    login = {key: sftp.options[key] for key in ("key_filename", "allow_agent", "look_for_keys")}
    theirs = SFTPFileSystem("127.0.0.1", port=sftp.server.port, skip_instance_cache=True, **login)
    theirs.client.close()
    tq.register_fsspec(
        "box", theirs, known_hosts=sftp.options["known_hosts"], ssh_config=os.devnull
    )
    with tq.open_writable(f"box://{sftp.root}/file", exclusive=True) as file:
        file.append(b"abc")
    assert (sftp.root / "file").read_bytes() == b"abc"


@pytest.mark.parametrize(
    ("path", "options", "advice"),
    [
        ("127.0.0.1:folder/file", {}, "HOST"),
        ("/file", {}, "HOST"),
        ("127.0.0.1/file", {"user_name": "a"}, "did you mean 'username'"),
        ("127.0.0.1/file", {"max_connections": 0}, "max_connections"),
        ("127.0.0.1/file", {"key_filename": "missing"}, "does not exist"),
    ],
)
def test_a_bad_url_or_option_is_explained(sftp, path, options, advice):
    options = sftp.options | {"port": sftp.server.port} | options
    with pytest.raises(tq.InvalidArgumentError, match=advice):
        tq.fs.stat(f"sftp://{path}", storage_options=options)
