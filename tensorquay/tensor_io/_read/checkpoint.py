"""An open checkpoint: a mapping of names to lazy handles."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensorquay._imports import deferred
from tensorquay.filesystems._core.lifecycle import ClosedOnExit
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.plugin_api._errors import FailedPreconditionError, InvalidArgumentError
from tensorquay.plugin_api._location import Location, Url
from tensorquay.tensor_io._formats.detect import open_index
from tensorquay.tensor_io._formats.parsing import REFUSALS
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.index import CheckpointIndex, FlatTree
from tensorquay.tensor_io._model.names import Names, choose_names, no_such_tensor
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, batches
from tensorquay.tensor_io._model.progress import ProgressOption, reporting
from tensorquay.tensor_io._model.tree import tensor_refs
from tensorquay.tensor_io._read.handle import TensorHandle
from tensorquay.tensor_io._read.materialize import LoadOptions, materialize
from tensorquay.tensor_io._read.planner import ReadPlan

if TYPE_CHECKING:
    from tensorquay.tensor_io._formats.dequantize import dequantize_index
else:
    dequantize_index = deferred("tensorquay.tensor_io._formats.dequantize", "dequantize_index")


class Checkpoint(ClosedOnExit, Mapping[str, TensorHandle]):
    """Opening reads only the index. Every tensor comes from the version that was opened."""

    def __init__(self, source: Source, location: Location, index: CheckpointIndex) -> None:
        self._source = source
        self._location = location
        self._index = index

    @property
    def format(self) -> str:
        return self._index.format

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self._index.metadata)

    def __getitem__(self, name: str) -> TensorHandle:
        if name not in self:
            self._source.distrust_index()
            raise no_such_tensor(name, self._index.entries, self._location)
        return TensorHandle(self._source, name, self._index.entries[name])

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._index.entries else default

    def __contains__(self, name: object) -> bool:
        return name in self._index.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.entries)

    def __len__(self) -> int:
        return len(self._index.entries)

    def iter_tensors(
        self,
        names: Names = None,
        *,
        framework: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> Iterator[tuple[str, Any]]:
        """Yields `(name, tensor)`, reading within the buffer budget. Options as for `load`."""
        options, kinds = LoadOptions(framework, device, dtype), self._saved_kinds(names)
        options.check_device_is_usable(kinds.values())
        self._require_readable(kinds)
        return self._stream(kinds, options)

    def prefetch(self, names: Names = None) -> None:
        """Starts to bring tensors into the cache, and returns at once."""
        self._require_readable(chosen := self._choose(names))
        for name in chosen:
            for piece in (entry := self._index.entries[name]).pieces:
                wanted = piece.offset, piece.nbytes
                if piece.is_partition:
                    count = math.prod(piece.shape or entry.shape)
                    wanted = piece.offset + piece.first, count * entry.dtype.itemsize
                self._source.file(piece.file).prefetch([wanted])
                for patch in piece.patches:
                    self._source.file(patch.file).prefetch([(patch.offset, patch.nbytes)])

    def verify(self, *, progress: ProgressOption = None) -> None:
        """Reads everything, in bounded memory. Raises if a checksum is wrong or there is none."""
        if not self._source.verify:
            raise FailedPreconditionError(
                "the checkpoint was opened with verify=False; open it again without",
                url=str(self._location),
            )
        self._require_readable(self)
        self._require_checksums()
        if self._index.check_containers is not None:
            with self._source.distrusting_on_error():
                self._index.check_containers()
        plan = ReadPlan(self._source)
        for entry in dict.fromkeys(self._index.entries.values()):
            plan.add_check(entry)
        with reporting(progress, "verify") as reporter:
            plan.run(reporter, bulk=True)

    def close(self) -> None:
        self._source.close()

    def __exit__(self, *exception: object) -> None:
        # The caller may have refused what the index says, as `into=` does with a wrong shape.
        if isinstance(exception[1], REFUSALS):
            self._source.distrust_index()
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self._location)!r}, {self.format}, {len(self)} tensors>"

    def _choose(self, names: Names) -> list[str]:
        with self._source.distrusting_on_error():
            return choose_names(self._index.entries, names, self._location)

    def _require_readable(self, names: Iterable[str]) -> None:
        for name in names:
            self._index.entries[name].require_readable()

    def _saved_kinds(self, names: Names) -> dict[str, str]:
        """The chosen names, each with the sort of object that was saved under it."""
        chosen, tree = self._choose(names), self._index.tree
        if type(tree) is FlatTree:
            return dict.fromkeys(chosen, tree.kind)
        kinds = {ref.name: ref.kind for ref in tensor_refs(tree)}
        return {name: kinds.get(name, "numpy") for name in chosen}

    def _stream(self, kinds: dict[str, str], options: LoadOptions) -> Iterator[tuple[str, Any]]:
        # The rest of the budget is for scratch memory, and for a cast that widens.
        most_bytes = runtime.settings.io.max_buffer_bytes // (2 if options.dtype is None else 8)
        for batch in batches(map(self.__getitem__, kinds), most_bytes):
            wanted = {handle.name: kinds[handle.name] for handle in batch}
            tensors = materialize(self._source, self._index.entries, wanted, options, bulk=True)
            for name in wanted:
                yield name, tensors.pop(name)
        self._check_partitions()

    def _outgoing(self, names: Iterable[str]) -> Iterator[OutgoingTensor]:
        """Tensors for a writer, in bounded memory. Small ones are read ahead, in batches."""
        most_bytes = runtime.settings.io.max_buffer_bytes // 8
        for batch in batches(map(self.__getitem__, names), most_bytes):
            small = {handle.name: "stored" for handle in batch if handle.nbytes <= most_bytes}
            arrays = materialize(self._source, self._index.entries, small, LoadOptions(), bulk=True)
            for handle in batch:
                tensor = handle._as_outgoing(handle.name)
                tensor.source = arrays.pop(handle.name, tensor.source)
                tensor.staging_bytes = max(tensor.staging_bytes, most_bytes)
                yield tensor
        # A copy gets checksums of its own, which would vouch for unchecked bytes.
        self._check_partitions(share=0)

    def _check_partitions(self, share: float = 0.5) -> None:
        if self._source.partitions:
            (plan := ReadPlan(self._source)).add_partition_checks(share)
            plan.run(bulk=True)

    def _require_checksums(self) -> None:
        for name, entry in self._index.entries.items():
            if not entry.is_checksummed:
                raise FailedPreconditionError(
                    f"it has no checksum for tensor {name!r}, so it cannot be verified; "
                    "`tensorquay convert` writes a copy that has them",
                    url=str(self._location),
                    payload={"tensor": name},
                )


def open_checkpoint(
    url: Url,
    *,
    verify: bool | None = None,
    dequantize: bool = False,
    storage_options: Options = None,
) -> Checkpoint:
    """Opens a file, an index file, a folder or a TensorFlow prefix, in any known format.

    By default every read checks whatever checksums there are. `verify=True` refuses a checkpoint
    that has none, and `verify=False` ignores them. Only with `verify=True` does a small read from a
    DeepSpeed partition fetch the rest of it for the check. With `dequantize=True`, GGUF's quantized
    tensors are float32 ones, which can be sliced.
    """
    if verify is not None and not isinstance(verify, bool):
        raise InvalidArgumentError(f"verify must be None, True or False, not {verify!r}")
    if not isinstance(dequantize, bool):
        raise InvalidArgumentError(f"dequantize must be True or False, not {dequantize!r:.100}")
    location, source = runtime.locate(url), Source(storage_options, verify=verify is not False)
    try:
        with source.distrusting_on_error():
            checkpoint = Checkpoint(source, location, open_index(source, location))
            if verify:
                checkpoint._require_checksums()
                source.is_strict = True
        if dequantize:
            dequantize_index(checkpoint._index, location)
    except BaseException:
        source.close()
        raise
    return checkpoint
