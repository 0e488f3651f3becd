"""A local load of a ZeRO checkpoint of two ranks, against DeepSpeed's own reader."""

import os
from pathlib import Path

_RANKS = 2


def _write(folder, weights, stage):
    """Lays the weights out as DeepSpeed does, without the moments, which neither reader touches."""
    import torch

    def padded(flat, multiple):
        return torch.nn.functional.pad(flat, (0, -len(flat) % multiple)).view(_RANKS, -1)

    flats = [tensor.float().reshape(-1) for tensor in weights.values()]
    if stage == 3:
        key, rows = "fp32_flat_groups", torch.hstack([padded(flat, _RANKS) for flat in flats])
    else:
        key, rows = "single_partition_of_fp32_groups", padded(torch.cat(flats), 2 * _RANKS)
    model = {
        "module": {k: torch.empty(0) if stage == 3 else v.bfloat16() for k, v in weights.items()},
        "param_shapes": [{name: tensor.shape for name, tensor in weights.items()}],
        "buffer_names": [],
        "shared_params": {},
    }
    (tag := folder / "global_step1").mkdir(parents=True)
    (folder / "latest").write_text(tag.name)
    for rank, row in enumerate(rows):
        prefix = f"zero_pp_rank_{rank}_"
        state = {"zero_stage": stage, "partition_count": _RANKS, key: [row.clone()]}
        torch.save({"optimizer_state_dict": state}, tag / f"{prefix}mp_rank_00_optim_states.pt")
        torch.save(model, tag / f"{prefix * (stage == 3)}mp_rank_00_model_states.pt")


def local_load_zero(inputs, stage):
    import tensorquay as tq
    from benchmarks.cases import OURS, Case, Ratio, enter

    if not (path := os.environ.get("TEST_DEEPSPEED_PATH")):
        return "TEST_DEEPSPEED_PATH does not name a folder that has DeepSpeed"
    if not os.path.exists(url := inputs.path(f"zero-{stage}")):
        _write(Path(url), tq.load(inputs.weights(), framework="torch"), stage)
    peer = "zero_to_fp32"
    entrants = {OURS: enter("tensorquay_load", url=url), peer: enter("deepspeed_load", url=url)}
    environment = {"PYTHONPATH": path, "DS_ACCELERATOR": "cpu"}
    return Case(f"Local load, ZeRO stage {stage}", entrants, [Ratio(peer, 1)], None, environment)
