"""Reads what `torch.save` writes: a zip archive, or a legacy file of pickles and storages."""

import io
import json
from contextlib import suppress
from typing import Any, NamedTuple

from tensorquay.plugin_api._errors import Error, InvalidArgumentError, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import Cursor, corrupt, listed, require_nothing_inserted
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch.fields import FieldsBuilder
from tensorquay.tensor_io._formats.torch.pickle import Unpickler
from tensorquay.tensor_io._formats.torch.state import StateBuilder
from tensorquay.tensor_io._formats.torch.tensors import Reference, Storage, reference, storage_key
from tensorquay.tensor_io._formats.writing import decode_metadata
from tensorquay.tensor_io._formats.zip import Archive, Member
from tensorquay.tensor_io._model.index import CheckpointIndex
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TENSOR_COUNT

METADATA_MEMBER = "tensorquay.metadata.json"
NAMES_KEY = "tensorquay.names"
PICKLE_CRC_KEY = "tensorquay.pickle_crc32"
_PICKLE = "data.pkl"
_LEGACY_VERSION = 1001
_COUNT_BYTES = 8


def _references(unpickler: Unpickler, location: Location) -> dict[str, Reference]:
    """The first reference to each storage, which is the one that PyTorch sizes it by."""
    references: dict[str, Reference] = {}
    for persistent in unpickler.persistents:
        with suppress(Error):  # Each tensor that has such a reference reports it.
            if found := reference(persistent, location):
                references.setdefault(found.key, found)
    TENSOR_COUNT.check(len(references), location)
    return references


def _crc(member: Member) -> int | None:
    """PyTorch writes 0 when it is told not to compute checksums."""
    return member.crc if member.crc or not member.size else None


def _pickle_path(archive: Archive) -> str | None:
    """PyTorch puts all in one folder. Zipping a file again may add folders, or drop that one."""
    paths = [name for name in archive.members if name.rpartition("/")[2] == _PICKLE]
    if usual := [path for path in paths if path.count("/") == 1]:
        if len(usual) > 1:
            raise InvalidArgumentError(
                f"this archive holds several checkpoints, {listed(usual)}: zip each folder alone",
                url=str(archive.location),
            )
        return usual[0]
    is_moved = len(paths) == 1 and paths[0].removesuffix(_PICKLE) + "version" in archive.members
    return paths[0] if is_moved else None


class Pickled(NamedTuple):
    """An archive's pickle and storages, before a state is built from them."""

    root: Any
    storages: dict[str, Storage | Error]
    builder: StateBuilder
    slips: list[str]
    is_verified: bool

    def build(self, root: Any) -> CheckpointIndex:
        """`root` is this pickle's own, or is made of its nodes."""
        return self.builder.build(root, self.slips, is_verified=self.is_verified)


def probe_archive(archive: Archive) -> CheckpointIndex | None:
    if (pickled := unpickle_archive(archive)) is None:
        return None
    if (metadata := _our_metadata(archive)) is None:
        return pickled.build(pickled.root)
    # Our tree has the exact types, so it takes the place of the pickle's, placeholders and all.
    index = pickled.builder.build(pickled.root, pickled.slips, is_quiet=True)
    index.metadata = metadata
    if NAMES_KEY in metadata:
        try:
            names = json.loads(metadata[NAMES_KEY])
            index.entries = dict(zip(names, index.entries.values(), strict=True))
        except (ValueError, TypeError, RecursionError) as error:
            raise corrupt(archive.location, "the stored names do not fit the tensors") from error
    return index


def _our_metadata(archive: Archive) -> dict[str, str] | None:
    """None in another tool's file, and in one of ours whose pickle another tool has changed."""
    path = _pickle_path(archive) or ""
    if (member := archive.members.get(path.removesuffix(_PICKLE) + METADATA_MEMBER)) is None:
        return None
    text = archive.read_header(member, archive.source.verify)
    metadata = decode_metadata(text, archive.location)
    return metadata if metadata.get(PICKLE_CRC_KEY) == f"{archive.members[path].crc:08x}" else None


