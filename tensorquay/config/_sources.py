"""Finds and reads the configuration file and the environment."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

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
# Text from a web page has no-break spaces, which TOML allows only in strings and comments.
_QUOTED_OR_ODD_SPACE = re.compile(
    r"""( \#[^\n]*
        | "{3} (?:\\.?|[^\\])*? (?:"{3,5}|\Z) | '{3} .*? (?:'{3,5}|\Z)
        | " (?:\\.|[^"\\\n])* "?              | ' [^'\n]* '?
        ) | [^\S\n]""",
    re.DOTALL | re.VERBOSE,
)
_HINTS = {
    "^```": "remove the Markdown fence",
    "[\u201c\u201d\u2018\u2019]": "use straight quotes",
    r'=\s*"[^"]*\\': "a path with backslashes needs single quotes",
    r"=\s*[\w~/$.]": 'a word, a path or a value with a unit needs quotes, as in "2GiB"',
}


def nearest(name: str, known: Iterable[str], cutoff: float = 0) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(name[:100], list(known), n=1, cutoff=cutoff)), None)


def config_path() -> str | None:
    """The file to read, which need not exist. Never one found through the working directory."""
    if named := os.environ.get(FILE_VARIABLE, "").strip():
        path = parse_path(named, FILE_VARIABLE)
        return path and os.path.abspath(path)
    from platformdirs import user_config_dir

    folder = user_config_dir("tensorquay", appauthor=False)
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
    import tomllib

    try:
        text = _decode(data)
        return tomllib.loads(text)
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as cause:
        problem = f"is not valid TOML: {cause}{_hint(text, cause)}"
    raise InvalidArgumentError(f"the configuration file {problem}", url=path)


def _hint(text: str, cause: ValueError) -> str:
    """The usual cause of an error on such a line. The line is not shown: it may hold a secret."""
    where = re.search(r"at line (\d+)", str(cause))
    line = text.split("\n")[int(where[1]) - 1 if where else -1]
    if str(cause).startswith("Cannot"):  # A key or a table is repeated.
        return ""
    return next((f"; {hint}" for sign, hint in _HINTS.items() if re.search(sign, line)), "")


def _decode(data: bytes) -> str:
    """Text with plain line ends and spaces, however an editor or a shell saved it."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig")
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
        elif option.startswith("cache_"):
            yield variable, (section, scheme, "cache", option.removeprefix("cache_")), text
        else:
            value = {"true": True, "false": False}.get(text.strip().lower(), text.strip())
            yield variable, (section, scheme, option), value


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
