"""The activations of the frozen models, each in the forms that `Linear` chooses from."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]

QUICK_GELU_SLOPE = 1.702
TANH_SLOPE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
VALUES_PER_PIECE = 1 << 19
"""A piece of this size stays in a CPU's cache from one operation to the next."""


class Kernel(NamedTuple):
    function: Callable[[Tensor], Tensor]
    in_place: Callable[[Tensor], Tensor]
    """For fp32 on a CPU, without gradients. It overwrites a contiguous tensor."""
    onednn_name: str
    onednn_algorithm: str


def _gelu_tanh_(x: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 = sigmoid(2u). On a CPU, these four passes take a third of the time of torch's one."""
    slope = torch.tensor(2 * TANH_SLOPE)
    for piece in x.view(-1).split(VALUES_PER_PIECE):
        piece.mul_(torch.addcmul(slope, piece, piece, value=2 * TANH_SLOPE * TANH_CUBIC).mul_(piece).sigmoid_())
    return x


KERNELS: dict[Activation | None, Kernel] = {
    None: Kernel(lambda x: x, lambda x: x, "none", ""),
    "gelu": Kernel(F.gelu, torch.ops.aten.gelu_, "gelu", "none"),
    "gelu_tanh": Kernel(partial(F.gelu, approximate="tanh"), _gelu_tanh_, "gelu", "tanh"),
    # FeedForward folds the slope into its weights.
    "quick_gelu": Kernel(F.silu, partial(F.silu, inplace=True), "swish", ""),
}
