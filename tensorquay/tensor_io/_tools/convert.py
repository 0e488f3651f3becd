"""`tq.convert`."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import InvalidArgumentError, NotFoundError
from tensorquay.plugin_api._location import LOCAL, Location, Url
from tensorquay.tensor_io._api.chosen import check_subtree
from tensorquay.tensor_io._api.renaming import Rename, renamer
from tensorquay.tensor_io._formats.safetensors.reader import FORMAT as SAFETENSORS
from tensorquay.tensor_io._model.names import Names
from tensorquay.tensor_io._model.progress import ProgressOption, reporting
from tensorquay.tensor_io._read.checkpoint import open_checkpoint
from tensorquay.tensor_io._read.materialize import floating_dtype
from tensorquay.tensor_io._tools.conversion import Conversion
from tensorquay.tensor_io._tools.inputs import Input, apply_patterns
from tensorquay.tensor_io._tools.library_layout import LibraryLayout
from tensorquay.tensor_io._tools.model_folder import (
    PIPELINE_INDEX,
    ModelFolder,
    folder_around,
    pipeline_at,
)
from tensorquay.tensor_io._write.target import Target


@dataclass(frozen=True, kw_only=True)
class ConvertReport:
    """What `convert` wrote."""

    url: str
    format: str
    tensors: int
    bytes_read: int
    files: tuple[str, ...]
    """The paths of the files that came along."""
    losses: tuple[str, ...]
    """What did not carry over. Each was also a warning."""


def convert(
    source: Url | Iterable[Url],
    target: Url,
    *,
    format: str | None = None,
    names: Names = None,
    exclude: Names = None,
    subtree: str | None = None,
    rename: Rename = None,
    dtype: Any = None,
    keep_dtype: Names = None,
    dequantize: bool = False,
    with_files: bool | Url | None = False,
    max_shard_size: int | str = "5GB",
    checksum_chunk: int | str | None = None,
    verify: bool | None = None,
    progress: ProgressOption = None,
    storage_options: Options = None,
    target_options: Options = None,
) -> ConvertReport:
    """Copies a checkpoint, or joins several, to any URL and format, in bounded memory.

    It warns of whatever does not carry over. Other options are those of `load` and `save`.

    Args:
        names: Names or glob patterns of the tensors to take. A pattern that matches no stored
            name is tried on the names that `subtree` and `rename` give.
        exclude: Patterns of tensors to leave out.
        keep_dtype: Patterns of tensors that `dtype` leaves alone.
        with_files: True makes a folder that transformers, peft or diffusers loads, with the
            config and tokenizer from beside the source. A URL takes them from that folder.
        storage_options: For each URL that is not local, unless `target_options` are given.
    """

    def options_for(location: Location) -> Options:
        return None if location.scheme == LOCAL else storage_options

    is_one = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    urls: Any = [source] if is_one else source
    if not (sources := [runtime.locate(url) for url in urls]):
        raise InvalidArgumentError("there is no source to convert")
    check_subtree(subtree)
    with_files = False if with_files is None else with_files
    new_name, cast = renamer(rename), None if dtype is None else floating_dtype(dtype)
    if target_options is None:
        target_options = options_for(runtime.locate(target))
    destination = Target.checked(
        target, None, format, max_shard_size, target_options, checksum_chunk
    )
    if with_files is not False:
        destination = _as_folder(destination, target)

    with ExitStack() as stack:

        def opened(location: Location, component: str = "") -> Input:
            checkpoint = open_checkpoint(
                location.url,
                verify=verify,
                dequantize=dequantize,
                storage_options=options_for(location),
            )
            return Input(stack.enter_context(checkpoint), component)

        pipeline = None
        if with_files is not False and len(sources) == 1:
            pipeline = pipeline_at(sources[0], options_for(sources[0]))
        if pipeline is not None and (subtree or with_files is not True):
            raise InvalidArgumentError(
                "a whole pipeline takes neither a subtree nor another folder's files; "
                "name the folder of one component",
                url=str(pipeline.location),
            )
        try:
            inputs = [] if pipeline else list(map(opened, sources))
        except NotFoundError as error:
            if with_files is False and pipeline_at(sources[0], options_for(sources[0])):
                raise InvalidArgumentError(
                    "this is a diffusers pipeline; convert all of it with --with-files, "
                    "or name the folder of one component",
                    url=str(sources[0]),
                ) from error
            raise
        for it in inputs:
            it.choose(subtree, new_name)

        folders: dict[str, ModelFolder] = {}
        if with_files is not False:
            root = pipeline or _files_folder(sources, with_files, options_for)
            folders = {name: root.child(name) for name in root.components()}
            for name, weights in root.component_weights().items():
                inputs.append(opened(weights, name))
                inputs[-1].choose(None, new_name if pipeline else None)
            folders[""] = root  # It is written last, since its files name the components.
        if inputs:
            apply_patterns(inputs, names, exclude, keep_dtype)

        layouts = {}
        for name, folder in folders.items():
            layouts[name] = LibraryLayout(
                folder,
                [it for it in inputs if it.component == name],
                replace(destination, location=destination.location.child(name))
                if name
                else destination,
                cast,
                # The modules of sentence-transformers read no index.
                is_one_file=str(format).lower() == SAFETENSORS or bool(name and not pipeline),
                is_component=bool(name),
            )
        plain = None if layouts else Conversion(inputs, destination, cast, new_name)
        return _run(destination, plain, layouts, progress)


def _as_folder(destination: Target, url: Url) -> Target:
    folder = Target.checked(url, None, None, 1, destination.storage_options)
    if not folder.is_folder or not (destination.is_folder or destination.format == SAFETENSORS):
        raise InvalidArgumentError(
            "--with-files makes a folder of safetensors files; "
            "name a folder as the target, and no other format",
            url=str(destination.location),
        )
    return replace(destination, format=folder.format)


def _files_folder(
    sources: Sequence[Location], with_files: Any, options_for: Callable[[Location], Options]
) -> ModelFolder:
    if with_files is True:
        around = (folder_around(source, options_for(source)) for source in sources)
        if (folder := next(filter(None, around), None)) is None:
            raise NotFoundError(
                "there is no config.json or adapter_config.json beside these weights; name the "
                "folder that has the model's files with --files-from URL (with_files=URL)",
                url=str(sources[0]),
            )
    else:
        folder = ModelFolder(location := runtime.locate(with_files), options_for(location))
        if not folder.has_config:
            problem = "this is no folder with a config.json or an adapter_config.json"
            raise NotFoundError(problem, url=str(location))
    if PIPELINE_INDEX in folder.files:
        raise InvalidArgumentError(
            "these are the files of a whole pipeline; convert that folder by itself, or name the "
            "folder of one component with --files-from URL (with_files=URL)",
            url=str(folder.location),
        )
    return folder


def _run(
    destination: Target,
    plain: Conversion | None,
    layouts: dict[str, LibraryLayout],
    progress: ProgressOption,
) -> ConvertReport:
    losses: list[str] = []

    def report(found: Iterable[str], component: str = "") -> None:
        for loss in found:
            losses.append(f"{component}: {loss}" if component else loss)
            warnings.warn(losses[-1], stacklevel=1)

    conversions = [plain] if plain else [it.conversion for it in layouts.values() if it.conversion]
    report(plain.losses if plain else ())
    for name, layout in layouts.items():
        if layout.conversion is not None:  # Check every folder before writing to the first.
            layout.conversion.check_place()
        report(layout.losses, name)
    with reporting(progress, "convert") as meter:
        meter.expect(nbytes := sum(conversion.nbytes for conversion in conversions))
        overflows = plain.run(meter, lambda: None) if plain else []
        for layout in layouts.values():
            if layout.conversion is None:
                layout.copy_files()
            else:
                overflows += layout.conversion.run(meter, layout.copy_files)
    report(overflows)
    return ConvertReport(
        url=str(destination.location),
        format=conversions[-1].target.format if conversions else destination.format,
        tensors=sum(conversion.count for conversion in conversions),
        bytes_read=nbytes,
        files=tuple(f"{at}/{path}".lstrip("/") for at, it in layouts.items() for path in it.files),
        losses=tuple(losses),
    )
