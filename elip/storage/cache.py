"""Results that are costly to compute again, kept on disk under the hash of everything that they depend on."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

FORMAT_VERSION = 1

log = logging.getLogger("elip")


def cache_folder() -> Path:
    return Path(
        os.environ.get("ELIP_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "elip")
    )


def make_cache_folder() -> None:
    """Only its owner may look inside, since what it holds was computed from the user's images and texts."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)


class Cache:
    """A map of bytes to bytes. A cache that cannot be used costs time and a warning, never the result."""

    def __init__(self, kind: str, *depends_on: object) -> None:
        name = hashlib.sha256(repr(depends_on).encode()).hexdigest()[:32]
        self.path = cache_folder() / f"{kind}-v{FORMAT_VERSION}-{name}.sqlite"
        self._warned = False

    def get(self, keys: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """The values that are there, each with its place among `keys`."""
        with self._forgiving(), closing(self._open()) as database:
            database.execute("BEGIN")  # one lock for all the lookups
            for place, key in enumerate(keys):
                for (value,) in database.execute("SELECT value FROM entries WHERE key = ?", [_hashed(key)]):
                    yield place, value

    def put(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        with self._forgiving(), closing(self._open()) as database, database:
            database.executemany("REPLACE INTO entries VALUES (?, ?)", ((_hashed(k), value) for k, value in entries))

    def _open(self) -> sqlite3.Connection:
        make_cache_folder()
        database = sqlite3.connect(self.path, timeout=60)
        database.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB)")
        return database

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if not self._warned:
                log.warning(f"Cannot use the cache {self.path}: {error}. Delete it, or point ELIP_CACHE elsewhere.")
            self._warned = True


def _hashed(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
