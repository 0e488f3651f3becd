"""`open`, `fs`, `load`, `save`, `convert` and `diff` for asyncio, run in the loop's executor."""

import tensorquay as _tq
from tensorquay.aio import fs
from tensorquay.aio._files import open
from tensorquay.aio._threads import as_async as _as_async

__all__ = ["convert", "diff", "fs", "load", "open", "save"]

convert = _as_async(_tq.convert)
diff = _as_async(_tq.diff)
load = _as_async(_tq.load)
save = _as_async(_tq.save)
