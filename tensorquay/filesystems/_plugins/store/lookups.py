"""Asks a store about keys, unless a listing of the current survey has the answer."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice

from tensorquay.filesystems._core import survey
from tensorquay.filesystems._core.survey import PAGE
from tensorquay.filesystems._plugins.store.base import DIRECTORY, Address, ObjectStore
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._tables import FileStat

_HEADS_AFTER_DOUBT = 64


class Lookups:
    def __init__(self, store: ObjectStore) -> None:
        self.store = store
        self._heads_due = 1
        """Some stores list other versions than `head` gives, so this many must first agree."""

    def head(self, address: Address) -> FileStat | None:
        if not address.key:
            return None
        listing, keys = self._listed(address)
        listed = keys.get(address.key)
        is_believed = listing and not listing.doubts(address.key.rpartition("/")[2], bool(listed))
        # An empty object may be a marker, or a copy that is still being made.
        if is_believed and (listed is None or (listed.size and not self._heads_due)):
            return listed
        try:
            stat = self.store.head(address)
        except errors.NotFoundError:
            stat = None
        if listed and listed.size:
            agrees = stat == listed and listed.version is not None
            self._heads_due = max(self._heads_due - 1, 0) if agrees else _HEADS_AFTER_DOUBT
        if listing and stat != listed:
            self.outdate(address)
        return stat

    def children(self, address: Address, page_size: int = PAGE) -> Iterator[tuple[str, FileStat]]:
        """As `ObjectStore.scan` gives them."""
        prefix = address.prefix
        listing, keys = self._listed(address.at(prefix))
        if listing is None:
            return self.store.scan(address.bucket, prefix, recursive=False, page_size=page_size)
        found, names = {}, listing.in_order
        end = bisect_left(names, f"{address.key}0") if prefix else None  # "0" follows the slash.
        for key in names[bisect_left(names, prefix) : end]:
            if stat := keys.get(key):
                name, slash, _ = key[len(prefix) :].partition("/")
                found[prefix + name + slash] = DIRECTORY if slash else stat
        return iter(found.items())

    def delete(self, address: Address) -> None:
        self.store.delete(address)
        for listing in self._covering(address):
            (listing.keys or {}).pop(address.key, None)

    def outdate(self, address: Address) -> None:
        """Ends the use of listings that may be wrong about this key."""
        for listing in self._covering(address):
            listing.is_due, listing.keys = False, None

    def note_failed_read(self, address: Address) -> None:
        self._heads_due = _HEADS_AFTER_DOUBT
        self.outdate(address)

    @property
    def needs_probes(self) -> bool:
        listings = survey.current()
        return listings is None or any(listing.is_below_object for listing in listings)

    def list_for(self, listing: survey.Listing) -> dict[str, FileStat] | None:
        """None if it cannot be had or believed. Each question then goes to the store."""
        top, size = Address(listing.bucket, listing.prefix), min(listing.most or PAGE, PAGE)
        entries = self.store.scan(
            *top, recursive=not listing.inside, page_size=size, start=listing.start
        )
        try:
            keys = self.store.workers.run(lambda: list(islice(entries, listing.most)))
        except (*errors.TRANSIENT, errors.CancelledError, errors.UnauthenticatedError):
            raise
        except errors.Error:
            return None
        if not (keys or listing.may_be_empty):
            probes = [partial(self._is_object, top.at(key)) for key in parents(top.key)]
            listing.is_below_object = any(self.store.workers.run_all(probes))
        return None if listing.is_below_object or len(keys) == listing.most else dict(keys)

    def _is_object(self, address: Address) -> bool:
        with suppress(errors.NotFoundError, errors.PermissionDeniedError):
            return not self.store.head(address).is_directory
        return False

    def _covering(self, address: Address) -> list[survey.Listing]:
        return [it for it in survey.current() or () if it.covers(self.store, *address)]

    def _listed(self, address: Address) -> tuple[survey.Listing | None, dict[str, FileStat]]:
        for listing in self._covering(address):
            listing.fill()
            if (keys := listing.keys) is None:
                continue
            name, slash, _ = address.key[len(listing.prefix) :].partition("/")
            if listing.inside and slash and f"{listing.prefix}{name}/" in keys:
                continue  # It has not looked into this subfolder.
            if all(keys.get(key, DIRECTORY).is_directory for key in parents(address.key)):
                return listing, keys
        return None, {}


def parents(key: str) -> list[str]:
    return list(accumulate(key.split("/")[:-1], lambda above, name: f"{above}/{name}"))
