"""ZeRO checkpoints: as DeepSpeed writes them, and crafted for many ranks, sizes and faults."""

import shutil
import subprocess
import sys
import tracemalloc
from itertools import combinations

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats.deepspeed.flat import boxes
from tests.support.command import run
from tests.support.requirements import deepspeed_environment, need_module
from tests.tensor_io.formats.crafting import ROOT, SAMPLES, flip
from tests.tensor_io.formats.makers.make_zero_samples import CASES, COMMITTED
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting, values

ZERO = SAMPLES / "deepspeed"
MODEL, OPTIMIZER = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MIB = 1 << 20
FRESH = [case for case in CASES if case not in COMMITTED]
SHAPES = {"cube": (3, 4, 5), "one": (), "none": (0, 3), "few": (2,), "wide": (7, 11)}
WEIGHTS = {name: values("float32", shape, name) for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    environment, folder = deepspeed_environment(), tmp_path_factory.mktemp("deepspeed")
    need_module("transformers")
    command = [
        sys.executable,
        "-m",
        "tests.tensor_io.formats.makers.make_zero_samples",
        folder,
        *FRESH,
    ]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return folder


def expected(path):
    """NumPy stores bfloat16 as two raw bytes."""
    arrays = dict(np.load(f"{path}.npz"))
    bfloat16 = values("bfloat16").dtype
    return {k: v.view(bfloat16) if v.dtype.kind == "V" else v for k, v in arrays.items()}


def assert_reads_as(url, weights):
    assert_all_same(tq.load(url), weights)
    with tq.open_checkpoint(url, verify=False) as checkpoint:
        assert checkpoint.format == "deepspeed-zero"
        for name, array in weights.items():
            keys = [(slice(1, None, 2),) * array.ndim, (..., slice(None, None, -1)), [-1, 0]]
            for key in keys if array.ndim and array.size else [...]:
                assert_same(checkpoint[name][key], array[key])


@pytest.mark.parametrize("case", COMMITTED)
def test_a_sample_reads_as_deepspeed_read_it(case):
    for url in (ZERO / case, ZERO / case / "global_step1"):
        assert_reads_as(url, expected(ZERO / case))
    assert_all_same(tq.load(url, mmap=True, verify=True), expected(ZERO / case))
    state = tq.load(url)
    assert state["head.weight"] is state["embed.weight"]
    with tq.open_checkpoint(url) as checkpoint:
        checkpoint.verify()
        assert checkpoint.metadata["global_steps"] == "1"


CONVERT = """
import sys
from tensorquay.cli import main
try:
    assert not main(sys.argv[1:])
finally:
    assert "torch" not in sys.modules
"""


def test_what_deepspeed_writes_now_reads_as_it_does_and_converts_to_a_model(fresh, s3, tmp_path):
    weights = {case: expected(fresh / case) for case in FRESH}
    logits = weights["llama"].pop("logits")
    for case in FRESH:
        assert_reads_as(fresh / case, weights[case])

    for file in filter(lambda it: it.is_file(), (fresh / "llama").rglob("*")):
        s3.put(f"checkpoint-1/{file.relative_to(fresh / 'llama')}", file.read_bytes())
    arguments = ["convert", f"{s3.url}/checkpoint-1", tmp_path / "model", "--with-files"]
    subprocess.run([sys.executable, "-c", CONVERT, *arguments], check=True)
    assert not list((tmp_path / "model").rglob("*.pt"))
    model = need_module("transformers").AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model(need_module("torch").tensor([[1, 2, 6]])).logits.detach().numpy(), logits)


def padded(array, multiple):
    return np.pad(array.reshape(-1), (0, -array.size % multiple))


