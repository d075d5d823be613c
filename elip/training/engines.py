"""AdamW under DDP or DeepSpeed's ZeRO, with one clipping rule and one form of state."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
lazy from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state

from elip.recipes import TrainSettings

ADAM_BETAS = (0.9, 0.98)
ADAM_EPSILON = 1e-6
MOMENTS = ("exp_avg", "exp_avg_sq")
ZERO_BUCKET = 20_000_000
"""Gradient values that ZeRO sends at a time. DeepSpeed's default takes 2 GB of the device."""


class Engine:
    """One process, or DDP. `module(None)` must give a zero that depends on every trained parameter."""

    name = "ddp"

    def __init__(self, module: nn.Module, settings: TrainSettings, accelerator: Accelerator, steps_done: int) -> None:
        self.accelerator = accelerator
        self.max_norm = settings.max_gradient_norm
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters.values() if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in self.parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        self.adam = torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)
        self._prepare(module)
        # Made now and not by the first step, so that they can be restored, and chunks are sized with them there.
        for group in self.adam.param_groups:
            for parameter in group["params"]:
                moments = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
                self.adam.state[parameter] = moments | {"step": parameter.new_tensor(steps_done)}

    def _prepare(self, module: nn.Module) -> None:
        self.module = self.accelerator.prepare(module)
        if self.accelerator.num_processes > 1:
            # DDP lays its buckets out anew after the first backward pass, which changes the order of its sums.
            # Getting that over with makes a resumed run's first step round as the unbroken run's did.
            self.accelerator.backward(self.module(None))
            self.adam.zero_grad()

    def step(self, loss: Tensor, learning_rate: float) -> Tensor:
        """Returns the gradient's norm before clipping, without waiting for the device."""
        for group in self.adam.param_groups:
            group["lr"] = learning_rate
        return self._descend(loss)

    def _descend(self, loss: Tensor) -> Tensor:
        self.accelerator.backward(loss)
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), self.max_norm or math.inf)
        self.adam.step()
        self.adam.zero_grad()
        return norm

    def moments(self) -> dict[str, Tensor]:
        """Adam's moments, gathered on the CPU. Every process must call this, and only the first gets them."""
        whole = {}
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                value = self._get(parameter, moment)
                if self.accelerator.is_main_process:
                    whole[f"{moment}/{name}"] = value.cpu()
        return whole

    def load_moments(self, whole: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                self._set(parameter, moment, whole[f"{moment}/{name}"])

    def _get(self, parameter: nn.Parameter, moment: str) -> Tensor:
        return self.adam.state[parameter][moment]

    def _set(self, parameter: nn.Parameter, moment: str, value: Tensor) -> None:
        self.adam.state[parameter][moment].copy_(value)


class ZeroEngine(Engine):
    """DeepSpeed swaps the optimizer's parameters for this process's slices of them, and steps within `backward`."""

    def __init__(self, module: nn.Module, settings: TrainSettings, accelerator: Accelerator, steps_done: int) -> None:
        super().__init__(module, settings, accelerator, steps_done)
        self.name = f"zero{accelerator.deepspeed_plugin.zero_stage}"
        self.module.optimizer._lazy_init_hp_params_optimizer_state()  # tells each parameter where its moments are

    def _prepare(self, module: nn.Module) -> None:
        config = self.accelerator.deepspeed_plugin.deepspeed_config
        # The recipe decides these, whatever the launch file says. Left alone, DeepSpeed would clip at 1.
        config["gradient_clipping"] = self.max_norm or 0.0
        config["train_micro_batch_size_per_gpu"] = config["gradient_accumulation_steps"] = 1
        config["train_batch_size"] = self.accelerator.num_processes
        for bucket in ("reduce_bucket_size", "allgather_bucket_size"):
            config["zero_optimization"][bucket] = ZERO_BUCKET
        self.module, _ = self.accelerator.prepare(module, self.adam)

    def _descend(self, loss: Tensor) -> Tensor:
        self.accelerator.backward(loss)
        return torch.as_tensor(self.module.get_global_grad_norm()).to(loss)

    def _get(self, parameter: nn.Parameter, moment: str) -> Tensor:
        return safe_get_full_optimizer_state(parameter, moment)

    def _set(self, parameter: nn.Parameter, moment: str, value: Tensor) -> None:
        safe_set_full_optimizer_state(parameter, value, moment)


def make_engine(module: nn.Module, settings: TrainSettings, accelerator: Accelerator, steps_done: int) -> Engine:
    kind = ZeroEngine if accelerator.distributed_type == DistributedType.DEEPSPEED else Engine
    return kind(module, settings, accelerator, steps_done)
