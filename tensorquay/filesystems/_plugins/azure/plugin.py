"""Azure Blob Storage."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

from tensorquay.filesystems._core.cancellation import sleep_unless_cancelled
from tensorquay.filesystems._plugins.net import replies
from tensorquay.filesystems._plugins.net.packages import require_modules
from tensorquay.filesystems._plugins.store.base import DIRECTORY, Address, ObjectStore
from tensorquay.filesystems._plugins.store.filesystem import store_plugin
from tensorquay.filesystems._plugins.store.parts import MIB, PartLimits
from tensorquay.filesystems._plugins.store.writer import ID_KEY, Part, Upload, new_id
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._buffers import Scatter
from tensorquay.plugin_api._errors import AlreadyExistsError, Error
from tensorquay.plugin_api._tables import FileStat, PluginContext, PluginOps

if TYPE_CHECKING:
    from tensorquay.filesystems._plugins.azure.client import AzureClient

_PACKAGES = {"azure.storage.blob": "azure-storage-blob", "aiohttp": "aiohttp"}
_FOLDER_KEY = "hdi_isfolder"  # Accounts with a hierarchical namespace mark directories with it.
_COPY_POLL_SECONDS = 0.2


class AzureStore(ObjectStore):
    marks_by_name = True

    def __init__(self, context: PluginContext) -> None:
        super().__init__(context)
        require_modules(context, "azure", _PACKAGES)
        from tensorquay.filesystems._plugins.azure.client import AzureClient

        self._client = AzureClient(context)

    def split(self, path: str) -> Address:
        # The service reads a backslash as a slash, so both spellings are one file.
        return super().split(path.replace("\\", "/"))

    def identity(self) -> str:
        return f"azure {self._client.endpoint}"

    def close(self) -> None:
        self._client.close()

    def buckets(self) -> list[str]:
        async def names(service: Any) -> list[str]:
            return [container.name async for container in service.list_containers()]

        return self._client.run("", names)

    def head(self, address: Address) -> FileStat:
        blob = self._client.call(address, "get_blob_properties")
        if not blob.etag:
            raise replies.unintelligible()
        if blob.copy.status == "pending":
            raise errors.FailedPreconditionError("the server is still copying to this file")
        return _describe(blob)

    def scan(
        self, bucket: str, prefix: str, *, recursive: bool, page_size: int = 1000, start: str = ""
    ) -> Iterator[tuple[str, FileStat]]:
        token = None

        async def next_page(container: Any) -> list[Any]:
            nonlocal token
            lister = container.list_blobs if recursive else container.walk_blobs
            listing = lister(prefix or None, include=["metadata"], results_per_page=page_size)
            pages = listing.by_page(token)
            try:
                page = [blob async for blob in await anext(pages)]
            except (AttributeError, TypeError):  # The SDK raises these if the body is no listing.
                raise replies.unintelligible() from None
            if not pages.container:
                raise replies.unintelligible()
            token = pages.continuation_token
            return page

        while True:
            for blob in self._client.run(bucket, next_page):
                yield blob.name, _describe(blob) if hasattr(blob, "etag") else DIRECTORY
            if not token:
                return

    def read(
        self, address: Address, stat: FileStat, offset: int, buffers: Sequence[memoryview]
    ) -> None:
        length = sum(map(len, buffers))
        headers = {
            "x-ms-range": replies.range_header(offset, length),
            "If-Match": f'"{stat.version}"',
        }
        with self._client.transfer(address, "GET", headers) as reply:
            if reply.headers.get("ETag", "").strip('"') != stat.version:
                raise replies.changed()
            replies.check_range(reply.status, reply.headers, offset, length, stat.size)
            reply.read_into(Scatter(buffers))

    def upload(self, address: Address, *, exclusive: bool) -> Upload:
        return _Upload(self._client, address, exclusive=exclusive)

    def mark_directory(self, address: Address) -> None:
        upload = _Upload(self._client, address, exclusive=True, metadata={_FOLDER_KEY: "true"})
        try:
            upload.put(memoryview(b""))
        except AlreadyExistsError:
            if not self.head(address).is_directory:
                raise

    def copy(self, source: Address, stat: FileStat, target: Address) -> None:
        """Copies only to a new blob: the service empties a target first, and may then fail."""
        if source.bucket.partition("@")[2] != target.bucket.partition("@")[2]:
            raise errors.UnimplementedError("the blobs are in two accounts")

        async def source_url(container: Any) -> str:
            return str(container.get_blob_client(source.key).url)

        url = self._client.run(source.bucket, source_url)
        conditions = {"If-None-Match": "*", "x-ms-source-if-match": f'"{stat.version}"'}
        try:
            started = self._client.call(target, "start_copy_from_url", url, headers=conditions)
        except (AlreadyExistsError, errors.AbortedError, PermissionError) as cause:
            raise errors.UnimplementedError("the server cannot make this copy safely") from cause
        if started["copy_status"] != "success":
            self._await_copy(target, started["copy_id"])

    def delete(self, address: Address) -> None:
        self._client.call(address, "delete_blob")

    def _await_copy(self, target: Address, copy_id: str) -> None:
        def progress() -> Any:
            return self._client.call(target, "get_blob_properties")

        def undo() -> None:
            with suppress(Error):
                self._client.call(target, "abort_copy", copy_id)
            blob = progress()
            if blob.copy.id == copy_id and blob.copy.status != "success":
                self._client.call(target, "delete_blob", headers={"If-Match": blob.etag})

        try:
            while (copy := self.context.retry(progress).copy).status == "pending":
                sleep_unless_cancelled(_COPY_POLL_SECONDS)
            if (copy.id, copy.status) != (copy_id, "success"):
                raise errors.AbortedError(f"the server did not finish the copy: {copy.status}")
        except BaseException:
            with suppress(Error):
                Context().run(undo)  # The caller's context may be the cancelled one.
            raise


def _describe(blob: Any) -> FileStat:
    metadata = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    if not blob.size and "true" in (metadata.get(_FOLDER_KEY), metadata.get("is_directory")):
        return DIRECTORY
    modified = replies.nanoseconds(blob.last_modified)
    return FileStat(blob.size, modified, version=blob.etag.strip('"'))


class _Upload:
    limits = PartLimits(most_parts=50_000, largest_part=4000 * MIB)

    def __init__(
        self,
        client: "AzureClient",
        address: Address,
        *,
        exclusive: bool,
        metadata: Mapping[str, str] = {},
    ) -> None:
        self._client = client
        self._address = address
        self._write_id = new_id()
        self._metadata = {**metadata, ID_KEY: self._write_id}
        self._condition = {"If-None-Match": "*"} if exclusive else {}

    def put(self, data: memoryview) -> None:
        metadata = {f"x-ms-meta-{name}": value for name, value in self._metadata.items()}
        self._put(data, {"x-ms-blob-type": "BlockBlob", **metadata, **self._condition}, {})

    def start(self) -> None:
        """Azure needs no request to start an upload."""

    def send(self, part: Part) -> str:
        # All writers of a blob share one namespace for parts, whose names must be equally long.
        name = f"{self._write_id[:26]}{part.number:06d}"
        self._put(part.data, {}, {"comp": "block", "blockid": _base64(name.encode())})
        return name

    def complete(self, receipts: Sequence[Any], last: Part) -> None:
        details = {"metadata": self._metadata, "headers": dict(self._condition)}
        try:
            self._client.call(self._address, "commit_block_list", list(receipts), **details)
        except errors.AbortedError:
            if self._condition:
                with suppress(errors.NotFoundError):
                    self._client.call(self._address, "get_blob_properties")
                    raise AlreadyExistsError("already exists") from None
            raise

    def abort(self) -> None:
        """No request frees uploaded parts. The next commit does, or the service after a week."""

    def is_published(self) -> bool:
        blob = self._client.call(self._address, "get_blob_properties")
        return bool(blob.metadata.get(ID_KEY) == self._write_id)

    def _put(self, data: memoryview, headers: Mapping[str, str], query: Mapping[str, str]) -> None:
        digest = _base64(hashlib.md5(data, usedforsecurity=False).digest())
        sent = {**headers, "Content-Length": str(len(data)), "Content-MD5": digest}
        sent["Content-Type"] = "application/octet-stream"
        try:
            if self._client.transfer(self._address, "PUT", sent, query, data).status != 201:
                raise replies.unintelligible()
        except errors.AbortedError as error:
            if "If-None-Match" in headers:
                raise AlreadyExistsError("already exists", payload=error.payload) from None
            raise


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def plugin(protocol: str) -> PluginOps:
    return store_plugin(AzureStore)
