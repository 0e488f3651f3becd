"""Finds the checkpoint that a URL means, and tells its format by content."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product

from tensorquay._imports import import_part
from tensorquay._text import decode_text
from tensorquay.filesystems._core.catalog import STORES
from tensorquay.filesystems._core.outage import has_recalled
from tensorquay.filesystems._core.survey import Listing, around
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import registry, unread
from tensorquay.tensor_io._formats.folder import sharded
from tensorquay.tensor_io._formats.folder.index import (
    INDEX_NAME,
    PIECES_INDEX_NAME,
    SINGLE_FILE_NAME,
    is_our_shard_name,
    read_index,
)
from tensorquay.tensor_io._formats.folder.mix_guard import MixGuard
from tensorquay.tensor_io._formats.outage import open_through_outage
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.safetensors import reader as safetensors
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import oddities
from tensorquay.tensor_io._model.annotations import apply_annotations
from tensorquay.tensor_io._model.index import CheckpointIndex

_HEAD_BYTES = 512
_TAIL_BYTES = 4096
_ZIP_END = b"PK\x05\x06"
_ZIP_STARTS = (b"PK\x03\x04", _ZIP_END)
_MARKUP = re.compile(r"<(!doctype|!--|\?xml|html|head|body|title|h1|error)", re.IGNORECASE)
_LFS_POINTER = "version https://git-lfs"
# What transformers and diffusers add to a name for a variant such as fp16, or for a lone shard.
_DECORATION = re.compile(
    r"(?<=\.index)\.[^.]+(?=\.json\Z)|(?<=_model)\.[^.-]+(?=\.[^.]+\Z)|-0*1-of-0*1(?=\.)"
    r"|(?:(?<=\.safetensors)|(?<=\.bin))\.[^.]+(?=\.index\.json\Z)"
)
_ABSENT = (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError)


def open_index(source: Source, location: Location) -> CheckpointIndex:
    with oddities.collecting() as found:
        index = open_through_outage(source, location, partial(_find_unmixed, source, location))
    apply_annotations(index, location, verify=source.verify)
    if found.doubts_index:
        source.distrust_index()
    if found.slips:
        warnings.warn(found.warning(), stacklevel=3)
    return index


def _find_unmixed(source: Source, location: Location) -> CheckpointIndex:
    """In an outage no manifest can be read, and only files that once passed here are opened."""
    guard = MixGuard(source, location)
    listings = around(source.backend(location), location, doubts=_doubts_listing)
    with guard.explaining_failure():
        index = _find(source, location, guard, listings)
    source.survey = [it for it in source.survey if it not in listings]  # They would grow old.
    if not has_recalled():
        guard.finish(index)
    return index


def _doubts_listing(name: str, is_listed: bool) -> bool:
    """Some stores' listings lag. They would hide a new save, or name a version in our cache."""
    if is_listed:
        return not is_our_shard_name(name)  # No save writes such a name twice.
    return name in (INDEX_NAME, PIECES_INDEX_NAME, SINGLE_FILE_NAME)


def _find(
    source: Source, location: Location, guard: MixGuard, listings: list[Listing]
) -> CheckpointIndex:
    backend = source.backend(location)  # If the plugin cannot start, fail here.
    denials: list[errors.Error] = []
    suffixes = tuple(suffix for format in registry.FORMATS for suffix in format.suffixes)
    means_a_file = location.name.lower().endswith(suffixes)
    source.survey = [] if means_a_file or location.name.endswith(".json") else [*listings]
    try:
        head = source.read_start(location, _HEAD_BYTES)
        if location.scheme in ("http", "https") and _is_web_page(head):
            raise _web_page(location)  # It may be a folder's listing, so the search goes on.
    except (*_ABSENT, errors.DataLossError) as error:
        not_a_file = error
    else:
        # On an object store, an empty object may stand for the folder of its name.
        may_be_marker = not head and backend.registration.protocol in STORES
        index = _find_in_folder(source, location, guard, denials) if may_be_marker else None
        return index or _parse(source, location, head)
    source.survey = [*listings]
    try:
        if "*" in location.name and (index := _find_by_pattern(source, location)):
            return index
        if index := _find_in_folder(source, location, guard, denials):
            return index
        # A script takes NotFoundError for "start from scratch", so a denial must not become one.
        is_denied = isinstance(not_a_file, errors.PermissionDeniedError)
        raise denials[0] if denials and not (means_a_file or is_denied) else not_a_file
    finally:
        del not_a_file, denials[:]  # A cycle through this frame would keep the tensors alive.


def _find_in_folder(
    source: Source, folder: Location, guard: MixGuard, denials: list[errors.Error]
) -> CheckpointIndex | None:
    """Goes on after a denial, as a policy may allow reads but no listing, and adds to `denials`."""
    names: list[str] = []
    with _noting(denials):
        names = source.names(folder) if has_recalled() else guard.names()
    for name in (name for format in registry.FORMATS for name in format.weights_names):
        if name in names:
            return _parse(source, folder.child(name))
        if not names:
            head = None
            with suppress(*_ABSENT), _noting(denials):
                head = source.read_start(folder.child(name), _HEAD_BYTES)
            if head is not None and not _is_web_page(head):
                return _parse(source, folder.child(name), head)
    probes = [format.probe_path for format in registry.FORMATS]
    if not source.was_listed_empty(folder):
        probes += [format.probe_folder for format in registry.FORMATS]
    for probe in filter(None, probes):
        with _noting(denials):
            if index := probe(source, folder):
                return index
    unread.refuse_marked(folder, names)
    if not names:
        stat = None
        with _noting(denials):
            stat = source.stat(folder)
        if denials or stat is None or not stat.is_directory:
            return None
    try:
        if candidate := _only_candidate(folder, names):
            return _parse(source, folder.child(candidate))
        if index := _probe_names(source, folder, names, "*"):
            return index
        raise _no_checkpoint(folder, names)
    except errors.NotFoundError as absence:
        if not denials:
            raise
        denials[0].add_note(f"As far as can be seen, {absence.args[0]}")
        raise denials[0] from None


