"""Every character of a name is literal."""

from tensorquay.plugin_api._glob import escape
from tensorquay.testing._cases.directories import matches
from tensorquay.testing._cases.group import Group
from tensorquay.testing._scratch import NEW, OLD, Scratch, expect, expect_equal

cases = Group("names")

# Each name, and the neighbour that would be hit if it were decoded, cut short or expanded.
_NAMES = {
    "space": ("a b", "a%20b"),
    "percent": ("a%41 100%", "aA 100%"),
    "hash": ("a#b", "a"),
    "question_mark": ("a?b", "a"),
    "star": ("a*", "ab"),
    "brackets": ("a[1]", "a1"),
    "plus": ("a+b", "a b"),
    "punctuation": ("a&b=c;d,'e'@f", "a"),
    "leading_dot": (".a", "a"),
    "other_scripts": ("модель-模型-نموذج-🙂", "a"),
}


@cases.for_each(_NAMES)
def are_read_and_listed(s: Scratch, names: tuple[str, str]) -> None:
    name, neighbour = names
    s.put(f"{name}/{name}", OLD)
    s.put(f"{name}/{neighbour}", NEW * 2)
    s.expect_file(f"{name}/{name}", OLD)
    if s.backend.supports("stat"):
        expect_equal("the size", s.stat(f"{name}/{name}").size, len(OLD))
    if s.backend.supports("get_children"):
        expect_equal("the names", list(s.children(name)), sorted(names))
    if s.backend.supports("get_matching_paths"):
        expect_equal("the matches", matches(s, f"*/{escape(name)}"), [f"{name}/{name}"])


@cases.for_each(_NAMES)
def are_written_moved_and_deleted(s: Scratch, names: tuple[str, str]) -> None:
    name, neighbour = names
    s.need("new_writable_file")
    s.put(neighbour, OLD)
    s.write(name, NEW)
    if s.backend.supports("rename_file"):
        s.call("rename_file", name, "moved")
        s.expect_absent(name)
        s.call("copy_file" if s.backend.supports("copy_file") else "rename_file", "moved", name)
    s.expect_file(name, NEW)
    if s.backend.supports("delete_file"):
        s.call("delete_file", name)
        s.expect_absent(name)
    s.expect_file(neighbour, OLD)


@cases
def different_files_translate_differently(s: Scratch) -> None:
    names = {name for pair in _NAMES.values() for name in pair}
    translated = {s.call("translate_name", name) for name in names}
    expect(all(isinstance(name, str) for name in translated), "translate_name must give strings")
    expect_equal("the number of different names", len(translated), len(names))
