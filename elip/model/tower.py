"""The image encoder with prompts as extra tokens: the paper's design (`full`), and a cheaper one (`readonly`).

Shapes: I images, P pairs, Q most pairs of one image, R rows that a pair carries, n prompts,
N patches, L prompted blocks, W width, H heads, d = W / H.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from elip.backbones import Backbone
from elip.backbones.attention import KeysValues, Projected, attend
from elip.backbones.layers import Block, Reader
from elip.errors import ElipError
from elip.runtime.devices import send
from elip.runtime.memory import MemoryGuard


class AnyCache(Protocol):
    """A `KVCache`, or an index's packed form of one."""

    @property
    def rows(self) -> Tensor: ...
    @property
    def summary(self) -> Tensor: ...
    def select(self, index: Tensor) -> AnyCache: ...
    def patches(self, depth: int, num_rows: int) -> KeysValues: ...
    def match(self, index: Tensor, token_queries: Tensor) -> Tensor:
        """[G, I * N, M]: the products of `token_queries` [G, M, W] with the last values of the images [G, I]."""


class KVCache(NamedTuple):
    """The KV cache: all the work on some images that does not depend on the query."""

    rows: Tensor
    """[I, R - n, W] at the prompt layer: every token (`full`), or the class token if any (`readonly`)."""
    keys_values: Tensor
    """[I, L, 2, H, N, d], the patches' in each prompted block. Empty in `full`."""
    summary: Tensor
    """[I, ...], what the head needs of the patches. Empty in `full`."""

    def select(self, index: Tensor | slice | int) -> KVCache:
        index = send(index, self.rows.device) if isinstance(index, Tensor) else index
        return KVCache(*(part[index] for part in self))

    def patches(self, depth: int, num_rows: int) -> KeysValues:
        return Projected(*self.keys_values[:, depth].unbind(1))

    @property
    def last_values(self) -> Tensor:
        """[I, N, H, d]"""
        return self.keys_values[:, -1, 1].transpose(1, 2)

    def match(self, index: Tensor, token_queries: Tensor) -> Tensor:
        values = self.last_values.index_select(0, send(index.flatten(), token_queries.device))
        return values.reshape(len(index), -1, token_queries.shape[2]).to(token_queries.dtype) @ token_queries.mT


class Projections(NamedTuple):
    """What a block makes of some rows before they attend."""

    queries: Tensor
    """[P, H, R, d]"""
    keys_values: Tensor
    """[P, 2, H, R, d]"""