def craft(folder, stage, ranks, weights=WEIGHTS, *, step=1, gap=0, model=(), zero=(), prefix=""):
    """One group of parameters. Stage 3 has two sub-groups, and the others `gap` after each."""
    arrays, extra = list(weights.values()), {}
    if stage == 3:
        flat = np.hstack([padded(it, ranks).reshape(ranks, -1) for it in arrays])
        held = [{"fp32_flat_groups": [row[:3].copy(), row[3:].copy()]} for row in flat]
    else:
        flat = np.concatenate([np.pad(it.reshape(-1), (0, gap)) for it in arrays])
        each = padded(flat, 2 * ranks).size // ranks
        rows = [flat[rank * each :][:each].copy() for rank in range(ranks)]
        held = [{"single_partition_of_fp32_groups": [row]} for row in rows]
        extra = {"param_alignment_paddings": [[gap] * len(arrays)]} if gap else {}
    shapes = {name: array.shape for name, array in weights.items()}
    state = {"module": {}, "buffer_names": [], "param_shapes": [shapes], **dict(model)}
    for rank in range(ranks):
        moments = {"step": np.array(step, "f4"), "exp_avg": np.ones(flat.size // ranks, "f4")}
        inner = {"base_optimizer_state": {"state": {0: moments}}, "partition_count": ranks}
        document = {"optimizer_state_dict": inner | held[rank] | extra | dict(zero)}
        tq.save(folder / (prefix + OPTIMIZER.format(rank)), document)
        if stage == 3 or not rank:
            tq.save(folder / (f"zero_pp_rank_{rank}_" * (stage == 3) + MODEL), state)
    return folder


@pytest.mark.parametrize(
    ("stage", "ranks", "options"),
    [(2, 1, {}), (2, 12, {"prefix": "fp16_"}), (2, 3, {"gap": 3}), (3, 1, {}), (3, 12, {})],
)
def test_any_number_of_ranks_is_read_in_order(tmp_path, stage, ranks, options):
    assert_reads_as(craft(tmp_path, stage, ranks, **options), WEIGHTS)


def test_every_flat_range_is_a_few_boxes():
    array = counting(2, 1, 3, 4)
    for begin, end in combinations(range(array.size + 1), 2):
        found = list(boxes(array.shape, begin, end))
        parts = [array[tuple(map(slice, at, np.add(at, n)))].ravel() for at, n in found]
        assert np.concatenate(parts).tolist() == list(range(begin, end))
        assert len(found) < 2 * array.ndim


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors"])
def test_other_weights_beside_latest_go_first(tmp_path, name):
    folder = shutil.copytree(ZERO / "stage1", tmp_path / "checkpoint-1")
    tq.save(folder / name, {"w": counting(2)})
    assert list(tq.load(folder)) == ["w"]


def test_a_server_without_listings_is_asked_for_each_file(http_server):
    for file in filter(lambda it: it.is_file(), (ZERO / "stage3-bf16").rglob("*")):
        http_server.put(f"run/{file.relative_to(ZERO / 'stage3-bf16')}", file.read_bytes())
    for path in ("run", "run/global_step1"):
        assert_all_same(tq.load(f"{http_server.url}/{path}"), expected(ZERO / "stage3-bf16"))


@pytest.mark.parametrize("case", COMMITTED)
def test_each_missing_file_is_named(tmp_path, case):
    for file in list(shutil.copytree(ZERO / case, tmp_path / "run").glob("*/*.pt")):
        file.rename(tmp_path / "aside")
        with pytest.raises(tq.DataLossError, match=f"{file.name} is missing"):
            tq.load(tmp_path / "run")
        (tmp_path / "aside").rename(file)


@pytest.mark.parametrize(
    ("case", "kind"), [("stage1", "optim"), ("stage3-bf16", "optim"), ("stage3-bf16", "model")]
)
def test_a_file_under_the_name_of_another_rank_is_refused(tmp_path, case, kind):
    folder = shutil.copytree(ZERO / case, tmp_path / "run")
    first, second = sorted(folder.glob(f"*/*_{kind}_states.pt"))
    shutil.copy(first, second)
    with pytest.raises(tq.DataLossError, match="saved by rank 0, yet has the name of rank 1"):
        tq.load(folder)


@pytest.mark.parametrize("tag", ["global_step2", "../run/global_step1", "/", "", "a\0b"])
def test_latest_must_name_a_folder_beside_it(tmp_path, tag):
    (shutil.copytree(ZERO / "stage1", tmp_path / "run") / "latest").write_text(tag)
    with pytest.raises(tq.DataLossError, match="names the tag"):
        tq.load(tmp_path / "run")


def test_another_tools_latest_is_no_checkpoint(tmp_path):
    (tmp_path / "latest").write_text("/elsewhere/7")
    with pytest.raises(tq.NotFoundError):
        tq.load(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("ranks", "options", "rank", "problem"),
    [
        (2, {"step": 2}, 1, "differ in the optimizer's step"),
        (3, {}, 1, "differ in the number of ranks"),
        (3, {}, 2, "saved by 2 ranks"),
        (2, {"prefix": "bf16_"}, 1, "prefixes"),
        (2, {"weights": {"w": counting(40)}}, 1, "do not fit"),
    ],
)
def test_files_of_different_saves_are_not_mixed(tmp_path, stage, ranks, options, rank, problem):
    folder, other = craft(tmp_path / "a", stage, 2), craft(tmp_path / "b", stage, ranks, **options)
    shutil.copy(other / (options.get("prefix", "") + OPTIMIZER.format(rank)), folder)
    with pytest.raises(tq.DataLossError, match=problem):
        tq.load(folder)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_3_mp_rank_00_model_states.pt", "MoE experts"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "MoE experts"),
        ("offloaded_tensors", "NVMe offload"),
    ],
)
def test_a_layout_is_refused_by_its_files(tmp_path, name, layout):
    (craft(tmp_path, 2, 1) / name).touch()
    with pytest.raises(tq.UnimplementedError, match=layout):
        tq.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({"model": {"mp_world_size": 2}}, "tensor parallelism"),
        ({"model": {"module": None}}, "pipeline parallelism"),
        ({"model": {"ds_autoep_layers": [{}]}}, "MoE experts"),
        ({"zero": {"partition_count": [1, 2]}}, "MoE experts"),
        ({"zero": {"single_partition_of_fp32_groups": None}}, "form of the fp32 partitions"),
        ({"model": {"param_shapes": {"w": (2,)}}}, "form of param_shapes"),
    ],
)
def test_a_layout_is_refused_by_its_state(tmp_path, options, layout):
    with pytest.raises(tq.UnimplementedError, match=layout):
        tq.load(craft(tmp_path, 2, 1, **options))


