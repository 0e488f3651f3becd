"""Makes the value types of the standard library and NumPy from their pickled forms.

A file only chooses among the constructors here, and gives them numbers and text.
"""

import datetime
import pathlib
import re
import struct
from contextlib import suppress
from functools import cache
from typing import Any

from tensorquay.plugin_api._errors import Error
from tensorquay.tensor_io._formats.torch.pickle import Call, Global
from tensorquay.tensor_io._formats.torch.pickled_numpy import CountBytes, as_bytes, as_dtype
from tensorquay.tensor_io._model import dtypes
from tensorquay.tensor_io._model.tree import Value
from tensorquay.tensor_io._model.value_types import UnavailableHereError, value_types

DTYPE_NAMES = frozenset((
    *dtypes.BY_NAME, "complex32", "float4_e2m1fn_x2", "qint8", "qint32", "quint8", "quint4x2",
    "quint2x4", "bits8", "bits16", "bits1x8", "bits2x4", "bits4x2",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
))  # fmt: skip
_PATH = re.compile(r"pathlib\.(?:_local\.)?((?:Pure)?(Posix|Windows)Path)")
_RATIO = re.compile(r"(-?[0-9]{1,1000})(?:/([0-9]{1,1000}))?")
_PYTHON2_CLASSES = {"long": "int", "unicode": "str"}
_SLICE_PARTS = (int, float, str, type(None))


def as_value(node: Call | Global, count_bytes: CountBytes) -> Any:
    """None for any other object, and for a value in a form that we do not know."""
    try:
        return _constant(node.name) if type(node) is Global else _called(node, count_bytes)
    except Error:  # It is past a limit on the whole file.
        raise
    except (UnavailableHereError, ValueError, TypeError, ArithmeticError, struct.error):
        return None


def as_torch_value(node: Any) -> Value | None:
    """These can only be made by torch, so they stay in their stored form."""
    match node:
        case Global(name) if name.startswith("torch.") and name[6:] in DTYPE_NAMES:
            return Value("torch.dtype", name[6:])
        case Call(name="torch.device", args=(str(kind),)) if len(kind) < 100:
            return Value("torch.device", kind)
        case Call(name="torch.device", args=(str(kind), int(index))) if len(kind) < 100:
            return Value("torch.device", f"{kind}:{index}")
        case Call(name="torch.serialization._get_layout", args=(str(name),)) if len(name) < 100:
            return Value("torch.layout", name.removeprefix("torch."))
        case Call(name="torch.torch_version.TorchVersion", args=(str(text),)) if len(text) < 100:
            return Value("torch.version", text)
    return None


def _made(type_name: str, data: Any) -> Any:
    return value_types()[type_name].from_data(data)


def _constant(name: str) -> Any:
    module, _, name = name.rpartition(".")
    with suppress(KeyError, ValueError):
        if module in ("builtins", "collections"):
            return ... if name == "Ellipsis" else _made("type", _PYTHON2_CLASSES.get(name, name))
        if module in ("numpy", "ml_dtypes"):
            return _made("numpy.type", name.removesuffix("_"))
    return None


def _called(node: Any, count_bytes: CountBytes) -> Any:
    count_bytes(sum(8 + (len(it) if type(it) is str else 0) for it in node.args))
    match node.name, node.args:
        case name, parts if path := _PATH.fullmatch(name):
            pure = pathlib.PurePosixPath if path[2] == "Posix" else pathlib.PureWindowsPath
            return _made(f"pathlib.{path[1]}", str(pure(*parts)))
        case "builtins.range" | "builtins.xrange", numbers:
            return _made("range", numbers)
        case "builtins.slice", parts if all(type(part) in _SLICE_PARTS for part in parts):
            return _made("slice", parts)
        case "decimal.Decimal", (str(text),):
            return _made(node.name, text)
        case "fractions.Fraction", (str(text),) if ratio := _RATIO.fullmatch(text):
            return _made(node.name, (int(ratio[1]), int(ratio[2] or 1)))
        case "fractions.Fraction" | "datetime.timedelta", numbers:
            count_bytes(sum(it.bit_length() for it in numbers if type(it) is int))
            return _made(node.name, numbers)
        case "uuid.UUID", ():
            match node.state:
                case Call(pairs=[("int", int(number)), *_]):
                    return _made(node.name, f"{number:032x}")
        case "numpy.dtype", _:
            return as_dtype(node)
        case "datetime.date" | "datetime.time" | "datetime.datetime", (packed, *zones):
            zone = _zone(zones[0]) if zones else None
            if (data := as_bytes(packed, count_bytes)) is not None and bool(zones) == bool(zone):
                return _moment(node.name, data, zone)
    return _zone(node)


def _zone(node: Any) -> Any:
    """Many dates can share one zone, so this takes a constant time whatever the file holds."""
    match node:
        case Call(name="datetime.timezone", args=(shift,)):
            return datetime.timezone(_shift(shift))
        case Call(name="datetime.timezone", args=(shift, str(name))) if len(name) < 100:
            return datetime.timezone(_shift(shift), name)
        case Call(callee=Call(args=(Global("zoneinfo.ZoneInfo"), "_unpickle")), args=(str(key), _)):
            return _made("zoneinfo.ZoneInfo", key) if key in _zone_keys() else None
    return None


def _shift(node: Any) -> Any:
    match node:
        case Call(name="datetime.timedelta", args=(_, _, _)):
            return _made(node.name, node.args)
    raise ValueError("a time zone has no offset")


@cache
def _zone_keys() -> set[str]:
    """`ZoneInfo` would search the disk, and try an import, each time it met an unknown name."""
    import zoneinfo

    return zoneinfo.available_timezones()


def _moment(name: str, data: bytes, zone: Any) -> Any:
    """The top bit of a datetime's month, or of a time's hour, is its fold."""
    if name == "datetime.date":
        return datetime.date(*struct.unpack(">HBB", data))
    micro = int.from_bytes(data[-3:])
    if name == "datetime.time":
        hour, minute, second = struct.unpack("3B3x", data)
        return datetime.time(hour & 127, minute, second, micro, zone, fold=hour >> 7)
    year, month, day, hour, minute, second = struct.unpack(">H5B3x", data)
    return datetime.datetime(
        year, month & 127, day, hour, minute, second, micro, zone, fold=month >> 7
    )
