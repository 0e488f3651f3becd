"""torch's value types."""

from typing import Any

import torch
from torch.torch_version import TorchVersion

from tensorquay.tensor_io._model.tree import Value
from tensorquay.tensor_io._model.value_types import UnavailableHereError, integers, typed

_CONSTANTS = {
    "torch.dtype": torch.dtype,
    "torch.layout": torch.layout,
    "torch.memory_format": torch.memory_format,
}
_NAMES = {kind: name for name, kind in _CONSTANTS.items()} | {
    torch.device: "torch.device",
    TorchVersion: "torch.version",
}


def to_value(value: Any) -> Value | None:
    if type(value) is torch.Size:
        return Value("torch.Size", tuple(value))
    name = _NAMES.get(type(value))
    return None if name is None else Value(name, str(value).removeprefix("torch."))


def take_apart(node: Any) -> None:
    return None


def make(type_name: str, data: Any, details: Any) -> Any:
    if type_name == "torch.Size":
        return torch.Size(integers(data))
    text = typed(data, str)
    if type_name == "torch.version":
        return TorchVersion(text)
    if type_name == "torch.device":
        try:
            return torch.device(text)
        except RuntimeError:  # An extension that is not installed here adds this device type.
            raise UnavailableHereError(text) from None
    # Not getattr, with which torch imports the submodule of that name.
    if type(constant := vars(torch).get(text)) is not _CONSTANTS[type_name]:
        raise UnavailableHereError(text)
    return constant
