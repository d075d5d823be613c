"""Several trainings in one launch, since starting two processes costs more than training a tiny model.

A job is the arguments of `elip train`, after an optional `sigterm@STEP`.
"""

import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from elip.cli import main
from elip.training.step import ScoreOptimizer


@contextmanager
def during_step(number, action):
    """Only the last process acts."""
    step = ScoreOptimizer.step

    def disturbed(score_optimizer, done, *arguments):
        if done + 1 == number and score_optimizer.accelerator.is_last_process:
            action()
        return step(score_optimizer, done, *arguments)

    with patch.object(ScoreOptimizer, "step", disturbed):
        yield


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        stop = int(arguments.pop(0).partition("@")[2]) if arguments[0].startswith("sigterm@") else None
        with during_step(stop, terminate):
            if main(["train", *arguments]) != (143 if stop else 0):
                sys.exit(1)
