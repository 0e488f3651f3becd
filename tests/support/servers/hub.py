"""A stand-in for the Hub's `resolve`, `tree` and `revision` routes, with its storage host.

The folder `root` is the branch `main`. Each state of it that a request sees becomes a commit.
"""

import hashlib
import json
import re
import threading
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from tests.support.servers.http_server import HttpServer, Response

_KIND = r"(?:(?P<kind>models|datasets|spaces)/)?"
_ROUTE = re.compile(
    rf"/(?:api/)?{_KIND}(?P<repository>[^/]+/[^/]+)/(?P<route>resolve|tree|revision)"
    r"/(?P<revision>[^/]+)/?(?P<name>.*)"
)
_SMALLEST_IN_STORAGE = 1000


def _refusal(status, code):
    return Response(status, {"X-Error-Code": code})


class FakeHub:
    def __init__(self, folder):
        self.root = folder / "main"
        self.root.mkdir()
        self.api, self.storage = HttpServer(folder / "api"), HttpServer(folder / "blobs")
        self.api.route, self.storage.route = self._answer, self._check_signature
        self.url = "hf://owner/model"
        self.options = {"endpoint": self.api.url, "token": False}
        self.kind, self.repository = "models", "owner/model"
        self.token = None  # The repository is private to this token.
        self.gated = False
        self.page_size = 50
        self.signature = "first-signature"  # Changing it makes the links to storage expire.
        self.revisions = {}
        self._digests, self._lock = {}, threading.Lock()

    def commit(self, *names):
        """Records the folder as it is now, also under these names of branches or tags."""
        with self._lock:
            paths = sorted(path for path in self.root.rglob("*") if path.is_file())
            tree = {path.relative_to(self.root).as_posix(): self._store(path) for path in paths}
        commit = hashlib.sha1(repr(tree).encode()).hexdigest()
        self.revisions |= dict.fromkeys((commit, *names), (commit, tree))
        return commit

    def _store(self, path):
        status = path.stat()
        key = path, status.st_ino, status.st_ctime_ns, status.st_size
        if key not in self._digests or status.st_size < 1 << 16:
            data = path.read_bytes()
            self._digests[key] = digest = hashlib.sha256(data).hexdigest()
            if not (self.storage.root / digest).exists():
                self.storage.put(digest, data)
        return self._digests[key], status.st_size

    def _check_signature(self, request):
        query = parse_qs(urlsplit(request.path).query)
        if query.get("Range", [request.range]) != [request.range]:
            return Response(403, {}, b"Auth failed: invalid range")
        return None if query.get("Signature") == [self.signature] else Response(403)

    def _answer(self, request):
        url = urlsplit(request.path)
        if (asked := _ROUTE.fullmatch(url.path)) is None:
            return Response(404)
        if asked["repository"] == "owner/former-name":
            return Response(307, {"Location": request.path.replace("former-name", "model")})
        is_allowed = (
            not self.token or request.headers.get("Authorization") == f"Bearer {self.token}"
        )
        is_there = (asked["kind"] or "models", asked["repository"]) == (self.kind, self.repository)
        if not (is_there and is_allowed):
            return _refusal(401, "GatedRepo" if self.gated else "RepoNotFound")
        if asked["revision"] == "main":
            self.commit("main")
        if (found := self.revisions.get(unquote(asked["revision"]))) is None:
            return _refusal(404, "RevisionNotFound")
        if asked["route"] == "revision":
            return Response(200, {}, json.dumps({"id": self.repository, "sha": found[0]}).encode())
        if asked["route"] == "tree":
            return self._list(url, found[1], unquote(asked["name"]))
        return self._resolve(request, *found, unquote(asked["name"]))

    def _resolve(self, request, commit, tree, name):
        if name not in tree:
            return _refusal(404, "EntryNotFound")
        digest, size = tree[name]
        if size < _SMALLEST_IN_STORAGE:
            request.headers.pop("If-Match", None)
            response = self.api.serve_file(request, self.storage.root / digest)
            response.headers |= {"X-Repo-Commit": commit, "ETag": f'"{self._git_hash(digest)}"'}
            return response
        location = f"{self.storage.url}/{digest}?name={quote(name)}&Signature={self.signature}"
        if request.range:  # The Hub signs the link for this range alone.
            location += f"&Range={quote(request.range)}"
        linked = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": size}
        return Response(302, {"Location": location, "X-Repo-Commit": commit} | linked)

    def _git_hash(self, digest):
        data = (self.storage.root / digest).read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()

    def _describe(self, digest, size):
        if size < _SMALLEST_IN_STORAGE:
            return {"type": "file", "size": size, "oid": self._git_hash(digest)}
        pointer = hashlib.sha1(digest.encode()).hexdigest()
        return {"type": "file", "size": size, "oid": pointer, "lfs": {"oid": digest, "size": size}}

    def _list(self, url, tree, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        recursive = parse_qs(url.query).get("recursive", ["false"])[0].lower()
        for path, stored in tree.items():
            names = path.removeprefix(prefix).split("/") if path.startswith(prefix) else []
            for depth in range(len(names) if recursive == "true" else len(names[:1])):
                name = prefix + "/".join(names[: depth + 1])
                entry = {"type": "directory", "size": 0, "oid": "0" * 40}
                entries[name] = {"path": name} | (
                    self._describe(*stored) if name == path else entry
                )
        if folder and not entries:
            return _refusal(404, "EntryNotFound")
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end, headers = start + self.page_size, {"Content-Type": "application/json"}
        if end < len(entries):
            query = f"recursive={recursive}&cursor={end}"
            headers["Link"] = f'<{self.api.url}{url.path}?{query}>; rel="next"'
        return Response(200, headers, json.dumps(list(entries.values())[start:end]).encode())


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("HF_HUB_OFFLINE", "HF_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    fake = FakeHub(tmp_path_factory.mktemp("hub"))
    monkeypatch.setenv("HF_ENDPOINT", fake.api.url)
    with fake.api, fake.storage:
        yield fake
