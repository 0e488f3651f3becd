"""The operations tables that a plugin fills in, and the values that cross them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

ABI_VERSION = 1  # Changes when existing plugins can no longer be called.
API_VERSION = 1  # Changes when operations are added.


@dataclass(frozen=True, slots=True)
class FileStat:
    """What a backend knows of a path. `version` is opaque, and None if none can be trusted."""

    size: int = 0
    mtime_ns: int | None = None
    is_directory: bool = False
    version: str | None = None


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a plugin promises beyond the operations that it has."""

    real_directories: bool = False
    """Directories exist in their own right: a file needs its parent, and an empty one stays."""
    atomic_rename: bool = False
    """`rename_file` replaces its target in one step."""
    exclusive_create: bool = False
    """Of several exclusive writers of one path, exactly one succeeds."""
    durable_versions: bool = False
    """A path and a version name the same bytes in every process, for ever."""
    local: bool = False
    """The bytes are on this machine: reads skip the cache, and handles survive a fork."""


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """How to create a file. `size_hint` is the final size in bytes, where it is known."""

    exclusive: bool = False
    size_hint: int | None = None


class PluginContext(Protocol):
    """What `init` receives. The limits follow `configure`, so read them at each use."""

    @property
    def scheme(self) -> str: ...

    @property
    def options(self) -> Mapping[str, Any]:
        """Options from the registration, the configuration and `storage_options`, merged."""

    @property
    def timeout(self) -> float | None:
        """Seconds that the plugin may wait for its backend without progress."""

    @property
    def max_concurrency(self) -> int: ...

    @property
    def max_buffer_bytes(self) -> int: ...

    def retry(self, request: Callable[[], T]) -> T:
        """Runs a repeatable request under the retry policy, for use within `append` and `close`."""


@dataclass(frozen=True, kw_only=True)
class _Table:
    abi_version: int = ABI_VERSION
    api_version: int = API_VERSION


@dataclass(frozen=True, kw_only=True)
class FilesystemOps(_Table):
    """Operations on paths. Only `init` and `cleanup` are required."""

    init: Callable[[PluginContext], Any] | None = None
    cleanup: Callable[[Any], object] | None = None
    new_random_access_file: Callable[[Any, str], Any] | None = None
    new_writable_file: Callable[[Any, str, WriteOptions], Any] | None = None
    new_appendable_file: Callable[[Any, str], Any] | None = None
    new_read_only_memory_region_from_file: Callable[[Any, str], Any] | None = None
    create_dir: Callable[[Any, str], object] | None = None
    recursively_create_dir: Callable[[Any, str], object] | None = None
    delete_file: Callable[[Any, str], object] | None = None
    delete_dir: Callable[[Any, str], object] | None = None
    delete_recursively: Callable[[Any, str], object] | None = None
    rename_file: Callable[[Any, str, str], object] | None = None
    copy_file: Callable[[Any, str, str], object] | None = None
    stat: Callable[[Any, str], FileStat] | None = None
    path_exists: Callable[[Any, str], bool] | None = None
    paths_exist: Callable[[Any, Sequence[str]], Iterable[bool]] | None = None
    is_directory: Callable[[Any, str], bool] | None = None
    get_file_size: Callable[[Any, str], int] | None = None
    get_children: Callable[[Any, str], Iterable[tuple[str, FileStat | None]]] | None = None
    """Relative names. A symbolic link is described as itself, so never as a directory."""
    get_matching_paths: Callable[[Any, str], Iterable[str]] | None = None
    translate_name: Callable[[Any, str], str] | None = None
    """The one spelling of a path under which it is compared and cached."""
    flush_caches: Callable[[Any], object] | None = None
    identity: Callable[[Any], str] | None = None
    """What tells this storage from another with equal options, such as its resolved endpoint."""
    get_unfinished_uploads: Callable[[Any, str], Iterable[tuple[str, str, int]]] | None = None
    """`(path, upload id, start time in ns)` of each open multipart upload under a folder."""
    abort_upload: Callable[[Any, str, str], object] | None = None


@dataclass(frozen=True, kw_only=True)
class RandomAccessFileOps(_Table):
    """Reads of one version of a file, from any number of threads.

    A read that is cut off may put the count of bytes that it did store in the `received` key of
    its error's payload; the retry then resumes from there.
    """

    read: Callable[[Any, int, memoryview], int] | None = None
    readv: Callable[[Any, int, Sequence[memoryview]], int] | None = None
    """Optional: `read` of one range into several buffers in turn, as one request."""
    stat: Callable[[Any], FileStat] | None = None
    cleanup: Callable[[Any], object] | None = None


@dataclass(frozen=True, kw_only=True)
class WritableFileOps(_Table):
    """Writes from one thread. `close` publishes; `cleanup` always follows, and alone discards."""

    append: Callable[[Any, memoryview], object] | None = None
    close: Callable[[Any], object] | None = None
    cleanup: Callable[[Any], object] | None = None
    tell: Callable[[Any], int] | None = None
    flush: Callable[[Any], object] | None = None
    sync: Callable[[Any], object] | None = None


@dataclass(frozen=True, kw_only=True)
class ReadOnlyMemoryRegionOps(_Table):
    """A whole file as memory. `data` gives any object with the buffer protocol."""

    data: Callable[[Any], Any] | None = None
    length: Callable[[Any], int] | None = None
    cleanup: Callable[[Any], object] | None = None


@dataclass(frozen=True, kw_only=True)
class PluginOps:
    """A whole plugin: its tables and its promises."""

    filesystem: FilesystemOps
    random_access_file: RandomAccessFileOps | None = None
    writable_file: WritableFileOps | None = None
    read_only_memory_region: ReadOnlyMemoryRegionOps | None = None
    capabilities: Capabilities = field(default_factory=Capabilities)
