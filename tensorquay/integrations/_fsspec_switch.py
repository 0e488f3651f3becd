"""Gives one library its own filesystem for a protocol, and leaves everyone else's as it was.

fsspec's registry is process-wide. Simply taking over `s3` for a checkpoint plugin would also take
s3fs away from the program's data loaders, so the entry that we register looks at who is asking.
"""

import copyreg
import pkgutil
import sys
from collections.abc import Callable, Collection
from functools import partial
from types import FrameType
from typing import Any

import fsspec
from fsspec.registry import known_implementations

_defaults: dict[str, Callable[[], Any]] = {}
_switches: dict[str, Any] = {}


def divert(protocol: str, filesystem: type, packages: Collection[str]) -> None:
    """Makes fsspec answer `packages` with `filesystem`. It must know the protocol already."""
    if _is_diverted(protocol):
        return
    loaded = fsspec.registry.get(protocol)
    _defaults[protocol] = partial(_import, protocol) if loaded is None else lambda: loaded

    def chosen() -> Any:
        return filesystem if _caller() in packages else _defaults[protocol]()

    class Switch(type(fsspec.AbstractFileSystem)):  # type: ignore[misc]
        def __new__(cls, name: str, bases: tuple[Any, ...], members: dict[str, Any]) -> Any:
            """A program that derives a class from the entry gets what the entry stands for."""
            if not any(type(base) is Switch for base in bases):
                return super().__new__(cls, name, bases, members)
            real = tuple(chosen() if type(base) is Switch else base for base in bases)
            return type(chosen())(name, real, members)

        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return chosen()(*arguments, **options)

        def __getattribute__(cls, name: str) -> Any:
            # After a fork fsspec resets each class's own attributes, which must import nothing.
            is_own = name.startswith("__") or name in super().__getattribute__("__dict__")
            if _switches.get(protocol) is cls and (name == "__mro__" or not is_own):
                return getattr(chosen(), name)
            return super().__getattribute__(name)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, chosen())

        def __subclasscheck__(cls, other: type) -> bool:
            return other is cls or issubclass(other, chosen())

    copyreg.pickle(Switch, lambda entry: (fsspec.get_filesystem_class, (protocol,)))
    _switches[protocol] = Switch("FileSystem", (fsspec.AbstractFileSystem,), {})
    fsspec.register_implementation(protocol, _switches[protocol], clobber=True)


def _is_diverted(protocol: str) -> bool:
    return protocol in _switches and fsspec.registry.get(protocol) is _switches[protocol]


def set_default(protocol: str, filesystem: type) -> None:
    """Registers `filesystem` for everyone to whom the protocol has not been diverted."""
    if _is_diverted(protocol):
        _defaults[protocol] = lambda: filesystem
    else:
        fsspec.register_implementation(protocol, filesystem, clobber=True)


def _import(protocol: str) -> Any:
    entry = known_implementations[protocol]
    try:
        return pkgutil.resolve_name(entry["class"])
    except ImportError as cause:
        raise ImportError(entry.get("err") or str(cause)) from cause


def _caller() -> str:
    """The package that has called fsspec."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module: str = frame.f_globals.get("__name__", "")
        if module != __name__ and (package := module.partition(".")[0]) != "fsspec":
            return package
        frame = frame.f_back
    return ""
