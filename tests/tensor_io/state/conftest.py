import json

import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats.folder.index import encode_index
from tensorquay.tensor_io._state import registered


@pytest.fixture(autouse=True)
def _no_registrations():
    yield
    registered.BY_CLASS.clear()
    registered.BY_NAME.clear()


@pytest.fixture
def load_tree(tmp_path):
    """Loads a checkpoint without tensors that has any tree at all, under a true checksum."""
    tq.save(folder := tmp_path / "crafted", {1j})
    index = folder / "model.safetensors.index.json"

    def load(tree, **options):
        document = json.loads(index.read_text())
        document["metadata"]["tensorquay.tree"] = json.dumps(tree)
        del document["metadata"]["tensorquay.index_checksum"]
        index.write_bytes(encode_index(document))
        return tq.load(folder, **options)

    load.folder = folder
    return load
