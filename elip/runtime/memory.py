"""Doing the same work in smaller pieces when the device runs out of memory."""

import gc
from collections.abc import Callable

import torch

from elip.errors import ElipError, is_out_of_memory
from elip.runtime.progress import log


class MemoryGuard:
    """Remembers how far the pieces had to shrink, so that only the first job pays for finding out."""

    def __init__(self) -> None:
        self.halvings = 0
        self.recompute = False
        """Activation checkpointing: blocks keep only their input, and are run again in the backward pass."""

    def run[Result](self, job: Callable[[int], Result], largest: int, differentiates: bool = False) -> Result:
        """`job` gets the size of its pieces. It must be safe to start again."""
        while True:
            size = max(1, largest >> self.halvings)
            try:
                return job(size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed attempt's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            if size > 1:
                self.halvings += 1
                log.info(f"Out of memory with {size:,} at a time. Trying half as many.")
            elif differentiates and not self.recompute:
                self.halvings, self.recompute = 0, True
                log.info("Out of memory with one pair at a time. Turning on activation checkpointing.")
            else:
                raise ElipError(
                    "The device runs out of memory on a single image. Free it of other jobs, share the optimizer "
                    "between GPUs with ZeRO, or use a smaller backbone or a later --prompt-layer."
                )
