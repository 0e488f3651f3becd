import tensorquay as tq
from tests.integrations.torch.models import fully_shard, gathered, line, torch
from tests.support import command
from tests.support.requirements import need_module


def save_sharded(weights, url):
    """The ranks build modules of the same names, which spares each the import of transformers."""
    model = torch.nn.Module()
    for name, tensor in tq.load(weights).items():
        *parents, last = name.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_parameter(last, torch.nn.Parameter(tensor))
    model.lm_head.weight = model.model.embed_tokens.weight
    fully_shard(model, mesh=line())
    state = {"model": model.state_dict(), "rng": tq.PerRank(torch.get_rng_state())}
    tq.save(url, state, coordinator=tq.integrations.torch.coordinator())


def test_transformers_loads_a_consolidated_checkpoint(torchrun, s3, tmp_path):
    transformers = need_module("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 23, "vocab_size": 37}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True
    )
    original, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path / "model"
    tq.save(tmp_path / "weights", original.state_dict())
    torchrun(3, save_sharded, tmp_path / "weights", s3.url)
    assert command.run("convert", s3.url, folder, "--subtree", "model").exit_code == 0
    config.save_pretrained(folder)

    loaded, report = transformers.LlamaForCausalLM.from_pretrained(
        folder, local_files_only=True, output_loading_info=True
    )
    assert not any(report.values())
    assert gathered(loaded.state_dict()) == gathered(original.state_dict())
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(loaded(tokens).logits, original(tokens).logits)
