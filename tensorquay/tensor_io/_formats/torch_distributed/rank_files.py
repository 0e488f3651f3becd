"""Finds the set of files that the ranks of a job wrote with `torch.save`, one each."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import count

from tensorquay.plugin_api._errors import DataLossError, InvalidArgumentError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import REFUSALS, listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.index import CheckpointIndex

# The rank follows the last "rank" in a name, or else is its last number apart from "-of-N".
_RANKED = re.compile(r"(.*rank[-_.]?)(\d{1,9})((?:\D.*)?\.(?:pt|pth|bin|ckpt))", re.IGNORECASE)
_NUMBERED = re.compile(r"(|.*?\D)(\d{1,9})((?:[-_]of[-_]\d+)?\D*\.(?:pt|pth|bin|ckpt))")
_WORLD_SIZE = re.compile(r"(?:world_?size[-_]?|[-_]of[-_])(\d{1,9})")


def probe_names(
    source: Source, folder: Location, names: Sequence[str], pattern: str
) -> CheckpointIndex | None:
    sets = defaultdict[str, dict[int, str]](dict)
    for name in sorted(names):
        if fnmatchcase(name, pattern.replace("[", "[[]")) and (
            match := _RANKED.fullmatch(name) or _NUMBERED.fullmatch(name)
        ):
            sets[f"{match[1]}*{match[3]}"][int(match[2])] = name
    # Numbers that do not start at 0 are more likely steps, unless the name says otherwise.
    found = [it for it, files in sets.items() if 0 in files or "rank" in it.lower()]
    models = [it for it in found if "model" in it.lower() and "optim" not in it.lower()]
    if not found:
        return None
    from tensorquay.tensor_io._formats.torch_distributed import assembly

    def holds_parts(it: str) -> bool:
        try:
            return assembly.holds_parts(source, folder.child(sets[it][min(sets[it])]))
        except REFUSALS:
            if "rank" in it.lower():
                raise
            return False

    # Without the model's files, an optimizer's must not be taken for the weights.
    others = [it for it in found if "optim" not in it.lower() or pattern != "*"]
    chosen = list(filter(holds_parts, models or others))
    if len(chosen) > 1:
        raise InvalidArgumentError(
            f"the folder has several sets of ranks' files; name one, with its *: {listed(chosen)}",
            url=str(folder),
        )
    if not chosen:
        return None
    files = sets[name := chosen[0]]
    require = partial(_require_ranks, folder, name, files)
    stated = _WORLD_SIZE.search(name)
    require(max(max(files) + 1, int(stated[1]) if stated else 0))
    locations = [folder.child(files[rank]) for rank in range(len(files))]
    return assembly.assemble(source, locations, require)


def _require_ranks(folder: Location, pattern: str, files: dict[int, str], size: int) -> None:
    """Even a replica's file is needed: it might have held tensors that no other does."""
    if (rank := next(n for n in count() if n not in files)) < size:
        digits = min(map(len, files.values())) - len(pattern) + 1
        is_padded = digits > len(str(min(files)))
        name = pattern.replace("*", str(rank).zfill(digits if is_padded else 0))
        raise DataLossError(
            f"the file of rank {rank} is missing, of {size} ranks; the folder is incomplete",
            url=str(folder.child(name)),
        )
