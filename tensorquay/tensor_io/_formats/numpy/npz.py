"""Reads and writes NumPy's `.npz` archives."""

import zipfile
import zlib
from functools import partial

from tensorquay.plugin_api._errors import DataLossError, Error
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import writing
from tensorquay.tensor_io._formats import zip as _zip
from tensorquay.tensor_io._formats.numpy import npy
from tensorquay.tensor_io._formats.parsing import (
    corrupt,
    listed,
    require_one_readable,
    unreadable,
    warn,
)
from tensorquay.tensor_io._formats.zip_writer import PADDING_FIELD, writing_zip
from tensorquay.tensor_io._model.checksums import CRC32
from tensorquay.tensor_io._model.index import Array, CheckpointIndex, Entry, Piece
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TENSOR_COUNT, Limit
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, WriteJob

_SUFFIX = ".npy"
# np.load does not list the archive's comment, so metadata goes there when it fits.
_COMMENT_TAG = b"tensorquay.metadata "
_METADATA_MEMBER = "tensorquay.metadata.json"
_PEEKS = (256, 4096, 2 * npy.HEADER_BYTES.most)


def _is_ignored(name: str) -> bool:
    """We skip folders, and the resource forks that macOS adds when it makes an archive."""
    return name.endswith("/") or name.startswith("__MACOSX/")


def probe_archive(archive: _zip.Archive) -> CheckpointIndex | None:
    location, contents = archive.location, archive.members.keys() - {_METADATA_MEMBER}
    if contents and not any(name.endswith(_SUFFIX) for name in contents):
        return None
    members = [
        member
        for name, member in archive.members.items()
        if not _is_ignored(name) and name != _METADATA_MEMBER
    ]
    TENSOR_COUNT.check(len(members), location)
    if _zip.INCOMPLETE_COMMENT in archive.slips and (not members or any(map(_is_ours, members))):
        raise corrupt(location, _zip.INCOMPLETE_COMMENT)  # It held our metadata.
    # A damaged name may equal another. Its member's own header then disagrees.
    archive.locate(archive.replaced)
    for member in archive.replaced:
        if isinstance(member.problem, DataLossError):
            raise member.problem
    starts = _read_starts(archive, members)
    entries: dict[str, Entry] = {}
    others: list[str] = []
    padded: list[str] = []
    for member in members:
        name = member.name.removesuffix(_SUFFIX)
        # Like np.load, we take an array whose name lacks the suffix.
        is_array = starts.get(member, b"").startswith(npy.MAGIC)
        is_other = name == member.name and (not is_array or name + _SUFFIX in archive.members)
        # Damage to an array's name must not make it pass for something else.
        if is_other and not isinstance(member.problem, DataLossError):
            others.append(name)
            continue
        try:
            if member.problem is not None:
                raise member.problem
            entries[name] = _entry(location, member, starts[member], padded)
        except Error as problem:
            if _is_ours(member):
                raise
            entries[name] = unreadable(name, problem)
    require_one_readable(entries)
    notes = list(archive.slips)
    if padded:
        notes.append(f"left out spare bytes after {listed(padded)}")
    if others:
        notes.append(f"left out members that are not arrays: {listed(others)}")
    if notes:
        warn(location, "; ".join(notes))
    return CheckpointIndex("npz", entries, _metadata(archive))


def _is_ours(member: _zip.Member) -> bool:
    """Only our writer adds the padding field, which a zip64 field may precede."""
    extra = member.extra
    if extra.startswith(b"\x01\x00"):
        extra = extra[4 + int.from_bytes(extra[2:4], "little") :]
    return extra.startswith(PADDING_FIELD.to_bytes(2, "little"))