def _find_by_pattern(source: Source, pattern: Location) -> CheckpointIndex | None:
    """A name with a `*` chooses one of the sets of files in a folder."""
    names = list(source.listing_if_allowed(pattern.parent))
    return _probe_names(source, pattern.parent, names, pattern.name)


def _probe_names(
    source: Source, folder: Location, names: list[str], pattern: str
) -> CheckpointIndex | None:
    for format in registry.FORMATS:
        if format.probe_names and (index := format.probe_names(source, folder, names, pattern)):
            return index
    return None


@contextmanager
def _noting(denials: list[errors.Error]) -> Iterator[None]:
    try:
        yield
    except errors.PermissionDeniedError as denial:
        denials.append(denial)


def _only_candidate(folder: Location, names: list[str]) -> str | None:
    """A folder may hold one checkpoint under a name of its own, as an adapter's does."""
    undecorated = [_DECORATION.sub("", name) for name in names]
    # A variant of the usual weights, such as fp16, goes before the file of a folder's own format.
    groups = (
        [it for f in registry.FORMATS if bool(f.probe_folder) is late for it in f.weights_patterns]
        for late in (False, True)
    )
    for spellings, pattern in (it for g in groups for it in product((names, undecorated), g)):
        pairs = zip(names, spellings, strict=True)
        candidates = [name for name, spelt in pairs if re.fullmatch(pattern, spelt, re.DOTALL)]
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise errors.InvalidArgumentError(
                f"the folder holds several checkpoints; name one of {candidates!r:.300}",
                url=str(folder),
            )
    return None


def _no_checkpoint(folder: Location, names: list[str]) -> errors.Error:
    problem = f"the folder holds no checkpoint: it has no {SINGLE_FILE_NAME} and no index"
    if any(re.fullmatch(r"step-\d+", name) for name in names):
        problem += ". It looks like a run: name one of its steps, or use CheckpointManager"
    # Other files are only suggested, since one may be an optimizer's state beside missing weights.
    suffixes = tuple(suffix for format in registry.FORMATS for suffix in format.suggested_suffixes)
    if others := sorted(name for name in names if name.endswith(suffixes)):
        problem += f". To read one of its files, name it: {listed(others)}"
    return errors.NotFoundError(problem, url=str(folder))


def _parse(
    source: Source, location: Location, head: bytes | None = None, *, may_be_index: bool = True
) -> CheckpointIndex:
    for format in registry.FORMATS:
        for ending, advice in format.part_advice.items():
            if location.name.endswith(ending):
                raise errors.InvalidArgumentError(
                    f"this file is only one part of a {format.name} checkpoint: {advice}",
                    url=str(location),
                )
    if head is None:
        head = source.read_start(location, _HEAD_BYTES)
    for format in registry.FORMATS:
        if format.parse and re.match(format.signature, head, re.DOTALL):
            return format.parse(source, location)
    if head.startswith(_ZIP_STARTS):
        return _parse_archive(source, location)
    text = decode_text(head, "replace").lstrip()
    if text.startswith("{") and may_be_index:
        return _parse_index(source, location)
    if text.startswith(_LFS_POINTER):
        raise errors.DataLossError(
            "this is a Git LFS pointer, not the weights; run `git lfs pull` to fetch them",
            url=str(location),
        )
    if _is_web_page(head):
        raise _web_page(location)
    for format in registry.FORMATS:
        if format.probe_file and (index := format.probe_file(source, location, head)):
            return index
    unread.refuse_file(location, head)
    # A damaged index or safetensors file still goes to its parser, which says what is wrong.
    if head and may_be_index and location.name.endswith(".json"):
        return _parse_index(source, location)
    if head[8:10] == b'{"':
        return safetensors.parse(source, location)
    size = source.file(location).size
    if _ZIP_END in source.read(location, max(0, size - _TAIL_BYTES), min(size, _TAIL_BYTES)):
        return _parse_archive(source, location)  # Its start is damaged, or follows other bytes.
    problem = "is in no format that tensorquay knows, or is corrupt or truncated"
    raise errors.DataLossError(f"the file {problem if head else 'is empty'}", url=str(location))


def _parse_archive(source: Source, location: Location) -> CheckpointIndex:
    archive = import_part("tensorquay.tensor_io._formats.zip").Archive(source, location)
    for format in registry.FORMATS:
        if format.probe_archive and (index := format.probe_archive(archive)):
            return index
    unread.refuse_marked(location, {member.rpartition("/")[2] for member in archive.members})
    raise errors.InvalidArgumentError(
        f"this zip archive is neither a PyTorch checkpoint nor an .npz file: {unread.UNPACK}",
        url=str(location),
    )


def _parse_index(source: Source, location: Location) -> CheckpointIndex:
    document = read_index(source, location, lenient=True)
    for format in registry.FORMATS:
        if format.probe_index and (index := format.probe_index(source, location, document)):
            return index
    return sharded.parse(source, location, document, partial(_parse, may_be_index=False))


def _is_web_page(head: bytes) -> bool:
    return _MARKUP.match(decode_text(head, "replace").lstrip()) is not None


def _web_page(location: Location) -> errors.Error:
    return errors.DataLossError(
        "this is an HTML or XML page, not the weights: probably a server's error or login page. "
        "Check the URL and your access, and download the file again",
        url=str(location),
    )
