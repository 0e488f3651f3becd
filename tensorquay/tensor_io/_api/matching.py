"""Pairs the names of a target or a template with the stored ones, and reports what does not fit."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.plugin_api._shortening import shorten
from tensorquay.tensor_io._api.chosen import ABSENT, Chosen, slashed
from tensorquay.tensor_io._frameworks import Placement
from tensorquay.tensor_io._model.index import Shape
from tensorquay.tensor_io._model.stand_ins import shown
from tensorquay.tensor_io._read.materialize import LoadOptions

if TYPE_CHECKING:
    from tensorquay.tensor_io._state.building import Builder

Make: TypeAlias = Callable[["Builder"], Any]
"""Makes the result of a load, or a part of it, once the tensors are read."""

_LONGEST_LISTS = 1100
_MOST_HINTS = 4


class MismatchWarning(UserWarning):
    """What a load with `strict=False` left out. The text may be cut short; the lists are whole."""

    missing: list[str]
    """Wanted, but not in the checkpoint."""
    unexpected: list[str]
    """In the checkpoint, but with no place to go."""
    mismatched: list[str]
    """On both sides, but with another shape, dtype or structure."""


def misfit(dtype: Any, shape: Shape, stored_dtype: Any, stored_shape: Shape) -> str:
    return f"it is {shown(dtype)} {shape}, and the stored one {shown(stored_dtype)} {stored_shape}"


class Mismatches:
    """All that does not fit in one load."""

    def __init__(self) -> None:
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.mismatched: list[str] = []
        self.problems: list[str] = []
        self.is_refused = False
        """There is a problem that `strict=False` does not excuse."""
        self.hint = ""

    def note(self, names: list[str] | None, name: str, reason: str) -> None:
        self.problems.append(f"{name!r}: {reason}" if name else reason)
        if names is None:
            self.is_refused = True
        elif names[-1:] != [name]:
            names.append(name)

    def lists(self) -> dict[str, list[str]]:
        return {kind: getattr(self, kind) for kind in MismatchWarning.__annotations__}

    def error(self, opening: str, url: object) -> InvalidArgumentError:
        text = "; ".join(self.problems)
        if len(text) > _LONGEST_LISTS:
            text += f" ({len(self.problems):,} in all, listed in payload['mismatches'])"
        return InvalidArgumentError(
            f"{opening}: {text}{self.hint}",
            url=str(url),
            payload={"mismatches": self.problems, **self.lists()},
        )

    def warn(self, url: object) -> None:
        texts = {
            f"{len(names):,} {kind}": ", ".join(map(repr, names))
            for kind, names in self.lists().items()
            if names
        }
        room = _LONGEST_LISTS
        for done, kind in enumerate(sorted(texts, key=lambda kind: len(texts[kind]))):
            texts[kind] = shorten(texts[kind], room // (len(texts) - done))
            room -= len(texts[kind])
        if texts:
            listing = "; ".join(f"{kind}: {text}" for kind, text in texts.items())
            message = f"{url}: strict=False left out {listing}{self.hint}"
            warnings.warn(message, MismatchWarning, stacklevel=2, **self.lists())


class Matcher:
    """What `into=` and `like=` share."""

    def __init__(
        self, chosen: Chosen, mismatches: Mismatches, options: LoadOptions, option: str
    ) -> None:
        self.chosen, self._mismatches, self.options = chosen, mismatches, options
        self._option = option
        self.wanted: dict[str, str] = {}
        """The tensors to make, each with the sort of object that was saved."""
        self.placements: dict[str, Placement] = {}
        """For those that are not to come as they were saved."""
        self.claimed: set[str] = set()
        """The stored leaves that have a place to go, even one that they do not fit."""
        self.left_out: set[str] = set()
        """The stored leaves that are not loaded."""
        self.fresh_optimizers: list[str] = []

    def find(self, name: str) -> str | None:
        """The stored name: `name` itself, or else the only one that differs in dots for slashes."""
        chosen = self.chosen
        if name in chosen.kinds or chosen.node(name) is not ABSENT:
            return name
        return self._by_slashed.get(slashed(name))

    @cached_property
    def _by_slashed(self) -> dict[str, str | None]:
        names: dict[str, str | None] = {}
        for name in self.chosen.names():
            key = slashed(name)
            names[key] = None if key in names else name
        return names

    def has(self, name: str) -> bool:
        return self.find(name) is not None

    def claim_leaves(self, name: str) -> None:
        self.claimed.update(self._leaves(name))

    def _leaves(self, name: str) -> Iterable[str]:
        if (found := self.find(name)) is None:
            return ()
        return (found,) if found in self.chosen.kinds else self.chosen.leaves(found)

    def miss(self, name: str) -> None:
        reason = "it is not in the checkpoint"
        if self.chosen.was_nested and name not in self.chosen.entries:
            reason = "it is not among the single values that names= chooses"
        elif name in self.chosen.entries:
            reason = "names= leaves it out, or it is inside an object and needs names='*'"
        self._mismatches.note(self._mismatches.missing, name, reason)

    def mismatch(self, name: str, reason: str) -> None:
        self._mismatches.note(self._mismatches.mismatched, name, reason)
        self.left_out.update(self._leaves(name))

    def refuse(self, name: str, reason: str) -> None:
        self._mismatches.note(None, name, reason)

    def expect_only_claimed(self, leaves: Iterable[str]) -> None:
        for name in leaves:
            if name not in self.claimed and name not in self.left_out:
                reason = f"it is missing from {self._option}"
                self._mismatches.note(self._mismatches.unexpected, name, reason)
                self.left_out.add(name)

    def conclude(self, outcome: str, *, strict: bool) -> None:
        """Raises the one error, if there is to be one."""
        mismatches = self._mismatches
        mismatches.hint = next(filter(None, map(self._hint, mismatches.missing[:_MOST_HINTS])), "")
        if mismatches.is_refused or (strict and mismatches.problems):
            opening = f"{self._option} does not match the checkpoint, so nothing was {outcome}"
            raise mismatches.error(opening, self.chosen.url)

    def _hint(self, missing: str) -> str:
        """The option that would find a missing name, if only its prefix differs."""
        container, _, key = missing.rpartition("/")
        for name in self.chosen.kinds:
            if name in self.claimed:
                continue
            if name.endswith((f"/{missing}", f".{missing}")):
                prefix = name.removesuffix(missing)
                return f". Try subtree={prefix[:-1]!r}, or rename={ {prefix: ''}!r}"
            if missing.endswith((f"/{name}", f".{name}")):
                return f". Try rename={ {'': missing.removesuffix(name)}!r}"
            if container and name.startswith(f"{container}/") and name.endswith(f".{key}"):
                return f". Try rename={ {name.removesuffix(key): f'{container}/'}!r}"
        return ""
