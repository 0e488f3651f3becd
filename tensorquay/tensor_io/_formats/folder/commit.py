"""Commits a checkpoint of several files by replacing its index.

New shards have names of their own, the index is replaced last, and only then are the old index's
shards deleted. So the index always names whole shards, at whatever point a writer dies.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from tensorquay.filesystems._core.cancellation import run_cleanup
from tensorquay.filesystems._core.retry import TRANSIENT, single_attempt
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._core.survey import FEW, Listing, afresh, surveyed, unprobed
from tensorquay.filesystems._files.writable import WritableFile, open_writable
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.tensor_io._formats.folder import index as index_format
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import is_ours
from tensorquay.tensor_io._model.index import RESERVED_PREFIX

_MOST_REREADS = 5
_REFUSALS = (429, 500, 503)
"""With an error code of the store's, these end a request. A gateway's bare status does not."""

_OpenFile: TypeAlias = Callable[..., WritableFile]


class Committed(NamedTuple):
    """An index that tensorquay wrote. `attempt` is None if the index is too damaged to read."""

    attempt: str | None
    shards: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = {}


_UNSEEN = Committed("unseen")
"""Stands for an index that may not exist. Without the right to list, S3 denies a missing key."""


def make_folder(folder: Location, storage_options: Options) -> None:
    backend = runtime.backend(folder.scheme, storage_options)
    if backend.capabilities.real_directories and backend.supports("recursively_create_dir"):
        backend.call("recursively_create_dir", folder.path)


ReadIndex: TypeAlias = Callable[[Location, Options], Committed | None]


def read_committed(
    index: Location, storage_options: Options, read: ReadIndex | None = None
) -> Committed | None:
    """Reads the index past the cache. Gives None if there is none, and refuses another tool's.

    `read` is for an index that is not a folder's.
    """
    read = read or _read_committed
    for _ in range(_MOST_REREADS - 1):
        with suppress(errors.AbortedError):  # Another writer replaced it as we read.
            return read(index, storage_options)
    return read(index, storage_options)


def _read_committed(index: Location, storage_options: Options) -> Committed | None:
    with closing(Source(storage_options)) as source:
        runtime.forget(source.backend(index), index.path)
        try:
            metadata = index_format.read_index(source, index)["metadata"]
        except errors.NotFoundError:
            return None
        except errors.DataLossError as damage:
            start = source.read_start(index, 1 << 16)
            # A crash may leave only zeros. Then the shards' names tell whether the index was ours.
            if RESERVED_PREFIX.encode() in start or any(
                map(index_format.is_our_shard_name, source.names(index.parent))
            ):
                return Committed(None)
            raise _occupied(index) from damage
    if not is_ours(metadata):
        raise _occupied(index)
    return Committed(metadata.get(index_format.ATTEMPT_KEY), named_shards(metadata), metadata)


def named_shards(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    records = metadata.get(index_format.SHARDS_KEY)
    names = (
        [r.get("file") for r in records if isinstance(r, dict)] if isinstance(records, list) else []
    )
    return tuple(str(name) for name in names if index_format.is_our_shard_name(name))


def _occupied(location: Location) -> errors.FailedPreconditionError:
    return errors.FailedPreconditionError(
        f"the folder holds a {location.name} that this save would not replace safely, and other "
        "tools would go on loading the old weights; remove it, or choose another folder",
        url=str(location.parent),
    )


def refuse_linked_index(index: Location) -> None:
    """A write follows the link, so the other folder's index would name shards that it lacks."""
    if index.scheme == LOCAL and os.path.islink(index.path):
        raise errors.FailedPreconditionError(
            "the index is a symbolic link, and a save would break the checkpoint that it leads "
            "to; remove the link, or choose another place",
            url=str(index),
        )


