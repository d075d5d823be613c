"""The device's best rate on a model's own matrix shapes, and how much of it a job reaches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional as F

from benchmarks.common import seconds
from elip.backbones import layers

REPEATS = 5


class Peak(NamedTuple):
    """The matrix product on which the device is fastest. Its speed drifts, so it is timed in turn with each job."""

    job: Callable[[], object]
    flop: int

    def rate(self, rounds=2):
        return self.flop / min(seconds(self.job) for _ in range(rounds))


def find_peak(backbone):
    """The best of a block's layers, three batch sizes, and both packed and plain weights."""

    def repeat(function, x):
        for _ in range(REPEATS):
            function(x)

    peaks = []
    for layer in (module for module in backbone.blocks[0].modules() if isinstance(module, layers.Linear)):
        for rows in (backbone.tokens_per_batch * quarters // 4 for quarters in (1, 4, 8)):
            x = layer.weight.new_empty(rows, layer.weight.shape[1]).normal_()
            ways = layers.Linear(layer), partial(F.linear, weight=layer.weight)
            peaks += [Peak(partial(repeat, way, x), REPEATS * 2 * rows * layer.weight.numel()) for way in ways]
    return max(peaks, key=Peak.rate)


def seconds_and_flop(job):
    """Counts the matrix products, with the backward pass of each that has one.

    torch's own counter would slow the job down, and does not know the packed kernels.
    """
    flop = []

    def counted(owner, name, cost):
        original = getattr(owner, name)

        def call(*arguments, **options):
            result = original(*arguments, **options)
            flop.append(cost(result, *arguments))
            return result

        return mock.patch.object(owner, name, call)

    def product(result, left, right, *_):
        passes = 1 + result.requires_grad * (left.requires_grad + right.requires_grad)
        return 2 * result.numel() * left.shape[-1] * passes

    def attention(result, query, key, *_):
        # The fused kernel's backward pass computes the logits again, and then four products for the gradients.
        return 4 * query.numel() * key.shape[-2] * (3.5 if result.requires_grad else 1)

    with (
        counted(F, "linear", product),
        counted(torch.Tensor, "__matmul__", product),
        counted(torch, "einsum", lambda result, _, left, right: product(result, left, right)),
        counted(torch.ops.mkldnn, "_linear_pointwise", product),
        counted(F, "scaled_dot_product_attention", attention),
    ):
        return seconds(job), sum(flop)
