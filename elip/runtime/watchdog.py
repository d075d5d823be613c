"""Ending every process soon after one fails or falls silent.

A launcher only notices the processes of its own node, and NCCL waits for a lost one until its time-out.
"""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count
from types import TracebackType
from typing import Self

from torch import distributed

from elip.errors import ElipError, first_line

BEAT_SECONDS = 0.5
POLL_SECONDS = 0.05
SILENT_BEATS = 60
"""A process counts as lost after missing this many heartbeats. A limit in seconds would end a suspended job."""
REMEDY = "Run the same command again, which goes on from what was saved."
LOST = "A process died or can no longer be reached: the queue or the out-of-memory killer may have ended it."

_watches = count()


class Watchdog:
    """Each process writes a heartbeat to the launcher's key-value store, and watches that of the next process."""

    def __enter__(self) -> Self:
        self._thread, self._is_idle = None, False
        if not distributed.is_initialized() or distributed.get_world_size() == 1 or distributed.get_backend() == "mpi":
            return self
        self._rank = distributed.get_rank()
        self._next = (self._rank + 1) % distributed.get_world_size()
        self._patience = SILENT_BEATS * BEAT_SECONDS
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        prefix = f"elip/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_watches)}"
        store = distributed.TCPStore(*address, timeout=timedelta(seconds=self._patience))
        self._store = distributed.PrefixStore(prefix, store)
        self._cause = ""
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def wait_for_all(self) -> None:
        """Waits for all processes to finish. The first may work on alone for hours, and NCCL's barrier would time
        out."""
        if self._thread is None:
            return
        self._is_idle = True
        self._store.add("finished", 1)
        while self._store.add("finished", 0) < distributed.get_world_size():
            if self._cause:
                raise ElipError(self._cause)
            time.sleep(POLL_SECONDS)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._thread is None:
            return
        self._ended.set()
        self._thread.join()
        if error is None:
            return
        lost = isinstance(error, distributed.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
        stopped = f"Process {self._rank} stopped: {first_line(error)}"
        self._announce(f"{LOST} {REMEDY}\n{stopped}" if lost else stopped)
        if lost:
            raise ElipError(self._cause) from error

    def _announce(self, cause: str) -> None:
        """The first cause wins. The store may end with this process, so the others get time to read it."""
        self._cause = self._cause or cause
        with contextlib.suppress(RuntimeError):
            self._cause = self._store.compare_set("cause", "", self._cause).decode()
            time.sleep(2 * BEAT_SECONDS)

    def _exchange(self) -> int:
        self._store.add(f"beats/{self._rank}", 1)
        if self._store.check(["cause"]):
            self._cause = self._store.get("cause").decode()
        return self._store.add(f"beats/{self._next}", 0)

    def _watch(self) -> None:
        heard = silent = 0
        with ThreadPoolExecutor(1) as talker:  # a call to a vanished host may never return
            while not self._cause and not self._ended.wait(BEAT_SECONDS):
                call = talker.submit(self._exchange)
                for _ in range(SILENT_BEATS):
                    with contextlib.suppress(TimeoutError):
                        call.exception(BEAT_SECONDS)
                        break
                if not call.done() or call.exception():
                    self._cause = f"{LOST} {REMEDY}"
                    break
                # Alone, the first process may be in one long library call that lets none of its threads beat.
                is_excused = self._is_idle and self._next == 0
                heard, silent = call.result(), silent + 1 if call.result() == heard and not is_excused else 0
                if silent >= SILENT_BEATS:
                    self._announce(f"Process {self._next} has been silent for {self._patience:.0f} s. {LOST} {REMEDY}")
            # The main thread may be about to meet the same error, and then ends in good order.
            if not self._ended.wait(4 * BEAT_SECONDS):
                print(f"error: {self._cause}", file=sys.stderr, flush=True)
                os._exit(1)
