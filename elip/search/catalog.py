"""An index's directory: a SQLite catalog of its images, and flat files that hold their records in slots.

A writer only fills slots that the catalog calls free, and a transaction then makes them count. So a kill leaves the
old index whole. A reader holds a transaction while it reads, so no slot that it knows can be freed under it.
"""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from elip.backbones import BackboneSpec
from elip.data.sources import ImageRef
from elip.errors import ElipError, IndexStorageError
from elip.runtime.progress import log
from elip.search import schema
from elip.search.locks import block_new_readers, wait_for_writer
from elip.search.records import RecordFile, report_storage_errors
from elip.search.schema import FORMAT, NEEDS_VACUUM, PIXEL_PADDING, VECTORS
from elip.storage.outputs import Output, read_stored, read_versioned, whole_file, write_versioned
from elip.storage.paths import exists, is_file

HEADER, STORE, DATABASE = "index.json", "store", "catalog.sqlite"
WAIT_SECONDS = 600
"""How long a change may wait for the searches that are in progress."""

Id = str | int

_REMEDIES = {
    sqlite3.SQLITE_FULL: "Free some disk space there and in the temporary directory, and run the command again.",
    sqlite3.SQLITE_IOERR: "Check the disk and its free space, and run the command again.",
    sqlite3.SQLITE_READONLY: "Check that you have write access to the index.",
    sqlite3.SQLITE_BUSY: f"Another process has locked it for {WAIT_SECONDS} s. Retry when that process has finished.",
}
_DEFAULT_REMEDY = "If it is missing or corrupt, copy the index again, or index into a new directory."


@dataclass(frozen=True, kw_only=True)
class Header:
    backbone: BackboneSpec
    vectors_per_image: int
    embedding_size: int


class Entry(NamedTuple):
    """A row of the table `images`. Searches see it once it is published, which gives it a generation."""

    id: Id
    file: bytes = b""
    """Empty for an image that was added by id, whose pixels the catalog holds."""
    member: str = ""
    position: int = -1
    size: int = -1
    stamp: str = ""
    """Changes whenever the file may have."""
    digest: bytes = b""
    slot: int = -1
    """Its place in the file of first-stage vectors."""
    layout: str | None = None
    state: int | None = None
    """The place of its KV cache in the file that `layout` names."""

    @property
    def place(self) -> tuple[object, ...]:
        return self.file, self.member, self.position, self.size, self.stamp

    @property
    def ref(self) -> ImageRef:
        return ImageRef(os.fsdecode(self.file), self.member, self.position, self.size)


_SELECT = f"SELECT {', '.join(Entry._fields)} FROM images"


@contextmanager
def _connect(path: Path, mode: str = "rw") -> Iterator[sqlite3.Connection]:
    """Each transaction has its own connection, so threads share nothing. Closing it rolls back what is uncommitted."""
    address = f"{path.absolute().as_uri()}?mode={mode}"
    try:
        with closing(sqlite3.connect(address, timeout=WAIT_SECONDS, uri=True, autocommit=True)) as database:
            yield database
    except sqlite3.Error as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        remedy = _REMEDIES.get(primary_code, _DEFAULT_REMEDY)
        raise IndexStorageError(f"Cannot use {path}: {error}. {remedy}") from error


