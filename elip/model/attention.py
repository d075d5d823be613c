"""Where the image encoder looks, for pictures. It runs the whole sequence, and so is for a few pairs only."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from elip.model.pooling import PoolingTower
from elip.model.tower import PromptedTower


class AttentionMaps(NamedTuple):
    """Each [rows, columns] of patches, averaged over the heads and the prompted blocks."""

    plain: Tensor
    """From the token that is scored (the class token, or SigLIP's pool), without prompts."""
    prompted: Tensor
    """From that token, with them."""
    prompts: Tensor
    """From the prompt tokens themselves. For the pooling layer's prompts, the attention that they add."""


@torch.no_grad()
def attention_maps(tower: PromptedTower, pixels: Tensor, prompts: Tensor) -> AttentionMaps:
    """For one image, uint8 [size, size, 3], and one query's prompts [n, W]."""
    if isinstance(tower, PoolingTower):
        return AttentionMaps(*(maps[0] for maps in pooling_maps(tower, pixels, prompts[None])))
    tokens = tower.up_to_prompts(pixels[None]).rows[0]
    maps = _attend(tower, tokens, prompts[:0])[0], *_attend(tower, tokens, prompts)
    tower.backbone.check_finite(*maps)
    return AttentionMaps(*map(as_grid, maps))


@torch.no_grad()
def pooling_maps(tower: PoolingTower, pixels: Tensor, prompts: Tensor) -> AttentionMaps:
    """The maps [T, rows, columns] of one image, for the prompts [T, 2, W] of several queries."""
    cache, (layer,) = tower.encode(pixels[None]), tower.readers
    plain = layer.queries(layer.norm(cache.rows))  # [1, H, 1, d]
    logits = (queries @ cache.keys_values[:, 0, 0].mT for queries in (plain, plain + tower.shifts(prompts)[0]))
    before, after = (own.float().softmax(-1).mean((1, 2)) for own in logits)
    return AttentionMaps(*map(as_grid, (before.expand_as(after), after, (after - before).clamp(min=0))))


def as_grid(weights: Tensor) -> Tensor:
    """[..., patches] -> [..., rows, columns], on the CPU"""
    return weights.unflatten(-1, (math.isqrt(weights.shape[-1]), -1)).cpu()


def _attend(tower: PromptedTower, tokens: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
    backbone = tower.backbone
    prefix, count = len(backbone.stem.prefix), len(tokens)
    # A read-only pair has its own copy of the class token, and the ordinary rows do not see its rows.
    x = torch.cat([tokens, tokens[: prefix * tower.readonly], prompts.to(tokens.dtype)])[None]
    visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
    if tower.readonly:
        visible[:count, count:] = visible[count:, :prefix] = False
    per_block = []
    for index in tower.prompted_blocks:
        block = backbone.blocks[index]
        queries = block.queries(block.norm(x))
        x, keys_values = block(x, visible=visible)
        logits = (queries @ keys_values[:, 0].mT).float().masked_fill(~visible, -torch.inf)
        per_block.append(logits.softmax(-1)[0].mean(0))
    weights, pooled = torch.stack(per_block).mean(0), backbone.head.attention(x)
    scored = weights[count * tower.readonly] if pooled is None else pooled[0]
    return scored[prefix:count], weights[len(weights) - len(prompts) :, prefix:count].mean(0)
