"""DeepSpeed's ZeRO checkpoints, read as one model's weights."""

from tensorquay.tensor_io._formats.record import Format, lazy

DEEPSPEED = Format(
    "deepspeed-zero",
    probe_folder=lazy("deepspeed.paths", "probe_path"),
    probe_names=lazy("deepspeed.paths", "probe_names"),
    has_native_ties=True,
)
