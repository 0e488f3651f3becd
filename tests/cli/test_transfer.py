import errno
import os
from dataclasses import replace
from pathlib import Path

import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders import transfer
from tensorquay.testing import with_faults
from tests.support.command import run
from tests.support.servers.http_server import Response

TREE = {"a": b"A", "empty": None, "sub": None, "sub/b[1]": b"B"}


@pytest.fixture(autouse=True)
def _working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("src/sub", "src/empty", "dst"):
        os.makedirs(folder)
    Path("src/a").write_bytes(b"A")
    Path("src/sub/b[1]").write_bytes(b"B")
    tq.register_filesystem("other", runtime.registration("file").ops)


@pytest.fixture(params=["", "other://{}/"], ids=["one_scheme", "two_schemes"])
def there(request, tmp_path):
    """The working folder, as the target names it."""
    return request.param.format(tmp_path)


def contents(folder):
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def succeeds(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.output) == (0, "")


def fails(*arguments, saying):
    result = run(*arguments)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert saying in result.stderr


@pytest.mark.parametrize("command", ["cp", "mv"])
@pytest.mark.parametrize(("target", "name"), [("dst/new", "new"), ("dst", "a"), ("dst/", "a")])
def test_a_file_goes_to_a_name_or_into_a_folder(command, there, target, name):
    succeeds(command, "src/a", there + target)
    assert contents("dst") == {name: b"A"}
    assert os.path.exists("src/a") == (command == "cp")


@pytest.mark.parametrize("command", [["cp", "-r"], ["mv"]])
@pytest.mark.parametrize("source", ["src", "src/"])
@pytest.mark.parametrize(("target", "copy"), [("new", "new"), ("new/", "new"), ("dst", "dst/src")])
def test_a_folder_goes_to_a_name_or_into_a_folder(command, there, source, target, copy):
    succeeds(*command, source, there + target)
    assert contents(copy) == TREE
    assert os.path.exists("src") == (command != ["mv"])


def test_a_dot_copies_the_contents_and_merges_them(there):
    Path("dst/kept").write_bytes(b"K")
    succeeds("cp", "-r", "src/.", there + "dst")
    assert contents("dst") == {**TREE, "kept": b"K"}


