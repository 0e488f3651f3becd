"""Collects the values of a state that cannot be saved, for one error that lists them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._model.tree import Path, key_text, leaf_name

_LONGEST_LIST = 1100  # An error's message is cut at 1,400 characters.
_VALUES = "_refused_values"
_UNKNOWN_TYPE = "is not a type that can be stored"
_REMEDY = (
    "Convert such a value to dicts, lists, arrays, numbers or strings, or describe its class with "
    "tensorquay.register_type"
)


class Refusals:
    def __init__(self) -> None:
        self._found: dict[tuple[Path, str], None] = {}
        self.cause: Exception | None = None
        self.payload: dict[str, Any] = {}
        """What the error's payload has besides the paths."""

    def __len__(self) -> int:
        return len(self._found)

    def add(self, path: Path, reason: str) -> None:
        self._found[path, reason] = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Adds the values of an error that `refusal` or `error` made, in place of raising it."""
        try:
            yield
        except InvalidArgumentError as error:
            self.add_error(error)

    def add_error(self, error: InvalidArgumentError) -> None:
        """Raises any other error again, such as that of a limit."""
        if _VALUES not in vars(error):
            raise error
        for value in vars(error)[_VALUES]:
            self.add(tuple(value["path"]), value["reason"])

    def reasons(self) -> list[str]:
        return [reason for _, reason in self._found]

    def raise_if_any(self) -> None:
        if self._found:
            raise self.error()

    def error(self) -> InvalidArgumentError:
        values = [{"path": _plain(path), "reason": reason} for path, reason in self._found]
        path, reason = next(iter(self._found))
        message = f"{_place(path)}: {reason}" if len(values) == 1 else self._listing()
        if any(reason.endswith(_UNKNOWN_TYPE) for reason in self.reasons()):
            message += f". {_REMEDY}"
        payload = {"path": values[0]["path"], **self.payload}
        if len(values) > 1:
            payload["values"] = values
        error = InvalidArgumentError(f"cannot save {message}", payload=payload)
        vars(error)[_VALUES] = values
        error.__cause__ = self.cause
        return error

    def _listing(self) -> str:
        """Gives each reason once, and shares the room out so that no reason hides the others."""
        groups: dict[str, list[Path]] = {}
        for path, reason in self._found:
            groups.setdefault(reason, []).append(path)
        shown: dict[str, list[str]] = {}
        room = _LONGEST_LIST
        for turn in range(_LONGEST_LIST // 4):
            for reason, paths in groups.items():
                if turn < len(paths) and room > 0 and (turn == 0 or reason in shown):
                    place = f"{_place(paths[turn]):.150}"
                    cost = len(place) + 2 + (0 if turn else len(f"{reason:.250}") + 2)
                    if cost <= room:
                        shown.setdefault(reason, []).append(place)
                        room -= cost
            groups = {reason: groups[reason] for reason in shown}
        parts = [f"{', '.join(places)}: {reason:.250}" for reason, places in shown.items()]
        if left_out := len(self) - sum(map(len, shown.values())):
            parts.append(f"and {left_out:,} more, which the error's payload lists")
        return f"{len(self):,} values. " + "; ".join(parts)


def refusal(path: Path, problem: str) -> InvalidArgumentError:
    (refusals := Refusals()).add(path, problem)
    return refusals.error()


def _place(path: Path) -> str:
    return repr(leaf_name(path)) if path else "the state"


def _plain(path: Path) -> list[Any]:
    """Ranks send each other an error's payload as JSON."""
    keys = (int(key) if isinstance(key, np.integer) else key for key in path)
    return [key if type(key) in (str, int) else key_text(key) for key in keys]
