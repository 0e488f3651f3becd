"""Reads a pickle as a description of what it would build, without building any of it.

Nothing is imported, called or even hashed. Python's own unpickler cannot promise that, whatever
its `find_class`: it allocates the sizes that a file asks for, and hashing a deep key crashes it.
"""

import pickletools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, cast

from tensorquay.plugin_api._errors import Error, InvalidArgumentError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import Cursor, corrupt
from tensorquay.tensor_io._model.limits import TENSOR_COUNT, Limit

OPERATIONS = Limit("number of operations in a pickle", 40 * TENSOR_COUNT.most)
_OPERATIONS_PER_CHECK = 4096
_INTEGER_BITS = Limit("size of a pickled integer in bits", 4096)
_NAME_CHARACTERS = Limit("length of a pickled class's name", 1000)


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


@dataclass(slots=True, eq=False)
class Call:
    """An object, dict or set that a call would make, and what would then be put in it."""

    callee: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: Sequence[Any] = ()
    pairs: Sequence[tuple[Any, Any]] = ()
    """Most calls have neither items nor pairs, and two empty lists would treble their size."""
    is_new: bool = False
    """The arguments are for the class's `__new__`, as a named tuple's are."""

    @property
    def name(self) -> str:
        return self.callee.name if type(self.callee) is Global else "?"


@dataclass(slots=True, eq=False)
class Persistent:
    """A reference to something that is stored outside the pickle."""

    id: Any


@dataclass(slots=True, eq=False)
class Refused:
    """A value that is past a limit."""

    type_name: str
    problem: Error


DICT = Global("builtins.dict")
_SET, _FROZENSET = Global("builtins.set"), Global("builtins.frozenset")
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}

_LITERALS = {
    "BININT", "BININT1", "BININT2", "FLOAT", "BINFLOAT", "UNICODE", "BINUNICODE",
    "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def _global(module: Any, name: Any, location: Location) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError("a class's name is not a string")
    _NAME_CHARACTERS.check(len(module) + len(name), location)
    return Global(f"{_PYTHON2_MODULES.get(module, module)}.{name}")


def _pairs(values: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _extended(held: Sequence[Any], more: list[Any]) -> list[Any]:
    if type(held) is not list:
        return more
    held.extend(more)
    return held


class Unpickler:
    """Reads one pickle after another. `persistents` gathers the references in all of them.

    With `resolve`, each reference is replaced by what that gives for it.
    """

    def __init__(
        self,
        stream: IO[bytes] | Cursor,
        location: Location,
        size: int,
        stored_size: int,
        resolve: Callable[[Any], Any] | None = None,
    ) -> None:
        most = min(OPERATIONS.most, (1 << 20) + 8 * stored_size)
        self._operations = OPERATIONS._replace(most=most)
        # torch.save numbers each object, which takes five bytes, and over one when deflated.
        most = (1 << 19) + min(size // 5, stored_size)
        self._objects, self._made = Limit("number of objects in a pickle", most), 0
        self._stream, self._location = cast(IO[bytes], stream), location
        self._resolve = resolve
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self.persistents: list[Persistent] = []

    def load(self) -> Any:
        self._stack, self._marks, self._memo = [], [], {}
        try:
            for count, (opcode, argument, _) in enumerate(pickletools.genops(self._stream)):
                if not count % _OPERATIONS_PER_CHECK:
                    self._operations.check(count, self._location)
                    objects = max(self._made + len(self._marks), len(self._memo))
                    self._objects.check(objects, self._location)
                self._step(opcode.name, argument)
            (result,) = self._stack
        except Error:
            raise
        except (ValueError, LookupError, AttributeError, OverflowError) as error:
            raise corrupt(self._location, f"the pickle is malformed ({error!r:.200})") from error
        return result

    def _marked(self) -> list[Any]:
        values, self._stack = self._stack, self._marks.pop()
        return values

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" if 0 <= argument < 1 << 32:
                self._memo[argument] = self._stack[-1]
            case _ if opcode in _LITERALS:
                self._stack.append(argument)
            case "BINGET" | "LONG_BINGET" | "GET":
                self._stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(self._stack)
                self._stack = []
            case "MEMOIZE":
                self._memo[len(self._memo)] = self._stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._take(1) if opcode == "APPEND" else self._marked()
                target = self._stack[-1]
                if type(target) is list:
                    target.extend(values)
                else:
                    target.items = _extended(target.items, values)
            case "SETITEM" | "SETITEMS":
                values = self._take(2) if opcode == "SETITEM" else self._marked()
                self._stack[-1].pairs = _extended(self._stack[-1].pairs, _pairs(values))
            case "BUILD":
                state = self._stack.pop()
                if type(self._stack[-1]) is not Call:
                    raise ValueError("state is given to something that is not an object")
                self._stack[-1].state = state
            case "POP" if self._stack:
                self._stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _ if opcode in _CONSTANTS:
                self._stack.append(_CONSTANTS[opcode])
            case _:
                value = self._make(opcode, argument)  # It may change which stack is current.
                self._made += type(value) is not int
                self._stack.append(value)

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _TUPLE_SIZES:
                return tuple(self._take(_TUPLE_SIZES[opcode]))
            case "TUPLE":
                return tuple(self._marked())
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *keywords = self._take(3 if opcode == "NEWOBJ_EX" else 2)
                if type(args) is not tuple:
                    raise ValueError("the arguments of a call are not a tuple")
                return Call(callee, args, items=keywords or (), is_new=opcode != "REDUCE")
            case "BINPERSID" | "PERSID":
                key = argument if opcode == "PERSID" else self._stack.pop()
                if self._resolve is not None:
                    return self._resolve(key)
                self.persistents.append(Persistent(key))
                return self.persistents[-1]
            case "EMPTY_LIST" | "LIST":
                return self._marked() if opcode == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return Call(DICT, pairs=_pairs(self._marked()) if opcode == "DICT" else ())
            case "EMPTY_SET":
                return Call(_SET)
            case "FROZENSET":
                return Call(_FROZENSET, items=self._marked())
            case "INT" | "LONG" | "LONG1" | "LONG4":
                try:
                    _INTEGER_BITS.check(argument.bit_length(), self._location)
                except InvalidArgumentError as problem:
                    return Refused("builtins.int", problem.with_traceback(None))
                return argument
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                # These are Python 2's strings, which hold text and binary data alike.
                return argument.encode("latin1").decode(errors="surrogateescape")
            case "GLOBAL" | "STACK_GLOBAL" | "INST":
                module, name = self._take(2) if argument is None else argument.split(" ", 1)
                found = _global(module, name, self._location)
                return Call(found, tuple(self._marked())) if opcode == "INST" else found
            case "OBJ":
                callee, *args = self._marked()
                return Call(callee, tuple(args))
            case "EXT1" | "EXT2" | "EXT4":
                return Global(f"extension {argument}")
            case "DUP":
                return self._stack[-1]
        raise ValueError(f"{opcode} cannot be used here")
