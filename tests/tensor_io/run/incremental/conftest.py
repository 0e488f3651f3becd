import pytest

import tensorquay as tq
from tests.support.folder_steps import cache_home as cache_home
from tests.support.mirrors import quick as quick
from tests.support.saves import root as root


@pytest.fixture
def in_order():
    """Operations come in one order, so that a number names one, and no cache hides a loss."""
    tq.configure(io={"max_concurrency": 1}, cache={"max_bytes": 0})
