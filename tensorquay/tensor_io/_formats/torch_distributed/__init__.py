"""What the ranks of a torch job write: a distributed checkpoint, or a `torch.save` file each."""

from tensorquay.tensor_io._formats.record import Format, lazy

PYTORCH_DISTRIBUTED = Format(
    "pytorch-distributed",
    signature=rb"\x80.(\x95.{8})?(c|\x8c.)torch\.distributed\.(_shard\.)?checkpoint\.metadata",
    parse=lazy("torch_distributed.reader", "parse"),
    probe_folder=lazy("torch_distributed.reader", "probe_folder"),
    part_advice={".distcp": "open the folder that holds it, or the .metadata file there"},
)
PYTORCH_RANKS = Format(
    "pytorch-ranks", probe_names=lazy("torch_distributed.rank_files", "probe_names")
)
