"""Tells a reader whether the files that it has opened in a folder are of one version."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._core.survey import unprobed
from tensorquay.filesystems._files.internal import InternalFile
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.contents import UNLISTABLE, mismatch
from tensorquay.filesystems._folders.file_checksum import FileChecksum
from tensorquay.filesystems._folders.manifest import Manifest, stamp_of
from tensorquay.filesystems._folders.transfer import Endpoint, version_of
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._tables import FileStat

Listing = Mapping[str, FileStat | None]

_MOST_BYTES_OF_A_COPY = 64 << 20


class FolderCheck:
    """Make it before opening files, with the folder's listing if there is one, and then `finish`.

    It makes no request if the listing shows no manifest, and the versions that were then opened.
    """

    def __init__(self, folder: Endpoint, listing: Listing | None = None) -> None:
        self._folder, self._listing = folder, listing
        self._first = self._read(listing) if listing and manifest.NAME in listing else None

    def require_finished(self) -> None:
        """After a failure: an unfinished sync explains it better than a missing file does."""
        with suppress(errors.DataLossError, errors.InvalidArgumentError, *UNLISTABLE):
            if (found := unprobed(manifest.read_if_allowed, self._folder)) and found.is_unfinished:
                raise manifest.unfinished(self._folder[1], found)

    def finish(self, files: Sequence[InternalFile], *, is_sealed: bool, verify: bool) -> None:
        """Raises FailedPreconditionError during a sync, AbortedError if one has overtaken the
        reader, and DataLossError for a file that differs from the manifest.

        Files that are `is_sealed` check each other and cannot be a mix, so they only get a warning.
        """
        listing, found = self._listing, self._first
        start = len(self._folder[1].child("_").split_tail()[0]) - 1
        opened = {_name(file, start): file for file in files}
        if found is None and (is_sealed or (listing and not self._has_moved(listing, opened))):
            return
        if found is None:
            found = self._read(listing := self._list())
        elif len(opened) > 1 and not is_sealed:
            found = self._read(listing)
            if found is None or self._first is None or found.attempt != self._first.attempt:
                raise self._overtaken()
        if found is not None:
            self._compare(found, opened, is_sealed, verify)
        elif listing:  # A sync into a folder above may have come and gone.
            self._require_current(
                [it for name, it in opened.items() if _differs(listing, name, it)]
            )

    def _has_moved(self, listing: Listing, opened: Mapping[str, InternalFile]) -> bool:
        if len(opened) < 2 or manifest.NAME in listing:
            return False
        if self._folder[0].capabilities.local:  # Its listing is not one step, and a look is free.
            self.require_finished()
        return any(_differs(listing, name, file) for name, file in opened.items())

    def _compare(
        self,
        found: Manifest,
        opened: Mapping[str, InternalFile],
        is_sealed: bool,
        verify: bool,
    ) -> None:
        entries = {name: found.files.get(name) for name in opened}
        doubted = [n for n, it in entries.items() if not (it and it.vouches_for(opened[n].stat))]
        if not doubted:
            return
        # In a copy of the folder every version is new, and each open would read all of it.
        is_large_copy = (
            len(doubted) == len(opened)
            and sum(file.size for file in opened.values()) > _MOST_BYTES_OF_A_COPY
            and found.place != manifest.place_of(self._folder)
        )
        if not is_sealed:
            self._require_current([opened[name] for name in doubted])
        for name in doubted if verify else ():
            entry, file = entries[name], opened[name]
            if entry is None:
                problem = None if is_sealed else f"is not listed in {manifest.NAME}"
            elif not (problem := mismatch(entry, file.stat)):
                if not (is_sealed or is_large_copy):
                    FileChecksum(file, entry.checksum).read()
            elif not is_sealed:
                raise manifest.stale(file.location, problem)
            if problem:
                advice = "another tool has changed the folder, and the manifest is stale"
                warnings.warn(f"{file.location} {problem}: {advice}", stacklevel=2)
                return
        if verify and is_large_copy and not is_sealed and len(opened) > 1:
            warnings.warn(
                f"{self._folder[1]} is a copy of a mirror, so only sizes were compared with its "
                f"{manifest.NAME}, and a copy that stopped half way would go unnoticed. Check it "
                "with `tensorquay verify`. To end this warning, sync into it or delete that file",
                stacklevel=2,
            )

    def _list(self) -> Listing | None:
        backend, location = self._folder
        with suppress(*UNLISTABLE, errors.NotFoundError, errors.FailedPreconditionError):
            return dict(backend.get_children(location.path))
        return None

    def _read(self, listing: Listing | None) -> Manifest | None:
        found = None
        if not listing:
            found = manifest.read_if_allowed(self._folder)
        elif manifest.NAME in listing:
            try:
                if (found := manifest.read(self._folder)) is None:
                    raise self._overtaken()  # It was the mark of a sync that has just finished.
            except errors.PermissionDeniedError:
                warnings.warn(
                    f"{self._folder[1]} has a {manifest.NAME} that may not be read, so a sync "
                    "that is unfinished would go unnoticed",
                    stacklevel=2,
                )
        if found is not None and found.is_unfinished:
            raise manifest.unfinished(self._folder[1], found)
        return found

    def _require_current(self, files: Sequence[InternalFile]) -> None:
        def require(file: InternalFile) -> None:
            with suppress(errors.NotFoundError):
                if stamp_of(version_of((file.backend, file.location))) == stamp_of(file.stat):
                    return
            runtime.forget(file.backend, file.location.path)
            raise self._overtaken()

        self._folder[0].run_all([partial(require, file) for file in files])

    def _overtaken(self) -> errors.AbortedError:
        return errors.AbortedError(
            "the folder changed while it was being opened; open it again", url=str(self._folder[1])
        )


def _name(file: InternalFile, start: int) -> str:
    """The path from the folder, whose own path takes `start` characters."""
    location, parts = file.location, []
    while len(location.split_tail()[0]) > start and location.name:
        parts.append(location.name)
        location = location.parent
    return "/".join(reversed(parts))


def _differs(listing: Listing, name: str, file: InternalFile) -> bool:
    listed = listing.get(name)
    return listed is None or (listed.size, stamp_of(listed)) != (file.size, stamp_of(file.stat))
