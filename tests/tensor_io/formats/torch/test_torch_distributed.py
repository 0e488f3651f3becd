"""torch's distributed checkpoints and ranks' files, from samples and so without torch."""

import pickle
import shutil

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.tensor_io.formats.crafting import SAMPLES, unzipped, zipped
from tests.tensor_io.formats.makers.make_distributed_samples import state
from tests.tensor_io.formats.values import assert_same

FOLDER = SAMPLES / "torch-distributed"
KINDS = sorted(path.name for path in FOLDER.iterdir())
W = state()["model"]["w"]


@pytest.fixture
def copy(tmp_path):
    return lambda kind: shutil.copytree(FOLDER / kind, tmp_path / kind)


def edit(file, old, new):
    data = file.read_bytes()
    assert old in data
    file.write_bytes(data.replace(old, new))


def edit_pickle(file, old, new):
    members = unzipped(file)
    (name,) = (name for name in members if name.endswith("data.pkl"))
    assert old in members[name]
    file.write_bytes(zipped({**members, name: members[name].replace(old, new)}))


def assert_is_sample(loaded):
    assert repr(loaded) == repr(state())


@pytest.mark.parametrize("kind", KINDS)
def test_the_nested_state_comes_back_whole(kind):
    assert_is_sample(tq.load(FOLDER / kind))
    with tq.open_checkpoint(FOLDER / kind) as checkpoint:
        is_ranks = kind.startswith("ranks")
        assert checkpoint.format == ("pytorch-ranks" if is_ranks else "pytorch-distributed")
        assert sorted(checkpoint) == ["groups/0/pair/0", "model/one", "model/v", "model/w"]
        assert_same(checkpoint["model/w"][1:, ::2], W[1:, ::2])
        assert_same(checkpoint["model/v"][[4, 0]], -W[[4, 0]])
        assert_same(pickle.loads(pickle.dumps(checkpoint["model/w"])).read(), W)


@pytest.mark.parametrize("url", ["plain/.metadata", "uncoordinated/__1.metadata", "ranks/rank*.pt"])
def test_a_checkpoint_opens_by_its_metadata_or_a_pattern(url):
    assert_is_sample(tq.load(FOLDER / url))


def test_a_folder_that_cannot_be_listed_opens(http_server):
    need_module("aiohttp")
    shutil.copytree(FOLDER / "plain", http_server.root / "step")
    assert_is_sample(tq.load(f"{http_server.url}/step"))


def test_a_lone_data_file_says_what_to_open():
    with pytest.raises(tq.InvalidArgumentError, match="open the folder that holds it"):
        tq.load(FOLDER / "plain/__0_0.distcp")


@pytest.mark.parametrize(
    "file",
    [
        "plain/__1_0.distcp",
        "plain/.metadata",
        "uncoordinated/__0.metadata",
        "uncoordinated/__1.metadata",
        "ranks/rank0.pt",
        "ranks/rank1.pt",
    ],
)
def test_a_missing_file_is_named(copy, file):
    kind, name = file.split("/")
    ((folder := copy(kind)) / name).unlink()
    with pytest.raises(tq.DataLossError, match=name):
        tq.open_checkpoint(folder)


def test_a_file_that_is_cut_short_is_named(copy):
    file = copy("plain") / "__0_0.distcp"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(tq.DataLossError, match=file.name):
        tq.open_checkpoint(file.parent)


def test_a_changed_element_fails_its_checksum(copy):
    edit((folder := copy("plain")) / "__0_0.distcp", W[1].tobytes(), W[2].tobytes())
    with tq.open_checkpoint(folder) as checkpoint:
        for read in (checkpoint["model/w"].read, checkpoint.verify):
            with pytest.raises(tq.DataLossError, match=r"model/w.*CRC32"):
                read()
        assert_same(checkpoint["model/v"].read(), -W)
    assert tq.load(folder, verify=False)["model"]["w"][1].tolist() == W[2].tolist()


def test_a_damaged_value_fails_the_load_but_not_the_other_tensors(copy):
    edit((folder := copy("plain")) / "__1_0.distcp", b"text", b"test")
    with pytest.raises(tq.DataLossError, match="groups/0/pair"):
        tq.load(folder)
    assert_same(tq.load(folder, names="model/*")["model/w"], W)


