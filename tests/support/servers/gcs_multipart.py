"""The multipart uploads of Cloud Storage's XML API, which the emulator lacks.

The rules are those of https://cloud.google.com/storage/docs/multipart-uploads and its reference.
"""

import base64
import hashlib
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import google_crc32c

from tests.support.servers.relay import Reply

_SMALLEST_PART = 5 << 20
_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"


def crc(data):
    return base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()


def _elements(**values):
    return "".join(f"<{name}>{escape(value)}</{name}>" for name, value in values.items())


def _document(tag, content):
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n<{tag} xmlns="{_NAMESPACE}">{content}</{tag}>'
    return Reply(200, {"Content-Type": "application/xml"}, text.encode())


def _error(status, code):
    return Reply(status, {}, f"<Error>{_elements(Code=code, Message=code)}</Error>".encode())


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _is_intact(request, data):
    return request.headers.get("x-goog-hash") in (None, f"crc32c={crc(data)}")


@dataclass
class Upload:
    key: str
    metadata: dict
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    parts: dict = field(default_factory=dict)


class MultipartUploads:
    """Those of one bucket. `publish(bucket, key, data, metadata)` stores a finished object."""

    def __init__(self, publish):
        self.unfinished, self.page_size, self._publish = {}, 1000, publish

    def serve(self, request, body):
        bucket, _, key = request.path[1:].partition("/")
        if any(name.startswith(("x-goog-if-", "if-")) for name in request.headers):
            return _error(400, "NotImplemented")
        if "uploads" in request.query:
            return (
                self._list(request.query) if request.method == "GET" else self._start(request, key)
            )
        upload = self.unfinished.get(upload_id := request.query["uploadId"])
        if upload is None or upload.key != key:
            return _error(404, "NoSuchUpload")
        if request.method == "PUT":
            if not _is_intact(request, body):
                return _error(400, "BadDigest")
            upload.parts[int(request.query["partNumber"])] = body
            return Reply(200, {"ETag": _etag(body)})
        reply = Reply(204)
        if request.method == "POST":
            reply = self._complete(request, bucket, upload, ElementTree.fromstring(body))
        if reply.status < 300:
            del self.unfinished[upload_id]
        return reply

    def _start(self, request, key):
        metadata = {
            name.removeprefix("x-goog-meta-"): value
            for name, value in request.headers.items()
            if name.startswith("x-goog-meta-")
        }
        self.unfinished[upload_id := f"{uuid.uuid4().hex}+/=="] = Upload(key, metadata)
        return _document("InitiateMultipartUploadResult", _elements(Key=key, UploadId=upload_id))

    def _complete(self, request, bucket, upload, listed):
        numbers = [int(part.findtext("PartNumber")) for part in listed]
        parts = [upload.parts.get(number, b"") for number in numbers]
        if numbers != sorted(set(numbers)):
            return _error(400, "InvalidPartOrder")
        if [part.findtext("ETag") for part in listed] != list(map(_etag, parts)):
            return _error(400, "InvalidPart")
        if any(len(part) < _SMALLEST_PART for part in parts[:-1]):
            return _error(400, "InvalidArgument")
        if not _is_intact(request, data := b"".join(parts)):
            return _error(400, "BadDigest")
        self._publish(bucket, upload.key, data, upload.metadata)
        return _document("CompleteMultipartUploadResult", _elements(Key=upload.key))

    def _list(self, query):
        after = query.get("key-marker", ""), query.get("upload-id-marker", "")
        found = sorted((upload.key, name) for name, upload in self.unfinished.items())
        found = [pair for pair in found if pair > after and pair[0].startswith(query["prefix"])]
        content = _elements(IsTruncated=str(len(found) > self.page_size).lower())
        for key, name in (page := found[: self.page_size]):
            started = self.unfinished[name].started.strftime("%Y-%m-%dT%H:%M:%S.000Z")
            content += f"<Upload>{_elements(Key=key, UploadId=name, Initiated=started)}</Upload>"
        if page:
            content += _elements(NextKeyMarker=page[-1][0], NextUploadIdMarker=page[-1][1])
        return _document("ListMultipartUploadsResult", content)
