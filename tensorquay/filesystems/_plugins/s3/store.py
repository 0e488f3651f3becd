"""The operations of an object store, as S3 requests."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tensorquay.filesystems._plugins.net.replies import (
    changed,
    check_range,
    nanoseconds,
    range_header,
)
from tensorquay.filesystems._plugins.s3 import sockets
from tensorquay.filesystems._plugins.s3.client import S3Client
from tensorquay.filesystems._plugins.s3.refusals import WITHOUT_IF_MATCH
from tensorquay.filesystems._plugins.s3.upload import S3Upload
from tensorquay.filesystems._plugins.store.base import DIRECTORY, Address, ObjectStore
from tensorquay.filesystems._plugins.store.writer import Upload, abandon, publish
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._errors import Error, InvalidArgumentError, PermissionDeniedError
from tensorquay.plugin_api._tables import FileStat, PluginContext

LARGEST_SINGLE_COPY = 1 << 30  # S3 allows 5 GiB, but parts are copied in parallel.
COPY_PART = 256 << 20

_ACCESS_POINT = re.compile(r"(arn:[^/]*?:(?:outpost[/:][^/:]+[/:])?accesspoint[/:][^/]+)/?(.*)")
_VERSION = "?versionId="


class S3Store(ObjectStore):
    def __init__(self, context: PluginContext) -> None:
        super().__init__(context)
        self.client = S3Client(context)
        self._unexplained: set[Address] = set()
        """The objects whose last HEAD got a 503, which may or may not have been throttling."""

    def split(self, path: str) -> Address:
        found = _ACCESS_POINT.fullmatch(path)
        return Address(*found.groups()) if found else super().split(path)

    def identity(self) -> str:
        return f"s3 {self.client.boto.meta.endpoint_url}"

    def close(self) -> None:
        self.client.boto.close()

    def buckets(self) -> list[str]:
        return [bucket["Name"] for bucket in self.client.call("list_buckets").get("Buckets", [])]

    def head(self, address: Address) -> FileStat:
        """A reply to HEAD has no body to say why it failed, so a GET of one byte asks for that."""
        where = self._where(address)
        if address in self._unexplained:
            with suppress(
                errors.NotFoundError, PermissionDeniedError, errors.FailedPreconditionError
            ):
                self._get_one_byte(where)
            self._unexplained.discard(address)
        try:
            reply = self.client.call("head_object", **where)
        except Error as error:
            status = None if error.payload.get("code") else error.payload.get("status")
            if status == 503 and not error.payload.get("throttled"):
                self._unexplained.add(address)  # The next attempt asks, after its pause.
            if status not in (400, 403):
                raise
        else:
            return _describe(reply, reply["ContentLength"])
        self._get_one_byte(where)
        reply = self.client.call("head_object", **where)  # The GET may have renewed the keys.
        return _describe(reply, reply["ContentLength"])

    def find_by_listing(self, address: Address) -> FileStat | None:
        if "VersionId" in self._where(address):
            return super().find_by_listing(address)
        # A key comes before all others that start with it.
        for key, stat in self.scan(address.bucket, address.key, recursive=False, page_size=1):
            return stat if key == address.key else None
        return None

    def scan(
        self, bucket: str, prefix: str, *, recursive: bool, page_size: int = 1000, start: str = ""
    ) -> Iterator[tuple[str, FileStat]]:
        query = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": page_size}
        query |= {} if recursive else {"Delimiter": "/"}
        query |= {"StartAfter": start} if start else {}
        while True:
            page = self.client.call("list_objects_v2", **query)
            for entry in page.get("Contents", []):
                yield entry["Key"], _describe(entry, entry["Size"])
            for entry in page.get("CommonPrefixes", []):
                yield entry["Prefix"], DIRECTORY
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def read(
        self, address: Address, stat: FileStat, offset: int, buffers: Sequence[memoryview]
    ) -> None:
        length = sum(map(len, buffers))
        request = {**self._where(address), "Range": range_header(offset, length)}
        if stat.version and not self.client.options.get("local_expiry_check"):
            if is_weak(stat):
                raise errors.FailedPreconditionError(
                    f"the store gives a weak ETag, which If-Match never matches; {WITHOUT_IF_MATCH}"
                )
            request["IfMatch"] = f'"{stat.version}"'
        reply = self.client.call("get_object", **request)
        try:
            seen = _describe(reply, stat.size)
            if _bare_etag(seen) != _bare_etag(stat) or (not stat.version and seen != stat):
                raise changed()
            http = reply["ResponseMetadata"]
            check_range(http["HTTPStatusCode"], http["HTTPHeaders"], offset, length, stat.size)
            sockets.receive(reply["Body"], buffers)
        finally:
            reply["Body"].close()  # It drops the connection, unless all of the body was read.

    def upload(self, address: Address, *, exclusive: bool) -> Upload:
        return self._new_upload(address, exclusive=exclusive)

    def copy(self, source: Address, stat: FileStat, target: Address) -> None:
        upload = self._new_upload(target, exclusive=False)
        if is_weak(stat):
            raise errors.UnimplementedError("a weak ETag cannot pin the source of a copy")
        origin: dict[str, Any] = {"CopySource": self._where(source)}
        if stat.version:
            origin["CopySourceIfMatch"] = f'"{stat.version}"'
        if stat.size <= LARGEST_SINGLE_COPY:
            self.client.call("copy_object", **self._where(target), **origin)
            return
        step = max(COPY_PART, upload.limits.first_size(stat.size, 0))

        def copy_part(offset: int) -> Any:
            origin_range = range_header(offset, min(step, stat.size - offset))
            where = {**origin, "CopySourceRange": origin_range}
            return self.context.retry(partial(upload.copy_part, offset // step + 1, **where))

        upload.start_copy(self.client.call("head_object", **self._where(source)))
        try:
            parts = [partial(copy_part, offset) for offset in range(0, stat.size, step)]
            publish(self.context, upload, partial(upload.complete, self.workers.run_all(parts)))
        except BaseException:
            with suppress(Error):
                abandon(self.context, upload)
            raise

    def delete(self, address: Address) -> None:
        self.client.call("delete_object", **self._where(address))

    def unfinished_uploads(self, folder: Address) -> list[tuple[str, str, int]]:
        uploads = list(self._uploads(folder.bucket, folder.prefix))
        if not uploads and folder.prefix:
            with suppress(PermissionDeniedError):  # MinIO treats a prefix as a whole key.
                uploads = list(self._uploads(folder.bucket, ""))
        uploads = [upload for upload in uploads if upload["Key"].startswith(folder.prefix)]
        # MinIO also lists the uploads of other buckets, unless it is asked about one key.
        # S3 Express refuses that question, as it takes only a prefix that ends in a slash.
        with suppress(InvalidArgumentError, errors.UnimplementedError):
            uploads = [
                upload
                for key in sorted({upload["Key"] for upload in uploads})
                for upload in self._uploads(folder.bucket, key)
                if upload["Key"] == key
            ]
        return [
            (f"{folder.bucket}/{it['Key']}", it["UploadId"], nanoseconds(it["Initiated"]) or 0)
            for it in uploads
        ]

    def abort_upload(self, address: Address, upload_id: str) -> None:
        self.client.call("abort_multipart_upload", **self._where(address), UploadId=upload_id)

    def _uploads(self, bucket: str, prefix: str) -> Iterator[Mapping[str, Any]]:
        query = {"Bucket": bucket, "Prefix": prefix}
        while True:
            page = self.client.call("list_multipart_uploads", **query)
            yield from page.get("Uploads", [])
            if not page.get("IsTruncated"):
                return
            query["KeyMarker"] = page["NextKeyMarker"]
            query.pop("UploadIdMarker", None)
            if marker := page.get("NextUploadIdMarker"):  # S3 Express has none.
                query["UploadIdMarker"] = marker

    def _get_one_byte(self, where: Mapping[str, str]) -> None:
        with suppress(errors.AbortedError):  # An empty object has no such range.
            self.client.call("get_object", **where, Range=range_header(0, 1))["Body"].close()

    def _new_upload(self, address: Address, *, exclusive: bool) -> S3Upload:
        if "VersionId" in self._where(address):
            raise InvalidArgumentError("a version cannot be written to; leave out the versionId")
        return S3Upload(self.client, address, exclusive=exclusive)

    def _where(self, address: Address) -> dict[str, str]:
        if self.client.options.get("version_aware") and _VERSION in address.key:
            key, _, version = address.key.rpartition(_VERSION)
            return {"Bucket": address.bucket, "Key": key, "VersionId": version}
        return {"Bucket": address.bucket, "Key": address.key}


def is_weak(stat: FileStat) -> bool:
    return (stat.version or "").startswith("W/")


def _bare_etag(stat: FileStat) -> str:
    """A proxy that compresses weakens the ETag of a whole object, and not that of a range."""
    return (stat.version or "").removeprefix("W/").strip('"')


def _describe(entry: Mapping[str, Any], size: int) -> FileStat:
    modified = nanoseconds(entry.get("LastModified"))
    whole_seconds = modified and modified - modified % 10**9  # A HEAD reply gives no fraction.
    return FileStat(size, whole_seconds, version=entry.get("ETag", "").strip('"') or None)
