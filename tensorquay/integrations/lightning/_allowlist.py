"""Lets `torch.load(weights_only=True)` rebuild hyperparameters, and still run no file's code.

torch calls whatever is on its allowlist with the file's arguments. So only value types are listed
as themselves. Every other name is listed as a stand-in, and nothing is imported for it.
"""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import operator
import pathlib
import pickle
import sys
import threading
import types
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from tensorquay.integrations.lightning import _configs as configs

_VALUE_TYPES = {
    *(argparse.Namespace, types.SimpleNamespace, uuid.UUID, decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(bool, int, float, str, bytes, tuple, list, dict, frozenset, range, slice),
    torch.torch_version.TorchVersion,
}
_CONFIG = "omegaconf.dictconfig.DictConfig"
_NUMPY_KINDS = "biufcmMSU"  # The bytes of objects would be taken for pointers.
_NUMPY_SCALAR = np.float64().__reduce__()[0], lambda it: _are(it, np.dtype, bytes)
_NUMPY_BUILDERS: dict[str, Any] = {
    "numpy.dtype": (np.dtype, lambda it: _are(it, str) and is_plain_dtype(np.dtype(it[0]))),
    "numpy.ndarray": (np.ndarray, lambda it: _are(it, tuple, np.dtype, bytearray)),
    "numpy._core.multiarray.scalar": _NUMPY_SCALAR,
    "numpy.core.multiarray.scalar": _NUMPY_SCALAR,
}
"""What makes each NumPy value, and a test that its arguments are those that `Pickler` writes."""
_lock = threading.RLock()  # torch has one allowlist for the process.


def is_container(kind: type) -> bool:
    return kind in (collections.defaultdict, collections.deque) or (
        kind.__name__ == "AttributeDict" and "lightning" in kind.__module__.partition(".")[0]
    )


def is_plain_dtype(dtype: Any) -> bool:
    is_numpys = isinstance(dtype, np.dtype) and dtype.isbuiltin != 2
    return is_numpys and dtype.kind in _NUMPY_KINDS and not dtype.fields and not dtype.metadata


class _Unbuilt:
    """Takes the place of an object that only its own code could build."""

    def __setstate__(self, state: Any) -> None:
        pass


class Allowlist:
    """Serves one load. With `skips_code`, what would need code is left unbuilt, not refused."""

    def __init__(self, *, skips_code: bool = False) -> None:
        self._skips_code = skips_code
        self._names: dict[Any, str] = {}
        self._unbuilt: dict[int, tuple[Any, str]] = {}
        self._configs = configs.PendingConfigs()
        self._scope: ExitStack | None = None

    @contextmanager
    def covering(self, file: Any) -> Iterator[None]:
        with _lock, ExitStack() as self._scope:
            try:
                file.seek(0)
                names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            except (pickle.UnpicklingError, ValueError, RuntimeError):
                names = []  # `torch.load` says what is wrong, unless it is told to trust the file.
            try:
                self._allow(_Unbuilt)
                for name in names:
                    self._entry(name)
                yield
                self._configs.finish(_contents, self._real_class)
            finally:
                self._scope = None

    def unbuilt_in(self, root: Any) -> str | None:
        """The name of a class or function that `root` needs, but which the load has skipped."""
        found = (self._unbuilt.get(id(it)) for it in (_contents(root) if self._unbuilt else ()))
        return next((name for _, name in filter(None, found)), None)

    def _allow(self, value: Any, name: str = "") -> None:
        """No pickle can spell a name with a newline, so it may fill that type but not call it."""
        assert self._scope is not None
        name = name or f"\n{id(value)}"
        self._scope.enter_context(torch.serialization.safe_globals([(value, name)]))

    def _entry(self, name: str) -> Any:
        found = _imported(name)
        annotations = () if self._skips_code else configs.ANNOTATIONS
        if any(found is it for it in (*_VALUE_TYPES, *annotations)):
            self._allow(found, name)
            return found
        build = self._builder(name, found)
        if build is None and not self._skips_code:
            return None

        def new(cls: type, *arguments: Any, **options: Any) -> Any:
            if self._scope is not None:
                return build(*arguments) if build else self._skip(name, found)
            # After the load, Lightning passes the hyperparameters to the class that held them.
            if name == _CONFIG and build and not configs.calls_resolver(_contents(arguments)):
                return found(*arguments)
            raise TypeError(f"the checkpoint names {name}; load it with weights_only=False")

        stand_in = type(name.rpartition(".")[2], (), {"__new__": new})
        self._names[stand_in] = name
        if self._skips_code:
            self._unbuilt[id(stand_in)] = stand_in, name
        self._allow(stand_in, name)
        return stand_in

    def _builder(self, name: str, found: Any) -> Callable[..., Any] | None:
        """What makes a value of this type from its data alone."""
        if found is getattr:
            return self._attribute
        if found is operator.getitem and not self._skips_code:
            return lambda generic, parts: configs.annotation(generic, parts, self._real_class)
        if name in _NUMPY_BUILDERS:
            make, fits = _NUMPY_BUILDERS[name]
            return lambda *parts: make(*parts) if fits(parts) else self._skip(name, None)
        if not isinstance(found, type):
            return None
        if configs.is_config_class(found) and not self._skips_code:
            self._allow(pending := self._configs.subclass(found))
            return lambda: object.__new__(pending)
        if is_container(found):
            return lambda *items: self._container(name, found, items)
        if issubclass(found, enum.Enum):
            return lambda value: found(value)
        if issubclass(found, tuple) and hasattr(found, "_fields"):
            return lambda *fields: tuple.__new__(found, fields)
        if dataclasses.is_dataclass(found) and _is_plain(found):
            self._allow(found)
            return lambda: object.__new__(found)
        return None

    def _container(self, name: str, kind: type, arguments: tuple[Any, ...]) -> Any:
        """Python's own pickler adds the items afterwards, which torch refuses if there are any."""
        has_items = any(type(argument) in (dict, list) for argument in arguments)
        return kind(*arguments) if has_items or not self._skips_code else self._skip(name, kind)

    def _real_class(self, value: Any) -> Any:
        found = _imported(self._names.get(value, "")) if isinstance(value, type) else None
        is_data = isinstance(found, enum.EnumType) or dataclasses.is_dataclass(found)
        return found if is_data else value

    def _attribute(self, owner: Any, attribute: str) -> Any:
        """A nested class, a method and, in some Pythons, an enum's member are stored so."""
        if isinstance(owner, type) and owner in self._names:
            name = f"{self._names[owner]}.{attribute}"
            if isinstance(found := _imported(self._names[owner]), enum.EnumType):
                if attribute in found.__members__:
                    return found.__members__[attribute]
            elif (entry := self._entry(name)) is not None:
                return entry
        return self._skip(f"the attribute {attribute}", None)

    def _skip(self, name: str, kind: Any) -> Any:
        if not self._skips_code:
            raise pickle.UnpicklingError(f"{name} cannot be rebuilt from data alone")
        value: Any = _Unbuilt()
        if isinstance(kind, type) and issubclass(kind, dict | list | collections.deque):
            value = collections.OrderedDict() if issubclass(kind, dict) else []
        self._unbuilt[id(value)] = value, name
        return value


def _are(arguments: tuple[Any, ...], *kinds: type) -> bool:
    return len(arguments) == len(kinds) and all(map(isinstance, arguments, kinds))


def _imported(name: str) -> Any:
    """What a dotted name means among the modules that the program has imported itself."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        if found := sys.modules.get(".".join(parts[:cut])):
            for part in parts[cut:]:  # `getattr` could make a lazy module import something.
                found = getattr(found, "__dict__", {}).get(part)
            return found
    return None


def _is_plain(kind: Any) -> bool:
    restores = getattr(kind, "__setstate__", dataclasses.fields)
    is_inert = restores.__module__ == "dataclasses" and not hasattr(kind, "__del__")
    return is_inert and kind.__new__ is object.__new__


def _contents(root: Any) -> Iterator[Any]:
    """`root` and all that it holds."""
    pending, seen = [root], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            if not isinstance(value, type | enum.Enum):
                pending += _parts(value)


def _parts(value: Any) -> list[Any]:
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, dict):
        parts += [*value, *value.values(), getattr(value, "default_factory", None)]
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        parts += value
    elif dataclasses.is_dataclass(value):
        parts += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return parts
