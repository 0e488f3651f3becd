"""Chooses a folder's files by `include` and `exclude` patterns."""

import fnmatch
import re
from collections.abc import Iterable
from typing import TypeAlias

from tensorquay.plugin_api._errors import InvalidArgumentError

Patterns: TypeAlias = str | Iterable[str] | None


class Selection:
    """`name in selection` says whether a relative path is chosen.

    A pattern is matched against the whole path, and `*` matches `/` too. One that matches a
    folder matches all that is in it. With nothing to include, all files are.
    """

    def __init__(self, include: Patterns = None, exclude: Patterns = None) -> None:
        self.include, self.exclude = _checked(include, "include"), _checked(exclude, "exclude")
        self._include, self._exclude = _compile(self.include), _compile(self.exclude)

    def __contains__(self, name: str) -> bool:
        return (not self.include or bool(self._include.match(name))) and not self.excludes(name)

    def excludes(self, name: str) -> bool:
        return bool(self._exclude.match(name))


class Exactly(Selection):
    """Chooses files by their paths, of which there may be too many for a pattern."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__()
        self._names = frozenset(names)
        self.include = tuple(sorted(self._names))

    def __contains__(self, name: str) -> bool:
        return name in self._names


def _checked(patterns: object, option: str) -> tuple[str, ...]:
    if patterns is None:
        return ()
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed = tuple(patterns) if is_many else (patterns,)  # type: ignore[arg-type]
    if not all(isinstance(pattern, str) and pattern for pattern in listed):
        raise InvalidArgumentError(f"{option} takes a glob pattern, or a list of them")
    return listed  # type: ignore[return-value]


def _compile(patterns: Iterable[str]) -> re.Pattern[str]:
    plain = [pattern.removeprefix("./").rstrip("/") for pattern in patterns]
    globs = [fnmatch.translate(pattern + below) for pattern in plain for below in ("", "/*")]
    literals = [rf"{re.escape(pattern)}(?:/|\Z)" for pattern in plain]
    return re.compile("|".join([*globs, *literals, "(?!)"]))
