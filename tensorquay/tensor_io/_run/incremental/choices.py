"""Decides for each piece whether it is referred to, patched or stored whole, and in which file."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.incremental.index import written_by
from tensorquay.tensor_io._model.index import Chain, Patch, Piece
from tensorquay.tensor_io._model.limits import INDEX_BYTES
from tensorquay.tensor_io._model.outgoing import batches
from tensorquay.tensor_io._ranks.planning import PlannedPiece, bits_of, spread
from tensorquay.tensor_io._read.patching import WIDEST_FRAME_GAP
from tensorquay.tensor_io._read.spans import WIDEST_GAP
from tensorquay.tensor_io._run.incremental.baseline import PieceId

_MOST_PATCHES = 20
_MOST_PATCHES_ON_SMALL_FILES = 8
"""A first save writes many small files. They cost a load time, and leave less for patches."""
_FEW_FILES = 16
_MOST_EXTRA_BYTES = 0.45
"""What a load may read beyond the values, as a share of them. The index has the rest up to half."""
_PATCHES_FOR_FOLLOWERS = 4
"""A new base keeps this many, so that a follower that is a few steps behind need not read it."""
_INDEX_BYTES_FOR_A_PATCH = 64  # Twice what one takes, so that patches fill half an index at most.
_FILES_FOR_STEADY_PIECES = 256
_SMALLEST_FILE, _LARGEST_STEADY_FILE = 32 << 10, 16 << 20


class Offer(NamedTuple):
    """What a rank's host copy says of one of its pieces."""

    hash: str
    """Empty for a piece that is known to be replaced, and is hashed as it is written."""
    old_hash: str | None
    patch_bytes: int


@dataclass(eq=False)
class Choice:
    key: PieceId
    planned: PlannedPiece
    hash: str
    old: Piece | None = None
    """The baseline's piece, if this is equal to it or patches it."""
    patch_bytes: int = 0
    is_whole: bool = True
    company: str = "steady"
    """Pieces that are likely to be replaced together share large files, and others small ones."""
    patches_for_followers: int = _PATCHES_FOR_FOLLOWERS
    base: tuple[Location, int] | None = None
    patch: Patch | None = None

    @property
    def nbytes(self) -> int:
        return self.planned.nbytes

    def piece(self, step: int, checksums: bytes) -> Piece:
        """What the new index says. `checksums` are empty if nothing was written for the piece."""
        old, (start, shape) = self.old, self.key.box
        if old is None or old.chain is None:
            assert self.base is not None
            place, chain = self.base, Chain(self.hash, step, (), 0)
        else:
            place, checksums = self.base or (old.file, old.offset), checksums or old.digests
            chain = self._continued(old.chain)
        return Piece(*place, self.nbytes, None, checksums, start, shape, chain=chain)

    def _continued(self, old: Chain) -> Chain:
        patches = (*old.patches, *filter(None, [self.patch]))
        chain = Chain(self.hash, old.first_step, patches, old.applied)
        if not self.is_whole:
            return _keeping(chain, max(len(patches) - old.applied, _PATCHES_FOR_FOLLOWERS))
        chain = _keeping(chain, self.patches_for_followers)
        return chain._replace(applied=len(chain.patches))


def _keeping(chain: Chain, count: int) -> Chain:
    if (dropped := len(chain.patches) - count) <= 0:
        return chain
    first_step = chain.patches[dropped - 1].step
    return Chain(chain.hash, first_step, chain.patches[dropped:], max(chain.applied - dropped, 0))


def choose(
    key: PieceId, planned: PlannedPiece, offers: Sequence[Sequence[Offer]], old: Piece | None
) -> Choice:
    """Refers to the old piece or patches it, if a rank can. `offers` are by rank and position."""
    by_holder = {(rank, at): offers[rank][at] for rank, at in planned.holders}
    choice = Choice(key, planned, by_holder[planned.holders[0]].hash)
    if old is None or old.chain is None:
        return choice
    able = [holder for holder, offer in by_holder.items() if offer.old_hash == old.chain.hash]
    if choice.hash == old.chain.hash:
        choice.old, choice.is_whole = old, False
    elif able:
        choice.old, choice.is_whole = old, False
        choice.planned = planned._replace(holders=able)
        choice.patch_bytes = by_holder[able[0]].patch_bytes
    return choice


def note_company(choice: Choice, old: Piece | None, last_attempt: str | None) -> None:
    """A piece that two saves running have stored whole will probably be replaced by the next."""
    if choice.is_whole and old is not None and written_by(old.file.name)[1] == last_attempt:
        choice.company = "changing"


