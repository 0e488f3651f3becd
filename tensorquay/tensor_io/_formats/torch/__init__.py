"""What torch.save writes."""

from tensorquay.tensor_io._formats.record import Format, lazy

PYTORCH = Format(
    "pytorch",
    suffixes=(".pt", ".pth", ".bin"),
    suggested_suffixes=(".pt", ".pth", ".bin", ".ckpt"),
    weights_names=("pytorch_model.bin", "pytorch_model.bin.index.json"),
    weights_patterns=(r".*_model\.bin\.index\.json", r".*_model\.bin"),
    # A legacy file opens with one number, pickled in binary or in text.
    signature=rb"\x80.(\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19\.|L119547037146038801333356L",
    parse=lazy("torch.reader", "parse_legacy"),
    probe_archive=lazy("torch.reader", "probe_archive"),
    probe_file=lazy("torch.tar", "probe_file"),
    write=lazy("torch.writer", "write"),
    check_place=lazy("rivals", "check_file"),
    holds_dtype=lazy("torch.writer", "holds_dtype"),
    holds_value=lazy("torch.writer", "holds_value"),
    has_native_ties=True,
)
