"""What an object store has to offer, for `StoreFilesystem` to make a filesystem of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._plugins.store.writer import Upload
from tensorquay.plugin_api._errors import UnimplementedError
from tensorquay.plugin_api._tables import FileStat, PluginContext

DIRECTORY = FileStat(is_directory=True)


class Address(NamedTuple):
    bucket: str
    key: str

    @property
    def prefix(self) -> str:
        """How the keys below this one start."""
        return f"{self.key}/" if self.key else ""

    def at(self, key: str) -> "Address":
        return Address(self.bucket, key)


class ObjectStore(ABC):
    """Requests on keys. They raise only our errors, retry nothing, and are thread-safe."""

    marks_by_name = False
    """A directory's marker has its very name, with no slash, and `head` tells it from a file."""

    def __init__(self, context: PluginContext) -> None:
        self.context = context
        self.workers = runtime.slots
        """Its `run_all` sends the requests of one operation in parallel, within the limit."""

    def split(self, path: str) -> Address:
        bucket, _, key = path.lstrip("/").partition("/")
        return Address(bucket, key)

    @abstractmethod
    def identity(self) -> str: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def buckets(self) -> list[str]: ...

    @abstractmethod
    def head(self, address: Address) -> FileStat: ...

    @abstractmethod
    def scan(
        self, bucket: str, prefix: str, *, recursive: bool, page_size: int = 1000, start: str = ""
    ) -> Iterator[tuple[str, FileStat]]:
        """Whole keys, a page at a time. Unless `recursive`, those past a slash come as a prefix.

        A store that can do so leaves out the keys up to `start`.
        """

    @abstractmethod
    def read(
        self, address: Address, stat: FileStat, offset: int, buffers: Sequence[memoryview]
    ) -> None:
        """Fills `buffers` from the version in `stat`. The range is inside it, and not empty."""

    @abstractmethod
    def upload(self, address: Address, *, exclusive: bool) -> Upload: ...

    @abstractmethod
    def copy(self, source: Address, stat: FileStat, target: Address) -> None:
        """On the server, or else Unimplemented. Returns once the target is whole."""

    @abstractmethod
    def delete(self, address: Address) -> None: ...

    def find_by_listing(self, address: Address) -> FileStat | None:
        """For when `head` is denied. None means that there is certainly no such object."""
        raise UnimplementedError("this store does not look for an object in a listing")

    def mark_directory(self, address: Address) -> None:
        """Stores the empty object that stands for an empty directory."""
        self.upload(address.at(address.prefix), exclusive=False).put(memoryview(b""))