def unpickle_archive(archive: Archive) -> Pickled | None:
    if (path := _pickle_path(archive)) is None:
        return None
    source, location, folder = archive.source, archive.location, path.removesuffix(_PICKLE)
    for earlier in archive.replaced:  # Unlike NumPy, PyTorch does not always take the last.
        last = archive.members[earlier.name]
        if _crc(last) is None or (earlier.crc, earlier.size) != (last.crc, last.size):
            last.problem = corrupt(location, f"several members are named {listed([last.name])}")

    def read(member: Member) -> bytes:
        return archive.read_header(member, source.verify and _crc(member) is not None)

    pickled = read(archive.members[path])
    order_member = archive.members.get(folder + "byteorder")
    order = read(order_member).strip() if order_member else b"little"
    if order not in (b"little", b"big"):
        raise corrupt(location, "the byte order is neither little nor big")
    stored_size = archive.members[path].stored_size
    unpickler = Unpickler(io.BytesIO(pickled), location, len(pickled), stored_size)
    root = unpickler.load()

    references = _references(unpickler, location)
    members = {key: archive.members.get(f"{folder}data/{key}") for key in references}
    archive.locate([member for member in members.values() if member])
    storages: dict[str, Storage | Error] = {}
    padded = []
    for key, member in members.items():
        if member is None or member.size < references[key].nbytes:
            problem = f"storage {listed([key])} is missing or of the wrong size"
            storages[key] = corrupt(location, problem)
            continue
        if member.size > references[key].nbytes and member.problem is None:
            padded.append(key)
        packed = member if member.compressed else None
        storage = Storage(member.offset, member.size, _crc(member), order == b"big", packed)
        storages[key] = member.problem or storage
    slips = list(archive.slips)
    if padded:
        slips.append(f"these storages have spare bytes at their end: {listed(padded)}")
    has_crc = _crc(archive.members[path]) is not None
    # Compression must not buy a much larger tree, but a long list of flags packs very well.
    size = min(len(pickled), (1 << 20) + 8 * stored_size)
    builder = FieldsBuilder(storages, location, size, archive.size, pickle_has_crc=has_crc)
    return Pickled(root, storages, builder, slips, has_crc and source.verify)


def parse_legacy(source: Source, location: Location) -> CheckpointIndex:
    """The file has five pickles, then each little-endian storage after its count of elements."""
    cursor = Cursor(source.stream(location), location)
    most = min(cursor.size, INDEX_BYTES.most)
    unpickler = Unpickler(cursor, location, most, most)
    _magic, version = unpickler.load(), unpickler.load()
    if version != _LEGACY_VERSION:
        raise UnimplementedError(
            "this is an unknown version of PyTorch's legacy format: load it with torch.load",
            url=str(location),
        )
    _system, root, keys = unpickler.load(), unpickler.load(), unpickler.load()
    references = _references(unpickler, location)
    named = set(map(storage_key, unpickler.persistents)) - {None}
    if (
        type(keys) is not list
        or not all(type(key) is str for key in keys)
        or len(keys) != len(named)
        or set(keys) != named
    ):
        raise corrupt(location, "the list of storages does not match the tensors")

    placed: dict[str, Storage] = {}
    end = cursor.position
    for key in keys:
        if key not in references:
            break  # Its size is unknown, and so is the place of each storage after it.
        placed[key] = Storage(end + _COUNT_BYTES, references[key].nbytes)
        end += _COUNT_BYTES + references[key].nbytes
        if end > cursor.size:
            raise corrupt(location, f"storage {listed([key])} runs past the end of the file")
    ranges = [(storage.offset - _COUNT_BYTES, _COUNT_BYTES) for storage in placed.values()]
    for key, count in zip(placed, source.read_scattered(location, ranges), strict=True):
        # With no checksum to say which bytes have moved, every storage is in doubt.
        if int.from_bytes(count, "little") != references[key].length:
            raise corrupt(location, f"storage {listed([key])} is not of the size that it should be")
    lost = UnimplementedError(
        "its storage follows one of an unknown kind: load it with torch.load", url=str(location)
    )
    storages = {key: placed.get(key, lost) for key in references}
    builder = FieldsBuilder(storages, location, cursor.position, cursor.size, pickle_has_crc=False)
    slips = []
    if len(placed) == len(keys) and end < cursor.size:
        require_nothing_inserted(source, location, end)
        slips.append(f"left out the last {cursor.size - end:,} bytes, which may be further saves")
    return builder.build(root, slips)
