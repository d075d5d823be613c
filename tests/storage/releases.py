"""Unpacks the archives that write_released.py made."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from tests.helpers import read_json

RELEASES = ("f101152", "90a0015")


def unpack_release(commit, directory):
    """Unpacks the archive as if the release had run in `directory`. Returns the values that the release computed."""
    with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
        archive.extractall(directory)
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text().replace("/released", str(directory)))

    def relocate(value):
        if isinstance(value, bytes):
            return value.replace(b"/released", bytes(directory))
        return value.replace("/released", str(directory)) if isinstance(value, str) else value

    with closing(sqlite3.connect(directory / "index/store/catalog.sqlite")) as database, database:
        database.create_function("relocate", 1, relocate)
        database.execute("UPDATE images SET id = relocate(id), source = relocate(source), file = relocate(file)")
        database.execute("UPDATE settings SET value = relocate(value)")
        if database.execute("SELECT 1 FROM sqlite_schema WHERE name = 'metadata'").fetchone():
            database.execute("UPDATE metadata SET id = relocate(id)")
    return read_json(directory / "expected.json")
