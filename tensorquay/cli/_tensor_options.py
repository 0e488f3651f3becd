"""The options that `inspect`, `diff` and `convert` share."""

import click

name_option = click.option(
    "-n",
    "--name",
    "include",
    multiple=True,
    metavar="PATTERN",
    help="Only tensors with this name, or that match this glob pattern. Repeatable.",
)
exclude_option = click.option(
    "-x", "--exclude", multiple=True, metavar="PATTERN", help="Leave these out. Repeatable."
)
dequantize_option = click.option(
    "--dequantize", is_flag=True, help="Read GGUF's quantized tensors as floats."
)
verify_option = click.option(
    "--no-verify",
    "verify",
    is_flag=True,
    callback=lambda context, option, is_given: False if is_given else None,
    help="Ignore checksums, as for a file that another tool rewrote.",
)
