"""What the host costs at web scale. A tiny random backbone makes the host the bottleneck, as a fast GPU would.

python -m benchmarks.scale growth DIR [--sizes 20000 200000]    CPU time and peak memory for each further pair
python -m benchmarks.scale step DATA                            the training thread's own time for each image
python -m benchmarks.scale ranks DATA                           two ranks against one, on one core each
python -m benchmarks.scale whole DIR --count 1000000            prepare, train, a stop and a resume, on two ranks

The pairs are 32-pixel JPEGs in tar shards. They are generated in DIR and kept there, with the prepared data.
"""

import io
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import tyro
import webdataset
from PIL import Image

from benchmarks.common import report, run_python
from benchmarks.speed import sentences
from elip.cli import main as elip
from elip.data.prepared import PreparedData
from elip.training.step import ScoreOptimizer
from tests.helpers import finish, launcher, read_json, signal_all, start
from tests.tiny_models import build

SAMPLES_PER_SHARD = 10_000
SHARED_CAPTION_EVERY = 20
"""Every twentieth image is captioned "stock photo"."""


def write_shard(path, number):
    rng = np.random.default_rng(number)
    with webdataset.TarWriter(str(path)) as writer:
        for row, text in enumerate(sentences(SAMPLES_PER_SHARD, rng)):
            coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
            coarse.resize((32, 32), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            text = text if row % SHARED_CAPTION_EVERY else "stock photo"
            writer.write({"__key__": f"{number:05d}{row:04d}", "jpg": jpeg.getvalue(), "txt": text})


def preparing(folder, count):
    """The arguments of `elip prepare` for that many pairs, which are generated unless they are there."""
    (folder / "source").mkdir(parents=True, exist_ok=True)
    shards = [folder / f"source/{number:05d}.tar" for number in range(count // SAMPLES_PER_SHARD)]
    for number, path in enumerate(shards):
        if not path.exists():
            write_shard(folder / "unfinished.tar", number)
            (folder / "unfinished.tar").rename(path)
    backbone = build("open_clip", folder / "backbone", portable=True)
    for old in (folder / "cache", folder / f"data-{count}", folder / "run"):
        shutil.rmtree(old, ignore_errors=True)
    os.environ["ELIP_CACHE"] = str(folder / "cache")
    return ["prepare", *shards, "--backbone", backbone, "--precision", "fp32", "--out", folder / f"data-{count}"]


def growth(folder: Path, /, sizes: tuple[int, int] = (20_000, 200_000), out: Path | None = None):
    """Training takes the same steps at both sizes, with no KV cache, so only the data's own memory differs."""
    costs = {"prepare": [], "train": []}
    for count in sizes:
        costs["prepare"].append(run_python("-m", "elip", *preparing(folder, count)))
        options = "--groups-per-step", 8, "--max-steps", 70, "--cache-gb", 0, "--num-validations", 1
        command = "train", "--data", folder / f"data-{count}", "--out", folder / "run", "--precision", "fp32", *options
        costs["train"].append(run_python("-m", "elip", *command))

    def slope(command, key):
        return (costs[command][1][key] - costs[command][0][key]) / (sizes[1] - sizes[0])

    further = {f"{command}_bytes": round(1e9 * slope(command, "peak_gb")) for command in costs}
    further["prepare_cpu_ms"] = round(1e3 * slope("prepare", "cpu_seconds"), 3)
    report({"sizes": sizes, **costs, "each further pair": further}, out)


def step(data: Path, /, images: int = 30_000):
    """With the default step for DATA. The clock runs from the end of the fifth step, on the thread that trains."""
    original, marks = ScoreOptimizer.step, []

    def timed(*arguments):
        figures = original(*arguments)
        marks.append(time.thread_time())
        return figures

    ScoreOptimizer.step = timed
    with TemporaryDirectory() as folder:
        command = f"train --data {data} --out {folder} --overwrite --precision fp32 --cache-gb 0 --num-validations 1"
        elip([*command.split(), "--max-steps", "1"])
        size, marks = _images_per_step(data, folder), []
        elip([*command.split(), "--max-steps", str(5 + images // size)])
    milliseconds = 1e3 * (marks[-1] - marks[4]) / (len(marks) - 5) / size
    report({"images_per_step": size, "thread_ms_per_image": round(milliseconds, 3)})


def _images_per_step(data, run):
    groups = read_json(Path(run, "run.json"))["settings"]["groups_per_step"]
    return groups * PreparedData(data).manifest.settings.group_size


def ranks(data: Path, /, steps: int = 100, rounds: int = 2, precision: str = "fp32"):
    """Every image is read and encoded."""
    runs = {1: [], 2: []}
    first, second = sorted(os.sched_getaffinity(0))[:2]
    with TemporaryDirectory() as folder:
        command = ["-m", "elip", "train", "--data", data, "--out", folder, "--overwrite", "--max-steps", steps]
        command += ["--precision", precision, "--cache-gb", 0, "--num-validations", 1, "--top-k", 1]
        for _ in range(rounds):
            for count, cores, python in ((1, first, [sys.executable]), (2, f"{first},{second}", launcher())):
                finish(start("taskset", "-c", cores, *python, *command), timeout=3600)
                runs[count].append(round(read_json(Path(folder, "run.json"))["step_seconds"], 4))
        size = _images_per_step(data, folder)
    report({"images_per_step": size, "step_seconds": runs, "ratio": round(min(runs[1]) / min(runs[2]), 2)})


def whole(folder: Path, /, count: int = 100_000):
    """The bare commands. Training is stopped by SIGTERM at its first checkpoint, and then started again."""
    training = ["train", "--data", folder / f"data-{count}", "--out", folder / "run", "--precision", "fp32"]
    figures = {"prepare": _watch(preparing(folder, count))}
    figures["train until stopped"] = _watch(training, stop_at=folder / "run/checkpoints")
    figures["resumed"] = _watch(training)
    run = read_json(folder / "run/run.json")
    figures |= {"steps": run["steps"], "images_per_step": _images_per_step(folder / f"data-{count}", folder / "run")}
    report({"pairs": count, **figures})


def _watch(arguments, stop_at=None):
    """The seconds of a command on two ranks, and the peak memory of its largest process."""
    began, peak = time.monotonic(), 0
    process = start(*launcher(), "-m", "elip", *arguments)
    os.set_blocking(process.stdout.fileno(), False)
    printed, is_stopped = b"", False
    while process.poll() is None:
        printed += process.stdout.buffer.read() or b""
        try:
            peak = max([peak, *(each.memory_info().rss for each in psutil.Process(process.pid).children(True))])
        except psutil.NoSuchProcess:
            continue
        if stop_at and not is_stopped and any(stop_at.glob("step-*")):
            signal_all(process, signal.SIGTERM)
            is_stopped = True
        time.sleep(0.1)
    assert bool(process.returncode) == is_stopped == bool(stop_at), printed.decode()
    return {"seconds": round(time.monotonic() - began), "peak_gb": round(peak / 1e9, 2)}


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({job.__name__: job for job in (growth, step, ranks, whole)})
