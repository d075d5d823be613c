"""The steps of `benchmarks.gpu_check`. Each runs in a process of its own, and writes its figures to a JSON file.

python -m benchmarks.gpu_steps FIGURES command ARGUMENTS_OF_ELIP...
python -m benchmarks.gpu_steps FIGURES scores MODEL DEVICE PHOTO...
"""

import json
import logging
import os
import re
import sys
import time
from pathlib import Path

# Lazy, so that a command sets the libraries up before they load, as it does for its users.
lazy import torch

from elip.cli import main
lazy from elip import Reranker

QUERIES = ["a dog catching a ball", "two children on a red slide", "an empty street at night", "fruit"]
TOLERANCES = {"float32": 0.01, "float16": 0.2, "bfloat16": 0.6}
"""Of the largest difference from the CPU, in standard deviations of a query's scores. Wrong images give 3."""


def command(*arguments):
    """The time after the backbone has loaded, and this process's peak memory."""
    said = []
    listener = logging.Handler()
    listener.emit = said.append
    logging.getLogger("elip.status").addHandler(listener)
    if status := main(arguments):
        sys.exit(status)
    loaded = [record for record in said if record.getMessage().startswith("Running")]
    host_kilobytes = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return loaded and {
        "device": loaded[-1].getMessage().rpartition(" on ")[2].removesuffix("."),
        "work_seconds": round(time.time() - loaded[-1].created, 3),
        "peak_gpu_gb": max((round(torch.cuda.max_memory_reserved(card) / 1e9, 2) for card in cards), default=None),
        "peak_host_gb": round(host_kilobytes * 1024 / 1e9, 2),
    }


def scores(model, device, *photos):
    """On the device, in fp32 and in its default precision, against fp32 on the CPU."""
    expected, differences = Reranker.load(model, device="cpu", precision="fp32").score(QUERIES, photos), {}
    for precision in ("fp32", "auto"):
        loaded = Reranker.load(model, device=device, precision=precision)
        largest = (loaded.score(QUERIES, photos) - expected).abs().max()
        differences[loaded.backbone.dtype_name] = round((largest / expected.std(1).mean()).item(), 5)
    agree = all(difference <= TOLERANCES[name] for name, difference in differences.items())
    return {"status": "passed" if agree else "failed", "differences": differences, "tolerances": TOLERANCES}


if __name__ == "__main__":
    file, step, *rest = sys.argv[1:]
    figures = {"command": command, "scores": scores}[step](*rest)
    if os.environ.get("RANK", "0") == "0":
        Path(file).write_text(json.dumps(figures))