class Catalog:
    def __init__(self, folder: Path) -> None:
        if not exists(folder / HEADER):
            raise ElipError(f"{folder} is not an index: it has no {HEADER}. Make one with `elip index`.")
        self.folder, self.store = folder, folder.absolute() / STORE
        self.header_record = self.read_header_record()
        """The content of index.json when this object was created."""
        with report_storage_errors(self.store):
            if not is_file(self.store / DATABASE):
                raise IndexStorageError(f"{self.store / DATABASE} is missing. {_DEFAULT_REMEDY}")
            self.header = read_versioned(folder / HEADER, Header, FORMAT)
        self.vector = np.dtype(("<f2", (self.header.vectors_per_image, self.header.embedding_size)))
        self.vectors = self.records(VECTORS, self.vector)

    @staticmethod
    def exists(folder: Path) -> bool:
        """Also completes a `create` that was killed while it moved its files into `folder`."""
        Output(folder, (STORE, HEADER)).recover()
        return exists(folder / HEADER)

    @staticmethod
    def create(folder: Path, header: Header, settings: Mapping[str, object] | None = None) -> None:
        """Creates an empty index with its settings atomically, unless another process has just created one there."""
        try:
            with Output(folder, (STORE, HEADER)).staged() as staging:
                (staging / STORE).mkdir()
                with _connect(staging / STORE / DATABASE, "rwc") as database:
                    database.execute("BEGIN")
                    schema.create_tables(database)
                    database.executemany("INSERT INTO settings VALUES (?, ?)", (settings or {}).items())
                    database.execute("COMMIT")
                write_versioned(staging / HEADER, header, FORMAT)
        except ElipError:
            if not exists(folder / HEADER):
                raise

    def read_header_record(self) -> dict[str, Any]:
        with report_storage_errors(path := self.store.with_name(HEADER)):
            return read_stored(path)[0]

    def write_header(self, header: Header | dict[str, Any]) -> None:
        with whole_file(self.store.with_name(HEADER)) as unfinished:
            write_versioned(unfinished, header, FORMAT)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """For reading. A thread must not nest transactions: the inner one could wait for a writer that it blocks."""
        wait_for_writer(self.store)
        with _connect(self.store / DATABASE) as database:
            database.execute("BEGIN")
            if not schema.is_current(database):
                schema.create_version_1_views(database)
            yield Transaction(self, database)

    @contextmanager
    def write_transaction(self) -> Iterator[Transaction]:
        """Call inside `writing`. It waits for the readers in progress, and new ones wait for it."""
        with block_new_readers(self.store), _connect(self.store / DATABASE) as database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("BEGIN EXCLUSIVE")
            yield Transaction(self, database)
            database.execute("COMMIT")

    def vacuum(self) -> None:
        """Call inside `writing`. Rewrites the catalog's file with only the rows that it now has."""
        with block_new_readers(self.store), _connect(self.store / DATABASE) as database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("VACUUM")
            Transaction(self, database).unset(NEEDS_VACUUM)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Writers take turns. The first one migrates an index of an older format."""
        with self.transaction():  # FileLock would create a store that has been deleted
            pass
        lock = FileLock(self.store / "lock")
        with report_storage_errors(self.store):
            try:
                lock.acquire(timeout=5)
            except Timeout:
                log.warning(f"Waiting for another process that is changing {self.folder}.")
                lock.acquire()
        try:
            self._migrate()
            yield
        finally:
            lock.release()

    def _migrate(self) -> None:
        with self.transaction() as view:
            if schema.is_current(view.database):
                return
        # The header comes first, so that an older release refuses the index instead of misreading its catalog.
        self.write_header(self.read_header_record())
        with self.write_transaction() as change:
            schema.create_version_1_views(change.database)
            schema.migrate_version_1(change.database)

    def measure_size(self) -> int:
        """Returns the store's size in bytes."""
        size = 0
        for path in self.store.iterdir():
            with suppress(FileNotFoundError):  # another writer's journal
                size += path.stat().st_size
        return size

    def records(self, file: str, record: np.dtype) -> RecordFile:
        return RecordFile(self.store / file, record)


