"""Chooses tensors by exact name or glob pattern."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from tensorquay.plugin_api._errors import InvalidArgumentError, NotFoundError

Names: TypeAlias = str | Iterable[str] | None

_SURROGATE = re.compile(r"[\ud800-\udfff]")


class NoSuchTensorError(NotFoundError, KeyError):
    """Also a KeyError, as a mapping must raise."""


def is_utf8(text: str) -> bool:
    return text.isascii() or _SURROGATE.search(text) is None


def no_such_tensor(wanted: object, available: Collection[str], url: object) -> NoSuchTensorError:
    import difflib

    near = difflib.get_close_matches(str(wanted), list(available)[:5000], n=1)
    hint = f"did you mean {near[0]!r}?" if near else "`tensorquay inspect` lists the names"
    return NoSuchTensorError(f"no tensor matches {wanted!r}; {hint}", url=str(url))


def filter_names(
    available: Collection[str], include: Collection[str], exclude: Collection[str], url: object
) -> list[str]:
    """In stored order. With nothing to include, all are."""
    wanted = set(choose_names(available, include or None, url))
    unwanted = set(choose_names(available, exclude, url))
    return [name for name in available if name in wanted and name not in unwanted]


def choose_names(
    available: Collection[str],
    names: Names,
    url: object,
    is_other: Callable[[str], bool] | None = None,
) -> list[str]:
    """In the order asked for. An exact name wins over reading it as a pattern.

    `is_other` may accept a name that matches none of `available`.
    """
    if names is None:
        return list(available)
    chosen: dict[str, None] = {}
    for wanted in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(wanted, str):
            raise InvalidArgumentError(f"names must be strings, not {type(wanted).__name__}")
        if wanted in available:
            chosen[wanted] = None
            continue
        matches = list(filter(re.compile(fnmatch.translate(wanted)).match, available))
        if not matches and not (is_other and is_other(wanted)):
            raise no_such_tensor(wanted, available, url)
        chosen.update(dict.fromkeys(matches or [wanted]))
    return list(chosen)
