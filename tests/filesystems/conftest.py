import uuid

import pytest

from tests.support.watched import Watched


@pytest.fixture
def watched():
    return Watched()


@pytest.fixture(params=["local", "memory", "cached"])
def folder(request, tmp_path):
    """The URL of an empty folder, on each path that a read can take."""
    if request.param == "local":
        return str(tmp_path)
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else Watched("cached").url
