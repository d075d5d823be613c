"""Checks elip on your GPU in under 8 minutes, with no download: the GPU tests, the five commands, and the scores.

python -m benchmarks.gpu_check [--out gpu_check.json]

The backbone is a ViT-B/16 of random weights, and the photos are generated. A step that fails or runs out of time is
recorded with the end of its output, and the later ones get a stand-in for what it should have made.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import tyro

from benchmarks.common import report
from benchmarks.speed import random_backbone, write_photos
from elip import Reranker
from elip.backbones import load_backbone
from elip.recipes import load_recipe
from elip.runtime.devices import CPU, wanted_device
from tests.helpers import finish, launcher, read_json, start, weigh_every_score

DEADLINES = {"tests": 0.40, "prepare": 0.51, "train": 0.65, "eval": 0.75, "index": 0.83, "search": 0.89, "scores": 1.0}
"""The share of the whole time by which each step must end. What one leaves unused goes to the next."""
QUERIES_SEARCHED = 200
PHOTOS_COMPARED = 8
STAND_IN_IMAGES = 16
CHARACTERS_KEPT = 4000


class Check:
    def __init__(self, folder, device, processes, seconds):
        self.folder, self.device, self.processes = folder, device, processes
        self.began, self.seconds = time.monotonic(), seconds
        self.steps = {}

    def call(self, step, *command):
        """Whether it succeeded within the step's time, and what it printed."""
        # `start` would otherwise hide the GPUs, and allow one thread.
        variables = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
        process = start(*command, ELIP_CACHE=self.folder / "cache", HF_HUB_OFFLINE=1, **variables)
        try:
            return True, finish(process, timeout=self.began + DEADLINES[step] * self.seconds - time.monotonic())
        except AssertionError as failure:
            return False, str(failure)
        except subprocess.TimeoutExpired:
            return False, f"{process.communicate()[0]}\nIt ran out of time."

    def run(self, step, *command):
        print(f"Checking {step}...", file=sys.stderr)
        began, file = time.monotonic(), self.folder / f"{step}.json"
        succeeded, printed = self.call(step, *command)
        figures = {"status": "passed" if succeeded else "failed", "seconds": round(time.monotonic() - began, 1)}
        figures |= read_json(file) if file.exists() else {}
        self.steps[step] = figures | ({} if succeeded else {"output": printed[-CHARACTERS_KEPT:]})
        return printed

    def tests(self):
        summary = self.run("tests", sys.executable, "-m", "pytest", "-q", "-m", "gpu").strip().rpartition("\n")[2]
        self.steps["tests"]["summary"] = summary
        if self.steps["tests"]["status"] == "passed" and " passed" not in summary:
            self.steps["tests"]["status"] = "skipped"

    def command(self, name, *arguments, count, unit):
        """`count` is how many of `unit` it handles. The first three commands use all the processes."""
        is_spread = self.processes > 1 and name in ("prepare", "train", "eval")
        python = launcher("two_processes", "--num_processes", self.processes) if is_spread else [sys.executable]
        step = ["-m", "benchmarks.gpu_steps", self.folder / f"{name}.json", "command"]
        self.run(name, *python, *step, name, *arguments, "--device", self.device)
        if passed := self.steps[name]["status"] == "passed":
            self.steps[name] |= {unit: count, f"{unit}_per_second": round(count / self.steps[name]["work_seconds"], 1)}
        return passed

    def stand_in(self, step, *arguments):
        """Makes a little of what `step` needs, on the CPU. If that fails too, so does the step."""
        self.call(step, sys.executable, "-m", "elip", *arguments, "--limit", STAND_IN_IMAGES, "--device", "cpu")


def run_steps(check, backbone, num_images, num_steps):
    folder, recipe = check.folder, load_recipe("fast")
    check.tests()
    backbone = backbone or random_backbone(folder / "backbone")
    photos, texts = write_photos(folder, num_images, np.random.default_rng(0))
    table, queries = folder / "photos.tsv", folder / "queries.txt"
    data, run, index = (folder / name for name in ("data", "run", "index"))

    prepare = ["prepare", table, "--backbone", backbone, "--out", data]
    if not check.command(*prepare, count=num_images, unit="images"):
        check.stand_in("train", *prepare, "--overwrite")

    if not check.command(
        "train", "--data", data, "--max-steps", num_steps, "--out", run, count=num_steps, unit="steps"
    ):
        Reranker(load_backbone(backbone, CPU), recipe).save(run / "model", overwrite=True)
    weigh_every_score(run)

    num_pairs = len(set(texts)) * min(recipe.top_k, num_images)
    check.command("eval", table, "--model", run, "--out", folder / "results", count=num_pairs, unit="pairs")

    indexing = ["index", folder / "photos", "--model", run, "--out", index]
    if not check.command(*indexing, count=num_images, unit="images"):
        shutil.rmtree(index, ignore_errors=True)
        check.stand_in("search", *indexing)

    queries.write_text("\n".join(texts[:QUERIES_SEARCHED]))
    check.command("search", index, "--queries", queries, count=len(texts[:QUERIES_SEARCHED]), unit="queries")

    compared = [folder / "scores.json", "scores", run, check.device, *photos[:PHOTOS_COMPARED]]
    check.run("scores", sys.executable, "-m", "benchmarks.gpu_steps", *compared)


def main(
    out: Path = Path("gpu_check.json"),
    device: str = "cuda",
    backbone: str | None = None,
    images: int = 1000,
    steps: int = 60,
    minutes: float = 7.5,
):
    """The exit status is 1 if a step failed. With two GPUs, `prepare`, `train` and `eval` use both."""
    if device != "cpu" and wanted_device() == CPU:
        sys.exit("error: this machine has no GPU. To try the check itself, pass --device cpu --images 20 --steps 2.")
    processes = min(2, max(1, torch.cuda.device_count())) if device == "cuda" else 1
    with TemporaryDirectory() as folder:
        check = Check(Path(folder), device, processes, 60 * minutes)
        try:
            run_steps(check, backbone, images, steps)
        finally:  # also after Ctrl-C, what has run is kept
            whole = {"processes": processes, "seconds": round(time.monotonic() - check.began, 1)}
            report({"backbone": backbone or "random ViT-B/16", **whole, "steps": check.steps}, out)
    if any(step["status"] == "failed" for step in check.steps.values()):
        sys.exit(1)


if __name__ == "__main__":
    tyro.cli(main)
