"""The list of formats. A new format is its own module or folder, and one line in `FORMATS`."""

from tensorquay.tensor_io._formats import (
    deepspeed,
    flax,
    gguf,
    incremental,
    numpy,
    orbax,
    tensorflow,
    torch,
    torch_distributed,
)
from tensorquay.tensor_io._formats.folder import index, pieces, sharded
from tensorquay.tensor_io._formats.record import Format, lazy
from tensorquay.tensor_io._formats.safetensors import reader as safetensors

# Our own three formats span the safetensors and folder packages, so their records are here.
_SAFETENSORS = Format(
    safetensors.FORMAT,
    suffixes=(".safetensors",),
    weights_names=(index.SINGLE_FILE_NAME, index.INDEX_NAME),
    weights_patterns=(
        r".*\.safetensors\.index\.json",
        # A shard without its index is not a whole checkpoint.
        rf"(?!{index.OUR_SHARD.pattern}\Z|.*-\d+-of-\d+\.).*\.safetensors",
    ),
    signature=rb".{4}\0{4}\s*\{",
    parse=safetensors.parse,
    write=lazy("safetensors.writer", "write_file"),
    check_place=lazy("rivals", "check_file"),
    check_tensors=lazy("safetensors.writer", "check_storable"),
    has_chunks=True,
)
SHARDED = Format(
    sharded.FORMAT,
    write=lazy("folder.writer", "write_folder"),
    check_tensors=lazy("safetensors.writer", "check_storable"),
    holds_metrics=True,
    has_chunks=True,
)
_PIECES = Format(
    pieces.FORMAT,
    weights_names=(index.PIECES_INDEX_NAME,),
    probe_index=pieces.probe_index,
    holds_per_rank=True,
)

# Detection follows this order, which gives `weights_names` the order in which transformers looks.
FORMATS = (
    _SAFETENSORS,
    SHARDED,
    incremental.INCREMENTAL,
    _PIECES,
    torch.PYTORCH,
    numpy.NPY,
    numpy.NPZ,
    gguf.GGUF,
    tensorflow.TENSORFLOW,
    deepspeed.DEEPSPEED,
    torch_distributed.PYTORCH_DISTRIBUTED,
    torch_distributed.PYTORCH_RANKS,
    orbax.ORBAX,
    flax.FLAX,
)


def named(name: str) -> Format:
    """The record of a format. Shards of another tool's format have that format's record."""
    records = {format.name: format for format in FORMATS}
    return records.get(name) or records[name.removesuffix(sharded.NAME_SUFFIX)]


def writable_names() -> list[str]:
    return [format.name for format in FORMATS if format.write]
