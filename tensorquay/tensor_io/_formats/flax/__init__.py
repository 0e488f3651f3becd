"""Flax's msgpack files, as `flax.serialization` and transformers write them."""

from tensorquay.tensor_io._formats.record import Format, lazy

FLAX = Format(
    "flax",
    suggested_suffixes=(".msgpack",),
    weights_patterns=(r".*flax_model\.msgpack\.index\.json", r".*flax_model\.msgpack"),
    probe_index=lazy("flax.reader", "probe_index"),
    probe_file=lazy("flax.reader", "probe_file"),
    probe_folder=lazy("flax.reader", "probe_path"),
)
