"""Which built-in plugin serves which protocol. Each is imported when it is first needed."""

from functools import cache
from typing import Any

from tensorquay._imports import import_part
from tensorquay.plugin_api._errors import UnimplementedError
from tensorquay.plugin_api._location import SCHEME
from tensorquay.plugin_api._registry import Registration

_MODULES = {
    "file": "local.plugin",
    "memory": "memory",
    "s3": "s3.plugin",
    "s3a": "s3.plugin",
    "gs": "gcs.plugin",
    "gcs": "gcs.plugin",
    "az": "azure.plugin",
    "abfs": "azure.plugin",
    "abfss": "azure.plugin",
    "http": "http.plugin",
    "https": "http.plugin",
    "hf": "hub.plugin",
    "sftp": "sftp.plugin",
    "ssh": "sftp.plugin",
    "zip": "archive.plugin",
    "tar": "archive.plugin",
}

BUILTIN_SCHEMES = frozenset(_MODULES)
STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")

# The names of blocks in users' disk caches are hashed from these labels, so they never change.
_CACHE_LABELS = {
    **dict.fromkeys(
        STORES,
        ("tensorquay.filesystems._plugins.store_filesystem", "store_plugin.<locals>.<lambda>"),
    ),
    **dict.fromkeys(("http", "https"), ("functools", "")),
    "hf": ("tensorquay.filesystems._plugins.hub", "_start"),
    "file": ("tensorquay.filesystems._plugins.local", "plugin.<locals>.<lambda>"),
}


def cache_label(registration: Registration) -> tuple[str, str]:
    """Tells apart two plugins that serve one scheme in turn, wherever in its package each is."""
    init = registration.ops.filesystem.init
    package = (getattr(init, "__module__", None) or "").partition(".")[0]
    own = package, getattr(init, "__qualname__", "")
    return _CACHE_LABELS.get(registration.protocol or "", own)


def _load(module: str) -> Any:
    """Imports late, because the plugins import the core, and their SDKs are slow to import."""
    return import_part(f"tensorquay.filesystems._plugins.{module}")


@cache
def for_protocol(protocol: str) -> Registration:
    """Our own plugin for a protocol, or else fsspec's filesystem on the adapter."""
    protocol = "file" if protocol == "local" else protocol
    if protocol not in _MODULES and _leads_back_to_us(protocol):
        raise UnimplementedError(f"no filesystem serves the scheme '{protocol}' any more")
    ops = _load(_MODULES.get(protocol, "fsspec.plugin")).plugin(protocol)
    return Registration(ops, protocol=protocol)


def _leads_back_to_us(protocol: str) -> bool:
    """`integrations.fsspec.register` has given it to fsspec, so the two would call each other."""
    import fsspec

    return hasattr(fsspec.registry.get(protocol.removeprefix("fsspec+")), "_serves_tensorquay")


def for_fsspec(filesystem: Any) -> Registration:
    """The plugin for an fsspec protocol name, class or instance."""
    if isinstance(filesystem, str):
        return for_protocol(filesystem.lower())
    registration: Registration = _load("fsspec.plugin").registration_for(filesystem)
    return registration


def fsspec_protocols() -> set[str]:
    import fsspec

    names = {*fsspec.available_protocols(), *fsspec.registry}
    return {name.lower() for name in names if SCHEME.fullmatch(name)}