def bound_chains(choices: Sequence[Choice], file_sizes: Mapping[str, int]) -> None:
    most = min(_MOST_PATCHES, INDEX_BYTES.most // (_INDEX_BYTES_FOR_A_PATCH * len(choices) + 1))
    small = min(sum(choice.nbytes for choice in choices) // _FEW_FILES, _LARGEST_STEADY_FILE)
    for choice in choices:
        if choice.old is not None and choice.patch_bytes:
            sizes = [*(patch.nbytes for patch in choice.old.patches), choice.patch_bytes]
            is_small = file_sizes[choice.old.file.name] < small
            limit = min(most, _MOST_PATCHES_ON_SMALL_FILES) if is_small else most
            if len(sizes) > limit or sum(sizes) > _MOST_EXTRA_BYTES * choice.nbytes:
                choice.is_whole, choice.company = True, "patched"


def bound_waste(choices: Sequence[Choice], sizes: Mapping[str, int]) -> None:
    """Stores a piece anew if it keeps more dead bytes in the run than it has itself.

    A file's dead bytes are shared out among its pieces by their sizes, so in all a step keeps no
    more of them than its own size.
    """
    staying = [choice for choice in choices if not choice.is_whole]
    live, users = Counter[str](), Counter[str]()
    for choice in staying:
        for name, nbytes in _places(choice):
            live[name] += nbytes
            users[name] += choice.nbytes
    for choice in staying:
        if sum((sizes[it] - live[it]) / max(users[it], 1) for it, _ in _places(choice)) > 1:
            choice.is_whole, choice.patches_for_followers = True, min(choice.patch_bytes, 1)


def _places(choice: Choice) -> Iterable[tuple[str, int]]:
    old = choice.old
    assert old is not None
    patches = old.chain.patches if old.chain else ()
    return [(old.file.name, old.nbytes), *((it.file.name, it.nbytes) for it in patches)]


def bound_reading(choices: Sequence[Choice]) -> None:
    """Stores the worst pieces anew, while a load would read too much beyond the values."""
    most = _MOST_EXTRA_BYTES * sum(choice.nbytes for choice in choices)
    while True:  # A piece that goes widens the gaps beside it.
        extra = _extra_bytes([choice for choice in choices if not choice.is_whole])
        worst = [it for it, nbytes in extra.items() if nbytes > _MOST_EXTRA_BYTES * it.nbytes]
        if not worst or sum(extra.values()) <= most:
            return
        for choice in worst:
            choice.is_whole = True


def _extra_bytes(staying: Sequence[Choice]) -> dict[Choice, float]:
    """Each piece's patches, and its share of the dead bytes that a load reads to save requests."""
    extra: dict[Choice, float] = {}
    reads: defaultdict[tuple[str, int], list[tuple[int, int, Choice]]] = defaultdict(list)
    for choice in staying:
        old = choice.old
        assert old is not None
        extra[choice] = choice.patch_bytes + sum(patch.nbytes for patch in old.patches)
        reads[old.file.name, WIDEST_GAP].append((old.offset, old.nbytes, choice))
        for patch in old.patches:
            reads[patch.file.name, WIDEST_FRAME_GAP].append((patch.offset, patch.nbytes, choice))
    for (_, widest), spans in reads.items():
        spans.sort(key=lambda it: it[:2])
        gaps = (after - at - nbytes for (at, nbytes, _), (after, _, _) in pairwise(spans))
        if dead := sum(gap for gap in gaps if 0 < gap <= widest):
            users = max(sum(choice.nbytes for *_, choice in spans), 1)
            for *_, choice in spans:
                extra[choice] += dead * choice.nbytes / users
    return extra


class _Item(NamedTuple):
    choice: Choice
    position: int
    """In its rank's list of pieces."""
    nbytes: int


_Files: TypeAlias = dict[str, tuple[int, list[int]]]


class Layout:
    """Gives what has to be written to ranks and files, and notes each place in its Choice."""

    def __init__(self, step: int, name_file: Callable[[int, str], Location], largest: int) -> None:
        self._step, self._name_file, self._largest = step, name_file, largest
        self.sizes: dict[str, int] = {}
        self.writers: dict[Choice, tuple[int, int]] = {}
        """The rank that writes each, and the piece's position there."""

    def assign(self, choices: Sequence[Choice], world_size: int) -> list[_Files]:
        """For each rank, the size of each file that it writes and the positions of its pieces."""
        written = [choice for choice in choices if choice.is_whole or choice.patch_bytes]
        by_holder = {holder: choice for choice in written for holder in choice.planned.holders}
        costs = [
            it.planned._replace(nbytes=it.is_whole * it.nbytes + it.patch_bytes) for it in written
        ]
        return [
            self._assign_files(rank, [(by_holder[rank, at], at) for at, _ in sorted(own)])
            for rank, own in enumerate(spread(costs, world_size))
        ]

    def _assign_files(self, rank: int, own: list[tuple[Choice, int]]) -> _Files:
        groups: defaultdict[str, list[_Item]] = defaultdict(list)
        for choice, position in own:
            self.writers[choice] = rank, position
            if choice.is_whole:
                groups[choice.company].append(_Item(choice, position, choice.nbytes))
            if choice.patch_bytes:
                groups["patch"].append(_Item(choice, position, choice.patch_bytes))
        # A file is freed only with its last piece, so those of unknown future get small files.
        steady = sum(item.nbytes for item in groups["steady"]) // _FILES_FOR_STEADY_PIECES
        steady = min(max(steady, _SMALLEST_FILE), _LARGEST_STEADY_FILE, self._largest)
        files = {}
        for group, items in groups.items():
            for batch in batches(items, steady if group == "steady" else self._largest):
                file, offset = self._name_file(rank, "patch" if group == "patch" else "base"), 0
                # Patches that only followers read come last, and wide types first to align them.
                batch.sort(key=lambda it: (it.choice.is_whole, -bits_of(it.choice.key.dtype)))
                for choice, _, nbytes in batch:
                    if group == "patch":
                        choice.patch = Patch(file, offset, nbytes, self._step)
                    else:
                        choice.base = file, offset
                    offset += nbytes
                files[file.name] = offset, [it.position for it in batch]
                self.sizes[file.name] = offset
        return files