@pytest.mark.parametrize(
    ("kind", "old", "new", "error", "message"),
    [
        ("plain", b"__1_0.distcp", b"../_0.distcp", tq.DataLossError, "inside the index's folder"),
        ("plain", b"1.0.0", b"2.0.0", tq.UnimplementedError, "version, '2.0.0'"),
        ("plain", b"_StorageInfo", b"_OtherPlaces", tq.UnimplementedError, "_OtherPlaces"),
        ("plain", b"K\x05K\x03", b"K\x06K\x03", tq.DataLossError, "do not cover it"),
        ("plain", b"float32", b"float16", tq.DataLossError, "the metadata says float16"),
        ("zstd", b"stream.zstd", b"stream.rot1", tq.UnimplementedError, "stream.rot1"),
    ],
)
def test_metadata_that_is_not_understood_is_refused(copy, kind, old, new, error, message):
    edit((folder := copy(kind)) / ".metadata", old, new)
    with pytest.raises(error, match=message):
        tq.load(folder)


def test_sets_of_ranks_files_are_never_mixed(copy):
    folder = copy("ranks")
    for rank in (0, 1):
        file = (folder / f"rank{rank}.pt").rename(folder / f"model_world_size_2_rank_{rank}.pt")
        other = shutil.copyfile(file, folder / f"optim_world_size_2_rank_{rank}.pt")
        edit_pickle(other, b"model", b"state")
    assert_is_sample(tq.load(folder))
    assert list(tq.load(folder / "optim_*")) == ["state", "groups"]
    for rank in (0, 1):
        shutil.copyfile(folder / f"model_world_size_2_rank_{rank}.pt", folder / f"model{rank}.pt")
    with pytest.raises(tq.InvalidArgumentError, match=r"name one.*'model\*\.pt'"):
        tq.load(folder)
    for file in folder.glob("model*"):
        file.unlink()
    with pytest.raises(tq.NotFoundError):
        tq.load(folder)


def test_numbered_files_without_dtensors_are_not_joined(tmp_path):
    for number in (0, 1):
        shutil.copyfile(SAMPLES / "torch/views.pt", tmp_path / f"rank{number}.pt")
    with pytest.raises(tq.NotFoundError, match="name it"):
        tq.load(tmp_path)


def test_one_ranks_file_twice_does_not_pass_for_two(copy):
    folder = copy("ranks")
    shutil.copyfile(folder / "rank0.pt", folder / "rank1.pt")
    with pytest.raises(tq.DataLossError, match="do not cover it"):
        tq.load(folder)


def test_an_unknown_placement_is_refused_by_name(copy):
    edit_pickle((folder := copy("ranks")) / "rank1.pt", b"\nShard\n", b"\nRagged\n")
    with pytest.raises(tq.UnimplementedError, match="Ragged"):
        tq.load(folder)


def test_values_that_differ_among_the_ranks_give_a_warning(copy):
    edit_pickle((folder := copy("ranks")) / "rank1.pt", b"text", b"test")
    with pytest.warns(UserWarning, match="copies of 'groups/0/pair/1' differ"):
        assert_is_sample(tq.load(folder))


def test_copies_that_ranks_saved_without_coordination_are_compared(copy):
    file = copy("uncoordinated") / "__1_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.index(b"PK\x01\x02") + 16] ^= 1  # This is the CRC of the first value.
    file.write_bytes(data)
    with pytest.warns(UserWarning, match="copies of 'groups/0/lr' differ"):
        assert_is_sample(tq.load(file.parent))


@pytest.mark.parametrize("kind", ["plain", "zstd", "ranks"])
def test_targets_are_filled_and_a_copy_is_equal(kind, tmp_path):
    target = {"w": np.zeros_like(W), "v": np.zeros_like(W), "one": np.zeros(1, int)}
    tq.load(FOLDER / kind, into=target, subtree="model")
    assert target["w"].tolist() == (-target["v"]).tolist() == W.tolist()
    with tq.open_checkpoint(FOLDER / kind, verify=True) as checkpoint:
        checkpoint.verify()
        tq.save(tmp_path / "copy", checkpoint)
    assert_is_sample(tq.load(tmp_path / "copy"))


@pytest.mark.filterwarnings("ignore:.*copies of")
def test_a_file_left_from_another_job_is_named(copy):
    members = unzipped((folder := copy("ranks")) / "rank0.pt")
    stale = {k: bytes(len(v)) if "/data/" in k else v for k, v in members.items()}
    (folder / "rank2.pt").write_bytes(zipped(stale))
    with pytest.raises(tq.UnimplementedError, match=r"rank2\.pt.*left from another save"):
        tq.load(folder)
