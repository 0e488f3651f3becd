"""Cold reads go around the page cache, and give the same bytes wherever that is refused."""

import errno
import os
import random

import pytest

import tensorquay as tq
from tensorquay.filesystems._plugins.local import direct

pytestmark = pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="direct reads need it")

MIB = 1 << 20
DATA = random.Random(0).randbytes(5 * MIB + 123)


class Disk:
    """The real disk, behind a page cache that holds only the pages that were asked about."""

    def __init__(self, monkeypatch):
        self.cached, self.direct_reads, self.cached_reads = set(), 0, 0
        self.now, self.seconds_per_read, self.refuses = 0.0, 0.0, lambda step: False
        self._open, self._preadv, self._direct = os.open, os.preadv, None
        monkeypatch.setattr(os, "open", self.open)
        monkeypatch.setattr(os, "preadv", self.preadv)
        monkeypatch.setattr(direct, "monotonic", lambda: self.now)

    def attempt(self, step):
        if self.refuses(step):
            raise OSError(errno.EINVAL, "refused")

    def open(self, path, flags, *mode, **options):
        if not flags & os.O_DIRECT:
            return self._open(path, flags, *mode, **options)
        self.attempt("open")
        try:
            self._direct = self._open(path, flags)
        except OSError:  # The tests' own folder has no direct I/O.
            self._direct = self._open(path, flags & ~os.O_DIRECT)
        return self._direct

    def preadv(self, fd, buffers, offset, flags=0):
        if flags:
            self.attempt("ask")
            if offset not in self.cached:
                self.cached.add(offset)
                raise BlockingIOError
        elif fd == self._direct:
            self.attempt(f"read {self.direct_reads}")
            self.direct_reads += 1
            self.now += self.seconds_per_read
        else:
            self.cached_reads += 1
        return self._preadv(fd, buffers, offset)


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


@pytest.fixture
def file(path):
    with tq.open_random_access(path) as opened:
        yield opened


@pytest.mark.parametrize(
    ("offset", "n"), [(0, 2 * MIB), (1, 2 * MIB), (4095, 4 * MIB + 2), (777, len(DATA) - 777)]
)
def test_only_the_first_read_of_a_range_is_direct(disk, file, offset, n):
    assert file.read(offset, n) == DATA[offset : offset + n]
    assert (direct_reads := disk.direct_reads) > disk.cached_reads == 0
    assert file.read(offset, n) == DATA[offset : offset + n]
    assert disk.direct_reads == direct_reads


@pytest.mark.parametrize("refused", ["ask", "open", "read 0", "read 1"])
def test_a_refusal_leaves_the_rest_to_the_page_cache(disk, file, refused):
    disk.refuses = lambda step: step == refused
    descriptors = os.listdir("/proc/self/fd")
    assert file.read(5, 5 * MIB) == DATA[5 : 5 + 5 * MIB]
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    disk.refuses = lambda step: pytest.fail("it was tried again")
    assert file.read(0, 3 * MIB) == DATA[: 3 * MIB]


def test_a_slow_disk_fills_the_page_cache(disk, file):
    disk.seconds_per_read = 1
    assert file.read(0, 2 * MIB) + file.read(2 * MIB, 2 * MIB) == DATA[: 4 * MIB]
    assert (disk.direct_reads, disk.cached_reads) == (1, 1)


def test_a_direct_read_keeps_to_the_version_that_was_opened(disk, file, path):
    path.with_name("new").write_bytes(bytes(len(DATA)))
    path.with_name("new").replace(path)
    assert file.read(0, len(DATA)) == DATA
    assert disk.direct_reads


def test_a_direct_read_notices_a_file_that_was_cut(disk, file, path):
    os.truncate(path, 3 * MIB + 1)
    with pytest.raises(tq.AbortedError, match="changed in place"):
        file.read(0, len(DATA))
    assert disk.direct_reads
