"""The value types of the standard library and NumPy, to and from the plain data that is stored.

Every type that a file can name is in the table here. No name is ever looked up anywhere else.
"""

import datetime
import os
import pathlib
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.limits import NUMBER_BITS

_CLASSES = (bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset)
_NUMPY_DTYPE = re.compile(r"[<>|]([biufcSUV]\d{1,9}|O|[mM]8(\[\w{1,12}\])?)")
_ZONE_KEY = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", re.ASCII)


class UnavailableHereError(Exception):
    """The value is sound, but this machine cannot make it. `plain` stands in for it."""

    def __init__(self, plain: Any) -> None:
        self.plain = plain


class ValueType(NamedTuple):
    """`to_data` raises TypeError for a value that would not come back as it was."""

    classes: tuple[type, ...]
    to_data: Callable[[Any], Any]
    from_data: Callable[[Any], Any]


def typed(data: Any, kind: type) -> Any:
    if type(data) is not kind:
        raise ValueError(f"it holds a {type(data).__name__} in place of a {kind.__name__}")
    return data


def integers(data: Any, count: int | None = None) -> tuple[int, ...]:
    """Refuses huge ones, since dividing them takes quadratic time."""
    numbers = tuple(typed(item, int) for item in typed(data, tuple))
    if count is not None and len(numbers) != count:
        raise ValueError(f"it holds {len(numbers)} numbers in place of {count}")
    NUMBER_BITS.check(max((number.bit_length() for number in numbers), default=0))
    return numbers


def _fields(*names: str) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(getattr(value, name) for name in names)


def _zone_data(zone: Any) -> Any:
    if zone is None:
        return None
    if (found := value_type_of(zone)) is None:
        raise TypeError(f"its time zone is a {type(zone).__name__}; use a timezone or a ZoneInfo")
    return found[1].to_data(zone)


def _offset_data(zone: datetime.timezone) -> tuple[int, str | None]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    is_named = name != datetime.timezone(offset).tzname(None)
    return offset // datetime.timedelta(microseconds=1), name if is_named else None


def _offset(data: Any) -> datetime.timezone:
    microseconds, name = typed(data, tuple)
    offset = datetime.timedelta(microseconds=typed(microseconds, int))
    return datetime.timezone(offset) if name is None else datetime.timezone(offset, name)


def _zone_key(zone: Any) -> str:
    if zone.key is None or not _ZONE_KEY.fullmatch(zone.key):
        raise TypeError("its time zone has no name in the time zone database")
    return str(zone.key)


def _named_zone(key: Any) -> Any:
    import zoneinfo

    if not _ZONE_KEY.fullmatch(key):
        raise ValueError("it is no name of a time zone")
    try:
        return zoneinfo.ZoneInfo(key)
    except (zoneinfo.ZoneInfoNotFoundError, OSError):
        raise UnavailableHereError(key) from None


def _clock(kind: Any) -> ValueType:
    """For datetime and time: the wall clock in ISO 8601, the zone, and the fold."""

    def to_data(value: Any) -> tuple[Any, ...]:
        return value.replace(tzinfo=None).isoformat(), _zone_data(value.tzinfo), value.fold

    def from_data(data: Any) -> Any:
        text, zone, fold = typed(data, tuple)
        try:
            if zone is not None:
                zone = _named_zone(zone) if type(zone) is str else _offset(zone)
        except UnavailableHereError:
            raise UnavailableHereError(f"{text}[{zone}]") from None
        return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)

    return ValueType((kind,), to_data, from_data)


def _path(kind: type, elsewhere: type | None = None) -> ValueType:
    """A concrete path of another operating system can only be made as a pure one."""
    return ValueType((kind,), str, lambda text: (elsewhere or kind)(typed(text, str)))


def dtype_text(dtype: np.dtype[Any]) -> str:
    """NumPy's name for a dtype of tensors, and its type string for any other."""
    text = dtype.name if dtype.type.__module__ == "ml_dtypes" else dtypes.BY_NAME.key_of(dtype)
    try:
        if dtype_named(text := text or dtype.str) == dtype and dtype.metadata is None:
            return text
    except ValueError:
        pass
    raise TypeError(f"the dtype {dtype} cannot be stored; store its description")


def dtype_named(text: Any) -> np.dtype[Any]:
    if _NUMPY_DTYPE.fullmatch(text):
        return np.dtype(str(text))
    if text not in dtypes.BY_NAME and text not in dtypes.NARROW:
        raise ValueError("it is no name of a dtype")
    try:
        return stand_ins.real_dtype(
            (dtypes.BY_NAME if text in dtypes.BY_NAME else dtypes.NARROW)[text]
        )
    except AttributeError:  # This ml_dtypes is older than the writer's.
        raise UnavailableHereError(text) from None


