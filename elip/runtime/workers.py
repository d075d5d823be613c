"""Other Python processes, for work that holds the interpreter's lock.

multiprocessing would import the user's script again in each of them, or fork a process that has threads and a GPU.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from elip.errors import ElipError


@contextmanager
def workers(count: int) -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, which up to `count` threads may use at once."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    # In a session of their own they miss a Ctrl-C. They end with their input, so also if this process is killed.
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    started = [subprocess.Popen(command, env=environment, **pipes) for _ in range(count)]
    idle: SimpleQueue[Any] = SimpleQueue()
    for worker in started:
        idle.put(worker)

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        worker = idle.get()
        try:
            pickle.dump((function, arguments), worker.stdin)
            worker.stdin.flush()
            result = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError) as error:
            raise ElipError("A worker process has ended, perhaps for lack of memory. Run the command again.") from error
        finally:
            idle.put(worker)
        if isinstance(result, Exception):
            raise result
        return result

    try:
        yield call
    finally:
        for worker in started:
            worker.kill()
            worker.communicate()


def serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments)
        except Exception as error:  # the caller raises it
            result = error
        pickle.dump(result, answers)
        answers.flush()
