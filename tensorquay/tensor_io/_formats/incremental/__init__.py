"""A step of an incremental run: an index whose pieces lie in the run's shared folder."""

from tensorquay.tensor_io._formats.record import Format, lazy

INCREMENTAL = Format(
    "tensorquay-incremental",
    probe_index=lazy("incremental.index", "probe_index"),
    holds_per_rank=True,
)
