"""Joining the processes that `accelerate launch` started, and leaving without a hang or an abort."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs
from accelerate.state import is_initialized
from accelerate.utils import parse_flag_from_env
lazy import deepspeed

from elip.errors import ElipError
from elip.runtime.devices import pick_device, wanted_device
from elip.runtime.progress import log
from elip.runtime.watchdog import Watchdog

WAIT_FOR_OTHERS = timedelta(hours=2)
"""A slow process may be downloading a backbone. A dead one is noticed by the launcher or the watchdog."""
DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
ENGINES = "Use DDP, or ZeRO stage 1 or 2 without offloading or mixed precision, as the files in configs/accelerate/ do."


@contextmanager
def joined(device: str | None = None) -> Iterator[tuple[Accelerator, torch.device]]:
    """For a job that every process takes part in, with this process's device. All end together, also on an error."""
    # Accelerate has its own two ways to choose a device.
    device = device or ("cpu" if parse_flag_from_env("ACCELERATE_USE_CPU") else os.getenv("ACCELERATE_TORCH_DEVICE"))
    wanted = wanted_device(device)
    if wanted.type == "cuda" and not torch.cuda.is_available():
        pick_device(wanted)  # says why, before NCCL fails in its own words
    accelerator = join(on_cpu=wanted.type != "cuda")
    if accelerator.distributed_type == DistributedType.NO:
        yield accelerator, pick_device(wanted)
        return
    atexit.register(_abandon)
    with Watchdog() as watchdog:
        yield accelerator, pick_device(_own_device(accelerator, wanted))
        watchdog.wait_for_all()
        accelerator.wait_for_everyone()
    atexit.unregister(_abandon)
    # With a reference left to a prepared model, gloo may abort the process at exit.
    accelerator.free_memory()
    gc.collect()


def _own_device(accelerator: Accelerator, wanted: torch.device) -> torch.device:
    if wanted.type == "cpu":
        return wanted
    if wanted.type != "cuda" or wanted.index is not None:
        raise ElipError("Each process has its own GPU. Leave out --device, and choose GPUs with CUDA_VISIBLE_DEVICES.")
    if (processes := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > (cards := torch.cuda.device_count()):
        raise ElipError(
            f"{processes} processes were started on a machine with {cards} GPU, and they cannot share one. "
            f"Start {cards}, as ./launch.sh does by default."
        )
    return accelerator.device


def join(on_cpu: bool = True) -> Accelerator:
    """A single process may use any device, whichever the accelerator names."""
    launched = "ACCELERATE_DYNAMO_MODE" in os.environ
    if launched and "MASTER_ADDR" in os.environ and "WORLD_SIZE" not in os.environ:
        raise ElipError(
            "Several processes were asked for, but `accelerate launch` started one. "
            "Add --multi_gpu, which also works on CPUs, or use a launch file from configs/accelerate/."
        )
    zero = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    if any(parse_flag_from_env(f"ACCELERATE_USE_{name}") for name in ("FSDP", "MEGATRON_LM")):
        raise ElipError(f"FSDP and Megatron-LM are not supported. {ENGINES}")
    if launched or "WORLD_SIZE" in os.environ:
        # If it were first imported after the process group exists, it would keep gloo's threads alive past the exit.
        import_module("torch._dynamo")
    if zero:
        _ready_deepspeed(on_cpu)
    accelerator = Accelerator(
        # With this, Accelerate would silently drop DeepSpeed, and refuse a program whose last job was on a GPU.
        cpu=on_cpu and not zero and not is_initialized(),
        device_placement=False,
        mixed_precision="no",  # the mapper stays in fp32, and the backbone has its own precision
        gradient_accumulation_steps=1,
        kwargs_handlers=[
            InitProcessGroupKwargs(backend="gloo" if on_cpu and zero else None, timeout=WAIT_FOR_OTHERS),
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),  # spares a copy of the paper's large mapper
        ],
    )
    if accelerator.distributed_type != DistributedType.NO:
        atexit.unregister(_leave)
        atexit.register(_leave)
    if zero:
        _check_zero(accelerator)
    elif accelerator.distributed_type not in DATA_PARALLEL:
        raise ElipError(f"{accelerator.distributed_type.value} is not supported. {ENGINES}")
    if accelerator.num_processes != int(os.environ.get("WORLD_SIZE", 1)):
        raise ElipError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {accelerator.num_processes} process joined. "
            "Start the command with `accelerate launch --multi_gpu`, or unset WORLD_SIZE."
        )
    if not accelerator.is_main_process:
        log.setLevel(logging.ERROR)
    return accelerator


def _ready_deepspeed(on_cpu: bool) -> None:
    if find_spec("deepspeed") is None:
        raise ElipError("DeepSpeed is not installed. Run `./launch.sh setup deepspeed`, or install that extra.")
    if parse_flag_from_env("ACCELERATE_USE_CPU") or "LOCAL_RANK" not in os.environ:
        raise ElipError(
            "DeepSpeed was asked for, but would not run. Unset ACCELERATE_USE_CPU, and start the command with "
            "`accelerate launch --config_file configs/accelerate/zero2.yaml`."
        )
    if on_cpu:
        os.environ["DS_ACCELERATOR"] = os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        # It would otherwise compile an operator for shared memory, which takes a minute and a C++ compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _check_zero(accelerator: Accelerator) -> None:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        raise ElipError(f"DeepSpeed was asked for, but {accelerator.distributed_type.value} is running. {ENGINES}")
    config = accelerator.deepspeed_plugin.hf_ds_config
    unsupported = config.is_offload() or any(config.get_value(key) for key in ("optimizer", "scheduler"))
    unsupported |= any(config.get_value(f"{kind}.enabled") is True for kind in ("fp16", "bf16"))
    if unsupported or config.get_value("zero_optimization.stage") not in (1, 2):
        raise ElipError(f"This DeepSpeed configuration is not supported. The recipe sets the optimizer. {ENGINES}")


def my_share(total: int, accelerator: Accelerator) -> slice:
    """The consecutive items that this process takes."""
    process, count = accelerator.process_index, accelerator.num_processes
    return slice(total * process // count, total * (process + 1) // count)


def _abandon() -> None:
    """After an error. NCCL's shutdown would wait for ever for the processes that wait for this one in a collective."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _leave() -> None:
    if torch.distributed.is_initialized():
        if hasattr(sys, "last_exc"):  # the program ends in a traceback
            _abandon()
        torch.distributed.destroy_process_group()
