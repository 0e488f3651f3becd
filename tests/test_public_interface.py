"""Programs keep working: no line of `public_interface.txt` may ever stop being true.

`python -m tests.test_public_interface` adds the lines for whatever is new.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import click
import pytest

from tensorquay.cli import _tensorquay
from tests.support.requirements import need_module

PROMISES = Path(__file__).with_name("public_interface.txt")
PEERS = {
    f"tensorquay.integrations.{name}": name
    for name in ("torch", "jax", "lightning", "transformers")
}
MODULES = [
    *("tensorquay", "tensorquay.fs", "tensorquay.aio", "tensorquay.aio.fs", "tensorquay.cache"),
    *("tensorquay.testing", "tensorquay.integrations.gfile", "tensorquay.integrations.fsspec"),
    *PEERS,
]


def parameters(name, function):
    """A line each, so that a new optional one changes no old line."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "" if parameter.kind >= parameter.KEYWORD_ONLY else f"{position}: "
        shown = parameter.replace(annotation=parameter.empty, default=parameter.empty)
        default = parameter.default
        is_plain = default is None or type(default) in (bool, int, float, str)
        value = "" if default is parameter.empty else f"={default!r}" if is_plain else "=..."
        yield f"{name}({place}{shown}{value})"


def is_ours(value):
    return getattr(value, "__module__", "").startswith("tensorquay")


def class_facts(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name}" for member in kind)
    elif issubclass(kind, Exception):
        bases = [base.__name__ for base in kind.__mro__[1:-3] if base.__name__[0] != "_"]
        yield from (f"{name} is a {base}" for base in bases)
    else:
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{f.name}" for f in dataclasses.fields(kind) if f.name[0] != "_")
        for base in filter(is_ours, kind.__mro__):
            for member, value in vars(base).items():
                if member[0] != "_" and inspect.isfunction(value):
                    yield from parameters(f"{name}.{member}", value)
                elif member[0] != "_" and isinstance(value, property):
                    yield f"{name}.{member}"
        if name not in MADE_BY_FUNCTIONS:
            yield from parameters(name, kind)


MADE_BY_FUNCTIONS = {
    f"tensorquay.{name}"
    for name in (
        *("Checkpoint", "TensorHandle", "RandomAccessFile", "WritableFile", "ReadOnlyMemoryRegion"),
        *("Coordinator", "PluginContext", "Stats", "TraceEvent"),
    )
}


def module_facts(module):
    for member in module.__all__:
        name, value = f"{module.__name__}.{member}", getattr(module, member)
        yield name
        if inspect.isclass(value):
            yield from class_facts(name, value)
        elif callable(value):
            yield from parameters(name, value)


def command_facts(name, command):
    yield name
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from command_facts(f"{name} {child}", command.get_command(context, child))


def facts(section):
    if section == "command":
        return set(command_facts("tensorquay", _tensorquay))
    return set(module_facts(importlib.import_module(section)))


def promises():
    sections = (part.split("\n") for part in PROMISES.read_text().strip().split("\n\n") if part)
    return {title.strip("[]"): set(lines) for title, *lines in sections}


@pytest.mark.parametrize("section", [*MODULES, "command"])
def test_what_was_promised_holds_and_what_is_public_is_promised(section):
    if section in PEERS:
        need_module(PEERS[section])
    promised, found = promises()[section], facts(section)
    assert sorted(promised - found) == [], "programs that use these would break"
    assert sorted(found - promised) == [], "make these private, or promise them"


if __name__ == "__main__":
    old = promises()
    merged = {name: sorted(old.get(name, set()) | facts(name)) for name in [*MODULES, "command"]}
    text = "\n\n".join("\n".join([f"[{name}]", *lines]) for name, lines in merged.items())
    PROMISES.write_text(f"{text}\n")