def test_several_sources_go_into_a_folder_despite_one_that_is_missing():
    fails("cp", "src/a", "absent", "src/sub/b[1]", "dst", saying="absent")
    assert contents("dst") == {"a": b"A", "b[1]": b"B"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cp", "src", "dst"), "pass -r"),
        (("cp", "src/a", "absent/"), "is not a folder"),
        (("cp", "src/a", "absent/a"), "absent/a"),
        (("cp", "src/a", "src/sub/b[1]", "absent"), "several sources"),
        (("cp", "src/a", "src"), "same file"),
        (("mv", "src/a", "src/sub/../a"), "same file"),
        (("cp", "-r", "src", "src/sub"), "into itself"),
        (("cp", "-r", "src/sub", "src/a"), "is a file"),
        (("mv", "src", "src/sub/new"), "into itself"),
        (("mv", "src/.", "dst"), "will not move"),
        (("mv", "src/sub", "src/a"), "Not a directory"),
        (("rm", "src"), "pass -r"),
        (("rm", "-r", "src/sub/.."), "will not delete"),
        (("rm", "-r", "memory://"), "will not delete"),
        (("rm", "src/sub/b*"), "No such file"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(arguments, message):
    before = contents(".")
    fails(*arguments, saying=message)
    assert contents(".") == before


def test_a_folder_cannot_enter_itself_through_a_link():
    os.symlink("src/sub", "link")
    fails("cp", "-r", "src", "link", saying="into itself")


def test_moving_onto_itself_by_another_scheme_loses_nothing(tmp_path):
    succeeds("mv", "src/a", f"other://{tmp_path}/src")
    fails("mv", "src", f"other://{tmp_path}", saying="not empty")
    assert contents("src") == TREE


def test_two_sources_of_one_name_do_not_overwrite_each_other():
    Path("a").write_bytes(b"second")
    fails("mv", "src/a", "a", "dst", saying="earlier source")
    assert (contents("dst"), Path("a").read_bytes()) == ({"a": b"A"}, b"second")


def test_a_folder_moves_to_another_disk(monkeypatch):
    def rename(source, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "rename", rename)
    succeeds("mv", "src", "new")
    assert (contents("new"), os.path.exists("src")) == (TREE, False)


def test_if_one_file_fails_to_move_all_stay(tmp_path):
    def hook(call, proceed):
        if call.operation == "writable_file.close" and call.path.endswith("b[1]"):
            raise PermissionError
        return proceed()

    tq.register_filesystem("faulty", with_faults("file", hook))
    fails("mv", "src", f"faulty://{tmp_path}/new", saying="permission denied")
    assert contents("src") == TREE
    assert contents("new") == {"a": b"A", "empty": None, "sub": None}


def test_a_folder_that_cannot_be_created_is_one_error_and_its_files_stay(there):
    fails("cp", "-r", "src", there + "absent/new", saying="absent/new")
    fails("mv", "src", there + "absent/new", saying="absent/new")
    assert contents("src") == TREE


@pytest.mark.parametrize("leads_to", ["src", "src/a", "absent"])
def test_mv_moves_a_local_link_itself(leads_to):
    os.symlink(leads_to, "link")
    succeeds("mv", "link", "moved")
    assert (os.readlink("moved"), contents("src")) == (leads_to, TREE)


def test_mv_never_empties_a_folder_through_a_link(tmp_path):
    os.symlink("src", "link")
    fails("mv", "link", f"other://{tmp_path}/new", saying="is a link")
    assert contents("src") == TREE


def test_cp_follows_a_link_to_a_file_and_reports_one_to_a_folder():
    os.symlink("a", "src/to-file")
    os.symlink("..", "src/to-folder")
    fails("cp", "-r", "src", "new", saying="to-folder")
    assert contents("new") == {**TREE, "to-file": b"A"}


@pytest.mark.parametrize("arguments", [["link"], ["-r", "link"], ["-r", "link/"], ["-r", "dst"]])
def test_rm_follows_no_link(arguments):
    os.symlink("src", "link")
    os.symlink("../src", "dst/link")
    succeeds("rm", *arguments)
    assert not os.path.lexists(arguments[-1].rstrip("/"))
    assert contents("src") == TREE


def test_rm_deletes_trees_files_and_dangling_links():
    os.symlink("absent", "link")
    succeeds("rm", "-r", "src/sub", "src/a", "link")
    assert contents(".") == {"dst": None, "src": None, "src/empty": None}


def test_rm_force_ignores_what_is_missing():
    succeeds("rm", "-f", "absent", "src/a")
    assert not os.path.exists("src/a")


def test_a_listed_name_cannot_leave_the_target(tmp_path):
    local = runtime.registration("file").ops
    table = replace(local.filesystem, get_children=lambda fs, path: [("../a", None)])
    tq.register_filesystem("hostile", replace(local, filesystem=table))
    fails("cp", "-r", f"hostile://{tmp_path}/src/sub", "dst", saying="not a name inside")
    assert contents("dst") == {}


def test_the_name_in_a_web_url_cannot_leave_the_target(http_server):
    http_server.route = lambda request: Response(200, {}, b"x")
    fails("cp", f"{http_server.url}/sub/..%2Fescaped", "dst", saying="name the target file")
    assert not os.path.exists("escaped")


def test_a_tree_survives_a_round_trip_through_s3(s3):
    succeeds("cp", "-r", "src", f"{s3.url}/first")
    succeeds("cp", "src/a", f"{s3.url}/implied/")
    succeeds("mv", f"{s3.url}/first", f"{s3.url}/second")
    assert run("ls", s3.url).stdout.split() == ["implied/", "second/"]
    succeeds("mv", f"{s3.url}/second", "back")
    assert (contents("back"), s3.keys()) == (TREE, ["implied/a"])
    succeeds("rm", "-r", f"{s3.url}/implied")
    assert s3.keys() == []


def test_a_dot_copies_the_contents_of_a_prefix(s3):
    succeeds("cp", "-r", "src/.", s3.url)
    succeeds("cp", "-r", f"{s3.url}/sub/.", "dst")
    assert contents("dst") == {"b[1]": b"B"}


def test_a_streamed_copy_reports_its_progress_window_by_window(tmp_path):
    tq.configure(io={"max_buffer_bytes": "1MiB"})
    Path("big").write_bytes(bytes(600_000))
    counts = []
    ends = (runtime.resolve(url, None) for url in ("big", f"other://{tmp_path}/copy"))
    transfer.copy(*ends, counts.append)
    assert counts == [262_144, 262_144, 75_712]
