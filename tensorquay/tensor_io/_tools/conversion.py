"""Streams checkpoints into one other, and says what does not carry over."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._api.renaming import NewName, rearranged, refuse_clashes
from tensorquay.tensor_io._formats import registry
from tensorquay.tensor_io._formats.safetensors.writer import DEFAULT_METADATA
from tensorquay.tensor_io._model import dtypes as _dtypes
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.annotations import annotations_for
from tensorquay.tensor_io._model.index import METRICS_KEY, Array, Entry, FlatTree, TensorRef
from tensorquay.tensor_io._model.names import is_utf8
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, batches
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._model.tree import MAPPINGS, Path, leaf_name, tensor_refs
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._state.carried import Carried, first_few
from tensorquay.tensor_io._tools.inputs import Input
from tensorquay.tensor_io._tools.numbered_shards import open_writer, require_vacant, write_numbered
from tensorquay.tensor_io._tools.structure import exact_text
from tensorquay.tensor_io._write.target import Target


class Conversion:
    """The constructor makes the plan, so that `losses` is known before anything is written.

    Only overflows depend on the values, so `run` gives those. `library_ties` says that another
    library will load the result, and which names it ties itself. Then the result is flat, and
    every other name of a tied tensor gets a copy.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        target: Target,
        dtype: np.dtype[Any] | None,
        new_name: NewName | None = None,
        library_ties: Callable[[str], bool] | None = None,
    ) -> None:
        self.target, self._format, self._dtype = target, target.record, dtype
        self._casts = Casts()
        self.losses: list[str] = []
        self._carried = {it: Carried(it.checkpoint, it.prefix, self._format) for it in inputs}
        for source, carried in self._carried.items():
            carried.losses = self.losses
            carried.require_whole(source.names)
            self._keep_storable(source)
        _require_distinct(inputs)
        self.count = sum(len(source.names) for source in inputs)
        if not self._format.holds_many and self.count != 1:
            raise InvalidArgumentError(
                f"{target.format} holds exactly one array, not {self.count:,}; "
                "choose it with --name, or convert to .npz",
                url=str(inputs[0].checkpoint._location),
            )

        self._aliases: dict[str, str] = {}
        self._stored = {source: self._untied(source, library_ties) for source in inputs}
        tree = self._tree(new_name, is_flat=library_ties is not None)
        self._annotations = annotations_for(tree, self._aliases)
        # Keep the metrics: without them, retention would delete the best step.
        metrics = inputs[0].checkpoint._index.metrics
        if self._format.holds_metrics and metrics is not None:
            self._annotations[METRICS_KEY] = metrics
        self._metadata = self._merged_metadata()
        if library_ties is not None:
            self._metadata |= DEFAULT_METADATA
        tensors = [
            (name, source.checkpoint._index.entries[name], self._dtype_for(source, name))
            for source, names in self._stored.items()
            for name in names
        ]
        self._note_casts(tensors)
        sizes = [it.nbytes * to.itemsize // (it.dtype.itemsize or 1) for _, it, to in tensors]
        target.check_chunks(sizes)
        self.nbytes = sum(entry.nbytes for _, entry, _ in tensors)
        self._sizes, self._shard_counts = sizes, [len(sizes)]
        self.floats = Counter[np.dtype[Any]]()
        """How many elements of each floating type the result has."""
        for _, entry, to in tensors:
            if _dtypes.is_floating(to):
                self.floats[to] += entry.nbytes // entry.dtype.itemsize

    def number_shards(self) -> None:
        """Lets a target that is one file become numbered shards, if it is too large for one."""
        planned = (SimpleNamespace(nbytes=size) for size in self._sizes)
        self._shard_counts = list(map(len, batches(planned, self.target.max_shard_size)))

    def check_place(self) -> None:
        if self.target.is_folder:
            self.target.folder_writer(has_pieces=False).check()
        elif len(self._shard_counts) > 1:
            require_vacant(self.target)
        else:
            self.target.check_place()

    def run(self, progress: Progress, before_commit: Callable[[], None]) -> list[str]:
        tensors = self._tensors(progress)
        if len(self._shard_counts) > 1:
            write_numbered(self.target, tensors, self._shard_counts, self._metadata, before_commit)
            return self._casts.take_losses()
        with open_writer(self.target, self._metadata) as writer:
            for tensor in tensors:
                writer._spool_up(tensor)
            if writer._folder is not None:  # Then only the index is left to fail.
                writer._write_shard(writer._folder)
            before_commit()
            writer._publish(self._annotations)
        return self._casts.take_losses()

    def _tensors(self, progress: Progress) -> Iterator[OutgoingTensor]:
        for source, names in self._stored.items():
            for tensor in source.checkpoint._outgoing(names):
                yield self._converted(source, tensor)
                progress.advance(source.checkpoint[tensor.name].nbytes)

    def _dtype_for(self, source: Input, name: str) -> np.dtype[Any]:
        stored = source.checkpoint._index.entries[name].dtype
        if self._dtype is None or name in source.uncast or not _dtypes.is_floating(stored):
            return stored
        return self._dtype

    def _converted(self, source: Input, tensor: OutgoingTensor) -> OutgoingTensor:
        dtype = self._dtype_for(source, tensor.name)

        def read(box: tuple[slice, ...]) -> Array:
            return self._casts.cast(source.label(tensor.name), tensor.read(box), dtype)

        values = tensor.source if dtype == tensor.dtype else read
        return replace(tensor, name=source.names[tensor.name], dtype=dtype, source=values)

    def _keep_storable(self, source: Input) -> None:
        """Strings are left out with a note. Leaving weights out is the user's decision."""
        format, checkpoint = self.target.format, source.checkpoint
        entries, strings, refused = checkpoint._index.entries, [], []
        # Tied names are one tensor, so they all keep their dtype if one does.
        uncast = {entries[name] for name in source.uncast}
        source.uncast = {name for name in source.names if entries[name] in uncast}
        remedy = "leave them out with --exclude"
        for name, new in source.names.items():
            if not is_utf8(new):
                refused.append(f"{name!a} (its name is not valid Unicode)")
            elif self._fits(source, name):
                continue
            elif entries[name].dtype.kind in "OSU":
                strings.append(name)
            else:
                refused.append(f"{name} ({checkpoint[name].dtype})")
                if entries[name].packing is not None:
                    remedy = "leave them out with --exclude, or for GGUF pass --dequantize"
        if refused:
            raise InvalidArgumentError(
                f"{format} cannot hold {first_few(refused)}; {remedy}",
                url=str(checkpoint._location),
            )
        loss = f"{format} cannot hold these string tensors, so they are left out"
        self._carried[source].note_loss(loss, strings)
        for name in strings:
            del source.names[name]

    def _fits(self, source: Input, name: str) -> bool:
        tensor = source.checkpoint[name]._as_outgoing(source.names[name])
        tensor.dtype = self._dtype_for(source, name)
        try:
            self._format.check_tensors([tensor])
        except InvalidArgumentError:
            return False
        return self._format.holds_dtype(tensor)

    def _untied(self, source: Input, library_ties: Callable[[str], bool] | None) -> list[str]:
        """The names whose bytes are written. The others become aliases."""
        first_names: dict[Entry, str] = {}
        aliases, stored = {}, []
        for name, new in source.names.items():
            first = first_names.setdefault(source.checkpoint._index.entries[name], new)
            if first != new and self._format.holds_tree and (not library_ties or library_ties(new)):
                aliases[new] = first
            else:
                stored.append(name)
        were_seen = registry.named(source.checkpoint.format).has_native_ties
        if were_seen and not (self._format.has_native_ties or library_ties):
            loss = "tied tensors are stored once, and other tools will not see"
            self._carried[source].note_loss(loss, aliases)
        self._aliases |= aliases
        return stored

    def _tree(self, new_name: NewName | None, *, is_flat: bool) -> Any:
        trees, kinds = {}, dict[str, str]()
        for source, carried in self._carried.items():
            saved = source.checkpoint._saved_kinds(None)
            kinds |= {new: saved[old] for old, new in source.names.items()}
            if type(source.checkpoint._index.tree) is FlatTree:
                continue
            kept = carried.tree()
            if not (is_flat or source.prefix) and self._format.holds_tree:
                tree = rearranged(kept, new_name)[0] if new_name else kept
                if {ref.name for ref in tensor_refs(tree)} == set(source.names.values()):
                    trees[source] = tree
                    continue
            carried.note_flattening(kept)
        if not self._format.holds_tree:
            return FlatTree()
        if not trees and len(set(kinds.values())) <= 1 and not self._aliases:
            return FlatTree(*set(kinds.values()))
        merged, *others = (
            trees[it] if it in trees else {n: TensorRef(n, kinds[n]) for n in it.names.values()}
            for it in self._carried
        )
        clashes: list[str] = []
        for other in others:
            merged = _merged(merged, other, (), clashes)
        refuse_clashes(clashes)
        return merged

    def _merged_metadata(self) -> dict[str, str]:
        merged: dict[str, str] = {}
        for carried in self._carried.values():
            metadata = carried.metadata(self._format)
            differing = [key for key, it in metadata.items() if merged.setdefault(key, it) != it]
            carried.note_loss("the sources' metadata differs, and the first's is kept", differing)
        return merged

    def _note_casts(self, tensors: Sequence[tuple[str, Entry, np.dtype[Any]]]) -> None:
        for (dtype, cast), count in Counter((it.dtype, to) for _, it, to in tensors).items():
            if cast != dtype and not _casts_exactly(cast, dtype):
                before, after = stand_ins.real_dtype(dtype), stand_ins.real_dtype(cast)
                loss = f"{count} tensor(s) are rounded from {before} to {after}"
                self.losses.append(loss + _lost_range(before, after))
        for name, entry, _ in tensors if self._dtype is not None else ():
            self._casts.note_if_quantized(name, entry)
        self.losses += self._casts.take_losses()


def _require_distinct(inputs: Sequence[Input]) -> None:
    owners: dict[str, tuple[Input, str]] = {}
    clashes = []
    for source in inputs:
        for old, new in source.names.items():
            first, its_old = owners.setdefault(new, (source, old))
            if first is not source:
                places = first.checkpoint._location, source.checkpoint._location
                clashes.append(f"{new!r} is in both {places[0]} and {places[1]}")
            elif its_old != old:
                clashes.append(f"{its_old!r} and {old!r} both become {new!r}")
    refuse_clashes(clashes)


def _merged(first: Any, second: Any, path: Path, clashes: list[str]) -> Any:
    """Joins the dicts of two states. A plain value may be in both if it is the same."""
    if type(first) in MAPPINGS and type(second) in MAPPINGS:
        both: Mapping[Any, Any] = {
            key: _merged(first[key], item, (*path, key), clashes) if key in first else item
            for key, item in second.items()
        }
        return type(first)({**first, **both})
    if tensor_refs(first) or tensor_refs(second) or exact_text(first) != exact_text(second):
        where = repr(leaf_name(path)) if path else "the outermost value"
        clashes.append(f"{where} differs between the sources")
    return first


def _lost_range(before: np.dtype[Any], after: np.dtype[Any]) -> str:
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo
    if finfo(after).maxexp >= finfo(before).maxexp:
        return ""
    return f", in which values beyond {float(finfo(after).max):g} overflow"


def _casts_exactly(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """Whether every value of one floating type is a value of another."""
    if narrow.itemsize > 2:
        return wide.itemsize >= narrow.itemsize
    every = np.arange(256**narrow.itemsize, dtype=f"u{narrow.itemsize}").view(narrow)
    with np.errstate(all="ignore"):
        exact = stand_ins.cast(every, double := np.dtype(np.float64))
        back = stand_ins.cast(stand_ins.cast(exact, wide), double)
        return np.array_equal(back, exact, equal_nan=True)