def test_a_folder_without_partitions_says_what_it_is(tmp_path):
    (craft(tmp_path, 2, 1) / OPTIMIZER.format(0)).unlink()
    with pytest.raises(tq.DataLossError, match=r"optim_states\.pt is missing"):
        tq.load(tmp_path)
    tq.save(tmp_path / MODEL, {"module": WEIGHTS, "param_shapes": None})
    with pytest.raises(tq.UnimplementedError, match="without ZeRO"):
        tq.load(tmp_path)
    (tmp_path / "zero").mkdir()
    with pytest.raises(tq.UnimplementedError, match="universal"):
        tq.load(tmp_path)


@pytest.mark.parametrize(
    ("data", "problem"), [(b"", "cut short"), (b"version https://git-lfs.github.com", "lfs pull")]
)
def test_a_ranks_file_that_was_not_downloaded_is_named(tmp_path, data, problem):
    (craft(tmp_path, 2, 2) / OPTIMIZER.format(1)).write_bytes(data)
    with pytest.raises(tq.DataLossError, match=problem) as caught:
        tq.load(tmp_path)
    assert caught.value.url.endswith(OPTIMIZER.format(1))


def test_a_count_of_ranks_is_checked_before_it_is_used(tmp_path):
    with pytest.raises(tq.InvalidArgumentError, match="number of ZeRO ranks"):
        tq.load(craft(tmp_path, 2, 1, zero={"partition_count": 1 << 60}))


def test_a_parameter_without_values_is_reported(tmp_path):
    craft(tmp_path, 3, 2, model={"module": {"untrained": counting(0)}})
    with pytest.warns(UserWarning, match="no values were saved.*untrained"):
        assert_all_same(tq.load(tmp_path), WEIGHTS)


at_stage3 = pytest.mark.parametrize("large", [3], indirect=True)


@pytest.fixture(scope="module", params=[3, 2])
def large(request, tmp_path_factory):
    """32 tensors of about 1 MiB."""
    whole = np.random.default_rng(0).random((32, 511, 513), "float32")
    weights = {f"w{n}": array for n, array in enumerate(whole)}
    return craft(tmp_path_factory.mktemp("large"), request.param, 2, weights), weights


@at_stage3
def test_reads_cost_their_own_bytes_and_bounded_memory(large, s3_relay, tmp_path):
    folder, weights = large
    for file in folder.iterdir():
        s3_relay.put(f"zero/{file.name}", file.read_bytes())
    url, total = f"{s3_relay.url}/zero", 32 * MIB
    tq.configure(cache={"block_size": 1 << 16}, io={"max_buffer_bytes": 8 * MIB})
    assert_all_same(tq.load(url, names=["w7"]), {"w7": weights["w7"]})
    assert (before := s3_relay.body_bytes) < 2 * MIB
    assert_all_same(tq.load(url), weights)
    assert s3_relay.body_bytes - before < 1.03 * total
    before = s3_relay.body_bytes
    assert run("convert", url, tmp_path / "out").exit_code == 0
    assert s3_relay.body_bytes - before < 1.1 * total
    assert_all_same(tq.load(tmp_path / "out"), weights)
    tracemalloc.start()
    try:
        assert run("convert", folder, tmp_path / "again").exit_code == 0
        assert tracemalloc.get_traced_memory()[1] < 9 * MIB
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def damaged(large, tmp_path_factory):
    folder = shutil.copytree(large[0], tmp_path_factory.mktemp("damaged") / "zero")
    flip(folder / OPTIMIZER.format(0), large[1]["w0"][3].tobytes())
    return folder