def _scalar_type_text(kind: type) -> str:
    try:
        if (dtype := np.dtype(kind)).type is kind:
            return dtype_text(dtype)
    except (TypeError, DeprecationWarning):
        pass
    raise TypeError(f"the class {kind.__name__} is no concrete dtype")


def _scalar_data(value: np.generic) -> tuple[str, bytes]:
    if type(value) in (np.longdouble, np.clongdouble):
        raise TypeError("a long double's bytes mean other numbers on other machines; cast it")
    array = np.asarray(value)
    return dtype_text(array.dtype), array.tobytes()


def _scalar(data: Any) -> Any:
    text, stored = typed(data, tuple)
    if (dtype := dtype_named(text)).kind == "U":  # NumPy would not check the code points.
        raise ValueError("text is stored as numpy.str")
    return np.frombuffer(stored, dtype).reshape(())[()] if dtype.itemsize else dtype.type(b"")


def _complex(data: Any) -> complex:
    real, imaginary = (typed(part, float) for part in typed(data, tuple))
    return complex(real, imaginary)


def _slice(data: Any) -> slice:
    start, stop, step = typed(data, tuple)
    return slice(start, stop, step)


@cache
def value_types() -> Mapping[str, ValueType]:
    """By stored name. It is made on first use, to keep these modules out of our import."""
    import collections
    import decimal
    import fractions
    import uuid
    import zoneinfo

    containers = collections.OrderedDict, collections.Counter, collections.deque
    classes = {kind.__name__: kind for kind in (*_CLASSES, *containers)}
    is_windows = os.name == "nt"

    def class_name(kind: type) -> str:
        if classes.get(kind.__name__) is not kind:
            raise TypeError("a class is code, which is never stored; store its name")
        return kind.__name__

    def whole_numbers(kind: Any, *names: str) -> ValueType:
        return ValueType(
            (kind,),
            lambda value: integers(_fields(*names)(value)),
            lambda data: kind(*integers(data, len(names))),
        )

    return {
        "set": ValueType((set,), tuple, lambda data: set(typed(data, tuple))),
        "frozenset": ValueType((frozenset,), tuple, lambda data: frozenset(typed(data, tuple))),
        "complex": ValueType((complex,), _fields("real", "imag"), _complex),
        "bytearray": ValueType((bytearray,), bytes, lambda data: bytearray(typed(data, bytes))),
        "range": whole_numbers(range, "start", "stop", "step"),
        "slice": ValueType((slice,), _fields("start", "stop", "step"), _slice),
        "ellipsis": ValueType((type(...),), lambda value: None, lambda data: ...),
        "type": ValueType((type,), class_name, classes.__getitem__),
        "decimal.Decimal": ValueType(
            (decimal.Decimal,), str, lambda text: decimal.Decimal(typed(text, str))
        ),
        "fractions.Fraction": whole_numbers(fractions.Fraction, "numerator", "denominator"),
        "uuid.UUID": ValueType((uuid.UUID,), str, lambda text: uuid.UUID(typed(text, str))),
        "datetime.date": ValueType((datetime.date,), str, datetime.date.fromisoformat),
        "datetime.time": _clock(datetime.time),
        "datetime.datetime": _clock(datetime.datetime),
        "datetime.timedelta": whole_numbers(datetime.timedelta, "days", "seconds", "microseconds"),
        "datetime.timezone": ValueType((datetime.timezone,), _offset_data, _offset),
        "zoneinfo.ZoneInfo": ValueType((zoneinfo.ZoneInfo,), _zone_key, _named_zone),
        "pathlib.PurePosixPath": _path(pathlib.PurePosixPath),
        "pathlib.PureWindowsPath": _path(pathlib.PureWindowsPath),
        "pathlib.PosixPath": _path(
            pathlib.PosixPath, pathlib.PurePosixPath if is_windows else None
        ),
        "pathlib.WindowsPath": _path(
            pathlib.WindowsPath, None if is_windows else pathlib.PureWindowsPath
        ),
        "numpy.dtype": ValueType((), dtype_text, dtype_named),
        "numpy.type": ValueType((), _scalar_type_text, lambda text: dtype_named(text).type),
        "numpy.str": ValueType((), str.__str__, lambda text: np.str_(typed(text, str))),
        "numpy.scalar": ValueType((), _scalar_data, _scalar),
    }


@cache
def _names_by_class() -> dict[type, str]:
    return {kind: name for name, known in value_types().items() for kind in known.classes}


def value_type_of(value: Any) -> tuple[str, ValueType] | None:
    is_standard = str(type(value).__module__).partition(".")[0] in sys.stdlib_module_names
    name = _names_by_class().get(type(value)) if is_standard else None
    if isinstance(value, np.dtype):
        name = "numpy.dtype"
    elif isinstance(value, np.generic):
        name = "numpy.str" if isinstance(value, np.str_) else "numpy.scalar"
    elif name == "type" and issubclass(value, np.generic):
        name = "numpy.type"
    return None if name is None else (name, value_types()[name])