def _read_starts(archive: _zip.Archive, members: list[_zip.Member]) -> dict[_zip.Member, bytes]:
    """Each sound member's .npy header. Nearly all come with the first and smallest fetch."""
    location, total = archive.location, 0
    # Parsing a header costs far more for each byte than inflating it does.
    inflated = Limit("inflated size of the .npy headers", (2 << 20) + 8 * archive.size)
    starts: dict[_zip.Member, bytes] = {}
    for peek in _PEEKS:
        for member, stored in archive.locate(members, peek).items():
            size = npy.PREAMBLE_BYTES
            try:
                start = _zip.unpack_start(location, member, stored, size)
                is_array = member.name.endswith(_SUFFIX) or start.startswith(npy.MAGIC)
                if len(start) >= size and is_array:
                    size = max(size, npy.header_size(start, member.name, location))
                    start = _zip.unpack_start(location, member, stored, size)
            except Error as problem:
                member.problem = problem
                continue
            if len(start) >= size or len(stored) == member.stored_size or peek == _PEEKS[-1]:
                starts[member], total = start[:size], total + size
                INDEX_BYTES.check(total, location)
                inflated.check(total, location)
        if not (members := [it for it in members if it not in starts and it.problem is None]):
            break
    return starts


def _entry(location: Location, member: _zip.Member, start: bytes, padded: list[str]) -> Entry:
    """Adds the array's name to `padded` if bytes follow its elements."""
    name = member.name.removesuffix(_SUFFIX)
    header = npy.parse_header(start, member.size, name, location)
    if is_padded := header.size + header.data_size != member.size:
        # An empty array is never read, so its CRC would not show that its shape is damaged.
        if _is_ours(member) or not header.data_size:
            raise corrupt(location, f"{listed([name])} has more bytes than its shape needs")
        padded.append(name)
    if member.compressed or is_padded or not header.is_plain:
        decode = partial(_decode, location, member, header)
        return header.entry(name, Piece(location, member.offset, member.stored_size, decode=decode))
    piece = header.piece(location, member.offset)
    # A CRC is linear, so combining the header's with the member's a second time takes it out.
    # That leaves the CRC of the elements, which can then be read straight into their array.
    crcs = [(zlib.crc32(start), len(start)), (member.crc, piece.nbytes)]
    piece.checksum, piece.digests = CRC32, CRC32.combine(crcs)
    if not piece.nbytes and any(piece.digests):
        raise corrupt(location, f"{listed([name])} fails its CRC32 checksum")
    return header.entry(name, piece)


def _decode(
    location: Location, member: _zip.Member, header: npy.Header, stored: memoryview, verify: bool
) -> Array:
    return header.array(_zip.unpack(location, member, stored, verify)[header.size :])


def _comment(text: bytes) -> bytes:
    return b"%s%08x %s" % (_COMMENT_TAG, zlib.crc32(text), text)


def _metadata(archive: _zip.Archive) -> dict[str, str]:
    text, tag_size = archive.comment[len(_comment(b"")) :], len(_COMMENT_TAG)
    if member := archive.members.get(_METADATA_MEMBER):
        text = archive.read_header(member, archive.source.verify)
    # The checksum tells that a comment is ours even if its tag is damaged.
    elif archive.comment.startswith(_COMMENT_TAG) or (
        archive.comment[tag_size:] == _comment(text)[tag_size:]
    ):
        if archive.source.verify and archive.comment != _comment(text):
            raise corrupt(archive.location, "the metadata fails its CRC32 checksum")
    else:
        return {}
    return writing.decode_metadata(text, archive.location)


def _name_fits(tensor: OutgoingTensor) -> bool:
    name = tensor.name + _SUFFIX
    return len(name.encode()) <= 0xFFFF and not _is_ignored(name)


def write(job: WriteJob) -> None:
    writing.check_names(job, "an .npz file")
    writing.refuse_unless(job, _name_fits, "an .npz file", "name")
    headers = [npy.encode_header(tensor, job.location) for tensor in job.tensors]
    INDEX_BYTES.check(sum(map(len, headers)), job.location)
    INDEX_BYTES.check(sum(len(tensor.name.encode()) + 150 for tensor in job.tensors), job.location)
    metadata = writing.encode_metadata(job)
    with writing_zip(job) as writer:
        for tensor, header in zip(job.tensors, headers, strict=True):
            writer.add(tensor.name + _SUFFIX, header, tensor.buffers())
        if len(_comment(metadata)) > _zip.MOST_COMMENT_BYTES:
            writer.archive.writestr(zipfile.ZipInfo(_METADATA_MEMBER), metadata)
        elif metadata:
            writer.archive.comment = _comment(metadata)
