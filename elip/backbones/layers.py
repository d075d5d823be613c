"""Frozen transformer layers, built from a library model's weights.

Shapes: B batch, N tokens, W width, H heads, d = W / H.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from elip.backbones.activations import KERNELS, QUICK_GELU_SLOPE, Activation
from elip.backbones.attention import Folded, attend
from elip.runtime.devices import CPU_HAS_BF16


class Affine(Protocol):
    """Anything with a weight [out, in] and a bias, such as `nn.Linear`."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor | None: ...


class Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


def scaled(layer: Affine, factor: Tensor | float) -> Weights:
    """The layer whose output is multiplied by `factor`, a number or a vector [out]."""
    factor = torch.as_tensor(factor)
    return Weights(layer.weight * factor.reshape(-1, 1), None if layer.bias is None else layer.bias * factor)


def split(layer: Affine, parts: int) -> list[Weights]:
    """The equal layers that a fused one holds, such as query, key and value."""
    biases = [None] * parts if layer.bias is None else layer.bias.chunk(parts)
    return [Weights(*pair) for pair in zip(layer.weight.chunk(parts), biases, strict=True)]


def fuse(*layers: Affine) -> Weights:
    biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
    return Weights(torch.cat([layer.weight for layer in layers]), torch.cat(biases))


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)


def plain_norm(norm: nn.Module) -> nn.Module:
    """The libraries' subclasses of LayerNorm only cast types. As torch's own class, it can be stored without them."""
    if not isinstance(norm, nn.LayerNorm):
        return norm
    plain = nn.LayerNorm(list(norm.normalized_shape), norm.eps, elementwise_affine=False)
    plain.weight, plain.bias = norm.weight, norm.bias
    return plain


class Linear(nn.Module):
    def __init__(self, layer: Affine, activation: Activation | None = None) -> None:
        super().__init__()
        self.weight = frozen(layer.weight)
        self.bias = None if layer.bias is None else frozen(layer.bias)
        self.activation = activation
        self._packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        kernel = KERNELS[self.activation]
        is_cpu_inference = x.is_cpu and not x.requires_grad
        # In fp32, oneDNN's product is a sixth slower than torch's own on AMD's Zen 3, so it is for bf16 alone.
        if not (is_cpu_inference and x.dtype == torch.bfloat16 and x.numel() and CPU_HAS_BF16):
            activate = kernel.in_place if is_cpu_inference and x.dtype == torch.float32 else kernel.function
            return activate(F.linear(x, self.weight, self.bias))
        # oneDNN otherwise re-packs the weight on every call and runs the activation as a second pass.
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 1024)
        return torch.ops.mkldnn._linear_pointwise(
            x, self._packed, self.bias, kernel.onednn_name, [], kernel.onednn_algorithm
        )


class FeedForward(nn.Module):
    """The residual MLP that ends a block."""

    def __init__(self, norm: nn.Module, expand: Affine, contract: Affine, activation: Activation) -> None:
        super().__init__()
        if activation == "quick_gelu":
            # x * sigmoid(ax) = silu(ax) / a: one kernel in place of three.
            expand = scaled(expand, QUICK_GELU_SLOPE)
            contract = Weights(contract.weight / QUICK_GELU_SLOPE, contract.bias)
        self.activation = activation
        self.norm = plain_norm(norm)
        self.expand = Linear(expand, activation)
        self.contract = Linear(contract)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.expand(self.norm(x))).add_(x)


class Reader(Protocol):
    """A layer that attends to an image's patches: a `Block`, or SigLIP's pool."""

    norm: nn.Module
    num_heads: int

    def queries(self, normed: Tensor) -> Tensor: ...
    def key_value_weights(self) -> tuple[Tensor, Tensor]: ...


class Block(nn.Module):
    """A pre-norm transformer block, with its stages exposed for the prompted tower."""

    def __init__(
        self,
        *,
        norm: nn.Module,
        query: Affine,
        key: Affine,
        value: Affine,
        output: Affine,
        feed_forward: FeedForward,
        num_heads: int,
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.norm = plain_norm(norm)
        self.query = Linear(scaled(query, (len(query.weight) // num_heads) ** -0.5))
        self.key_value = Linear(fuse(key, value))
        self.output = Linear(output)
        self.feed_forward = feed_forward

    def queries(self, normed: Tensor) -> Tensor:
        """[B, N, W] -> [B, H, N, d]"""
        return self.query(normed).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def keys_values(self, normed: Tensor) -> Tensor:
        """[B, N, W] -> [B, 2, H, N, d]"""
        return self.key_value(normed).unflatten(-1, (2, self.num_heads, -1)).permute(0, 2, 3, 1, 4)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The block's output, from its input [B, N, W] and what attention gathered [B, H, N, d]."""
        return self.feed_forward(self.output(attended.transpose(1, 2).flatten(2)).add_(x))

    def key_value_weights(self) -> tuple[Tensor, Tensor]:
        """The weight [2, H, d, W] and the bias [2, H, d] of the two projections."""
        assert self.key_value.bias is not None
        return self.key_value.weight.unflatten(0, (2, self.num_heads, -1)), self.key_value.bias.view(
            2, self.num_heads, -1
        )

    def first_row(self, x: Tensor) -> Tensor:
        """The output's first row [B, 1, W]."""
        normed = self.norm(x)
        tokens = Folded(normed, *self.key_value_weights())
        return self.finish(x[:, :1], tokens.gather(tokens.logits(self.queries(normed[:, :1])).softmax(-1)))

    def forward(self, x: Tensor, read: Tensor | None = None, visible: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output [B, N, W] and every token's keys and values.

        With `read` [B], only that row of each sequence is computed, and the output is [B, 1, W].
        """
        normed = self.norm(x)
        keys_values = self.keys_values(normed)
        if read is not None:
            batch = torch.arange(len(x), device=x.device)
            x, normed = x[batch, read, None], normed[batch, read, None]
        attended = attend(self.queries(normed), keys_values[:, 0], keys_values[:, 1], visible)
        return self.finish(x, attended), keys_values