class Transaction:
    def __init__(self, catalog: Catalog, database: sqlite3.Connection) -> None:
        self.catalog, self.database = catalog, database
        self.execute, self.execute_many = database.execute, database.executemany

    def get(self, name: str) -> Any:
        return next((value for (value,) in self.execute("SELECT value FROM settings WHERE name = ?", [name])), None)

    def set(self, name: str, value: Any) -> None:
        self.execute("REPLACE INTO settings VALUES (?, ?)", [name, value])

    def unset(self, name: str) -> None:
        self.execute("DELETE FROM settings WHERE name = ?", [name])

    def count(self, layout: str | None = None) -> int:
        query = "SELECT count(*) FROM images WHERE generation IS NOT NULL"
        return (self.execute(f"{query} AND layout = ?", [layout]) if layout else self.execute(query)).fetchone()[0]

    def entries(self, published: bool = True) -> dict[Id, Entry]:
        condition = "generation IS NOT NULL" if published else "generation IS NULL"
        rows = self.execute(f"{_SELECT} WHERE {condition} ORDER BY file, position")
        return {row[0]: Entry(*row) for row in rows}

    def find(self, name: Id) -> Entry | None:
        row = self.execute(f"{_SELECT} WHERE id = ? AND generation IS NOT NULL", [name]).fetchone()
        return row and Entry(*row)

    def at(self, slot: int) -> Entry:
        return Entry(*self.execute(f"{_SELECT} WHERE slot = ?", [slot]).fetchone())

    def pixels(self, entry: Entry) -> bytes:
        return self.execute("SELECT content FROM pixels WHERE slot = ?", [entry.slot]).fetchone()[0]

    def slots(self, after: int = -1) -> np.ndarray:
        """The slots of the images that were published after the given generation, ascending."""
        rows = self.execute("SELECT slot FROM images WHERE generation > ?", [after])
        return np.sort(np.fromiter((slot for (slot,) in rows), np.int64))

    def get_end_slot(self, file: str) -> int:
        """Returns one more than the file's highest slot in use, or 0."""
        if file == VECTORS:
            return self.execute("SELECT ifnull(max(slot), -1) + 1 FROM images").fetchone()[0]
        return self.execute("SELECT ifnull(max(state), -1) + 1 FROM images WHERE layout = ?", [file]).fetchone()[0]

    def free_slots(self, file: str, count: int, capacity: float = np.inf) -> list[int]:
        """The lowest free slots of a file. They stay free until entries that name them are staged."""
        rows = self.execute("SELECT slot FROM free WHERE file = ? ORDER BY slot LIMIT ?", [file, count])
        slots = [slot for (slot,) in rows]
        start = max([self.get_end_slot(file), *(slot + 1 for slot in slots)])
        return [slot for slot in [*slots, *range(start, start + count - len(slots))] if slot < capacity]

    def stage(self, entries: Iterable[tuple[Entry, bytes | None]]) -> None:
        """Adds unpublished entries, each with its image's file if the catalog is to hold that."""
        marks = ", ".join("?" * len(Entry._fields))
        for entry, pixels in entries:
            self.execute(f"INSERT INTO images VALUES ({marks}, NULL)", entry)
            if pixels is not None:
                self.execute(f"INSERT INTO pixels VALUES (?, {PIXEL_PADDING}, ?)", [entry.slot, pixels])

    def delete(self, entries: Iterable[Entry]) -> None:
        self.execute_many("DELETE FROM images WHERE slot = ?", ([entry.slot] for entry in entries))

    def delete_unpublished(self, ids: Iterable[Id] | None = None) -> None:
        """Deletes the staged entries that have these ids, by default all."""
        if ids is None:
            self.execute("DELETE FROM images WHERE generation IS NULL")
        else:
            statement = "DELETE FROM images INDEXED BY by_id WHERE id = ? AND generation IS NULL"
            self.execute_many(statement, ([name] for name in ids))

    def publish(self, staged: Sequence[Entry], dropped: Iterable[Id]) -> None:
        """A staged entry takes the place of any with its id."""
        gone = ([name] for name in (*dropped, *(entry.id for entry in staged)))
        self.execute_many("DELETE FROM images WHERE id = ? AND generation IS NOT NULL", gone)
        generation = self.start_generation()
        self.execute_many("UPDATE images SET generation = ? WHERE slot = ?", ([generation, e.slot] for e in staged))

    def start_generation(self) -> int:
        """Invalidates what readers have cached. Returns the new generation."""
        # Generations come from the clock, so that an index that is made anew in the same folder does not repeat one.
        generation = max(time.time_ns(), (self.get("generation") or 0) + 1)
        self.set("generation", generation)
        return generation
