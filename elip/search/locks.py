"""Gives a writer priority over readers that arrive after it.

SQLite does that only between connections that lock the file themselves. On POSIX, the connections of one process share
a lock, so overlapping read transactions in several threads would hold it forever. A writer therefore holds an flock on
a marker file, and readers wait for it before they begin. Readers need no write access, and a killed writer's marker
blocks nobody.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import fcntl

MARKER = "write-pending"


@contextmanager
def block_new_readers(store: Path) -> Iterator[None]:
    """Only one writer may call this at a time."""
    if os.name != "posix":
        yield
        return
    marker, unpublished = store / MARKER, store / f".{MARKER}"
    with unpublished.open("wb") as file:
        # It is locked before readers can find it, so their shared locks never delay this one.
        fcntl.flock(file, fcntl.LOCK_EX)
        unpublished.replace(marker)
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not release it if a forked process has the descriptor


def wait_for_writer(store: Path) -> None:
    # Usually there is no marker. After any other error, SQLite's own locks still keep the read consistent.
    with suppress(OSError), (store / MARKER).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