class PairLayout:
    """Pairs sorted by image, and their places in the grid [I, Q] in which they meet the image's keys."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        self.grid = (len(counts), max(counts))
        taken = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        slots = send(taken.flatten().nonzero()[:, 0], device)
        self.image = slots // max(counts)
        self.slots = None if min(counts) == max(counts) else slots

    def spread(self, x: Tensor) -> Tensor:
        """[P, H, R, d] -> [I, H, Q, R, d]"""
        if self.slots is not None:
            x = x.new_zeros(self.grid[0] * self.grid[1], *x.shape[1:]).index_copy_(0, self.slots, x)
        return x.unflatten(0, self.grid).transpose(1, 2).contiguous()

    def collect(self, x: Tensor) -> Tensor:
        """[I, H, Q, R, d] -> [P, H, R, d]"""
        x = x.permute(0, 2, 3, 1, 4).flatten(0, 1)
        return (x if self.slots is None else x.index_select(0, self.slots)).transpose(1, 2)


def project(block: Block, x: Tensor, class_only: bool = False) -> Projections:
    normed = block.norm(x)
    return Projections(block.queries(normed[:, :1] if class_only else normed), block.keys_values(normed))


def read_only_block(block: Block, x: Tensor, own: Projections, patches: KeysValues, layout: PairLayout) -> Tensor:
    """One block on the pairs' rows [P, R, W], which attend to each other and to their images' patches.

    Only the rows that `own` has queries for are computed.
    """
    own_keys, own_values = map(layout.spread, own.keys_values.unbind(1))
    queries = layout.spread(own.queries)
    per_image = queries.shape[2:4]
    patch_logits = patches.logits(queries.flatten(2, 3)).unflatten(2, per_image)
    weights = torch.cat([patch_logits, queries @ own_keys.mT], -1).softmax(-1)
    on_patches, on_own = weights.split([patch_logits.shape[-1], own_keys.shape[3]], -1)
    attended = patches.gather(on_patches.flatten(2, 3)).unflatten(2, per_image) + on_own @ own_values
    return block.finish(x[:, : per_image[1]], layout.collect(attended))


class PromptedTower:
    def __init__(self, backbone: Backbone, readonly: bool, prompt_layer: int) -> None:
        depth = len(backbone.blocks)
        if not 0 <= prompt_layer < depth:
            raise ElipError(f"prompt_layer is {prompt_layer}, but '{backbone.spec.name}' has blocks 0 to {depth - 1}.")
        if readonly and not backbone.head.supports_readonly:
            raise ElipError(
                f"'{backbone.spec.name}' drops the prompts before its head, so read-only prompts would have no "
                "effect. Use --attention full, with a late --prompt-layer to save work."
            )
        self.backbone = backbone
        self.readonly = readonly
        self.prompted_blocks = range(prompt_layer, depth)
        self.memory = MemoryGuard()

    @property
    def readers(self) -> list[Reader]:
        """The layers whose keys and values the cache holds."""
        return [self.backbone.blocks[index] for index in self.prompted_blocks]

    def summarize(self, patches: Tensor) -> Tensor:
        return self.backbone.head.summarize(patches)

    def pairs_per_batch(self, num_prompts: int) -> int:
        rows = num_prompts + (1 if self.readonly else len(self.backbone.stem.positions))
        return max(1, self.backbone.tokens_per_batch // rows)

    def encode(self, pixels: Tensor) -> KVCache:
        """The cache of uint8 [I, size, size, 3]."""
        if self.readonly:
            return self.encode_and_embed(pixels)[0]
        cache = self.up_to_prompts(pixels)
        self.backbone.check_finite(cache.rows)
        return cache

    @torch.no_grad()
    def up_to_prompts(self, pixels: Tensor) -> KVCache:
        x = self.backbone.tokens_after(self.prompted_blocks.start, pixels)
        nothing = x.new_empty(len(x), 0)
        return KVCache(x, nothing, nothing)

    @torch.no_grad()
    def encode_and_embed(
        self, pixels: Tensor, keep: Callable[[Reader, Tensor, Tensor], Tensor] | None = None
    ) -> tuple[KVCache, Tensor]:
        """The cache, and the first-stage features [I, vectors, D] of the same pass.

        `keep` gets each prompted block with its input and its keys and values, and returns what takes their place.
        """
        backbone = self.backbone
        cache = self.up_to_prompts(pixels)
        x, prefix, patches = cache.rows, len(backbone.stem.prefix), []
        for index in self.prompted_blocks:
            entering, (x, keys_values) = x, backbone.run_block(index, x)
            if self.readonly:
                block = backbone.blocks[index]
                patches.append(keep(block, entering, keys_values) if keep else keys_values[:, :, :, prefix:])
        if self.readonly:
            summary = self.summarize(x[:, prefix:])
            cache = KVCache(cache.rows[:, :prefix], torch.stack(patches, 1), summary)
        features = backbone.head.embed(x)
        backbone.check_finite(features, *cache)
        return cache, features

    def __call__(
        self, cache: AnyCache, counts: list[int], prompts: Tensor, text_tokens: Tensor, first: Projections | None = None
    ) -> Tensor:
        """Pair features [P, D]. Image i takes the next `counts[i]` rows of `prompts` [P, n, W] and `text_tokens`.

        `first` is the prompts' projections in the first prompted block, if they are known.
        """
        backbone, head = self.backbone, self.backbone.head
        layout, prompts = PairLayout(counts, backbone.device), prompts.to(backbone.dtype)
        # Prompts have no position, so their place in the sequence is free.
        x = torch.cat([cache.rows[layout.image], prompts], 1)

        def run_block(depth: int, x: Tensor) -> Tensor:
            block = backbone.blocks[self.prompted_blocks[depth]]
            class_only = head.reads_class_token_only and block is backbone.blocks[-1]
            if class_only and not self.readonly:
                return block.first_row(x)
            if depth or class_only:
                own = project(block, x, class_only)
            else:
                # Until they first attend, an image's rows are the same for every query.
                own = first or project(block, prompts)
                if cache.rows.shape[1]:
                    of_images = (part[layout.image] for part in project(block, cache.rows))
                    own = Projections(*(torch.cat(parts, -2) for parts in zip(of_images, own, strict=True)))
            if not self.readonly:
                return block.finish(x, attend(own.queries, *own.keys_values.unbind(1)))
            return read_only_block(block, x, own, cache.patches(depth, max(counts) * own.queries.shape[2]), layout)

        recompute = self.memory.recompute and x.requires_grad
        for depth in range(len(self.prompted_blocks)):
            x = checkpoint(run_block, depth, x, use_reentrant=False) if recompute else run_block(depth, x)
        return head(x, prompts.shape[1], cache.summary[layout.image] if self.readonly else None, text_tokens)
