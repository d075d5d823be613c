"""Attention, and two ways to hold the keys and values that it reads.

Shapes: B sequences, N tokens that are read, M queries of each sequence, W width, H heads, d = W / H.
"""

from itertools import repeat
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

LOGITS_PER_PIECE = 1 << 19
"""A CPU computes attention in pieces of this size, so that they stay in a core's own cache."""


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    """Softmax attention on [B, H, N, d], for queries that are already scaled."""
    if not query.is_cpu or query.dtype == torch.float32:
        return F.scaled_dot_product_attention(query, key, value, attn_mask=visible, scale=1.0)
    # On a CPU in 16 bits, at a few hundred tokens, two plain products beat the fused kernel.
    size, pieces = max(1, LOGITS_PER_PIECE // (query.shape[1:3].numel() * key.shape[2])), []
    hidden = repeat(None) if visible is None else (~visible).expand(len(query), 1, -1, -1).split(size)
    for queries, keys, values, mask in zip(query.split(size), key.split(size), value.split(size), hidden, strict=False):
        logits = queries.contiguous() @ keys.contiguous().mT
        if mask is not None:
            logits = logits.masked_fill(mask, -torch.inf)
        pieces.append((logits.softmax(-1) @ values).transpose(1, 2))
    return torch.cat(pieces).transpose(1, 2)  # laid out as the output projection wants it


class KeysValues(Protocol):
    """The two halves of attention on some tokens. The caller takes the softmax, which may span more tokens."""

    def logits(self, queries: Tensor) -> Tensor:
        """[B, H, M, d] -> [B, H, M, N]"""

    def gather(self, weights: Tensor) -> Tensor:
        """[B, H, M, N] -> [B, H, M, d]"""


class Projected(NamedTuple):
    """Keys and values that were computed, each [B, H, N, d]."""

    keys: Tensor
    values: Tensor

    def logits(self, queries: Tensor) -> Tensor:
        return queries @ self.keys.mT

    def gather(self, weights: Tensor) -> Tensor:
        return weights @ self.values


class Folded(NamedTuple):
    """Keys and values that are never computed. With few queries, it is cheaper to project those than the tokens."""

    inputs: Tensor
    """[B, N, W]"""
    weight: Tensor
    """[2, H, d, W], of the key and the value projection."""
    bias: Tensor
    """[2, H, d]"""

    def logits(self, queries: Tensor) -> Tensor:
        logits = fold_keys(queries, self.weight[0]).flatten(1, 2) @ self.inputs.mT
        return logits.unflatten(1, queries.shape[1:3]) + queries @ self.bias[0, :, :, None]

    def gather(self, weights: Tensor) -> Tensor:
        mixed = (weights.flatten(1, 2) @ self.inputs).unflatten(1, weights.shape[1:3])
        values = torch.einsum("bhmw,hdw->bhmd", mixed, self.weight[1])
        return values + weights.sum(-1, keepdim=True) * self.bias[1, :, None]


def fold_keys(queries: Tensor, key_weight: Tensor) -> Tensor:
    """[B, H, M, d] and [H, d, W] -> [B, H, M, W]: queries that meet the tokens themselves, in place of their keys."""
    return torch.einsum("bhmd,hdw->bhmw", queries, key_weight)
