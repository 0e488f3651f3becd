import functools
import subprocess
import sys

import pytest

from tests.support.requirements import need_module, tensorflow_python
from tests.tensor_io.formats.crafting import ROOT, SAMPLES


@pytest.fixture(scope="session", params=["committed", "fresh"])
def samples(request, tmp_path_factory):
    """Gives a peer's folder of samples: as committed, and as the installed peer writes them now."""

    @functools.cache
    def folder(peer):
        if request.param == "committed":
            return SAMPLES / peer
        if peer == "tensorflow":
            python = tensorflow_python()
        else:
            need_module(peer)
            python = sys.executable
        root = tmp_path_factory.mktemp(peer)
        command = [python, "-m", "tests.tensor_io.formats.makers.make_samples", peer, root]
        subprocess.run(command, cwd=ROOT, check=True)
        return root / peer

    return folder
