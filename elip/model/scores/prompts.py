"""ELIP's own score. A mapper turns the query into prompt tokens, and the image is encoded again with them.

Shapes: T queries, D text features, n prompts, W the image tower's width.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from elip.backbones import Backbone, Queries
from elip.errors import ElipError
from elip.losses import LOSSES
from elip.model.attention import attention_maps, pooling_maps
from elip.model.pairs import PromptedQueries, score_pairs, share_first_block
from elip.model.pooling import PoolingTower
from elip.model.scores.base import Context, Objective, Pairs, Score
from elip.model.tower import AnyCache
from elip.recipes import ModelSettings, TrainSettings
from elip.runtime.plugins import find_class

QUERIES_PER_BATCH = 1024
MAP_TITLES = ("Attention without prompts", "Attention with prompts", "Where the prompts point")
LEARNED_SCALE_START = 0.6
"""As a share of the backbone's logit scale. Hard negatives are often ranked first, so a learned scale starts softer."""


class MLP(nn.Sequential):
    """The paper's mapper, with a layer less for the pooling layer's prompts.

    One of your own takes the same arguments, and maps [T, D] to [T, n, W].
    """

    def __init__(self, text_size: int, width: int, settings: ModelSettings) -> None:
        assert settings.num_prompts
        is_pooling = settings.prompt_entry == "pooling"
        sizes = [text_size, *[settings.hidden_size] * (1 if is_pooling else 2), settings.num_prompts * width]
        *hidden, last = layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        super().__init__(*[*(layer, nn.GELU()) for layer in hidden], last, nn.Unflatten(1, (-1, width)))
        if is_pooling:  # prompts of zero leave the frozen model as it is
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
        elif settings.mapper_init == "truncated_normal":
            for layer in layers:
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)


MAPPERS = {"mlp": MLP}


class Prompts(Score):
    """Its settings are the recipe's own, such as `num_prompts` and `hidden_size`, as the paper's recipes set them."""

    name = "prompts"
    needs_kv_cache = True
    default_weight = 0.25
    reach = 0.75

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        backbone, design = self.backbone, self.design
        self.mapper = find_class(design.mapper, MAPPERS, "mapper")(backbone.embedding_size, backbone.stem.width, design)
        head = backbone.match_head
        self.match_head = None if head is None else nn.Parameter(head.clone(), requires_grad=False)
        self.dropout = 0.0
        self.chunk_size: int | None = None

    @classmethod
    def first_block(cls, backbone: Backbone) -> int:
        return int(backbone.head.prompt_depth * len(backbone.blocks))

    def describe(self) -> str:
        design = self.design
        prompts = f"{design.num_prompts} prompts from block {design.prompt_layer}, with {design.attention} attention"
        prompts = "two prompts that steer the pooling layer" if design.prompt_entry == "pooling" else prompts
        if design.mapper in MAPPERS:
            mapper = f"a mapper of hidden width {design.hidden_size:,}"
        else:
            mapper = f"the custom mapper `{design.mapper}`"
        return f"The score after prompting: {prompts}, from {mapper}."

    def objective(self, settings: TrainSettings) -> Objective:
        self.dropout, self.chunk_size = settings.prompt_dropout, settings.chunk_size
        if settings.train_match_head:
            if self.match_head is None:
                raise ElipError(f"'{self.backbone.spec.name}' has no match head. Leave out --train-match-head.")
            self.match_head.requires_grad_()
        scale = self.backbone.pair_logit_scale * (LEARNED_SCALE_START if settings.learn_temperature else 1)
        loss = find_class(settings.loss, LOSSES, "loss")(scale, settings.learn_temperature)
        return Objective(loss, settings.num_negatives, settings.max_prompted_captions)

    def encode_queries(self, queries: Queries) -> PromptedQueries:
        if torch.is_grad_enabled():
            return PromptedQueries(self.prompts(queries), self._targets(queries), queries.tokens)
        # Evaluation has many queries, so their prompts are made in batches and kept in the backbone's precision.
        starts = range(0, len(queries.tokens), QUERIES_PER_BATCH)
        batches = (queries.select(slice(start, start + QUERIES_PER_BATCH)) for start in starts)
        prompts = torch.cat([self.prompts(batch).to(self.backbone.dtype) for batch in batches])
        return share_first_block(self.tower, PromptedQueries(prompts, self._targets(queries), queries.tokens))

    def prompts(self, queries: Queries) -> Tensor:
        """[T, n, W]"""
        design, size, width = self.design, self.backbone.embedding_size, self.backbone.stem.width
        prompts = self.mapper(queries.features * (size**0.5 if design.scale_input else 1.0))
        if prompts.shape[1:] != (design.num_prompts, width):
            raise ElipError(
                f"The mapper '{design.mapper}' returned the shape {tuple(prompts.shape)}. "
                f"It must return (queries, {design.num_prompts}, {width})."
            )
        return queries.dropout(prompts * design.prompt_scale, self.dropout)

    def _targets(self, queries: Queries) -> Tensor:
        """[T, features]: a pair's score is the product of its features and its query's target."""
        if self.match_head is None:
            return queries.embeddings
        no_match, match = self.match_head
        # Cross-entropy over two logits depends only on their difference.
        target = match - no_match if self.training or self.design.match_score == "margin" else match
        return target.expand(len(queries.tokens), -1)

    def forward(self, queries: PromptedQueries, cache: AnyCache, pairs: Pairs) -> Tensor:
        return score_pairs(self.tower, cache, queries, *pairs.on_host, self.chunk_size)

    def query_maps(self, queries: Queries, pixels: Tensor) -> dict[str, Tensor]:
        return dict(zip(MAP_TITLES, attention_maps(self.tower, pixels, self.prompts(queries)[0]), strict=True))

    def word_maps(self, words: list[str], pixels: Tensor) -> list[Tensor]:
        """Each word is a query of its own. Prompt tokens would need a pass of the encoder for each, and draw none."""
        if not isinstance(self.tower, PoolingTower):
            return []
        prompts = self.prompts(self.backbone.queries(words, self.backbone.encode_text(words)))
        return list(pooling_maps(self.tower, pixels, prompts).prompts)
