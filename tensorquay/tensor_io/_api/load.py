"""`tq.load`."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorquay._imports import deferred
from tensorquay.filesystems._core.runtime import Options
from tensorquay.plugin_api._errors import AbortedError, InvalidArgumentError, NotFoundError
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._api.chosen import Chosen, check_subtree
from tensorquay.tensor_io._api.matching import Matcher, Mismatches
from tensorquay.tensor_io._api.optimizers import shard_optimizers
from tensorquay.tensor_io._api.renaming import Rename, renamer
from tensorquay.tensor_io._formats.folder.index import PIECES_INDEX_NAME
from tensorquay.tensor_io._formats.incremental import INCREMENTAL
from tensorquay.tensor_io._frameworks import Placement
from tensorquay.tensor_io._model.index import FlatTree
from tensorquay.tensor_io._model.names import Names
from tensorquay.tensor_io._model.progress import Progress, ProgressOption
from tensorquay.tensor_io._ranks.coordinator import Coordinator, Operation, failing_together
from tensorquay.tensor_io._ranks.restore import RankView, require_one_version
from tensorquay.tensor_io._ranks.uncoordinated import warn_of_lone_per_rank
from tensorquay.tensor_io._read.checkpoint import Checkpoint, open_checkpoint
from tensorquay.tensor_io._read.materialize import LoadOptions, materialize

if TYPE_CHECKING:
    from tensorquay.tensor_io._api.fills import Fills
    from tensorquay.tensor_io._api.into import Into
    from tensorquay.tensor_io._api.like import Like
    from tensorquay.tensor_io._read.mapped import MappedFiles
    from tensorquay.tensor_io._state.building import Builder
else:
    Fills = deferred("tensorquay.tensor_io._api.fills", "Fills")
    Into = deferred("tensorquay.tensor_io._api.into", "Into")
    Like = deferred("tensorquay.tensor_io._api.like", "Like")
    MappedFiles = deferred("tensorquay.tensor_io._read.mapped", "MappedFiles")
    Builder = deferred("tensorquay.tensor_io._state.building", "Builder")

_MOST_LOADS = 5


class Held(NamedTuple):
    """What a manager passes as `into=`, for targets that hold one of its steps."""

    targets: Any
    step: int


def load(
    url: Url,
    *,
    subtree: str | None = None,
    rename: Rename = None,
    names: Names = None,
    framework: str | None = None,
    device: Any = None,
    dtype: Any = None,
    dequantize: bool = False,
    into: Any = None,
    like: Any = None,
    strict: bool = True,
    mmap: bool = False,
    verify: bool | None = None,
    coordinator: Coordinator | None = None,
    progress: ProgressOption = None,
    storage_options: Options = None,
) -> Any:
    """Reads a checkpoint in any known format, and returns its state.

    If a save replaces the checkpoint meanwhile, the load of one process starts again.

    Args:
        subtree: The part to take for the whole state, such as "model". It applies first.
        rename: A mapping of prefixes, or a function from a name to its new one. None leaves out.
        names: Exact names or glob patterns of tensors, and exact names of plain values, after
            `subtree` and `rename`. The result is then a flat dict.
        framework: "numpy", "torch" or "jax". By default each tensor comes back as it was saved,
            and as NumPy from files that other tools wrote.
        device: Where torch and JAX tensors go, as they arrive.
        dtype: What floating tensors are cast to.
        dequantize: Gives GGUF's quantized tensors as float32, or as `dtype`.
        into: Existing tensors, Shards, DTensors, torch modules or optimizers to fill in place,
            alone or in a tree. After an I/O error they may be partly filled.
        like: A template. The result has its classes, dtypes, devices and shardings.
        strict: False takes what fits, and names the rest in one MismatchWarning.
        mmap: Gives views of local files instead of reading them, unverified by default.
        verify: None checks whatever checksums there are, True insists on some, False skips them.
        coordinator: Joins the ranks in one load, which every rank must call. All then read
            the same version, and each gets its own PerRank values. JAX's hosts fetch the rows
            whose columns they divide only once between them, with a collective.
        progress: True for a bar on a terminal, or a function of the bytes done and in all.
    """
    into, since = into if type(into) is Held else (into, None)
    with failing_together(coordinator):
        options = LoadOptions(framework, device, dtype)
        if mmap and into is not None:
            raise InvalidArgumentError("mmap=True makes views and into= copies; choose one")
        if like is not None and into is not None:
            raise InvalidArgumentError("like= makes new values and into= fills yours; choose one")
        if not isinstance(strict, bool):
            raise InvalidArgumentError(f"strict must be True or False, not {strict!r:.100}")
        check_subtree(subtree)
        new_name = renamer(rename)
        names = list(names) if isinstance(names, Iterator) else names  # It may be read again.

    def choose(checkpoint: Checkpoint, operation: Operation, mismatches: Mismatches) -> Chosen:
        index, location = checkpoint._index, checkpoint._location
        view = RankView(index, operation)
        kinds = checkpoint._saved_kinds(None)
        chosen = Chosen(view.tree, index.entries, kinds, view.rank, location)
        with checkpoint._source.distrusting_on_error():
            if index.has_objects:
                with_tensors = into is None and names is None
                chosen = chosen.with_fields(subtree, with_tensors=with_tensors, like=like)
            elif subtree is not None:
                chosen = chosen.under(subtree)
            if new_name is not None:
                chosen = chosen.renamed(new_name)
            if names is not None:
                chosen = chosen.named(names, None if strict else mismatches.missing)
        if coordinator is None and view.has_own_values and chosen.has_own_values():
            is_index = location.name == PIECES_INDEX_NAME
            warn_of_lone_per_rank(location.parent if is_index else location)
        return chosen

    def read(operation: Operation, reporter: Progress) -> Any:
        reporter.restart()
        with open_checkpoint(
            url, verify=verify, dequantize=dequantize, storage_options=storage_options
        ) as checkpoint:
            source, mismatches = checkpoint._source, Mismatches()
            chosen = choose(checkpoint, operation, mismatches)
            wanted, make, plan, casts = chosen.kinds, None, None, None
            given: dict[str, Any] = {}
            placements: dict[str, Placement] = {}
            if into is not None:
                targets = Into(chosen, mismatches, options, checkpoint._index.was_flattened)
                fills = Fills(source, options, since)
                make, plan, casts = (
                    targets.match(into, fills, strict=strict),
                    fills.plan,
                    fills.casts,
                )
                wanted, placements, given = targets.wanted, targets.placements, targets.given
                for name in wanted:
                    chosen.entries[name].require_readable()
            elif like is not None:
                make = (template := Like(chosen, mismatches, options)).match(like, strict=strict)
                wanted, placements = template.wanted, template.placements
            else:
                shard_optimizers(Matcher(chosen, mismatches, options, "load"), {})
            if into is None or not targets.has_objects:  # A module may be what goes to the device.
                kinds = (placements[n].kind if n in placements else wanted[n] for n in wanted)
                options.check_device_is_usable(kinds)
            require_one_version(operation, checkpoint._index, checkpoint._location)
            tensors = materialize(
                source,
                chosen.entries,
                wanted,
                options,
                placements=placements,
                plan=plan,
                casts=casts,
                mapped=MappedFiles(source, verify=bool(verify)) if mmap else None,
                progress=reporter,
                ranks=operation if operation.world_size > 1 else None,
                # The cache's blocks would also hold other ranks' rows, or tensors of other steps.
                bulk=(into is not None and bool(targets.divided))
                or (names is None and checkpoint.format == INCREMENTAL.name),
            )
            checkpoint._check_partitions()
            operation.barrier()
        tensors.update(given)
        state = tensors
        if make is not None or type(chosen.tree) is not FlatTree:
            classes = into if like is None else like
            builder = Builder(tensors, framework=framework, like=classes, url=chosen.url)
            state = builder.build(chosen.tree) if make is None else make(builder)
            builder.warn()
        mismatches.warn(chosen.url)
        return state

    with Operation(coordinator) as operation, operation.reporting(progress, "load") as reporter:
        # Ranks cannot agree to start again, since one may have failed for a reason of its own.
        attempts = _MOST_LOADS if operation.world_size == 1 else 1
        return _until_not_overtaken(lambda: read(operation, reporter), attempts)


def _until_not_overtaken(read: Callable[[], Any], attempts: int) -> Any:
    overtaken = None
    while True:
        try:
            return read()
        except AbortedError as error:
            if not (attempts := attempts - 1):
                raise
            overtaken = error.with_traceback(None)  # Its frames hold the tensors read so far.
            overtaken.__cause__ = overtaken.__context__ = None
        except (NotFoundError, InvalidArgumentError) as error:
            if overtaken is None:
                raise
            # These would be taken for "start from scratch", and for "into= is untouched".
            raise overtaken from error
