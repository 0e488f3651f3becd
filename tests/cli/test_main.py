"""Errors, signals, pipes and terminals, which every command treats alike."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from subprocess import PIPE

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.cli import _COMMANDS
from tests.support.command import run, start


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_command_has_help(command):
    result = run(command, "--help")
    assert result.exit_code == 0
    assert result.stdout.split()[2] == command


def test_the_version_is_the_package_s():
    assert tq.__version__ in run("--version").stdout


def test_an_error_is_one_line_on_standard_error():
    result = run("ls", "s4://bucket")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("tensorquay: error: ")
    assert len(result.stderr.splitlines()) == 1


def test_one_tensor_and_one_element_are_counted_in_the_singular(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    tq.save(first, {"w": np.ones(1)})
    tq.save(second, {"w": np.zeros(1)})
    (first / "config.json").write_text("{}")
    assert "\n1 tensor, 1 element, " in run("inspect", first).stdout
    assert run("diff", first, second).stdout.startswith("w: 1 of 1 element differs, ")
    converted = run("convert", first, tmp_path / "third", "--with-files").stdout
    assert converted.startswith("wrote 1 tensor (")
    assert converted.endswith(", with 1 other file\n")


def test_a_broken_pipe_ends_the_command_quietly(tmp_path):
    (tmp_path / "big").write_bytes(bytes(4 << 20))
    with start("cat", tmp_path / "big", stdout=PIPE, stderr=PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_publishes_nothing(tmp_path):
    program = """if True:
        import signal, sys, time, tensorquay as tq
        from tensorquay.cli import main
        from tensorquay.testing import with_faults

        def hook(call, proceed):
            result = proceed()
            if call.operation == "writable_file.append":
                print("writing", flush=True)
                while True:
                    time.sleep(0.01)
            return result

        signal.signal(signal.SIGINT, signal.default_int_handler)
        tq.register_filesystem("slow", with_faults("file", hook))
        main(sys.argv[1:])
    """
    (tmp_path / "source").write_bytes(b"new")
    (tmp_path / "target").write_bytes(b"old")
    command = [sys.executable, "-c", program, "mv", "source", f"slow://{tmp_path}/target"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        "source": b"new",
        "target": b"old",
    }


def test_a_progress_bar_is_drawn_on_a_terminal_only(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    with start("cp", "a", "b", cwd=tmp_path, stderr=PIPE) as process:
        assert process.stderr.read() == b""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    process = start("cp", "a", "c", cwd=tmp_path, stderr=terminal)
    os.close(terminal)
    drawn = b""
    with open(screen, "rb", buffering=0) as stream, suppress(OSError):  # How a terminal ends.
        while chunk := stream.read(1024):
            drawn += chunk
    assert process.wait() == 0
    assert b"copying:" in drawn
