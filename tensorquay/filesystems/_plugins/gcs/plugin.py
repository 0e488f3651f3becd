"""Google Cloud Storage."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from tensorquay.filesystems._plugins.gcs import upload as uploads
from tensorquay.filesystems._plugins.gcs.upload import OBJECT
from tensorquay.filesystems._plugins.net import replies
from tensorquay.filesystems._plugins.net.packages import require_modules
from tensorquay.filesystems._plugins.store.base import DIRECTORY, Address, ObjectStore
from tensorquay.filesystems._plugins.store.filesystem import store_plugin
from tensorquay.filesystems._plugins.store.writer import Upload
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._buffers import Scatter
from tensorquay.plugin_api._errors import NotFoundError
from tensorquay.plugin_api._tables import FileStat, PluginContext, PluginOps

_PACKAGES = {"google.auth": "google-auth", "requests": "requests", "aiohttp": "aiohttp"}


class GcsStore(ObjectStore):
    def __init__(self, context: PluginContext) -> None:
        super().__init__(context)
        require_modules(context, "gcs", _PACKAGES)
        from tensorquay.filesystems._plugins.gcs.client import GcsClient

        self._client = GcsClient(context)

    def identity(self) -> str:
        return f"gcs {self._client.endpoint}"

    def close(self) -> None:
        self._client.session.close()

    def buckets(self) -> list[str]:
        pages = self._pages("storage/v1/b", project=self._client.project)
        return [bucket["name"] for page in pages for bucket in page.get("items", [])]

    def head(self, address: Address) -> FileStat:
        return _describe(self._client.call("GET", self._client.url(OBJECT, *address)).json())

    def scan(
        self, bucket: str, prefix: str, *, recursive: bool, page_size: int = 1000, start: str = ""
    ) -> Iterator[tuple[str, FileStat]]:
        query = {"prefix": prefix, "delimiter": None if recursive else "/", "maxResults": page_size}
        query["startOffset"] = start or None
        try:
            for page in self._pages("storage/v1/b/{}/o", bucket, **query):
                yield from ((item["name"], _describe(item)) for item in page.get("items", []))
                yield from ((name, DIRECTORY) for name in page.get("prefixes", []))
        except NotFoundError:
            raise replies.no_such_bucket(bucket) from None

    def read(
        self, address: Address, stat: FileStat, offset: int, buffers: Sequence[memoryview]
    ) -> None:
        length = sum(map(len, buffers))
        url = self._client.url(f"download/{OBJECT}", *address, alt="media", generation=stat.version)
        # Unless we accept gzip, the server decompresses a gzip object and ignores the range.
        headers = {"Range": replies.range_header(offset, length), "Accept-Encoding": "gzip"}
        with self._client.call("GET", url, headers=headers, stream=True) as reply:
            if reply.headers.get("x-goog-generation", stat.version) != stat.version:
                raise replies.changed()
            replies.check_range(reply.status, reply.headers, offset, length, stat.size)
            reply.read_into(Scatter(buffers))

    def upload(self, address: Address, *, exclusive: bool) -> Upload:
        return uploads.GcsUpload(self._client, address, exclusive=exclusive)

    def copy(self, source: Address, stat: FileStat, target: Address) -> None:
        template, progress = f"{OBJECT}/rewriteTo/b/{{}}/o/{{}}", {"done": False}
        while not progress["done"]:
            query = {"sourceGeneration": stat.version, "rewriteToken": progress.get("rewriteToken")}
            url = self._client.url(template, *source, *target, **query)
            progress = self._client.call("POST", url).json()

    def delete(self, address: Address) -> None:
        self._client.call("DELETE", self._client.url(OBJECT, *address))

    def unfinished_uploads(self, folder: Address) -> list[tuple[str, str, int]]:
        try:
            return list(uploads.unfinished_uploads(self._client, folder)) if folder.bucket else []
        except uploads.NO_MULTIPART:
            return []
        except errors.PermissionDeniedError:
            message = "unfinished uploads cannot be found without storage.multipartUploads.list"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return []

    def abort_upload(self, address: Address, upload_id: str) -> None:
        uploads.abort_upload(self._client, address, upload_id)

    def _pages(self, template: str, *names: str, **query: object) -> Iterator[Any]:
        token = None
        while True:
            url = self._client.url(template, *names, **query, pageToken=token)
            yield (page := self._client.call("GET", url).json())
            if not (token := page.get("nextPageToken")):
                return


def _describe(item: Mapping[str, Any]) -> FileStat:
    modified = replies.nanoseconds(datetime.fromisoformat(item["updated"]))
    return FileStat(int(item["size"]), modified, version=item.get("generation"))


def plugin(protocol: str) -> PluginOps:
    return store_plugin(
        GcsStore,
        get_unfinished_uploads=lambda fs, path: fs.store.unfinished_uploads(fs.locate(path)),
        abort_upload=lambda fs, path, upload: fs.store.abort_upload(fs.store.split(path), upload),
    )
