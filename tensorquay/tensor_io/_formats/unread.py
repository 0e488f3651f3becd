"""Formats that are recognised only to say what they are and how to get the tensors out.

They are tried after every format in the registry. When one gets a reader, remove its entry here.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from tensorquay.plugin_api._errors import UnimplementedError
from tensorquay.plugin_api._location import Location


class Unread(NamedTuple):
    name: str
    advice: str
    signature: bytes = b""  # A regular expression for the first bytes of a file.
    markers: tuple[str, ...] = ()  # Names that mark a folder or an archive.
    suffix: str = ""  # A file must also have this, where its signature is too short to tell.

    def error(self, location: Location) -> UnimplementedError:
        return UnimplementedError(
            f"this is in the {self.name} format, which tensorquay does not read: {self.advice}",
            url=str(location),
            payload={"format": self.name},
        )


def _load(tool: str) -> str:
    return f"load it with {tool} and pass the arrays to tensorquay.save"


UNPACK = "unpack it and open the checkpoint inside"
_OCDBT = "open the Orbax folder that has `_METADATA`, or if none has, restore it with Orbax"
TENSORFLOW_V1 = Unread("TensorFlow V1 checkpoint", _load("tf.train.load_checkpoint"))
_UNREAD = (
    Unread("OCDBT", _OCDBT, rb"\x0c\xdb(\x3a\x2a|\x20\xde)", ("manifest.ocdbt",)),
    Unread("Keras (HDF5)", _load("Keras"), markers=("model.weights.h5",)),
    Unread("HDF5", _load("h5py or Keras"), rb"\x89HDF\r\n\x1a\n", ("tf_model.h5",)),
    Unread("TensorFlow Lite", _load("its interpreter"), rb".{4}TFL3"),
    Unread("GGML", "convert it to GGUF with llama.cpp", rb"lmgg|fmgg|tjgg"),
    Unread("tar", UNPACK, rb".{257}ustar"),
    Unread("gzip", UNPACK, rb"\x1f\x8b\x08"),
    Unread("Zstandard", UNPACK, rb"\x28\xb5\x2f\xfd"),
    Unread("ONNX", _load("onnx.load"), rb"\x08[\x01-\x1f][\x12\x1a\x22(2:B]", ("model.onnx",)),
    Unread("TensorFlow frozen graph", _load("TensorFlow"), rb"\x0a", suffix=".pb"),
    Unread("plain pickle", _load("pickle, if you trust it,"), rb"\x80[\x02-\x05]"),
    Unread("PyTorch export (PT2)", _load("torch.export.load"), markers=("archive_format",)),
)


def refuse_file(location: Location, head: bytes) -> None:
    for unread in _UNREAD:
        is_match = unread.signature and re.match(unread.signature, head, re.DOTALL)
        if is_match and location.name.endswith(unread.suffix):
            raise unread.error(location)


def refuse_marked(location: Location, names: Collection[str]) -> None:
    for unread in _UNREAD:
        if any(marker in names for marker in unread.markers):
            raise unread.error(location)
