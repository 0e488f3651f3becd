"""The record that describes a format. Other modules ask it, and never test a format's name."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorquay._imports import deferred
from tensorquay.filesystems._core.runtime import Options
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.index import CheckpointIndex
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, WriteJob

if TYPE_CHECKING:
    from tensorquay.tensor_io._formats.zip import Archive

_Found = CheckpointIndex | None


class Format(NamedTuple):
    """How a format is recognised, read and written. A probe returns None for other formats."""

    name: str
    suffixes: tuple[str, ...] = ()
    """A save to a name with one of these endings chooses this format."""
    suggested_suffixes: tuple[str, ...] = ()
    """The error for a folder without weights suggests opening the files with these endings."""
    weights_names: tuple[str, ...] = ()
    """A folder that has a file with one of these names stands for that file."""
    weights_patterns: tuple[str, ...] = ()
    """As a last resort, a folder stands for its only file that matches one of these expressions."""

    signature: bytes = b""
    """A regular expression for the first bytes of the files that `parse` takes."""
    parse: Callable[[Source, Location], CheckpointIndex] | None = None
    probe_archive: Callable[["Archive"], _Found] | None = None
    """Gets each zip archive."""
    probe_index: Callable[[Source, Location, Mapping[str, Any]], _Found] | None = None
    """Gets each JSON index, before that is taken for a `weight_map` of shards."""
    probe_file: Callable[[Source, Location, bytes], _Found] | None = None
    """Gets each file that no signature matches, and its first bytes."""
    probe_path: Callable[[Source, Location], _Found] | None = None
    """Gets each prefix, and each folder that has none of the `weights_names`."""
    probe_folder: Callable[[Source, Location], _Found] | None = None
    """As `probe_path`, but not where a listing has shown that there are no files."""
    probe_names: Callable[[Source, Location, Sequence[str], str], _Found] | None = None
    """Gets a folder that nothing else fits, its files, and a pattern for those that are meant."""
    part_advice: Mapping[str, str] = {}
    """By the ending of a file that is only a part of a checkpoint, what to open instead."""

    write: Callable[[WriteJob], None] | None = None
    check_tensors: Callable[[Sequence[OutgoingTensor]], None] = lambda tensors: None
    """Refuses tensors before a save copies them. A format may leave that to `write`."""
    check_place: Callable[[Location, Options], None] = lambda location, storage_options: None
    """Refuses a URL at which a load would give other weights than those saved."""
    holds_dtype: Callable[[OutgoingTensor], bool] = lambda tensor: True
    holds_value: Callable[[Any], bool] | None = None
    """Gets the leaves, keys and Instances of a stored tree. None if the format holds them all."""
    holds_many: bool = True
    holds_tree: bool = True
    """It keeps nesting, plain values, and which tensors are tied."""
    holds_metadata: bool = True
    holds_metrics: bool = False
    has_chunks: bool = False
    """Its checksums are over chunks, whose size a save may choose."""
    holds_per_rank: bool = False
    has_native_ties: bool = False
    """Other tools see every name of a tied tensor."""


def lazy(module: str, function: str) -> Callable[..., Any]:
    """A function whose module is imported at its first call, so that unused formats cost little."""
    return deferred(f"{__package__}.{module}", function)
