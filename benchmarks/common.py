"""Timing, peak memory and the report that every benchmark prints."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent


def seconds(job):
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    job()
    synchronize()
    return time.perf_counter() - start


def best_seconds(jobs, rounds):
    """The best time of each job. They take turns, so that a drift in the machine's speed hits all alike."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in jobs}


# A child's peak starts from its parent's size, so the command is started by a small process in between.
MEASURE = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=sys.stderr, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss)"""


def run_python(*arguments):
    """Wall time, CPU time, and the peak resident memory of the largest process that the command started."""
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, *map(str, arguments)])
    wall, cpu, kilobytes = map(float, printed.split())
    return {"seconds": round(wall, 2), "cpu_seconds": round(cpu, 2), "peak_gb": round(kilobytes * 1024 / 1e9, 3)}


def commit():
    """None outside a checkout. Uncommitted changes count only if they are to the code."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    is_changed = bool(git("status", "--porcelain", "elip", "benchmarks"))
    return git("rev-parse", "--short", "HEAD") + " with changes" * is_changed or None


def command_line():
    """With absolute paths cut to their ends, since their starts mean nothing on another machine."""
    words = (re.sub(r"(^|=)/.*/([^/]+/[^/]+)$", r"\1\2", word) for word in sys.argv[1:])
    return [f"benchmarks.{Path(sys.argv[0]).stem}", *words]


def report(figures, out=None):
    processor = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        names = (line.partition(": ")[2] for line in info.read_text().splitlines() if line.startswith("model name"))
        processor = next(names, processor)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    hardware = {
        "processor": processor,
        "cores": os.process_cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": gpu,
        "torch": torch.__version__,
    }
    made = {"commit": commit(), "command": shlex.join(["python", "-m", *command_line()]), "hardware": hardware}
    text = json.dumps(made | figures, indent=2)
    print(text)
    if out:
        out.write_text(text + "\n")
