"""Runs that are killed and started again, and many short launches, on a small random backbone.

python -m benchmarks.kills kills [--count 20]
python -m benchmarks.kills launches [--count 50]
"""

import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import tyro

from benchmarks.common import report
from elip.cli.scenes import write_splits
from elip.data.preparation import prepare
from elip.recipes import load_recipe
from tests.helpers import ROOT, finish, launcher, read_json, signal_all, start, weights
from tests.tiny_models import build


@contextmanager
def small_data():
    with TemporaryDirectory() as name:
        folder = Path(name)
        recipe = replace(load_recipe("fast"), backbone=build("clip", folder), group_size=8)
        prepare(write_splits(folder / "scenes", 60, 1)[0], folder / "data", recipe)
        yield folder


def train(arguments, processes):
    return start(*(launcher() if processes == 2 else [sys.executable]), ROOT / "train/elip.py", *arguments)


def survives_a_kill(arguments, run, unbroken, processes, delay, in_checkpoint):
    """The kill comes `delay` seconds after the first checkpoint, or as soon after that as another is being written."""

    def writing():
        return any(path.name != "lock" and path.is_file() for path in (run / ".elip-unfinished").glob("*"))

    def wait_until(condition):
        while process.poll() is None and not condition():
            time.sleep(0.0005)

    process = train(arguments, processes)
    wait_until(lambda: any((run / "checkpoints").glob("step-*")))
    victims, deadline = [*psutil.Process(process.pid).children(), process], time.monotonic() + delay
    wait_until(lambda: time.monotonic() > deadline and (not in_checkpoint or writing()))
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    process.communicate()
    torn = writing()
    resumed = re.search(r"Continuing from step (\d+)", finish(train(arguments, processes)))
    ours, theirs = weights(run), weights(unbroken)
    equal = all(ours[name].equal(theirs[name]) for name in theirs)
    return {"equal": equal, "during_a_checkpoint": torn, "resumed_from": resumed and int(resumed[1])}


def kills(count: int = 20, seed: int = 0):
    """With SIGKILL, on one process and on two in turn."""
    rng, outcomes = random.Random(seed), []
    with small_data() as folder:

        def arguments(name):
            settings = "--max-steps 40 --prompt-dropout 0.1 --checkpoint-minutes 0.002 --selection last"
            return ["--data", folder / "data", "--out", folder / name, *settings.split()]

        for processes in (1, 2):
            finish(train(arguments(f"unbroken-{processes}"), processes))
        for number in range(count):
            processes, run = 1 + number % 2, folder / f"run-{number}"
            unbroken = folder / f"unbroken-{processes}"
            delay = rng.uniform(0, 40 * read_json(unbroken / "run.json")["step_seconds"])
            outcomes.append(survives_a_kill(arguments(run.name), run, unbroken, processes, delay, number % 4 > 1))
    totals = {name: sum(outcome[name] for outcome in outcomes) for name in ("equal", "during_a_checkpoint")}
    report({"kills": count, **totals, "resumed_from": [outcome["resumed_from"] for outcome in outcomes]})


def launches(count: int = 50):
    """Two ranks, over the end of an epoch. A hang raises."""
    statuses = Counter()
    with small_data() as folder:
        for number in range(count):
            process = train(["--data", folder / "data", "--out", folder / f"run-{number}", "--max-steps", 8], 2)
            try:
                process.communicate(timeout=120)
            finally:
                if process.poll() is None:
                    signal_all(process, signal.SIGKILL)
            statuses[process.returncode] += 1
    report({"launches": count, "exit_statuses": statuses})


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"kills": kills, "launches": launches})
