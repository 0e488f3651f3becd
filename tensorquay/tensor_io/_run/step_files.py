"""The files of a folder step in the storage: finding, checking and discarding them.

The manifest is marked unfinished before the first file changes, and is completed or deleted last.
So an index among the files never makes a part of them look like a step.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from tensorquay.filesystems._core.temporary import is_temporary_name
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.contents import UNLISTABLE, inside, mismatch, stat_each
from tensorquay.filesystems._folders.listing import change, list_tree
from tensorquay.filesystems._folders.manifest import Manifest, folders_above
from tensorquay.filesystems._folders.transfer import Endpoint
from tensorquay.filesystems._folders.trees import in_sending_order
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._tables import FileStat


def read_manifest(folder: Endpoint) -> tuple[Manifest, FileStat] | None:
    """A folder without one, as most are, costs one request."""
    backend = folder[0]
    try:
        if backend.supports("path_exists") and not manifest.exists(folder):
            return None
    except errors.PermissionDeniedError:  # Without the right to list, S3 denies a missing key.
        return None
    return manifest.read_with_stat(folder)


def list_files(folder: Endpoint, expected: Iterable[str] | None = None) -> dict[str, FileStat]:
    """Where a listing is denied, it asks for each of the `expected` files."""
    try:
        return {name: stat for name, stat in list_tree(*folder) if not stat.is_directory}
    except errors.NotFoundError:
        return {}
    except UNLISTABLE:
        if expected is None:
            raise
        return stat_each(folder, expected)


def owned_by(found: Manifest) -> set[str]:
    """The files that belong to a manifest's step, whether or not they are there."""
    return {*found.files, *found.withdrawn, *(found.pending or ())}


class ListedFiles:
    """The files that a complete manifest lists."""

    def __init__(self, folder: Endpoint, found: Manifest) -> None:
        self._folder, self._manifest = folder, found
        self.names = tuple(found.files)
        self.nbytes = sum(entry.size for entry in found.files.values())

    def are_whole(self) -> bool:
        return self._damage() is None

    def require_whole(self) -> None:
        """Raises DataLossError unless each is there and has the right size."""
        if damage := self._damage():
            raise damage

    def _damage(self) -> errors.DataLossError | None:
        folder = self._folder[1]
        if withdrawn := self._manifest.withdrawn:
            return manifest.withdrawn_from_step(folder.child(min(withdrawn)))
        if not self.names:
            return errors.DataLossError("every file of the step has been removed", url=str(folder))
        present = list_files(self._folder, self.names)
        for name, entry in self._manifest.files.items():
            if problem := mismatch(entry, present.get(name)):
                return errors.DataLossError(f"the file {problem}", url=str(folder.child(name)))
        return None


def mark(folder: Endpoint, names: Iterable[str], *, deleting: bool = False) -> Manifest:
    """From now on the folder holds no step, and `gc` may delete these files."""
    backend, location = folder
    if backend.capabilities.real_directories and backend.supports("recursively_create_dir"):
        backend.call("recursively_create_dir", location.path)
    marked = Manifest(pending=frozenset(names), step={"deleting": True} if deleting else {})
    manifest.write(folder, marked)
    return marked


def make_folders(folder: Endpoint, names: Iterable[str]) -> None:
    """Creates the folders that these files need."""
    backend = folder[0]
    if backend.capabilities.real_directories and backend.supports("recursively_create_dir"):
        for prefix in sorted({folders_above(name)[-1] for name in names}):
            backend.call("recursively_create_dir", inside(folder, prefix)[1].path)


def leftovers(present: Iterable[str], owned: Collection[str]) -> list[str]:
    """The step's own files and the writers' temporary ones. Others are the user's, and stay."""
    return [n for n in present if n in owned or is_temporary_name(n.rpartition("/")[2])]


def delete_files(folder: Endpoint, names: Collection[str], emptied: Iterable[str] = ()) -> None:
    """Deletes indexes first, and then the folders that these or the `emptied` files were in."""

    def delete(name: str) -> None:
        with suppress(errors.NotFoundError):
            change("delete_file", *inside(folder, name))

    for rank in reversed(in_sending_order(names, folder[1].child)):
        folder[0].run_all([partial(delete, name) for name in rank])
    prefixes = {prefix for name in (*names, *emptied) for prefix in folders_above(name)[1:]}
    for prefix in sorted(prefixes, reverse=True):
        delete_if_empty(inside(folder, prefix))


def delete_if_empty(folder: Endpoint) -> None:
    with suppress(errors.NotFoundError, errors.FailedPreconditionError, *UNLISTABLE):
        change("delete_dir", *folder)


def discard(folder: Endpoint, owned: Collection[str]) -> None:
    """Deletes a folder step that is marked unfinished."""
    delete_files(folder, leftovers(list_files(folder, owned), owned), owned)
    delete_files(folder, [manifest.NAME])
    delete_if_empty(folder)
