"""The sources of a conversion: which of their tensors it takes, and under what names."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tensorquay.tensor_io._api.chosen import Chosen, slashed
from tensorquay.tensor_io._api.renaming import NewName
from tensorquay.tensor_io._model.names import Names, choose_names
from tensorquay.tensor_io._read.checkpoint import Checkpoint


@dataclass(eq=False)
class Input:
    checkpoint: Checkpoint
    component: str = ""
    """The subfolder of a model that it is in. Patterns see this before its tensors' names."""
    prefix: str = ""
    """That of the subtree, as it is stored."""
    names: dict[str, str] = field(default_factory=dict)
    """The new name of each tensor that is taken, by its stored name."""
    uncast: set[str] = field(default_factory=set)
    """The stored names of the tensors that keep their dtype."""

    def choose(self, subtree: str | None, new_name: NewName | None) -> None:
        names = {name: name for name in self.checkpoint}
        if subtree := (subtree or "").strip("/"):
            self.prefix = f"{subtree}/"
            names = self._under(self.prefix, str) or self._under(
                slashed(subtree).removesuffix("/") + "/", slashed
            )
            if not names:
                index, kinds = self.checkpoint._index, self.checkpoint._saved_kinds(None)
                whole = Chosen(index.tree, index.entries, kinds, 0, self.checkpoint._location)
                raise whole.no_subtree(subtree)
        pairs = ((old, new_name(name) if new_name else name) for old, name in names.items())
        self.names = {old: new for old, new in pairs if new is not None}

    def label(self, name: str) -> str:
        return f"{self.component}/{name}" if self.component else name

    def _under(self, prefix: str, spelling: Callable[[str], str]) -> dict[str, str]:
        return {it: it[len(prefix) :] for it in self.checkpoint if spelling(it).startswith(prefix)}


def apply_patterns(inputs: Sequence[Input], names: Names, exclude: Names, uncast: Names) -> None:
    """A pattern is for the stored names. If it matches none, it is tried on the new ones."""
    if names is exclude is uncast is None:
        return
    stored: dict[str, list[tuple[Input, str]]] = {}
    new: dict[str, list[tuple[Input, str]]] = {}
    for source in inputs:
        for name in source.checkpoint:
            stored.setdefault(source.label(name), []).append((source, name))
        for old, name in source.names.items():
            new.setdefault(name, []).append((source, old))
    url = inputs[0].checkpoint._location

    def matches(patterns: Names) -> Iterable[tuple[Input, str]]:
        for name in choose_names(stored, patterns, url, lambda pattern: True):
            if name in stored:
                yield from stored[name]
            else:  # With the stored names among them, the error can suggest either kind.
                for match in choose_names({**stored, **new}, name, url):
                    yield from new[match]

    wanted = set(matches(names)) - set(matches(() if exclude is None else exclude))
    for source, name in matches(() if uncast is None else uncast):
        source.uncast.add(name)
    for source in inputs:
        source.names = {old: it for old, it in source.names.items() if (source, old) in wanted}
