"""What a dry run expects of the real one, and the measurements that it is made from."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal
lazy import resource  # only Unix has it, and the real runs do not need it

import torch

from elip.runtime.progress import num_threads


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Times are those of the slowest process, and sizes those of the largest."""

    work: str
    """What the run will do, such as `507 steps of 32 images`."""
    total_seconds: float
    decoded_per_second: float
    """The images that one process's threads can read and decode in a second."""
    computed_per_second: float
    """The images that its device can take in a second."""
    disk_gb: float
    peak_gb: float
    """The host memory of one process."""
    gpu_gb: float | None

    @property
    def pace(self) -> Literal["the decoding cores", "the device"]:
        return "the decoding cores" if self.decoded_per_second < self.computed_per_second else "the device"


def timed[Result](job: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    start, result = time.monotonic(), job()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.monotonic() - start


def overlapped(decoding: float, computing: float, device: torch.device) -> float:
    """A job's seconds, from those of decoding on one thread and of the device. On a CPU, the two share the cores."""
    decoding /= num_threads()
    return decoding + computing if device.type == "cpu" else max(decoding, computing)


def peak_host_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def peak_gpu_gb(device: torch.device) -> float | None:
    return torch.cuda.max_memory_reserved(device) / 1e9 if device.type == "cuda" else None
