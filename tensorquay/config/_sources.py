"""Finds and reads the configuration file and the environment."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tensorquay._imports import import_part
from tensorquay._text import decode_text
from tensorquay.config._options import Text
from tensorquay.config._settings import KINDS
from tensorquay.config._values import parse_path
from tensorquay.plugin_api._errors import InvalidArgumentError

FILE_VARIABLE = "TENSORQUAY_CONFIG"
MAX_FILE_BYTES = 1 << 20

_PREFIX = "TENSORQUAY_"
_VARIABLES = {
    f"{_PREFIX}{section}_{key}".upper(): (section, key)
    for section in KINDS
    for key in KINDS[section]
}
_OPTIONS_OF_BACKENDS = {
    f"cache_{name}" for name in ("regions", "type", "options", "timeout", "storage", "check")
}
# Text from a web page has no-break spaces, which TOML allows only in strings and comments.
_QUOTED_OR_ODD_SPACE = re.compile(
    r"""( \#[^\n]*
        | "{3} (?:\\.?|[^\\])*? (?:"{3,5}|\Z) | '{3} .*? (?:'{3,5}|\Z)
        | " (?:\\.|[^"\\\n])* "?              | ' [^'\n]* '?
        ) | [^\S\n]""",
    re.DOTALL | re.VERBOSE,
)


def nearest(name: str, known: Iterable[str], cutoff: float = 0) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(name[:100], list(known), n=1, cutoff=cutoff)), None)


def config_path() -> str | None:
    """The file to read, which need not exist. The working directory is never searched."""
    if named := os.environ.get(FILE_VARIABLE, "").strip():
        path = parse_path(named, FILE_VARIABLE)
        return path and os.path.abspath(path)
    folder = import_part("platformdirs").user_config_dir("tensorquay", appauthor=False)
    return os.path.join(folder, "config.toml") if os.path.isabs(folder) else None


def read_file(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as cause:
        named = bool(os.environ.get(FILE_VARIABLE, "").strip())
        # A service account often has no home, or one that it may not enter.
        if not named and not os.path.exists(path):
            return {}
        advice = f"; correct or unset {FILE_VARIABLE}" if named else ""
        raise InvalidArgumentError(
            f"cannot read the configuration file: {cause.strerror}{advice}", url=path
        ) from cause
    if len(data) > MAX_FILE_BYTES:
        raise InvalidArgumentError("a configuration file may hold at most 1 MiB", url=path)
    tomllib = import_part("tomllib")
    try:
        return dict(tomllib.loads(_with_plain_whitespace(decode_text(data))))
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as cause:  # tomllib names the line, and quotes no value.
        problem = f"is not valid TOML: {cause}"
    raise InvalidArgumentError(f"the configuration file {problem}", url=path)


def _with_plain_whitespace(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _QUOTED_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text)


def read_environment() -> Iterator[tuple[str, tuple[str, ...], object]]:
    """Each of our variables that has a value: its name, the key that it sets and that value."""
    for variable, text in sorted(os.environ.items()):
        name = variable.upper()
        if not name.startswith(_PREFIX) or name == FILE_VARIABLE or not text.strip():
            continue
        section, _, rest = name.removeprefix(_PREFIX).lower().partition("_")
        scheme, _, option = rest.partition("_")
        if name in _VARIABLES:
            yield variable, _VARIABLES[name], text
        elif section != "filesystems" or not option:
            _refuse_if_ours(variable, section)
        elif option.startswith("cache_") and option not in _OPTIONS_OF_BACKENDS:
            yield variable, (section, scheme, "cache", option.removeprefix("cache_")), text
        else:
            yield variable, (section, scheme, option), Text.typed_in(variable, text.strip())


def _refuse_if_ours(variable: str, section: str) -> None:
    """Other programs may set variables with our prefix, so only a near miss is an error."""
    known = [name.removeprefix(_PREFIX) for name in (*_VARIABLES, FILE_VARIABLE)]
    name = variable.upper().removeprefix(_PREFIX)
    without_section = [it for it in known if it.partition("_")[2] == name]
    is_ours = without_section or section in (*KINDS, "filesystems", "config")
    if meant := nearest(name, without_section or known, 0 if is_ours else 0.75):
        raise InvalidArgumentError(
            f"unknown environment variable {variable}; the nearest valid one is {_PREFIX}{meant}",
            payload={"source": variable, "nearest": _PREFIX + meant},
        )
