"""The line that a warning points at."""

from contextlib import contextmanager

import pytest

from tensorquay.plugin_api import _warnings as warnings


def test_a_warning_at_the_end_of_a_with_block_points_at_the_block():
    @contextmanager
    def block():
        yield
        warnings.warn("late", stacklevel=2)

    with pytest.warns(UserWarning, match="late") as seen, block():
        pass
    assert seen[0].filename == __file__
