import json
import os

import pytest

import tensorquay as tq
from tests.support.command import run

HOSTILE = "a\x1b[2J\nb\u202e[red]"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "b").write_bytes(b"bee")
    (tmp_path / "a").write_bytes(bytes(2048))
    os.utime(tmp_path / "a", (86400, 86400))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_ls_lists_the_working_folder_and_marks_folders(folder):
    assert run("ls").stdout == "a\nsub/\n"


def test_ls_recurses_but_not_through_a_link(folder):
    (folder / "sub" / "loop").symlink_to(folder)
    assert run("ls", "-r").stdout.split() == ["a", "sub/", "sub/b", "sub/loop"]


def test_a_long_listing_has_sizes_and_times(folder):
    assert run("ls", "-l", "a").stdout == "2.0 KiB  1970-01-02T00:00:00Z  a\n"


def test_ls_of_several_paths_gives_whole_urls_and_goes_on_after_an_error(folder):
    result = run("ls", "absent", "sub", "a")
    assert result.stdout.split() == [f"{folder}/sub/b", f"{folder}/a"]
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)


def test_ls_gives_json(folder):
    entries = json.loads(run("ls", "--json").stdout)
    assert [(entry["name"], entry["url"], entry["type"], entry["size"]) for entry in entries] == [
        ("a", f"{folder}/a", "file", 2048),
        ("sub", f"{folder}/sub", "directory", None),
    ]


def test_an_empty_folder_lists_nothing(tmp_path):
    assert (run("ls", tmp_path).stdout, run("ls", "--json", tmp_path).stdout) == ("", "[]\n")


@pytest.mark.parametrize("name", [HOSTILE, os.fsdecode(b"\xff\x9b")])
@pytest.mark.parametrize("command", [["ls", "-l"], ["ls", "--json"], ["stat"], ["rm"]])
def test_a_name_cannot_steer_the_terminal(tmp_path, command, name):
    (tmp_path / name / name).mkdir(parents=True)
    output = run(*command, tmp_path / name).output
    assert "\\" in output
    assert all(line.isprintable() for line in output.split("\n"))


def test_stat_shows_what_the_backend_knows(folder):
    assert run("stat", "a").stdout.splitlines() == [
        f"url:      {folder}/a",
        "type:     file",
        "size:     2048",
        "modified: 1970-01-02T00:00:00Z",
        f"version:  {tq.fs.stat('a').version}",
    ]
    assert json.loads(run("stat", "--json", "a").stdout)["mtime_ns"] == 86400 * 10**9


def test_stat_hides_a_signature(http_server):
    result = run("stat", http_server.put("a", b"abc") + "?Signature=hunter22")
    assert "size:     3" in result.stdout
    assert "hunter22" not in result.output


def test_cat_joins_files_byte_for_byte(folder):
    tq.configure(io={"max_buffer_bytes": "1MiB"})
    data = os.urandom(700_000)
    (folder / "big").write_bytes(data)
    assert run("cat", "sub/b", "big", "sub/b").stdout_bytes == b"bee" + data + b"bee"


def test_cat_reports_a_folder_and_goes_on(folder):
    result = run("cat", "sub", "sub/b")
    assert (result.exit_code, result.stdout) == (2, "bee")
    assert result.stderr == f"tensorquay: error: {folder}/sub: is a directory\n"
