"""The fsspec filesystems that Lightning gets, since it reaches storage around its plugin too.

To find `ckpt_path="last"`, Lightning lists the folder, passes each name through `normpath`, and
then asks fsspec about the result. No URL survives that, so it asks the local filesystem, finds
nothing, and starts from step 0. `Local` recognises these names, and answers for their URLs.
"""

import os
import re
import shutil
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from fsspec.implementations.local import LocalFileSystem

import tensorquay as tq
from tensorquay.filesystems._core import catalog
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.integrations._fsspec_switch import divert
from tensorquay.integrations.fsspec import FileSystem, register
from tensorquay.integrations.lightning._reading import checked_if_archive

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")
_LEFT_TO_FSSPEC = ("file", "hf", "http", "https", "tar", "zip")
_REMOTE = re.compile(r"(?!file:|local:)[A-Za-z][A-Za-z0-9+.-]*://")
_VERSION_COUNTER = re.compile(r"-v(\d{1,6})\.\w+$")

_urls: dict[str, str] = {}
"""The URL behind each name that Lightning may take for a local path."""


def serve_lightning() -> None:
    """Puts our schemes behind the calls that Lightning makes to fsspec."""
    configured = {name for name, table in runtime.settings.filesystems.items() if table.protocol}
    for scheme in (runtime.registry.schemes() | configured).difference(_LEFT_TO_FSSPEC):
        if scheme not in catalog.fsspec_protocols():
            try:
                register(scheme)  # Only a protocol that fsspec knows can be diverted.
            except tq.Error:
                continue  # A broken plugin is reported to those who use its scheme.
        divert(scheme, Remote, (*_PACKAGES, "tensorboard"))  # It writes the default logger's files.
    if FileSystem.protocol in catalog.fsspec_protocols():
        divert(FileSystem.protocol, Remote, _PACKAGES)
    divert("file", Local, _PACKAGES)
    for name in ("lightning.pytorch.callbacks", "pytorch_lightning.callbacks"):
        if callbacks := sys.modules.get(name):
            callbacks.ModelCheckpoint._fs = _CallbackFilesystem()


class _CallbackFilesystem:
    """Stands for `ModelCheckpoint._fs`. This is our one use of a private part of Lightning.

    A callback takes its filesystem when it is made, which is often before the plugin, and no hook
    runs before it searches for the last checkpoint. With fsspec's own, it would find none.
    """

    def __get__(self, callback: Any, owner: type | None = None) -> Any:
        if callback is None:
            return self
        if is_remote(callback.dirpath):
            return Remote()
        own = vars(callback)["_fs"]
        return Local() if type(own) is LocalFileSystem else own

    def __set__(self, callback: Any, filesystem: Any) -> None:
        vars(callback)["_fs"] = filesystem


def url_of(path: Any) -> str:
    """Our URL for a path that Lightning has passed."""
    text = os.fsdecode(path)
    if text.startswith(f"{FileSystem.protocol}://"):
        return Remote()._url(text)
    text = re.sub(r"^file:/(?!/)", "/", text)  # Lightning makes this of a root `file:///a`.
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
        # The loggers append, which an object store can only do by writing the file again.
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
        if is_remote(path):
            return Remote().exists(path)
        url = _urls.get(str(path))
        return tq.fs.exists(url) if url else bool(super().exists(path, **options))

    def ls(self, path: Any, detail: bool = False, **options: Any) -> Any:
        if is_remote(path):
            return Remote().ls(path, detail)
        return super().ls(path, detail, **options)

    def modified(self, path: Any) -> Any:
        if url := _urls.get(str(path)):
            return Remote().modified(url)
        return super().modified(path)

    def open(self, path: Any, mode: str = "rb", *arguments: Any, **options: Any) -> Any:
        if mode != "rb":
            return super().open(path, mode, *arguments, **options)
        if url := _urls.get(str(path)):
            return Remote().open(url)
        return checked_if_archive(super().open(path), str(path))


def is_remote(path: Any) -> bool:
    return _REMOTE.match(str(path)) is not None