class Commit:
    """Replaces an index once, and remembers whether the new one may have reached the storage."""

    def __init__(
        self, index: Location, storage_options: Options, attempt: str, read: ReadIndex | None = None
    ) -> None:
        self._folder, self._index, self._options = index.parent, index, storage_options
        self.attempt = attempt
        self.may_have_landed = False
        self._read = partial(read_committed, index, storage_options, read)
        self._backend = runtime.backend(index.scheme, storage_options)
        self._denials: dict[str, errors.Error] = {}

    def read_current(self) -> Committed | None:
        try:
            return self._read()
        except errors.PermissionDeniedError as denial:
            self._denials[self._index.name] = denial
            if self._backend.capabilities.exclusive_create:
                try:
                    self._backend.find(self._index.path)
                except errors.PermissionDeniedError:
                    return _UNSEEN
            raise

    def run(self, document: Mapping[str, Any]) -> None:
        """Checks that a folder's new shards exist, publishes its index, and deletes the old."""
        shards = named_shards(document["metadata"])
        listing = self._listing(len(shards))
        checks = [partial(self._require_shard, name, listing) for name in shards]
        surveyed([listing], self._run, document, checks, shards)

    def run_elsewhere(
        self, document: Mapping[str, Any], check: Callable[[], None], added: Iterable[Location]
    ) -> None:
        """For an index of files in another folder. `check` may still complete the document."""
        surveyed([self._listing(0)], self._run, document, [check], (), added)

    def _listing(self, shards: int) -> Listing:
        most = 2 * shards + FEW  # The old checkpoint probably has as many.
        return Listing(self._backend, self._folder, inside=True, most=most, may_be_empty=not shards)

    def _run(
        self,
        document: Mapping[str, Any],
        checks: Sequence[Callable[[], None]],
        shards: Sequence[str],
        added: Iterable[Location] = (),
    ) -> None:
        files = [(self._backend, file) for file in (self._index, *added)]
        with keeping_manifests(files, deferred=True) as begin:
            old = self.check(checks)
            replaced = old.shards if old is not None and old.attempt != self.attempt else ()
            begin(*((self._backend, self._folder.child(name)) for name in (*shards, *replaced)))
            self.publish(index_format.encode_index(document), old, open_writable)
            failures = delete_files(self._folder, replaced, self._options)
        if failures:
            warnings.warn(
                f"the checkpoint is saved, but {len(failures)} old shard(s) remain "
                f"({failures[0]}); `tensorquay gc` removes them",
                stacklevel=2,
            )

    def check(self, checks: Sequence[Callable[[], None]]) -> Committed | None:
        """Gives the index that is there now, and runs `checks` meanwhile."""
        requests: list[Callable[[], Committed | None]] = [*checks, self.read_current]
        old = self._backend.run_all(requests)[-1]
        denials = [error for name, error in self._denials.items() if name != self._index.name]
        if denials and (old not in (None, _UNSEEN) or len(denials) < len(checks)):
            raise denials[0]  # Other files here can be seen, so this shard may well be missing.
        return old

    def publish(self, text: bytes, old: Committed | None, open_file: _OpenFile) -> None:
        """An index that could not be looked for is never replaced."""
        create = partial(open_file, exclusive=True) if old is _UNSEEN else open_file
        try:
            self._backend.context.retry(partial(self._publish, text, old, create))
        except errors.AlreadyExistsError as cause:
            raise self._denials.get(self._index.name, cause) from None

    def _publish(self, text: bytes, old: Committed | None, open_file: _OpenFile) -> None:
        was_in_doubt = self.may_have_landed
        if was_in_doubt and self._has_landed(old):
            return
        file = open_file(self._index.url, size_hint=len(text), storage_options=self._options)
        try:
            with file:
                file.append(text)
                self.may_have_landed = True
                # A blind retry could bring back an index whose shards another writer has deleted.
                with single_attempt():
                    file.close()
        except (*TRANSIENT, errors.UnknownError) as error:
            if not self.may_have_landed:
                raise
            if not self._has_landed(old):
                # A store marks its single attempt as the last. Remove the mark, so that the index
                # is sent again, only if the first request is over. One that arrived late could
                # bring back this index after a later save has deleted its shards.
                if error.payload.get("status") in _REFUSALS and error.payload.get("code"):
                    error.payload.pop("attempts", None)
                raise
            if isinstance(error, errors.UnknownError):  # It is visible, but may not be durable.
                raise
        except errors.Error:
            with suppress(errors.Error):
                self.may_have_landed = was_in_doubt or self._has_landed(old)
            raise

    def _has_landed(self, old: Committed | None) -> bool:
        now = afresh(self.read_current if old is _UNSEEN else self._read)
        if now != old and (now is None or now.attempt != self.attempt):
            raise errors.AbortedError(
                "another writer committed while the outcome of this save was unknown; "
                "the folder holds that writer's checkpoint",
                url=str(self._folder),
            )
        return now != old

    def _require_shard(self, name: str, listing: Listing) -> None:
        """An index that names a missing shard would replace a good checkpoint with a broken one."""
        try:
            with suppress(errors.UnimplementedError):
                if not listing.shows(shard := self._folder.child(name)):
                    afresh(unprobed, self._backend.stat, shard.path)  # A listing may lag behind.
        except errors.PermissionDeniedError as denial:
            self._denials[name] = denial
        except errors.NotFoundError as cause:
            raise errors.AbortedError(
                f"the shard {name} is missing, so the save was not committed. If `tensorquay gc` "
                "deleted it, give that a longer --older-than; with several ranks, all must write "
                "to the same shared storage",
                url=str(self._folder),
            ) from cause


def delete_files(
    folder: Location, names: Iterable[str], storage_options: Options
) -> list[errors.Error]:
    """Gives an error for each file that remains. It runs even if the caller was cancelled."""
    backend = runtime.backend(folder.scheme, storage_options)
    failures: list[errors.Error] = []

    def delete(file: Location) -> None:
        if failures:  # Stop at the first, or every shard would wait through the same outage.
            failures.append(failures[0])
            return
        try:
            unprobed(backend.call, "delete_file", file.path)
        except errors.NotFoundError:
            pass
        except errors.Error as error:
            failures.append(error)
        runtime.forget(backend, file.path)

    deletions = [partial(delete, folder.child(name)) for name in names]
    run_cleanup(lambda: runtime.workers.run_all(deletions))
    return failures
