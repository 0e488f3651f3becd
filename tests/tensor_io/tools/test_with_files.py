"""Which files come along with `with_files`, and what happens to the config."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.states import flip_byte

pytestmark = pytest.mark.filterwarnings("ignore:.*are rounded")
WEIGHTS = {"w": np.ones(4, "float32")}
# JSON of this depth parses but is too deep to walk. Before 3.12, a comprehension costs a frame.
DEEP = 600 if sys.version_info < (3, 12) else 1200


def make(folder, weights="model.safetensors", **files):
    folder.mkdir(parents=True, exist_ok=True)
    if weights:
        tq.save(folder / weights, WEIGHTS)
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def pipeline(tmp_path):
    index = {"_class_name": "P", "unet": ["d", "UNet"], "scheduler": ["d", "S"], "x": [None, None]}
    folder = make(tmp_path / "pipeline", "all-in-one.safetensors", model_index=index)
    for variant in ("", ".fp16"):
        make(
            folder / "unet",
            f"diffusion_pytorch_model{variant}.safetensors",
            config={"_class_name": "U"},
        )
    make(folder / "scheduler", None, scheduler_config={})
    return folder


def test_no_other_weights_and_no_training_state_come_along(tmp_path, s3):
    source = make(tmp_path / "a", config={"dtype": "bfloat16"}, tokenizer={}, trainer_state={})
    wanted = ["LICENSE", "additional_chat_templates/t.jinja", "modeling.py", "tokenizer.model"]
    others = ["optimizer.pt", "rng_state.pth", "pytorch_model.bin.index.json", "latest", "w.odd"]
    others.append("additional_chat_templates/._t.jinja")
    for name in (*wanted, *others, "original/params.json", ".gitattributes", "zero_to_fp32.py"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    tq.sync(source, f"{s3.url}/a")
    with pytest.warns(UserWarning, match="no known kind, and stay: w.odd$"):
        report = tq.convert(f"{s3.url}/a", tmp_path / "b", with_files=True)
    assert sorted(report.files) == sorted([*wanted, "config.json", "tokenizer.json"])
    for name in report.files:
        assert (tmp_path / "b" / name).read_bytes() == (source / name).read_bytes()
    assert sum(path.is_file() for path in (tmp_path / "b").rglob("*")) == len(report.files) + 2


def test_files_named_like_secrets_stay_behind(tmp_path):
    secrets = ["client_secret", "credentials", "hf_token", "service-account", "token"]
    wanted = ["added_tokens", "config", "special_tokens_map", "tokenizer", "tokens"]
    source = make(tmp_path / "a", **{name: {} for name in secrets + wanted})
    with pytest.warns(UserWarning, match="like secrets, and stay: client_secret.json, cred"):
        tq.convert(source, tmp_path / "b", with_files=True)
    copied = sorted(path.stem for path in (tmp_path / "b").glob("[!m]*"))
    assert copied == wanted


def test_another_models_files_in_the_target_are_pointed_out(tmp_path):
    source = make(tmp_path / "a", config={}, vocab={})
    target = make(tmp_path / "b", None, config={}, vocab={}, tokenizer={}, adapter_config={}, my={})
    stale = "another model's: adapter_config.json, tokenizer.json"
    with pytest.warns(UserWarning, match=f"{stale}$"):
        tq.convert(source, target, with_files=True)
    with pytest.warns(UserWarning, match=f"{stale}, model.safetensors.index.json$"):
        tq.convert(source, target, with_files=True, format="safetensors")


@pytest.mark.parametrize("text", ["{", "[]", '{"a":' * DEEP + "1" + "}" * DEEP], ids=len)
def test_a_bad_config_is_refused_before_anything_is_written(tmp_path, text):
    (make(tmp_path / "a") / "config.json").write_text(text)
    with pytest.raises(tq.DataLossError, match=r"config\.json"):
        tq.convert(tmp_path / "a", tmp_path / "b", with_files=True, dtype="float64")
    assert not (tmp_path / "b").exists()


def test_links_of_a_hub_snapshot_become_files(tmp_path):
    blobs = make(tmp_path / "blobs", None, blob={})
    (make(tmp_path / "a") / "config.json").symlink_to("../blobs/blob.json")
    tq.convert(tmp_path / "a", tmp_path / "b", with_files=True)
    (blobs / "blob.json").unlink()
    assert config_in(tmp_path / "b") == {}


def test_none_takes_no_files(tmp_path):
    assert tq.convert(make(tmp_path / "a", config={}), tmp_path / "b", with_files=None).files == ()


def test_every_dtype_of_the_config_follows_a_cast_even_in_place(tmp_path):
    def config(dtype):
        kept = {"quantization_config": {"dtype": "float32"}, "cache": {"dtype": "int8"}}
        return {"dtype": dtype, "torch_dtype": dtype, "text_config": {"dtype": dtype}, **kept}

    folder = make(tmp_path / "a", config={**config("float32"), "transformers_weights": "old"})
    tq.convert(folder, tmp_path / "b", with_files=True, dtype="bfloat16")
    assert config_in(tmp_path / "b") == config("bfloat16")
    tq.convert(tmp_path / "b", tmp_path / "b", with_files=True, dtype="float16")
    assert config_in(tmp_path / "b") == config("float16")


@pytest.mark.parametrize("weights", ["ema.npz", "global_step3/weights.npz", "global_step3"])
def test_the_config_is_found_near_the_weights_and_takes_their_dtype(tmp_path, weights):
    folder = make(tmp_path / "a", weights, config={"dtype": "bfloat16"})
    (folder / "latest").write_text("global_step3")
    tq.convert(folder / weights, tmp_path / "b", with_files=True, format="safetensors")
    assert config_in(tmp_path / "b") == {"dtype": "float32"}
    assert (tmp_path / "b/model.safetensors").exists()


def test_an_unrelated_folder_above_gives_no_files(tmp_path):
    source = make(make(tmp_path, None, config={}) / "a")
    result = run("convert", source, tmp_path / "b", "--with-files")
    assert (result.exit_code, "--files-from" in result.stderr) == (2, True)
    assert not (tmp_path / "b").exists()
    assert run("convert", source, tmp_path / "b", "--files-from", tmp_path).exit_code == 0


def test_a_training_state_without_a_subtree_is_pointed_out(tmp_path):
    tq.save(make(tmp_path / "a", None, config={}), {"model": WEIGHTS})
    assert "--subtree" in run("convert", tmp_path / "a", tmp_path / "b", "--with-files").stderr


def test_a_failure_publishes_no_weights_and_leaves_the_old_config(tmp_path):
    source = make(tmp_path / "a", config={"new": 1}, tokenizer={})
    (make(tmp_path / "b", None) / "tokenizer.json").mkdir()
    with pytest.raises(tq.Error):
        tq.convert(source, tmp_path / "b", with_files=True)
    assert not list((tmp_path / "b").glob("model*"))
    flip_byte(source / "model.safetensors", -1)
    with pytest.raises(tq.DataLossError):
        tq.convert(source, make(tmp_path / "c", None, config={"old": 1}), with_files=True)
    assert config_in(tmp_path / "c") == {"old": 1}


@pytest.mark.parametrize(("target", "format"), [("b.safetensors", None), ("b", "npz")])
def test_the_target_must_be_a_folder(tmp_path, target, format):
    with pytest.raises(tq.InvalidArgumentError, match="name a folder"):
        tq.convert(make(tmp_path, config={}), tmp_path / target, with_files=True, format=format)


def test_the_modules_of_a_sentence_model_come_along(tmp_path):
    source = make(tmp_path / "a", config={}, modules=[{"path": ""}, {"path": "2_Dense"}])
    make(source / "2_Dense", config={})
    tq.convert(source, tmp_path / "b", with_files=True)
    assert tq.fs.listdir(tmp_path / "b/2_Dense") == ["config.json", "model.safetensors"]


def test_a_pipeline_converts_without_a_framework(tmp_path, pipeline):
    code = (
        "import sys, tensorquay as tq; tq.convert(*sys.argv[1:], with_files=True);"
        "assert not {'torch', 'jax', 'diffusers', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, pipeline, out := tmp_path / "out"], check=True)
    assert sorted(path.relative_to(out).as_posix() for path in out.rglob("*.*")) == [
        "model_index.json",
        "scheduler/scheduler_config.json",
        "unet/config.json",
        "unet/diffusion_pytorch_model.safetensors",
    ]
    assert "--with-files" in run("convert", out, tmp_path / "plain").stderr


def test_inspect_and_verify_go_through_the_components_of_a_pipeline(pipeline):
    assert run("inspect", pipeline).stdout.splitlines()[:3] == [
        "COMPONENT  CLASS  TENSORS  ELEMENTS  SIZE  DTYPES",
        "unet       UNet         1         4  16 B  float32",
        "scheduler  S            0         0   0 B",
    ]
    assert "unet/w" in run("inspect", pipeline / "model_index.json", "-n", "unet/*").stdout
    (result,) = json.loads(run("verify", pipeline, "--finite", "--json").stdout)
    assert (result["status"], "unet" in result["url"]) == ("ok", True)


@pytest.mark.parametrize("name", ["..", "../a", "/etc", "absent"])
def test_a_component_must_be_a_folder_of_the_pipeline(tmp_path, pipeline, name):
    make(pipeline, None, model_index={name: ["d", "C"]})
    with pytest.raises(tq.DataLossError, match="component"):
        tq.convert(pipeline, tmp_path / "out", with_files=True)


def test_numbered_shards_are_whole_or_absent_and_never_replace_others(tmp_path):
    source = make(tmp_path / "a", None, config={"_class_name": "U"})
    tq.save(file := source / "w.safetensors", {name: np.ones(4) for name in "abc"})
    options = {"with_files": True, "max_shard_size": 64}
    tq.convert(file, tmp_path / "b", **options)
    assert len(list((tmp_path / "b").glob("diffusion_pytorch_model-0000?-of-00002.*"))) == 2
    assert (tq.diff(file, tmp_path / "b"), run("verify", tmp_path / "b").exit_code) == ([], 0)
    for size in (64, "1GB"):
        with pytest.raises(tq.FailedPreconditionError, match="in the way"):
            tq.convert(file, tmp_path / "b", with_files=True, max_shard_size=size)
    (make(tmp_path / "c", None) / "config.json").mkdir()
    with pytest.raises(tq.Error):
        tq.convert(file, tmp_path / "c", **options)
    assert tq.fs.listdir(tmp_path / "c") == ["config.json"]
