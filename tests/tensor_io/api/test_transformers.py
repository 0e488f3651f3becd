"""transformers loads the folders that we write, and we fill its models from its own."""

import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.saves import shards_in

torch, transformers = need_module("torch"), need_module("transformers")


def gpt2():
    return transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )


def llama():
    return transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )


def save_as_a_step(folder, weights):
    tq.CheckpointManager(folder, max_shard_size="4kB").save_async(1, weights).result()
    return folder / "step-00000001"


def save_as_a_folder(folder, weights):
    tq.save(folder, weights, max_shard_size="4kB")
    return folder


@pytest.mark.parametrize("save", [save_as_a_folder, save_as_a_step])
@pytest.mark.parametrize(("config", "dtype"), [(gpt2, torch.bfloat16), (llama, torch.float32)])
def test_from_pretrained_gives_the_same_logits_from_our_shards(tmp_path, config, dtype, save):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(), dtype=dtype).eval()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.config.save_pretrained(folder := save(tmp_path, model.state_dict()))
    assert len(shards_in(folder)) > 2

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, local_files_only=True, output_loading_info=True
    )
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    tokens = torch.randint(50, (2, 8))
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def t5():
    return transformers.T5Config(
        vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)


def bart():
    half = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in half.items()}
    return transformers.BartConfig(vocab_size=50, d_model=8, **sizes)


@pytest.mark.parametrize(
    ("config", "head"),
    [
        (gpt2, "CausalLM"),
        (llama, "CausalLM"),
        (bert, "MaskedLM"),
        (t5, "Seq2SeqLM"),
        (bart, "Seq2SeqLM"),
    ],
)
def test_what_save_pretrained_stores_once_fills_every_tied_weight(tmp_path, config, head):
    def make():
        return getattr(transformers, f"AutoModelFor{head}").from_config(config()).eval()

    def logits(model):
        inputs = {"decoder_input_ids": tokens} if head == "Seq2SeqLM" else {}
        return model(tokens, **inputs).logits

    tokens, saved = torch.randint(50, (2, 8)), make()
    saved.save_pretrained(tmp_path, max_shard_size="4kB")
    assert len(tq.load(tmp_path)) < len(saved.state_dict())
    models = [make(), make()]
    tq.load(tmp_path, into=models[0])
    tq.load(tmp_path, into=models[1].state_dict())
    with torch.device("meta"):  # Llama and BERT must compute buffers that are not persistent.
        models.append(make())
    tq.load(tmp_path, into=models[-1])
    for model in models:
        assert torch.equal(logits(model), logits(saved))
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
