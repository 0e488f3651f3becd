"""Opens the file of every rank, and checks that they are of one save."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import DataLossError, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.deepspeed import paths
from tensorquay.tensor_io._formats.deepspeed.states import StatesFile, find, missing
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.limits import ZERO_RANKS

OPTIMIZER = "optimizer_state_dict"
_OPTIMIZER_FILE = re.compile(r"(|bf16_|fp16_)zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")


def mixed(location: Location, problem: str) -> DataLossError:
    return DataLossError(
        f"the folder mixes files of different saves: {problem}; keep those of one save only",
        url=str(location),
    )


class Ranks:
    """`optimizers` has the file of each rank, in order."""

    def __init__(self, source: Source, folder: Location, names: Sequence[str]) -> None:
        self._source, self._folder = source, folder
        self._listed = set(names) if paths.can_list(source, folder) else None
        found = {name: it[1] for name in sorted(names) if (it := _OPTIMIZER_FILE.fullmatch(name))}
        if not found:
            raise self._without_optimizer(names)
        if len(set(found.values())) > 1:
            raise mixed(folder, f"it has the prefixes {listed(found.values())}")
        template = next(iter(found.values())) + paths.OPTIMIZER_FILE
        first = self.open(template.format(0))
        self.count = _rank_count(first)
        if spare := sorted(found.keys() - set(map(template.format, range(self.count)))):
            raise mixed(folder, f"it was saved by {self.count} ranks, yet has {listed(spare)}")
        self.optimizers = self.of_every_rank(template, first, _optimizer_marks)

    def open(self, name: str) -> StatesFile:
        return StatesFile(self._source, self._folder.child(name))

    def require(self, template: str) -> None:
        """Names a missing file before any time is spent on the others."""
        for name in map(template.format, range(self.count)):
            if self._listed is not None and name not in self._listed:
                raise missing(self._folder.child(name))

    def of_every_rank(
        self, template: str, first: StatesFile, marks_of: Callable[[StatesFile], dict[str, Any]]
    ) -> list[StatesFile]:
        """`marks_of` gives the values that are equal in all the files of one save."""
        self.require(template)
        expected = marks_of(first)

        def checked(name: str) -> StatesFile:
            marks = marks_of(file := self.open(name))
            for what in expected:
                if marks[what] != expected[what]:
                    raise mixed(file.location, f"{name} and {first.location.name} differ in {what}")
            return file

        tasks = [partial(checked, template.format(rank)) for rank in range(1, self.count)]
        return [first, *runtime.workers.run_all(tasks)]

    def _without_optimizer(self, names: Sequence[str]) -> Exception:
        if paths.MODEL_FILE in names:
            state = self.open(paths.MODEL_FILE).state
            if find(state, "param_shapes") is None:
                return UnimplementedError(
                    "this DeepSpeed checkpoint was saved without ZeRO, so nothing is to be "
                    f"consolidated: open {paths.MODEL_FILE}, which has the weights under 'module'",
                    url=str(self._folder),
                )
        name = paths.OPTIMIZER_FILE.format(0)
        problem = f"{name} or bf16_{name} is missing, as is every other rank's part of the weights"
        if paths.MODEL_FILE in names:
            problem += f". {paths.MODEL_FILE} has them under 'module', in the dtype of training"
        return DataLossError(problem, url=str(self._folder))


def _rank_count(file: StatesFile) -> int:
    count = find(file.state, OPTIMIZER, "partition_count")
    if type(count) is list and count:  # Stages 1 and 2 give a count for each group.
        if any(other != count[0] for other in count):
            raise paths.refusal(file.location, paths.EXPERTS)
        count = count[0]
    if type(count) is not int or count < 1:
        raise paths.refusal(file.location, "an unknown form of partition_count")
    ZERO_RANKS.check(count, file.location)
    return count


def _optimizer_marks(file: StatesFile) -> dict[str, Any]:
    """A save has no identity of its own, but the optimizers of all ranks move in step."""
    zero = find(file.state, OPTIMIZER)
    inner = find(zero, "base_optimizer_state") or find(zero, OPTIMIZER)
    groups = find(inner, "param_groups")
    group = groups[0] if type(groups) is list and groups else None
    steps = [find(inner, "state", 0, "step"), find(group, "step")]
    steps.append(find(zero, "base_optimizer_state_step"))
    return {
        "the number of ranks": _rank_count(file),
        "DeepSpeed's version": find(file.state, "ds_version"),
        "the optimizer's step": list(map(file.number, steps)),
        "the learning rate": file.number(find(group, "lr")),
    }


def model_marks(file: StatesFile) -> dict[str, Any]:
    keys = "global_steps", "ds_version", "param_shapes", "frozen_param_shapes"
    return {key: find(file.state, key) for key in keys}
