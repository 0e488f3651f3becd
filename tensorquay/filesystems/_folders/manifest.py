"""Reads and writes `tensorquay.manifest.json`, which docs/stored-format.md specifies."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from tensorquay._text import decode_text
from tensorquay.filesystems._core.catalog import STORES
from tensorquay.filesystems._core.temporary import is_temporary_name
from tensorquay.filesystems._folders.checkpoint_names import MANIFEST, SHARED_NOTE
from tensorquay.filesystems._folders.transfer import Endpoint, open_sized
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._handles import Call
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.plugin_api._tables import FileStat

NAME = MANIFEST
MOST_FILES = 500_000
MOST_BYTES = 128 << 20
IF_STALE = f"sync the folder again, or delete its {NAME} to accept the folder as it is"

_VERSION = 1
_LONGEST_NAME = 4096
_MOST_REREADS = 5
_CHECKSUM = re.compile(r"xxh3-128:[0-9a-f]{32}")
_LOCAL_VERSION = re.compile(r"\d+-(\d+-(\d+--?\d+)-\d+)")
_ENTRY_BYTES = 130  # The most that an entry takes without its name and its size.


class Entry(NamedTuple):
    size: int
    checksum: str
    stamp: str | None = None
    """`stamp_of` the file when it was known to have this checksum."""
    origin: str | None = None
    """`SourceFile.origin` of the file that it was copied from."""

    def vouches_for(self, stat: FileStat) -> bool:
        """Whether the file is known to have the checksum, without reading it."""
        return stat.size == self.size and self.stamp is not None and self.stamp == stamp_of(stat)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    files: Mapping[str, Entry] = field(default_factory=dict)
    """By path relative to the manifest's folder. Manifests are never among them."""
    pending: frozenset[str] | None = None
    """The files that a sync is replacing or deleting. None once it has finished."""
    withdrawn: frozenset[str] = frozenset()
    """The files whose entries a save has taken out, and not yet put back."""
    attempt: str = field(default_factory=lambda: os.urandom(8).hex())
    source: str | None = None
    revision: str | None = None
    """The Hub's commit."""
    place: str | None = None
    """`place_of` the folder that it was written in. In a copy elsewhere, no stamp fits."""
    step: Mapping[str, Any] | None = None
    """Set if the folder is a step of a run, which this manifest commits. It holds the metrics."""

    @property
    def is_unfinished(self) -> bool:
        return self.pending is not None

    @property
    def is_unfinished_step(self) -> bool:
        return self.is_unfinished and self.step is not None

    @property
    def is_part_of_step(self) -> bool:
        """Whether the folder holds files of a step, and is none: it is unfinished or lacks some."""
        return self.step is not None and (self.is_unfinished or "partial" in self.step)


def digest_of(*values: object) -> str:
    return xxh3_64_hexdigest(json.dumps(values).encode())


def stamp_of(stat: FileStat) -> str | None:
    """Changes when a file is written again. None if the storage tells neither version nor time."""
    if stat.version is None:
        return None if stat.mtime_ns is None else digest_of(stat.mtime_ns)
    # A local version starts with a device number, which differs between mounts of one disk.
    local = _LOCAL_VERSION.fullmatch(stat.version)
    if local and local[2] == f"{stat.size}-{stat.mtime_ns}":
        return digest_of(local[1])
    return digest_of(stat.version)


def place_of(folder: Endpoint) -> str:
    return digest_of(folder[0].call("translate_name", folder[1].path).rstrip("/"))


def is_manifest(name: str) -> bool:
    return name.rpartition("/")[2] == NAME


def is_content(name: str) -> bool:
    """False for manifests and for writers' temporary files and claims, which no manifest lists."""
    is_passing = is_temporary_name(name.rpartition("/")[2]) or SHARED_NOTE.fullmatch(name)
    return not (is_manifest(name) or is_passing)


def is_inside(name: object) -> bool:
    """Whether a relative path stays in its folder, also where a backslash separates names."""
    if type(name) is not str or len(name) > _LONGEST_NAME or "\0" in name:
        return False
    # In a URL, `::` starts the address of an outer file.
    if re.match(r"\\|[A-Za-z]:[/\\]", name) or re.search(r"::[\w+.-]+://", name):
        return False
    return {"", "."}.isdisjoint(name.split("/")) and ".." not in re.split(r"[/\\]", name)


