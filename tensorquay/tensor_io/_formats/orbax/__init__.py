"""Orbax's checkpoints: a tree in `_METADATA`, and zarr arrays in files or in an OCDBT database."""

from tensorquay.tensor_io._formats.record import Format, lazy

ORBAX = Format(
    "orbax",
    probe_index=lazy("orbax.steps", "probe_index"),
    probe_folder=lazy("orbax.steps", "probe_path"),
)
