"""Keeps passwords, keys and URL signatures out of messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"

_SECRET_WORDS = r"secret|passw|passphrase|token|credential|signature|auth|cookie|connection_string"
_SECRET_NAME = re.compile(rf"{_SECRET_WORDS}|key(_id)?$|^(sig|sas|pwd|headers)$", re.IGNORECASE)
_PASSWORD = re.compile(r"(://[^/\s:@]*):[^/\s]*@")
_WEB_TOKEN = re.compile(r"(https?://)[^/\s:@]+@", re.IGNORECASE)
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]+?(?=[:,.)]*(?:[\s'\"]|$))", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(
    rf"([?&;][\w-]*(?:{_SECRET_WORDS}|key|sig)[\w-]*=)[^&;\s'\"]+", re.IGNORECASE
)
_URL_QUERY = re.compile(r"(https?://[^?]*)\?.+", re.IGNORECASE | re.DOTALL)
_URL_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
_SHORTEST_SECRET = 6  # Hiding a shorter value would garble ordinary words.


def redact(text: str) -> str:
    """Hides the credentials and the query of every URL in `text`."""
    text = _PASSWORD.sub(rf"\1:{HIDDEN}@", text)
    text = _WEB_TOKEN.sub(rf"\1{HIDDEN}@", text)
    text = _WEB_QUERY.sub(rf"\1?{HIDDEN}", text)
    return _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", text)


def redact_url(url: str) -> str:
    """As `redact`, for a text that is one URL, so that a space does not end it."""
    return redact(_URL_QUERY.sub(rf"\1?{HIDDEN}", _URL_PASSWORD.sub(rf"\1:{HIDDEN}@", url)))


def is_secret_name(name: str) -> bool:
    """Whether an option of this name may hold a credential."""
    return _SECRET_NAME.search(name) is not None


def secret_values(options: Mapping[str, Any], *, all_secret: bool = False) -> Iterator[str]:
    """The strings in `options`, at any depth, that no message may repeat."""
    for name, value in options.items():
        secret = all_secret or is_secret_name(str(name))
        if isinstance(value, Mapping):
            yield from secret_values(value, all_secret=secret)
        elif secret and isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            yield value
