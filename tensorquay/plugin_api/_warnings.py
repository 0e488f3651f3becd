"""Stands in for the `warnings` module, so that a warning is as short and discreet as an error."""

import inspect
import warnings

from tensorquay.plugin_api._redaction import redact
from tensorquay.plugin_api._shortening import shorten

_NOT_THE_USERS = ("tensorquay.", "contextlib")


def warn(
    message: str, category: type[Warning] = UserWarning, *, stacklevel: int, **attributes: object
) -> None:
    """Goes past `stacklevel` to the user's line, since Python shows a text once for a line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and (
        level <= stacklevel or str(frame.f_globals.get("__name__")).startswith(_NOT_THE_USERS)
    ):
        frame, level = frame.f_back, level + 1
    warning = category(shorten(redact(message)))
    vars(warning).update(attributes)
    warnings.warn(warning, stacklevel=level)