def folders_above(name: str) -> list[str]:
    """The prefixes of a relative path, outermost first: "", "a/" and "a/b/" for "a/b/c"."""
    return ["", *(name[: slash.end()] for slash in re.finditer("/", name))]


def check_room(names: Iterable[str], folder: Location) -> None:
    """Refuses, before any work, files that a manifest could not list."""
    names = list(names)
    if odd := next((name for name in names if not is_inside(name)), None):
        problem = f"the name {odd!r:.200} could lead out of the folder; rename it, or exclude it"
        raise errors.InvalidArgumentError(problem, url=str(folder))
    _check_limits(len(names), sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names), folder)


def unfinished(folder: Location, found: Manifest) -> errors.FailedPreconditionError:
    problem = (
        f"a sync into this folder is unfinished, as its {NAME} says, so it may hold parts of two "
        "versions. Wait for the sync, or run it again if it has stopped"
    )
    if found.step is not None:
        problem = (
            f"this step is unfinished, as its {NAME} says: it is being saved, copied or deleted. "
            "If that has stopped, repeat it, or remove the step with `tensorquay gc`"
        )
    payload = {"manifest": "unfinished", "attempt": found.attempt}
    return errors.FailedPreconditionError(problem, url=str(folder), payload=payload)


def stale(file: Location, what: str) -> errors.DataLossError:
    return errors.DataLossError(
        f"the file {what}, so it is damaged or the manifest is stale: {IF_STALE}",
        url=str(file),
        payload={"manifest": "stale"},
    )


def withdrawn_from_step(file: Location) -> errors.DataLossError:
    problem = "a command that was replacing or deleting this file of the step has not finished"
    return errors.DataLossError(problem, url=str(file))


def exists(folder: Endpoint) -> bool:
    """Whether a folder has a manifest, with one request."""
    backend, file = folder[0], folder[1].child(NAME)
    if backend.registration.protocol not in STORES:
        return backend.supports("path_exists") and backend.path_exists(file.path)
    # A store's own `path_exists` makes a second request, to rule out a folder.
    address = backend.fs.store.split(backend.call("translate_name", file.path))
    head = partial(backend.fs.keys.head, address)
    with suppress(errors.NotFoundError):
        return bool(backend.invoke(Call("path_exists", file.path), head))
    return False


def read(folder: Endpoint) -> Manifest | None:
    """A folder's manifest, past every cache, or None if it has none."""
    found = read_with_stat(folder)
    return found[0] if found else None


def read_with_stat(folder: Endpoint) -> tuple[Manifest, FileStat] | None:
    backend, location = folder[0], folder[1].child(NAME)

    def fetch(path: str) -> tuple[bytes, FileStat]:
        with closing(backend.open_reader(path)) as reader:
            _check_limits(0, reader.stat.size, location)
            content = bytearray(reader.stat.size)
            if content:
                backend.repeat(partial(reader.readv, 0, [memoryview(content)]))
            return bytes(content), reader.stat

    def attempt() -> tuple[Manifest, FileStat] | None:
        found = backend.unless_absent(fetch, location.path)
        return None if found is None else (decode(found[0], location), found[1])

    for _ in range(_MOST_REREADS - 1):
        with suppress(errors.AbortedError):  # It was replaced as we read.
            return attempt()
    return attempt()


def read_if_allowed(folder: Endpoint) -> Manifest | None:
    """For a folder that could not be listed, where a missing file may look like anything else.

    S3 then denies a missing key, and a web server may answer with a page.
    """
    try:
        return read(folder)
    except (*errors.TRANSIENT, errors.CancelledError):
        raise
    except errors.Error as error:
        if "manifest" in error.payload:
            raise
    return None


def write(folder: Endpoint, manifest: Manifest) -> None:
    """Replaces a folder's manifest in one step."""
    backend, location = folder[0], folder[1].child(NAME)
    content = encode(manifest)
    _check_limits(len(manifest.files), len(content), location)
    if location.scheme == LOCAL and os.path.islink(location.path):
        os.unlink(location.path)  # A write would follow the link, into another folder's manifest.
    with open_sized((backend, location), len(content)) as writer:
        writer.append(content)


