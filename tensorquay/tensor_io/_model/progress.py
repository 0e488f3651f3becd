"""Reports how far a load or a save has come."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tensorquay._imports import import_part
from tensorquay.plugin_api._errors import InvalidArgumentError

ProgressOption: TypeAlias = bool | Callable[[int, int], object] | None
"""True for a bar on a terminal, or a function of the bytes done and the bytes in all."""


class Progress:
    """Calls back from one thread at a time, with a count that never falls."""

    def __init__(self, callback: Callable[[int, int], object] = lambda done, total: None) -> None:
        self.callback = callback
        self._lock = threading.Lock()
        self._done = self._shown = self._total = 0

    def expect(self, nbytes: int) -> None:
        """Raises the total, so that at least `nbytes` remain to be done."""
        self._total = max(self._total, self._done + nbytes)

    def restart(self) -> None:
        """The work begins again. The count that is shown waits until the work has caught up."""
        self._done = self._total = 0

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            self._shown = max(self._shown, self._done)
            self._total = max(self._total, self._shown)
            self.callback(self._shown, self._total)


@contextmanager
def reporting(option: ProgressOption, label: str) -> Iterator[Progress]:
    if callable(option):
        yield Progress(option)
    elif option is True:
        tqdm = import_part("tqdm").tqdm
        with tqdm(desc=label, unit="B", unit_scale=True, leave=False, disable=None) as bar:

            def draw(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield Progress(draw)
    elif option is None or option is False:
        yield Progress()
    else:
        raise InvalidArgumentError("progress must be True, False or a function of (done, total)")
