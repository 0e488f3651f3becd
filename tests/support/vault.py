"""The smallest useful plugin, and variations on it."""

from dataclasses import replace

import tensorquay as tq


def _read(handle, offset, buffer):
    data = handle[offset : offset + len(buffer)]
    buffer[: len(data)] = data
    return len(data)


def vault(files=None):
    return tq.PluginOps(
        filesystem=tq.FilesystemOps(
            init=lambda context: files or {"/a": b"hello"},
            cleanup=lambda fs: None,
            stat=lambda fs, path: tq.FileStat(size=len(fs[path]), version="1"),
            new_random_access_file=lambda fs, path: fs[path],
        ),
        random_access_file=tq.RandomAccessFileOps(
            read=_read,
            stat=lambda handle: tq.FileStat(size=len(handle), version="1"),
            cleanup=lambda handle: None,
        ),
    )


def changed(table="filesystem", base=None, **operations):
    """The vault, or `base`, with some entries of one table replaced."""
    base = base or vault()
    return replace(base, **{table: replace(getattr(base, table), **operations)})


def raising(error):
    def operation(*arguments):
        raise error

    return operation
