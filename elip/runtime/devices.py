"""Where the frozen backbone runs, and in which precision."""

import os
import re
import shutil
import subprocess
from typing import Any

import numpy as np
import torch
from torch import Tensor

from elip.errors import ElipError, first_line

CPU = torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CPU_HAS_BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
OTHER_TORCH = "https://pytorch.org/get-started/locally/"
USE_THE_CPU = "To go on without it, pass --device cpu (in Python, device='cpu')."


def wanted_device(name: str | torch.device | None = None) -> torch.device:
    """By default a GPU if the machine has one, usable or not, so that the CPU never takes its place in silence."""
    if name is None:
        return torch.device("cuda") if torch.cuda.is_available() or _has_a_card() else CPU
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ElipError(f"Unknown device '{name}'. Use cpu, cuda, or cuda:1 for the second GPU.") from error


def _has_a_card() -> bool:
    if torch.cuda.device_count():  # it counts the cards also when their driver is too old
        return True
    # A torch built without CUDA counts none, and neither does any torch between a driver's update and the reboot.
    is_hidden = not re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if is_hidden or not shutil.which("nvidia-smi"):
        return False
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return listed.startswith("GPU ") or "version mismatch" in listed


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The wanted device, once it has run a kernel."""
    device = wanted_device(name)
    try:
        if device.type == "cuda":
            _check_architecture(device)
        return torch.ones(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ElipError(f"Cannot use the device '{device}': {first_line(error)}\n{_remedy(device)}") from error


def _check_architecture(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < oldest:
        raise ElipError(
            f"The GPU {torch.cuda.get_device_name(device)} is sm_{major}{minor}, and torch {torch.__version__} needs "
            f"sm_{oldest} or newer. Install a torch built for CUDA 12.6, from {OTHER_TORCH}\n{USE_THE_CPU}"
        )


def _remedy(device: torch.device) -> str:
    if device.type != "cuda" or torch.cuda.is_available():
        return f"Check --device, and that no other job holds it. {USE_THE_CPU}"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install another from {OTHER_TORCH}\n{USE_THE_CPU}"
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}. Update the NVIDIA driver (CUDA 13 needs "
        f"580 or newer) and reboot, or install a torch for your driver from {OTHER_TORCH}\n{USE_THE_CPU}"
    )


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is the narrowest type that the device multiplies in hardware."""
    if precision in DTYPES:
        return DTYPES[precision]
    if precision != "auto":
        raise ElipError(f"Unknown precision '{precision}'. Use auto, {', '.join(DTYPES)}.")
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        # Cards without tensor cores, which a torch for CUDA 12.6 still runs on, are slower in fp16 than in fp32.
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    return torch.bfloat16 if device.type == "cpu" and CPU_HAS_BF16 else torch.float32


def describe_device(device: torch.device, dtype: torch.dtype) -> str:
    name = f"the CPU (threads: {torch.get_num_threads()})" if device.type == "cpu" else str(device)
    name = f"{torch.cuda.get_device_name(device)} ({device})" if device.type == "cuda" else name
    return f"{name} in {str(dtype).removeprefix('torch.')}"


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor in page-locked memory if `device` is a GPU, which can then copy it while the host goes on."""
    return tensor.pin_memory() if device.type == "cuda" and torch.cuda.is_available() else tensor


def send(values: Any, device: torch.device) -> Tensor:
    """A tensor or array on `device`. Unlike `.to` and indexing with host tensors, it does not wait for the device."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    return (pinned(tensor, device) if tensor.is_cpu else tensor).to(device, non_blocking=device.type == "cuda")


def total(*tensors: Tensor) -> Tensor:
    """The sum of all values of tensors on one device. It is finite only if every value is."""
    return torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).sum()


def all_finite(*tensors: Tensor) -> bool:
    return bool(total(*tensors).isfinite())