def encode(manifest: Manifest) -> bytes:
    document = _present(
        version=_VERSION,
        state="unfinished" if manifest.is_unfinished else "complete",
        attempt=manifest.attempt,
        step=None if manifest.step is None else dict(manifest.step),
        source=manifest.source,
        revision=manifest.revision,
        place=manifest.place,
        pending=None if manifest.pending is None else sorted(manifest.pending),
        withdrawn=sorted(manifest.withdrawn) or None,
        files={name: _present(**it._asdict()) for name, it in sorted(manifest.files.items())},
    )
    return json.dumps({**document, "checksum": _checksum(document)}, separators=(",", ":")).encode()


def decode(content: bytes, location: Location) -> Manifest:
    def require(condition: object, problem: str) -> None:
        if not condition:
            payload: dict[str, object] = {"manifest": "damaged"} if _is_meant(content) else {}
            if b'"step":' in content.partition(b'"files"')[0]:
                payload["is_step"] = True
            raise errors.DataLossError(
                f"the manifest is damaged: {problem}. To mend it, {IF_STALE}",
                url=str(location),
                payload=payload,
            )

    document: Any = None
    with suppress(ValueError, RecursionError):
        document = json.loads(decode_text(content))
    require(type(document) is dict, "it is not a JSON object")
    require(type(document.get("version")) is int and document["version"] > 0, "it has no version")
    if document["version"] > _VERSION:
        raise errors.UnimplementedError(
            f"the manifest has version {document['version']!r:.20}; upgrade tensorquay to read it",
            url=str(location),
            payload={"manifest": "newer"},
        )
    files, pending, state = (document.get(key) for key in ("files", "pending", "state"))
    require(type(files) is dict, "it has no list of files")
    _check_limits(len(files), 0, location)
    require(state in ("complete", "unfinished"), "its state is unknown")
    require(type(pending) is list or pending is None, "its pending files are not a list")
    withdrawn = document.get("withdrawn", [])
    require(type(withdrawn) is list, "its withdrawn files are not a list")
    for name in (*files, *(pending or ()), *withdrawn):
        if not is_inside(name):
            require(False, f"{name!r:.200} is not a path inside the folder")
    entries = {}
    for name, item in files.items():
        entry = Entry(*map((item if type(item) is dict else {}).get, Entry._fields))  # type: ignore[arg-type]
        if not _is_valid(entry) or not is_content(name):
            require(False, f"the entry of {name!r:.200} is malformed")
        entries[name] = entry
    texts = {key: document.get(key) for key in ("attempt", "source", "revision", "place")}
    require(texts["attempt"] and all(map(_is_text, texts.values())), "a field is not a string")
    step = document.get("step")
    require(type(step) is dict or step is None, "its step is not an object")
    stated, actual = document.pop("checksum", None), None
    with suppress(RecursionError):
        actual = _checksum(document)
    require(stated is not None and stated == actual, "its checksum is wrong")
    pending = frozenset(pending or ()) if state == "unfinished" else None
    withdrawn = frozenset(withdrawn)
    return Manifest(files=entries, pending=pending, withdrawn=withdrawn, step=step, **texts)


def _is_meant(content: bytes) -> bool:
    """Tells a damaged manifest from what a web server sends for a file that it lacks."""
    return b'"attempt"' in content or b'"files"' in content


def _is_valid(entry: Entry) -> bool:
    return (
        type(entry.size) is int
        and 0 <= entry.size < 1 << 63
        and all(map(_is_text, entry[1:]))
        and _CHECKSUM.fullmatch(entry.checksum or "") is not None
    )


def _is_text(value: object) -> bool:
    return value is None or type(value) is str


def _present(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}


def _checksum(document: Mapping[str, object]) -> str:
    return xxh3_64_hexdigest(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def _check_limits(files: int, nbytes: int, location: Location) -> None:
    if files > MOST_FILES or nbytes > MOST_BYTES:
        raise errors.InvalidArgumentError(
            f"a manifest holds at most {MOST_FILES:,} files in {MOST_BYTES >> 20} MiB; "
            "sync the folder in parts",
            url=str(location),
        )
