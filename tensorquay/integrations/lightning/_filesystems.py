"""The fsspec filesystems that Lightning gets, since it reaches storage around its plugin too.

To find `ckpt_path="last"`, Lightning lists the folder, passes each name through `normpath`, and
then asks fsspec about the result. No URL survives that, so it asks the local filesystem, finds
nothing, and starts from step 0. `Local` recognises these names, and answers for their URLs.
"""

import os
import re
import shutil
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

import tensorquay as tq
from tensorquay.filesystems._core import catalog
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.integrations._fsspec_switch import divert, is_diverted
from tensorquay.integrations.fsspec import FileSystem, register
from tensorquay.integrations.lightning._reading import checked_if_archive

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")
_LEFT_TO_FSSPEC = ("file", "hf", "http", "https", "tar", "zip")
_VERSION_COUNTER = re.compile(r"-v(\d{1,6})\.\w+$")

_urls: dict[str, str] = {}
"""The URL behind each name that Lightning may take for a local path."""

_earlier: dict[str, Any] = {}
"""fsspec's own classes for object stores, if they were in use before the plugin was made."""


def serve_lightning() -> None:
    """Puts our schemes behind the calls that Lightning makes to fsspec."""
    configured = {name for name, table in runtime.settings.filesystems.items() if table.protocol}
    for scheme in (runtime.registry.schemes() | configured).difference(_LEFT_TO_FSSPEC):
        if scheme in catalog.STORES and scheme in fsspec.registry and not is_diverted(scheme):
            _earlier[scheme] = fsspec.registry[scheme]
            for filesystem in _instances(_earlier[scheme]):
                filesystem.invalidate_cache()
        if scheme not in catalog.fsspec_protocols():
            try:
                register(scheme)  # Loggers that Lightning drives use fsspec too.
            except tq.Error:
                continue  # A broken plugin is reported to those who use its scheme.
        divert(scheme, Remote, _PACKAGES)
    if FileSystem.protocol in catalog.fsspec_protocols():
        divert(FileSystem.protocol, Remote, _PACKAGES)
    divert("file", Local, _PACKAGES)


def url_of(path: Any) -> str:
    """Our URL for a path that Lightning has passed."""
    text = os.fsdecode(path)
    if text.startswith(f"{FileSystem.protocol}://"):
        return Remote()._url(text)
    return _urls.get(text) or runtime.locate(os.path.expanduser(text)).url


class Remote(FileSystem):
    _made_folders: ClassVar[set[str]] = set()

    def ls(self, path: str, detail: bool = True, **ignored: Any) -> list[Any]:
        if detail:
            return super().ls(path)
        urls = [self._url(name) for name in super().ls(path, detail=False)]
        _urls.update({os.path.normpath(url): url for url in urls if "://" in url})
        return urls

    def modified(self, path: str) -> datetime:
        """Stores count whole seconds, and some plugins none: `last-v1` then comes after `last`."""
        counter = _VERSION_COUNTER.search(path)
        time = datetime.fromtimestamp(self.info(path)["mtime"] or 0, UTC)
        return time + timedelta(microseconds=int(counter[1]) if counter else 0)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        super().makedirs(path, exist_ok)
        if not self._can_make(path, "recursively_create_dir"):
            self._made_folders.add(self._url(path))

    def isdir(self, path: str) -> bool:
        """Loggers insist on the folder that they have made, even where files only imply one."""
        return self._url(path) in self._made_folders or super().isdir(path)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **ignored: Any) -> Any:
        if mode == "rb":
            return checked_if_archive(super()._open(path), self._url(path))
        try:
            return super()._open(path, mode, autocommit)
        except tq.UnimplementedError:
            if mode != "ab":
                raise
        # The CSV logger appends, which an object store can only do by writing the file again.
        new = super()._open(path, "wb", autocommit)
        try:
            with suppress(tq.NotFoundError), super()._open(path) as old:
                shutil.copyfileobj(old, new)
        except BaseException:
            new.discard()
            raise
        return new


class Local(LocalFileSystem):  # type: ignore[misc]
    """A `ModelCheckpoint` with no `dirpath` asks this one about `default_root_dir`, URL or not."""

    def exists(self, path: Any, **options: Any) -> bool:
        if _is_remote(path):
            return Remote().exists(path)
        url = _urls.get(str(path)) or _listed_earlier(str(path))
        return tq.fs.exists(url) if url else bool(super().exists(path, **options))

    def ls(self, path: Any, detail: bool = False, **options: Any) -> Any:
        if _is_remote(path):
            return Remote().ls(path, detail)
        return super().ls(path, detail, **options)

    def modified(self, path: Any) -> Any:
        """Only the search for the last checkpoint calls this."""
        if url := _urls.get(str(path)) or _listed_earlier(str(path)):
            _urls[str(path)] = url
            return Remote().modified(url)
        return super().modified(path)

    def open(self, path: Any, mode: str = "rb", *arguments: Any, **options: Any) -> Any:
        if mode != "rb":
            return super().open(path, mode, *arguments, **options)
        if url := _urls.get(str(path)):
            return Remote().open(url)
        return checked_if_archive(super().open(path), str(path))


def _is_remote(path: Any) -> bool:
    return "://" in str(path) and not str(path).startswith(("file://", "local://"))


def _listed_earlier(path: str) -> str | None:
    """A `ModelCheckpoint` that is older than the plugin lists through s3fs, or its like.

    Those names have no scheme at all, but the listing is in that filesystem's cache.
    """
    name = path.replace(os.sep, "/")
    for scheme, kind in _earlier.items():
        for filesystem in _instances(kind):
            listing = filesystem.dircache.get(name.rpartition("/")[0], ())
            if any(entry["name"] == name for entry in listing):
                return f"{scheme}://{name}"
    return None


def _instances(kind: Any) -> list[Any]:
    """The cache is private to fsspec, but asking it for an instance could create a client."""
    return list(getattr(kind, "_cache", {}).values())
