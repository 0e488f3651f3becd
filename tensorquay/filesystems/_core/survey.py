"""Lets one listing of an object store answer many questions, and spares our own files the probes.

Inside `surveyed`, and only on an object store:

- A look-up that a `Listing` covers is answered from it. The first one fetches the listing.
- No key is asked whether its parents are files, and nothing is asked before a write or a deletion.

An answer is as old as its listing, so whatever must see a later change runs `afresh`. A read still
names its version, and a listing that proves to be outdated answers no more.
"""

import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

from tensorquay.filesystems._core.backend import Backend
from tensorquay.filesystems._core.catalog import STORES
from tensorquay.plugin_api._handles import Call
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat

P = ParamSpec("P")
T = TypeVar("T")

PAGE = 1000
FEW = 32
"""The most keys that a listing spends on what may be unrelated, such as a folder of logs."""


class Listing:
    """All keys that start with the path of `stem`, or with `inside` those directly in that folder.

    It answers nothing if it is denied, or reaches `most` keys. It leaves out those up to the
    sibling `start`. Unless it `may_be_empty`, an empty one is believed only if no parent is an
    object, since MinIO hides what is below one. The store is still asked about a file if `doubts`
    says so, given its name and whether it is listed.
    """

    def __init__(
        self,
        backend: Backend,
        stem: Location,
        *,
        inside: bool = False,
        start: Location | None = None,
        most: int | None = PAGE,
        may_be_empty: bool = False,
        doubts: Callable[[str, bool], bool] = lambda name, is_listed: False,
    ) -> None:
        self._backend, self._path, self._lock = backend, stem.path, threading.Lock()
        self.inside, self.most, self.may_be_empty, self.doubts = inside, most, may_be_empty, doubts
        self.is_due, self.is_below_object = True, False
        self.keys: dict[str, FileStat] | None = None
        self.in_order: list[str] = []
        """The keys as they were listed, sorted, so that a folder among them is found quickly."""
        self.bucket = self.prefix = self.start = ""
        # What follows a question mark may name a version, which no listing shows.
        if backend.registration.protocol in STORES and "?" not in stem.path:
            self.bucket, key = self._split(stem)
            self.prefix = f"{key}/" if key and inside else key
            self.start = self._split(start)[1] if start else ""

    def __bool__(self) -> bool:
        """False for one that can never answer, as on other storage."""
        return bool(self.bucket)

    def covers(self, store: object, bucket: str, key: str) -> bool:
        is_here = bool(bucket) and bucket == self.bucket and store is self._backend.fs.store
        return is_here and key.startswith(self.prefix) and (key > self.start or not self.start)

    def fill(self) -> None:
        """It is tried once. The operation that repeats a failed one asks the store itself."""
        if not self.is_due:
            return
        with self._backend.runtime.slots.released(), self._lock:  # Its holder needs slots.
            try:
                if self.is_due:
                    keys = self._backend.fs.keys.list_for(self)
                    self.in_order = sorted(keys or ())
                    self.keys = keys
            finally:
                self.is_due = False

    def fetch(self) -> None:
        """Lists now, so that it can go together with other requests."""
        if self and self.is_due:
            self._backend.invoke(Call("stat", self._path), self.fill)

    def shows(self, file: Location) -> bool:
        self.fetch()
        return (keys := self.keys) is not None and self._split(file)[1] in keys

    def _split(self, location: Location) -> Any:
        return self._backend.fs.store.split(self._backend.call("translate_name", location.path))


def around(backend: Backend, folder: Location, **options: Any) -> list[Listing]:
    """A folder with names such as `FOLDER.index`, and for when that fails the folder alone."""
    listing = partial(Listing, backend, folder, **options)
    return list(filter(None, (listing(most=FEW), listing(inside=True, most=None))))


_listings: ContextVar[tuple[Listing, ...] | None] = ContextVar("listings", default=None)


def current() -> tuple[Listing, ...] | None:
    """None outside `surveyed`."""
    return _listings.get()


def surveyed(
    listings: Iterable[Listing], work: Callable[P, T], *arguments: P.args, **options: P.kwargs
) -> T:
    """Runs `work`, which must call no code of the user's. Enclosing listings answer first."""
    context = copy_context()  # Unlike a `with` block, Ctrl-C cannot leave this in force.
    context.run(_listings.set, (*(current() or ()), *listings))
    return context.run(work, *arguments, **options)


def unprobed(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """For files under names of our own, in a folder that has been checked."""
    return surveyed((), work, *arguments, **options)


def afresh(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Runs `work` as if outside `surveyed`."""
    context = copy_context()
    context.run(_listings.set, None)
    return context.run(work, *arguments, **options)
