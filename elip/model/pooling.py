"""The default design: the prompts steer the layer that pools the patches into one embedding, and nothing before it.

That layer is CLIP's last block, of which only the class token is read, or SigLIP's attention pool. The first prompt is
added to its attention query, and so decides where it looks. The second is added to what it has gathered, before its
MLP. With both at zero a pair's features are the plain embedding, so training starts from the frozen model.

Shapes: I images, P pairs, N tokens that the layer reads, W width, H heads, d = W / H.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from elip.backbones import Backbone
from elip.backbones.heads import AttentionPoolHead
from elip.backbones.layers import Reader
from elip.errors import ElipError
from elip.model.tower import AnyCache, KVCache, PairLayout, Projections, PromptedTower, project, read_only_block

NUM_PROMPTS = 2
PROMPT_SCALES = (0.06, 0.15)
"""Factors on the two prompts, which set how fast each is learned. They were chosen on validation images."""


class PoolingTower(PromptedTower):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone, readonly=True, prompt_layer=len(backbone.blocks) - 1)
        self.pool = backbone.head if isinstance(backbone.head, AttentionPoolHead) else None
        if self.pool:
            self.prompted_blocks = range(len(backbone.blocks), len(backbone.blocks))

    @property
    def readers(self) -> list[Reader]:
        return [self.pool or self.backbone.blocks[-1]]

    def pairs_per_batch(self, num_prompts: int) -> int:
        return self.backbone.tokens_per_batch  # a pair is one row

    def summarize(self, patches: Tensor) -> Tensor:
        return torch.empty(len(patches), 0, device=patches.device)

    @torch.no_grad()
    def encode_and_embed(
        self, pixels: Tensor, keep: Callable[[Reader, Tensor, Tensor], Tensor] | None = None
    ) -> tuple[KVCache, Tensor]:
        if not self.pool:
            return super().encode_and_embed(pixels, keep)
        x = self.up_to_prompts(pixels).rows
        keys_values = self.pool.keys_values(self.pool.norm(x))
        kept = keep(self.pool, x, keys_values) if keep else keys_values
        cache, features = KVCache(x[:, :0], kept[:, None], self.summarize(x)), self.pool.embed(x)
        self.backbone.check_finite(features, *cache)
        return cache, features

    def shifts(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """What `prompts` [P, 2, W] add to the attention query [P, H, 1, d] and to the pooled row [P, 1, W]."""
        if prompts.shape[1] != NUM_PROMPTS:
            raise ElipError(f"The pooling layer takes {NUM_PROMPTS} prompts, not {prompts.shape[1]}.")
        to_query, to_row = (
            scale * prompt
            for scale, prompt in zip(PROMPT_SCALES, prompts.to(self.backbone.dtype).split(1, 1), strict=True)
        )
        return to_query.unflatten(2, (self.readers[0].num_heads, -1)).transpose(1, 2), to_row

    def __call__(
        self, cache: AnyCache, counts: list[int], prompts: Tensor, text_tokens: Tensor, first: Projections | None = None
    ) -> Tensor:
        layout, patches = PairLayout(counts, self.backbone.device), cache.patches(0, max(counts))
        to_query, to_row = self.shifts(prompts)
        if self.pool:
            weights = patches.logits(layout.spread(self.pool.query + to_query).flatten(2, 3)).softmax(-1)
            gathered = layout.collect(patches.gather(weights).unsqueeze(3))
            return self.pool.finish(gathered.flatten(1), to_row[:, 0])
        # The class token's own query, key and value are the same for every pair of its image.
        block = self.backbone.blocks[-1]
        queries, keys_values = (part[layout.image] for part in project(block, cache.rows))
        own = Projections(queries + to_query, keys_values)
        x = read_only_block(block, cache.rows[layout.image] + to_row, own, patches, layout)
        return self.backbone.head.embed(x)[:, 0]
