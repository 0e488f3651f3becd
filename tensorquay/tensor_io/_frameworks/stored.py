"""Arrays that only go on to a writer or a tool. Unlike NumPy's, they keep a stand-in dtype."""

from typing import Any

import numpy as np

from tensorquay.tensor_io._frameworks.numpy import TAKES_WHOLE_ARRAYS as TAKES_WHOLE_ARRAYS
from tensorquay.tensor_io._frameworks.numpy import resolve_device as resolve_device
from tensorquay.tensor_io._model.index import Array, Entry


def allocate(entry: Entry, dtype: np.dtype[Any], device: None) -> Array:
    return np.empty(entry.shape, dtype)


def finish(entry: Entry, filled: Array, kind: str, device: None) -> Array:
    return filled
