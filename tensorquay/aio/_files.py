"""`tq.open` behind aiofiles' objects."""

import asyncio
from collections.abc import Callable, Generator
from functools import partial, wraps
from types import TracebackType
from typing import IO, Any, ParamSpec, TypeVar, cast

from aiofiles import threadpool

import tensorquay as tq
from tensorquay.aio._threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")


class _Opening:
    """Await it for the file, or use it in `async with`."""

    def __init__(self, open_file: Callable[[], IO[Any]]) -> None:
        self._open_file = open_file
        self._file: Any = None
        self._discarded = False

    def __await__(self) -> Generator[Any, None, Any]:
        return self._open().__await__()

    async def __aenter__(self) -> Any:
        return await self._open()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            await self.run_in_executor(None, self._file.close)
        else:
            await in_thread(self._give_up, self._give_up)

    async def run_in_executor(self, executor: None, call: Callable[[], T]) -> T:
        """aiofiles sends every operation here, as this object stands in for its loop.

        Nobody can tell how far a cancelled operation got, so it ends the file.
        """
        if self._discarded:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise asyncio.CancelledError  # A `finally` must not turn it into a failure.
            raise tq.FailedPreconditionError(
                "the file was given up when an operation was cancelled; open it again",
                url=self._file.name,
            )
        return await in_thread(call, self._interrupt)

    async def _open(self) -> Any:
        if self._file is not None:
            raise tq.InvalidArgumentError("this was opened already; call open again")
        await in_thread(self._start, self._give_up)
        wrap = cast(Any, threadpool).wrap  # Documented, but absent from the stubs.
        file = wrap(self._file, loop=self)
        if hasattr(self._file, "abort"):
            file.abort = partial(in_thread, self._give_up, self._give_up)
        return file

    def _start(self) -> None:
        self._file = self._open_file()

    def _interrupt(self) -> None:
        self._discarded = hasattr(self._file, "abort")
        self._give_up()

    def _give_up(self) -> None:
        if self._file is not None:
            getattr(self._file, "abort", self._file.close)()


def _mirror_opener(function: Callable[P, IO[Any]]) -> Callable[P, _Opening]:
    @wraps(function)
    def mirrored(*arguments: P.args, **options: P.kwargs) -> _Opening:
        return _Opening(partial(function, *arguments, **options))

    return mirrored


open = _mirror_opener(tq.open)
