"""Settings as plain data. Private: programs use `tensorquay.configure`."""

from tensorquay.config._loading import load_settings, merge_overrides
from tensorquay.config._settings import CacheSettings, IoSettings, SchemeSettings, Settings
from tensorquay.config._values import parse_duration, parse_size

__all__ = [
    "CacheSettings",
    "IoSettings",
    "SchemeSettings",
    "Settings",
    "load_settings",
    "merge_overrides",
    "parse_duration",
    "parse_size",
]
