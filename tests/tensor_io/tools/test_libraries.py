"""transformers, peft and diffusers load the folders that `with_files` makes."""

import json

import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.requirements import need_module

torch, transformers = need_module("torch"), need_module("transformers")
TOKENS = torch.tensor([[1, 5, 7, 2]])


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes, **options)
    return transformers.LlamaForCausalLM(config).eval()


def tokenizer():
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "a": 3}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=4)


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_transformers_keeps_a_cast_and_finds_the_tokenizer(tmp_path):
    (model := llama(tie_word_embeddings=True)).save_pretrained(tmp_path / "a", max_shard_size="2kB")
    tokenizer().save_pretrained(tmp_path / "a")
    result = run("convert", tmp_path / "a", tmp_path / "b", "--with-files", "--dtype", "bf16")
    assert result.exit_code == 0
    assert_same_weights(loaded(tmp_path / "b"), model.bfloat16())
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "b")
    assert words("a").input_ids == tokenizer()("a").input_ids


@pytest.mark.parametrize("config_ties", [True, False])
def test_a_nested_training_state_takes_the_files_of_its_base_model(tmp_path, config_ties):
    llama(tie_word_embeddings=config_ties).bfloat16().save_pretrained(tmp_path / "base")
    model, nested = llama(tie_word_embeddings=True), {}
    for name, tensor in model.state_dict().items():
        top, rest = name.split(".", 1)
        nested.setdefault(top, {})[rest] = tensor
    tq.save(tmp_path / "step", {"model": nested, "optimizer": {"m": torch.ones(2)}, "step": 3})
    report = tq.convert(
        tmp_path / "step", tmp_path / "out", subtree="model", with_files=tmp_path / "base"
    )
    assert report.losses == ()
    assert torch.equal(loaded(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert ("lm_head.weight" in index["weight_map"]) != config_ties


def test_peft_loads_an_adapter_from_its_folder_and_from_a_live_state(tmp_path):
    peft = need_module("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config).eval()
    model.save_pretrained(tmp_path / "a", safe_serialization=False)
    tq.save(tmp_path / "live", model.state_dict())
    tq.convert(tmp_path / "a", tmp_path / "b", with_files=True)
    tq.convert(tmp_path / "live", tmp_path / "c", names="*lora_*", with_files=tmp_path / "a")
    for folder in (tmp_path / "b", tmp_path / "c"):
        assert (folder / "adapter_model.safetensors").exists()
        assert_same_weights(peft.PeftModel.from_pretrained(llama(), folder), model)


def test_diffusers_loads_a_pipeline_and_one_of_its_components(tmp_path):
    diffusers = need_module("diffusers")
    blocks = {"block_out_channels": (4,), "norm_num_groups": 2, "layers_per_block": 1}
    text = transformers.CLIPTextConfig(
        vocab_size=4, hidden_size=8, intermediate_size=8, num_hidden_layers=1, eos_token_id=1
    )
    pipeline = diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            cross_attention_dim=8,
            attention_head_dim=2,
            **blocks,
        ),
        vae=diffusers.AutoencoderKL(**blocks),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=tokenizer(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(tmp_path / "a", max_shard_size="8kB")
    flags = "--with-files", "--dtype", "float16", "--keep-dtype", "vae/*", "--max-shard-size", "2kB"
    assert run("convert", tmp_path / "a", tmp_path / "b", *flags).exit_code == 0
    for index in ("unet/diffusion_pytorch_model", "text_encoder/model"):
        assert (tmp_path / f"b/{index}.safetensors.index.json").exists()
    copy = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "b", dtype=torch.float32)
    assert_same_weights(copy.vae, pipeline.vae)
    assert_same_weights(copy.unet, pipeline.unet.half().float())
    assert_same_weights(copy.text_encoder, pipeline.text_encoder.half().float())

    tq.convert(tmp_path / "a/vae", tmp_path / "vae", with_files=True)
    assert_same_weights(diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae"), pipeline.vae)
