"""Writes pickles that `torch.load` reads as usual, and that `Allowlist` can read without code."""

import collections
import io
import pickle
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensorquay.integrations.lightning._allowlist import Allowlist, is_container, is_plain_dtype

_SCALARS = frozenset({str, float, bool, type(None)})


class Pickler(pickle.Pickler):
    """Writes containers and NumPy values as one call each, where pickle fills them afterwards.

    torch adds items only to plain containers. And a file that could set a dtype's state could
    make it a dtype of pointers.
    """

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, np.dtype) and is_plain_dtype(value):
            return np.dtype, (value.str,)
        if kind is np.ndarray and is_plain_dtype(value.dtype):
            return kind, (value.shape, value.dtype, bytearray(value.tobytes()))
        if not is_container(kind):
            return NotImplemented
        if kind is collections.deque:
            return kind, (list(value), value.maxlen)
        if kind is collections.defaultdict:
            return kind, (value.default_factory, dict(value))
        return kind, (dict(value),)


class _TrialPickler(Pickler):
    """Leaves out the values of tensors and arrays, since a hyperparameter may be a whole model.

    It leaves out objects from `add_safe_globals` too, because a trial would run their code.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        allowed = torch.serialization.get_safe_globals()
        self._allowed = {id(it[0] if isinstance(it, tuple) else it) for it in allowed}

    def reducer_override(self, value: Any) -> Any:
        if id(type(value)) in self._allowed:
            return torch.Tensor, ()
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not vars(value):
            return torch.Tensor, ()
        if type(value) is np.ndarray and is_plain_dtype(value.dtype):
            return torch.Tensor, ()
        return super().reducer_override(value)


class _Call:
    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


class _Output:
    """Keeps the error of a failed write, which torch replaces with one about its own archive."""

    def __init__(self, file: Any) -> None:
        self.flush = file.flush
        self.failure: BaseException | None = None
        self._file = file

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                self._file.write(data)
            except BaseException as error:
                self.failure = error
                raise
        return len(data)


def save(value: Any, file: Any, pickler: type = Pickler) -> None:
    output, module = _Output(file), SimpleNamespace(__name__="pickle", Pickler=pickler)
    try:
        torch.save(value, output, pickle_module=module)
    finally:
        if output.failure is not None:
            raise output.failure from None


def resumable(value: Any, *, is_outermost: bool = True) -> Any:
    """Wraps each hyperparameter at which torch's restricted unpickler would stop.

    It cannot even skip the functions of `os`, huge integers or some cycles. Inside a pickle of
    their own they are bytes to it, and `weights_only=False` still gives the values.
    """
    if is_outermost and type(value) is dict and _can_be_resumed(list(value)):
        return {key: resumable(item, is_outermost=False) for key, item in value.items()}
    if _can_be_resumed(value):
        return value
    if type(value) is int:
        return _Call(int, hex(value), 16)
    return _Call(pickle.loads, pickle.dumps(value))


def _is_simple(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is int and value.bit_length() <= 64)


def _can_be_resumed(value: Any) -> bool:
    items = [*value, *value.values()] if type(value) is dict else value
    if all(map(_is_simple, items if type(items) in (list, tuple) else [items])):
        return True  # A trial of a vocabulary would take ten times as long as saving it.
    try:
        save(value, file := io.BytesIO(), _TrialPickler)
        with Allowlist(skips_code=True).covering(file):
            file.seek(0)
            torch.load(file, "cpu", weights_only=True, mmap=False)
    except Exception:
        return False
    return True
