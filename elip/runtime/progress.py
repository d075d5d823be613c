"""Progress bars and read-ahead for the long loops."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

MAX_THREADS = 8

log = logging.getLogger("elip")
status = log.getChild("status")
"""Says how a job runs. The command line prints it on stderr, so that a result on stdout can be piped."""


def progress_bar(description: str | None, total: int | None, unit: str) -> tqdm:
    """Shown if it has a description and the `elip` logger is at INFO, as it is on the command line's first process."""
    # A cluster's log file keeps every refresh, and cannot move its cursor between the lines of nested bars.
    in_a_file: dict[str, Any] = {"mininterval": 30, "delay": 30, "position": 0}
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not (description and log.isEnabledFor(logging.INFO)),
        leave=False,
        dynamic_ncols=True,
        **({"mininterval": 0.2} if sys.stderr.isatty() else in_a_file),
    )


def num_threads() -> int:
    """For reading and decoding. The processes of one machine share its cores."""
    return max(1, min(MAX_THREADS, (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def read_ahead[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item], ahead: int, threads: int | None = None
) -> Iterator[Result]:
    """`map(read, items)` on threads, holding at most `ahead` results that were not asked for yet."""
    pool = ThreadPoolExecutor(threads or num_threads())
    try:
        yield from pool.map(read, items, buffersize=max(1, ahead))
    finally:
        pool.shutdown(cancel_futures=True)
