"""Files in a SQLite database.

A writer stores chunks under a new random version, and `close` points the path at that version in
one transaction. A reader asks for the chunks of the version that it opened, so it cannot see a mix.
"""

import os
import posixpath
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorquay as tq

CHUNK = 1 << 18

SCHEMA = """
CREATE TABLE IF NOT EXISTS nodes (
    path TEXT PRIMARY KEY, parent TEXT, size INTEGER, mtime_ns INTEGER,
    version TEXT  -- NULL for a directory
);
CREATE INDEX IF NOT EXISTS nodes_by_parent ON nodes (parent);
CREATE TABLE IF NOT EXISTS chunks (
    version TEXT, start INTEGER, data BLOB, PRIMARY KEY (version, start)
);
INSERT OR IGNORE INTO nodes VALUES ('/', NULL, 0, NULL, NULL);
"""


def normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def describe(size: int, mtime_ns: int | None, version: str | None) -> tq.FileStat:
    return tq.FileStat(size=size, mtime_ns=mtime_ns, is_directory=version is None, version=version)


class Database:
    def __init__(self, context: tq.PluginContext) -> None:
        if set(context.options) != {"database"}:
            raise tq.InvalidArgumentError("sqlite:// takes one option, 'database': a file's path")
        self.file = os.path.realpath(context.options["database"])
        self._lock = threading.RLock()  # Operations come from many threads.
        self._connection = sqlite3.connect(
            self.file, context.timeout or 3600, isolation_level=None, check_same_thread=False
        )
        self._connection.executescript(SCHEMA)

    def close(self) -> None:
        self._connection.close()

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, self._connection:
            self.query("BEGIN IMMEDIATE")
            yield

    def find(self, path: str) -> tq.FileStat | None:
        """None if only the last component is missing. A bad parent raises."""
        path = normal(path)
        if rows := self.query("SELECT size, mtime_ns, version FROM nodes WHERE path = ?", path):
            return describe(*rows[0])
        if not self.stat(posixpath.dirname(path)).is_directory:
            raise NotADirectoryError
        return None

    def stat(self, path: str) -> tq.FileStat:
        if (found := self.find(path)) is None:
            raise FileNotFoundError
        return found

    def stat_file(self, path: str) -> tq.FileStat:
        if (found := self.stat(path)).is_directory:
            raise IsADirectoryError
        return found

    def children(self, path: str) -> list[tuple[str, tq.FileStat]]:
        if not self.stat(path).is_directory:
            raise NotADirectoryError
        statement = "SELECT path, size, mtime_ns, version FROM nodes WHERE parent = ?"
        rows = self.query(statement, normal(path))
        return [(posixpath.basename(child), describe(*rest)) for child, *rest in rows]

    def create_dir(self, path: str) -> None:
        with self.transaction():
            if self.find(path) is not None:
                raise FileExistsError
            self.link(path, 0, None)

    def delete_dir(self, path: str) -> None:
        with self.transaction():
            if self.children(path):
                raise tq.FailedPreconditionError("the directory is not empty")
            self.query("DELETE FROM nodes WHERE path = ? AND path != '/'", normal(path))

    def delete_file(self, path: str) -> None:
        with self.transaction():
            self.drop_chunks(self.stat_file(path).version)
            self.query("DELETE FROM nodes WHERE path = ?", normal(path))

    def rename_file(self, source: str, target: str) -> None:
        with self.transaction():
            moved = self.stat_file(source)
            self.link(target, moved.size, moved.version)
            self.query("DELETE FROM nodes WHERE path = ?", normal(source))

    def replaceable(self, path: str, exclusive: bool) -> tq.FileStat | None:
        old = self.find(path)
        if old is not None and old.is_directory:
            raise IsADirectoryError
        if old is not None and exclusive:
            raise FileExistsError
        return old

    def link(self, path: str, size: int, version: str | None, exclusive: bool = False) -> None:
        """Points `path` at a version. Call it in a transaction."""
        if (old := self.replaceable(path, exclusive)) is not None:
            self.drop_chunks(old.version)
        row = normal(path), posixpath.dirname(normal(path)), size, time.time_ns(), version
        self.query("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?)", *row)

    def drop_chunks(self, version: str | None) -> None:
        self.query("DELETE FROM chunks WHERE version = ?", version)


class Reader:
    def __init__(self, database: Database, path: str) -> None:
        self.database = database
        self.stat = database.stat_file(path)

    def read(self, offset: int, buffer: memoryview) -> int:
        position, end = offset, min(offset + len(buffer), self.stat.size)
        while position < end:
            start = position - position % CHUNK
            statement = "SELECT data FROM chunks WHERE version = ? AND start = ?"
            if not (rows := self.database.query(statement, self.stat.version, start)):
                raise tq.AbortedError("the file was replaced or deleted; open it again")
            piece = rows[0][0][position - start : end - start]
            buffer[position - offset : position - offset + len(piece)] = piece
            position = min(start + CHUNK, end)
        return position - offset


class Writer:
    def __init__(self, database: Database, path: str, options: tq.WriteOptions) -> None:
        database.replaceable(path, options.exclusive)  # Fails early; `close` has the last word.
        self.database, self.path, self.exclusive = database, path, options.exclusive
        self.version = uuid.uuid4().hex
        self.pending = bytearray()
        self.stored = 0
        self.published = False

    def append(self, data: memoryview) -> None:
        with self.database.transaction():
            for start in range(0, len(data), CHUNK):
                self.pending += data[start : start + CHUNK]  # A copy, because `data` is only lent.
                if len(self.pending) >= CHUNK:
                    self._store_chunk()

    def close(self) -> None:
        with self.database.transaction():
            self._store_chunk()
            self.database.link(self.path, self.stored, self.version, self.exclusive)
        self.published = True

    def cleanup(self) -> None:
        if not self.published:
            self.database.drop_chunks(self.version)

    def _store_chunk(self) -> None:
        chunk = self.pending[:CHUNK]
        self.database.query("INSERT INTO chunks VALUES (?, ?, ?)", self.version, self.stored, chunk)
        del self.pending[:CHUNK]
        self.stored += len(chunk)


PLUGIN = tq.PluginOps(
    filesystem=tq.FilesystemOps(
        init=Database,
        cleanup=Database.close,
        new_random_access_file=Reader,
        new_writable_file=Writer,
        create_dir=Database.create_dir,
        delete_file=Database.delete_file,
        delete_dir=Database.delete_dir,
        rename_file=Database.rename_file,
        stat=Database.stat,
        get_children=Database.children,
        translate_name=lambda database, path: normal(path),
        identity=lambda database: database.file,
    ),
    random_access_file=tq.RandomAccessFileOps(
        read=Reader.read, stat=lambda reader: reader.stat, cleanup=lambda reader: None
    ),
    writable_file=tq.WritableFileOps(
        append=Writer.append, close=Writer.close, cleanup=Writer.cleanup
    ),
    capabilities=tq.Capabilities(
        real_directories=True, atomic_rename=True, exclusive_create=True, durable_versions=True
    ),
)