def test_a_damaged_partition_fails_once_half_of_it_is_read_or_on_request(large, damaged):
    folder, weights = damaged, large[1]
    most = [name for name in weights if name not in ("w5", "w6", "w7")]
    tq.configure(io={"max_buffer_bytes": 8 * MIB})
    for options in ({}, {"names": most}, {"names": ["w0"], "verify": True}, {"dtype": "float16"}):
        with pytest.raises(tq.DataLossError, match="checksum"):
            tq.load(folder, **options)
    for read in (
        lambda it: [handle.read() for handle in it.values()],
        lambda it: list(it.iter_tensors(most)),
        lambda it: it.verify(),
    ):
        with tq.open_checkpoint(folder) as checkpoint:
            for _ in range(2):
                with pytest.raises(tq.DataLossError, match="checksum"):
                    read(checkpoint)
    with pytest.raises(tq.DataLossError, match="any tensor in it"):
        tq.load(folder, into={name: np.empty_like(array) for name, array in weights.items()})


@at_stage3
def test_a_partition_that_failed_its_check_gives_no_more_values(large, damaged):
    with tq.open_checkpoint(damaged) as checkpoint:
        for names in (large[1].keys() - {"w5", "w6", "w7"}, ["w0"]):
            with pytest.raises(tq.DataLossError, match="checksum"):
                list(checkpoint.iter_tensors(names))


@pytest.mark.parametrize("target", ["out", "out.safetensors", "out.pt"])
def test_a_copy_of_a_few_tensors_is_checked(damaged, tmp_path, target):
    size = "5GB" if target == "out.pt" else MIB
    with pytest.raises(tq.DataLossError, match="checksum"):
        tq.convert(damaged, tmp_path / target, names=["w0", "w1"], max_shard_size=size)
    assert not [it for it in tmp_path.rglob("*") if it.is_file()]


@at_stage3
def test_a_comparison_of_one_tensor_is_checked(large, damaged):
    for sides in ((large[0], damaged), (damaged, large[0])):
        with pytest.raises(tq.DataLossError, match="checksum"):
            tq.diff(*sides, names=["w1"])


def test_a_partition_that_is_a_small_view_is_checked(tmp_path):
    torch, storage = need_module("torch"), counting(MIB)
    craft(tmp_path, 2, 1, {"w": storage[:64]})
    zero = {"partition_count": 1, "single_partition_of_fp32_groups": [torch.tensor(storage)[:64]]}
    torch.save({"optimizer_state_dict": zero}, file := tmp_path / OPTIMIZER.format(0))
    assert_same(tq.load(tmp_path)["w"], storage[:64])
    flip(file, storage[8:16].tobytes())
    with pytest.raises(tq.DataLossError, match="checksum"):
        tq.load(tmp_path)


@at_stage3
def test_a_load_in_batches_checks_what_it_has_mostly_read(large, damaged):
    need_module("jax")
    folder, weights = damaged, large[1]
    tq.configure(io={"max_buffer_bytes": 4 * MIB})
    with pytest.raises(tq.DataLossError, match="checksum"):
        tq.load(folder, names=weights.keys() - {"w5", "w6", "w7"}, framework="jax")


def test_overlapping_reads_of_a_sound_partition_pass_its_check(large):
    folder, weights = large
    with tq.open_checkpoint(folder) as checkpoint:
        for name, array in weights.items():
            for key in (slice(100, 400), (slice(None), slice(0, None, 2)), ...):
                assert_same(checkpoint[name][key], array[key])
        assert len(checkpoint._source.verified_pieces) >= 2


def test_frozen_fragments_of_different_steps_are_not_mixed(tmp_path):
    def save(rank, step):
        state = tq.load(file := tmp_path / f"zero_pp_rank_{rank}_{MODEL}")
        state |= {"frozen_param_shapes": {"ice": (3,)}, "global_steps": step}
        tq.save(file, state | {"frozen_param_fragments": {"ice": counting(2) + 2 * rank}})

    craft(tmp_path, 3, 2)
    save(0, step=1)
    save(1, step=1)
    assert_same(tq.load(tmp_path)["ice"], counting(3))
    save(1, step=2)
    with pytest.raises(tq.DataLossError, match="differ in global_steps"):
        tq.load(tmp_path)
