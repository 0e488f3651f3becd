"""OpenSSH's sshd on loopback, with keys and a configuration of its own."""

import getpass
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.requirements import missing, need_module, need_program
from tests.support.servers.server_process import free_port

_CONFIG = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
DisableForwarding yes
PermitTTY no
MaxStartups 100
Subsystem sftp internal-sftp
ForceCommand internal-sftp {arguments}
"""


@dataclass
class Sshd:
    port: int
    folder: Path

    @property
    def options(self):
        return {
            "key_filename": str(self.folder / "user_key"),
            "known_hosts": str(self.folder / "known_hosts"),
            "ssh_config": os.devnull,
            "allow_agent": False,
            "look_for_keys": False,
        }

    def url_of(self, path, port=None):
        return f"sftp://{getpass.getuser()}@127.0.0.1:{port or self.port}{path}"

    def known_hosts_line(self, port=None):
        return f"[127.0.0.1]:{port or self.port} {(self.folder / 'host_key.pub').read_text()}"


@dataclass
class SftpFolder:
    url: str
    options: dict
    root: Path
    server: Sshd


def make_key(path):
    command = [need_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path]
    subprocess.run(command, check=True)


def _greets(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as connection:
        return connection.recv(4) == b"SSH-"
    return False


@contextmanager
def run_sshd(folder, arguments="-u 022"):
    """`arguments` are those of sftp-server, such as `-R` or `-P posix-rename`."""
    need_module("paramiko")
    program = shutil.which("sshd") or shutil.which("sshd", path="/usr/sbin") or missing("sshd")
    if os.geteuid() == 0:  # Run as root it needs this, and only its service would create it.
        os.makedirs("/run/sshd", 0o755, exist_ok=True)
    make_key(folder / "host_key")
    make_key(folder / "user_key")
    config, log = folder / "sshd_config", folder / "log"
    for _ in range(3):  # Another process may take the port first.
        server = Sshd(free_port(), folder)
        config.write_text(_CONFIG.format(port=server.port, folder=folder, arguments=arguments))
        (folder / "known_hosts").write_text(server.known_hosts_line())
        process = subprocess.Popen([program, "-D", "-f", config, "-E", log])
        try:
            while process.poll() is None:
                if _greets(server.port):
                    yield server
                    return
                time.sleep(0.02)
        finally:
            process.kill()
            process.wait()
    raise RuntimeError(f"sshd did not start:\n{log.read_text()[-2000:]}")


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with run_sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def sftp(sshd, tmp_path_factory):
    root = tmp_path_factory.mktemp("sftp")
    return SftpFolder(sshd.url_of(root), sshd.options, root, sshd)


class Wire:
    """A TCP relay to a loopback port that counts connections, and cuts or mutes them."""

    def __init__(self, upstream_port):
        self.connections = 0
        self.cut_after = None  # Bytes, in either direction, until every connection is cut.
        self._upstream, self._sockets, self._muted = upstream_port, [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def mute(self):
        """The connections that are open now pass nothing more."""
        self._muted.update(self._sockets)

    def close(self):
        self._sockets.append(self._listener)
        self.cut()
        for each in self._sockets:
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._upstream)),
                )
                self.connections += 1
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, target):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                if (left := self.cut_after) is not None:
                    self.cut_after = left - len(chunk) if left > len(chunk) else None
                    if self.cut_after is None:
                        self.cut()
                if source not in self._muted:
                    target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)
