"""The functions of `tq.fs`, to be awaited. `walk` is for `async for`."""

from collections.abc import AsyncIterator
from functools import wraps as _wraps
from typing import Any

from tensorquay import fs as _fs
from tensorquay.aio._threads import in_thread as _in_thread
from tensorquay.aio._threads import mirror as _mirror

__all__ = list(_fs.__all__)

copy = _mirror(_fs.copy)
exists = _mirror(_fs.exists)
glob = _mirror(_fs.glob)
isdir = _mirror(_fs.isdir)
listdir = _mirror(_fs.listdir)
makedirs = _mirror(_fs.makedirs)
mkdir = _mirror(_fs.mkdir)
remove = _mirror(_fs.remove)
rename = _mirror(_fs.rename)
rmdir = _mirror(_fs.rmdir)
rmtree = _mirror(_fs.rmtree)
scandir = _mirror(_fs.scandir)
stat = _mirror(_fs.stat)


@_wraps(_fs.walk)
async def walk(*arguments: Any, **options: Any) -> AsyncIterator[tuple[str, list[str], list[str]]]:
    steps = await _mirror(_fs.walk)(*arguments, **options)
    while step := await _in_thread(lambda: next(steps, None)):
        yield step
