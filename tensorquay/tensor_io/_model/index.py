"""What every format parser produces: names, dtypes, shapes, and where the bytes are."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorquay.plugin_api._errors import Error
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._model import oddities
from tensorquay.tensor_io._model.checksums import Checksum

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]
PieceKey: TypeAlias = tuple[Location, int, int]

RESERVED_PREFIX = "tensorquay."
METRICS_KEY = "tensorquay.metrics"

FRAMEWORKS = ("numpy", "torch", "jax")
KINDS = (*FRAMEWORKS, "torch.parameter", "torch.frozen_parameter")
"""The sorts of object that a tensor can come back as. Each starts with its framework."""


class Patch(NamedTuple):
    """Where the changes are that one step made to a piece."""

    file: Location
    offset: int
    nbytes: int
    step: int


class Chain(NamedTuple):
    """How the values of a piece in an incremental run came about."""

    hash: str
    """Of the final values."""
    first_step: int
    """The step that stored the values which the first patch applies to."""
    patches: tuple[Patch, ...]
    applied: int
    """The stored bytes already have this many of the patches, which only followers need."""


@dataclass(slots=True, eq=False)
class Piece:
    """The stored bytes of a tensor, or of one box of it.

    The parser has checked that the piece lies in the file, and the elements in the piece.
    """

    file: Location
    offset: int
    nbytes: int
    checksum: Checksum | None = None
    """How `digests` were computed over the whole piece."""
    digests: bytes = b""
    start: Shape | None = None
    """Where the box sits in the tensor. None, along with `shape`, if it is the whole tensor."""
    shape: Shape | None = None
    first: int = 0
    """The position of the first element in the piece, in bytes."""
    strides: Shape | None = None
    """In bytes, none negative. None for C order."""
    swapped: bool = False
    """The elements are big-endian."""
    decode: Callable[[memoryview, bool], Array] | None = None
    """For pieces that are not plain elements (compressed, strings): `decode(stored, verify)`
    gives the box, having checked the format's own checksum if `verify`.
    """
    unchecked: bool = False
    """The format has no checksum for `decode` to check."""
    unpack: Callable[[memoryview, bool], memoryview] | None = None
    """For a storage that several tensors may view: `unpack(stored, verify)` does the work that they
    share. It gives checked bytes in memory of their own, which `decode` then takes as `stored`.
    """
    decoded_bytes: int = 0
    """The memory that `unpack` and `decode` allocate, which is reserved in the buffer budget."""
    decode_into: Callable[[memoryview, memoryview, bool], None] | None = None
    """A shortcut beside `decode`, for when the whole box is wanted as it is:
    `decode_into(stored, target, verify)` fills the bytes of the box, in C order.
    """
    locate: Callable[[], "Piece"] | None = None
    """For a large container of plain elements, beside `decode`: finds them with a few small reads,
    so that they can be read in parts. It gives a piece for the same box, and remembers it.
    """
    is_partition: bool = False
    """Its CRC covers many tensors, so reading one does not fetch the rest to check it."""
    chain: Chain | None = None

    @property
    def patches(self) -> tuple[Patch, ...]:
        """What turns the stored bytes into the values, which `digests` are of."""
        return self.chain.patches[self.chain.applied :] if self.chain else ()

    @property
    def files(self) -> tuple[Location, ...]:
        """Those that a read needs."""
        return self.file, *(patch.file for patch in self.patches)

    @property
    def key(self) -> PieceKey:
        """Equal for the pieces that view the same stored bytes."""
        return self.file, self.offset, self.nbytes


class Packing(NamedTuple):
    """The real type and shape of a sub-byte or quantized tensor, which is read as `uint8`."""

    name: str
    shape: Shape


@dataclass(slots=True, eq=False)
class Entry:
    """One tensor as it is read, in native byte order. Its pieces tile it exactly.

    Tied tensors are several names for one `Entry` object. Byte strings have the dtype `object`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    pieces: tuple[Piece, ...]
    packing: Packing | None = None
    problem: Error | None = None
    """Why this one tensor cannot be read. It stays listed, so that nothing drops it silently."""
    is_rank_part: bool = False
    """It is what one rank held of a larger tensor, whose other parts are in other files."""

    @classmethod
    def unreadable(cls, name: str, problem: Error) -> "Entry":
        oddities.current().doubts_index = True
        return cls(name, np.dtype(np.uint8), (0,), (), problem=problem)

    def require_readable(self) -> None:
        if self.problem is not None:
            error = copy.copy(self.problem)  # Entries share it, and threads may raise it at once.
            error.payload = {"tensor": self.name, **error.payload}
            error.args = (
                f"{error.args[0]}. To read the tensors other than {self.name!r:.200}, choose them "
                "with names= (--exclude in a command); `tensorquay inspect` lists them",
            )
            raise error

    @property
    def nbytes(self) -> int:
        if self.dtype.hasobject:
            return sum(piece.nbytes for piece in self.pieces)
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_decoded_whole(self) -> bool:
        """Reading it in parts would decode a large piece again for each."""
        return any(piece.decode and not piece.locate for piece in self.pieces)

    @property
    def is_checksummed(self) -> bool:
        for piece in self.pieces:  # A loop, because `all` takes three times as long.
            if piece.unchecked or not (piece.checksum or piece.decode or not piece.nbytes):
                return False
        return True


@dataclass(frozen=True, slots=True)
class TensorRef:
    """Stands for a tensor in a tree. `kind` is the sort of object that was saved."""

    name: str
    kind: str = "numpy"


@dataclass(frozen=True, slots=True)
class FlatTree:
    """The tree that is a plain dict of all the tensors, in order, all of one kind."""

    kind: str = "numpy"


@dataclass(eq=False)
class CheckpointIndex:
    """A parsed checkpoint.

    A parser leaves the `tensorquay.` keys that a writer was given in `metadata`; the tree and the
    aliases in them are applied afterwards, in the same way for every format.
    """

    format: str
    entries: dict[str, Entry]
    metadata: dict[str, Any] = field(default_factory=dict)
    tree: Any = FlatTree()
    """The state with a `TensorRef` in place of each tensor."""
    check_containers: Callable[[], None] | None = None
    """Verifies what reading the tensors does not touch, such as the headers of shards."""
    metrics: str | None = None
    """The metrics of a run's step, as the stored JSON text."""
    has_objects: bool = False
    """The tree has placeholders whose fields `tree.opened` gives."""
    was_flattened: bool = False
    """The writer turned the keys of dicts into text, and left out the empty ones."""
