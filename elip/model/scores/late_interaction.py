"""Late interaction, as in FILIP and ColBERT: each token of a query is matched with its best patch of the image.

A token is embedded as a text of its own. A linear layer turns that embedding, and those of its two neighbours, into a
token query, which is multiplied with the values of the patches in the last layer that the KV cache holds.

Shapes: T queries, U distinct tokens, D embedding size, N patches, W width, and G tiles of Q queries and I images.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from elip.backbones import NO_TOKEN, Backbone, Queries
from elip.backbones.layers import frozen
from elip.losses import InfoNCE
from elip.model.attention import as_grid
from elip.model.scores.base import Context, Objective, Pairs, Score, TrainingData
from elip.model.tiles import Tiles, plan_tiles
from elip.model.tower import AnyCache
from elip.recipes.settings import Settings, TrainSettings, bounded
from elip.runtime.devices import send

WINDOW = 3
"""A token and its two neighbours, so that `red` before `shirt` differs from `red` before `ball`."""
LOSS_SCALE_START = 50.0
IMAGES_FITTED_ON = 256
RIDGE = 2.0
"""The regression's L2 penalty, as a multiple of the mean variance of a channel."""
QUERIES_PER_TILE = 512
USUAL_TOKENS_PER_QUERY = 10
MAX_PRODUCTS = 1 << 26
"""Of tokens with patches, at a time. With more in all, the backward pass computes them again and does not keep them."""
DROPOUT_MASKS = 251
"""A token takes one of this many masks by its id, so that its mask does not depend on the other tokens of a process."""


class TokenQueries(NamedTuple):
    """A token query is a sum of one part for each token of its window, so only the distinct tokens are mapped."""

    parts: Tensor
    """[(1 + U) * WINDOW, W + 1]. The last column adds to the token's importance. Token 0 is padding, and all zeros."""
    places: np.ndarray
    """[T + 1, length]: each token's number among the distinct ones, with padding on both sides and as a last row."""
    lengths: np.ndarray
    """[T + 1]"""


class LateInteraction(Score):
    """Late interaction: the mean over the query's tokens, by a learned importance, of each token's best match."""

    name = "late_interaction"
    needs_kv_cache = needs_readonly_attention = True
    reach = 0.15  # a word that training never met, or one that falls into several tokens, gives it little to go on

    @dataclass(frozen=True)
    class Settings(Settings):
        logit_scale: float = bounded(45.0, 1e-3)
        """Of the soft maximum over the patches."""
        importance_scale: float = 20.0
        """Of the softmax over a query's tokens."""
        dropout: float = bounded(0.2, 0, 0.95)
        num_negatives: int = bounded(31, 1)
        """For each caption. By default the rest of its group, since a pair costs a few percent of a prompted one."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        size, width = self.backbone.embedding_size, self.backbone.stem.width
        self.to_parts = nn.Linear(size, WINDOW * (width + 1))
        self.mean_token = frozen(torch.zeros(size))
        self.mean_value, self.value_spread = frozen(torch.zeros(width)), frozen(torch.tensor(width**0.5))
        # An importance that all tokens share cancels out, and Adam would move it by its gradient's rounding errors.
        self.has_bias = nn.Buffer(torch.ones(WINDOW * (width + 1)), persistent=False)
        self.has_bias.view(WINDOW, -1)[WINDOW // 2, width] = 0
        with torch.no_grad():
            # At first a token query ignores the neighbours, and all tokens are equally important.
            self.to_parts.bias.zero_()
            self.to_parts.weight.zero_()
            self._own_part.normal_(std=width**-0.5)

    @classmethod
    def suits(cls, backbone: Backbone) -> bool:
        """On SigLIP it has added nothing, and each new word there costs as much to embed as a whole caption."""
        return backbone.head.reads_class_token_only

    @property
    def _own_part(self) -> Tensor:
        """[W, D]: the weights for the token in the middle of the window."""
        return self.to_parts.weight.unflatten(0, (WINDOW, -1))[WINDOW // 2, :-1]

    def _embed(self, tokens: Tensor) -> Tensor:
        """[U, D]. Single tokens embed much alike, so their mean is taken out."""
        return F.normalize(self.backbone.embed_single_tokens(tokens.tolist()) - self.mean_token, dim=-1)

    @torch.no_grad()
    def fit(self, data: TrainingData) -> None:
        if self.mean_token.any():  # a model that was trained before keeps what it has learned
            return
        images, means = np.random.default_rng(0).permutation(data.images)[:IMAGES_FITTED_ON], []
        for number, cache in enumerate(data.kv_caches(images)):
            values = cache.last_values.flatten(2)
            if number == 0:
                self.measure_values(values)
            means.append(values.float().mean(1))
        tokens = self.backbone.query_tokens(data.texts(data.captions_of(images, data.settings.captions_per_image)))
        self.initialize(torch.cat(means), F.normalize(data.image_features(images).mean(1), dim=-1), tokens)

    def measure_values(self, values: Tensor) -> None:
        """The mean of some patches' values [I, N, W], and their mean distance from it. Both differ by backbone."""
        self.mean_value.copy_(values.float().mean((0, 1)))
        self.value_spread.copy_((values - self.mean_value).norm(dim=-1).mean().clamp(min=1e-6))

    @torch.no_grad()
    def initialize(self, values: Tensor, embeddings: Tensor, tokens: Tensor) -> None:
        """Points each token query at the values that the backbone embeds as that token, so rare words work untrained.

        The direction comes from a ridge regression of some images' `embeddings` [I, D] on their mean `values` [I, W].
        `tokens` are those of their captions.
        """
        tokens, counts = tokens[tokens != NO_TOKEN].unique(return_counts=True)
        embedded = self.backbone.embed_single_tokens(tokens.tolist())
        self.mean_token.copy_(counts.to(embedded) @ embedded / counts.sum().clamp(min=1))
        values, embeddings = (x.double() - x.double().mean(0) for x in (values, embeddings.to(values.device)))
        products = values.T @ values
        products.diagonal().add_(RIDGE * products.diagonal().mean() + 1e-9)
        readout = torch.linalg.solve(products, values.T @ embeddings).float()
        length = F.linear(self._embed(tokens), readout).norm(dim=1).mean()
        if length > 1e-9:  # it is zero if all the images, or all the tokens, are the same
            self._own_part.copy_(readout / length)

    def objective(self, settings: TrainSettings) -> Objective:
        return Objective(InfoNCE(LOSS_SCALE_START, learn_scale=True), self.settings.num_negatives)

    def encode_queries(self, queries: Queries) -> TokenQueries:
        distinct, places = F.pad(queries.tokens, (0, 1), value=NO_TOKEN).unique(return_inverse=True)
        embedded = self._embed(distinct[1:])
        if self.training:
            masks = F.dropout(embedded.new_ones(DROPOUT_MASKS, embedded.shape[1]), self.settings.dropout)
            embedded = embedded * masks[send(distinct[1:] % DROPOUT_MASKS, masks.device)]
        parts = F.linear(embedded, self.to_parts.weight, self.to_parts.bias * self.has_bias)
        parts = F.pad(parts, (0, 0, 1, 0)).view(-1, len(self.mean_value) + 1)
        padded = np.pad(places.numpy(), ((0, 1), (WINDOW // 2, 0)))
        return TokenQueries(parts, padded, np.count_nonzero(padded, axis=1))

    def forward(self, queries: TokenQueries, cache: AnyCache, pairs: Pairs) -> Tensor:
        backbone, (query_of_pair, image_of_pair) = self.backbone, (own.numpy() for own in pairs.on_host)
        # On a CPU, a batch of tiles is kept as small as one of the backbone's, so that it stays in the cache.
        patches, budget = len(backbone.stem.positions), min(backbone.tokens_per_batch**2, MAX_PRODUCTS)
        shape = min(QUERIES_PER_TILE, backbone.tokens_per_batch // USUAL_TOKENS_PER_QUERY), backbone.images_per_batch

        def fits(tokens: int, images: int) -> bool:
            return tokens * (images * patches + backbone.stem.width) <= budget

        job = partial(self._match, queries, cache)
        if torch.is_grad_enabled() and queries.lengths[query_of_pair].sum() * patches > MAX_PRODUCTS:
            job = partial(checkpoint, job, use_reentrant=False)
        # An empty sum keeps a process that was dealt no pairs in the backward pass.
        scores, places, done = [queries.parts[:0].sum(1)], np.empty(len(pairs), np.int64), 0
        for tiles in plan_tiles(query_of_pair, image_of_pair, queries.lengths, shape, fits):
            scores.append(job(tiles).flatten())
            places[tiles.pairs], done = done + tiles.cells, done + len(scores[-1])
        return torch.cat(scores).index_select(0, send(places, backbone.device))

    def _match(self, queries: TokenQueries, cache: AnyCache, tiles: Tiles) -> Tensor:
        """[G, Q, I]. The tokens of a tile's queries lie one after the other, padded to the M of the longest tile."""
        device, dtype, scale = queries.parts.device, self.backbone.dtype, self.settings.logit_scale
        (count, num_images), places = tiles.images.shape, queries.places[tiles.queries]
        windows = sliding_window_view(places, WINDOW, axis=2)  # [G, Q, length, WINDOW]
        is_token = windows[..., WINDOW // 2] > 0
        slots = np.maximum(is_token.reshape(count, -1).cumsum(1) - 1, 0)
        length = int(slots.max()) + 1
        slots = (slots + length * np.arange(count)[:, None]).reshape(is_token.shape)
        bags = np.zeros((count * length, WINDOW), np.int64)
        bags[slots[is_token]] = windows[is_token] * WINDOW + np.arange(WINDOW)
        starts = torch.arange(0, bags.size, WINDOW, device=device)
        summed = F.embedding_bag(send(bags.flatten(), device), queries.parts, starts, mode="sum")
        vectors, importance = summed.view(count, length, -1).split([len(self.mean_value), 1], 2)
        vectors = vectors * (scale / self.value_spread / vectors.norm(dim=2, keepdim=True).clamp(min=1e-6))
        # One patch's share of the gradient would underflow in fp16, so there the product stays in fp32.
        in_fp32 = vectors.requires_grad and dtype == torch.float16
        products = cache.match(torch.from_numpy(tiles.images), vectors if in_fp32 else vectors.to(dtype))
        best = products.view(count, num_images, -1, length).float().logsumexp(2).mT  # [G, M, I]
        best = best - (vectors @ self.mean_value)[..., None]
        # Back to [G, Q, length], where a softmax over each query's own tokens weighs them.
        index, mask = send(slots.flatten(), device), send(is_token, device)
        logits = self.settings.importance_scale * importance.flatten().index_select(0, index).view(mask.shape)
        weights = logits.masked_fill(~mask, -1e4).softmax(2) * mask
        matches = best.flatten(0, 1).index_select(0, index).view(*mask.shape, num_images)
        return (matches * weights[..., None]).sum(2) / scale

    def word_maps(self, words: list[str], pixels: Tensor) -> list[Tensor]:
        """Each patch's share in the soft maximum of a word's tokens. Beyond the backbone's context, all are zero."""
        backbone, starts = self.backbone, [" ".join(words[: count + 1]) for count in range(len(words))]
        tokens = backbone.query_tokens(starts)
        queries = self.encode_queries(backbone.queries_of(tokens[-1:], torch.zeros(1, backbone.embedding_size)))
        windows = sliding_window_view(queries.places[0], WINDOW)
        bags = windows[windows[:, WINDOW // 2] > 0] * WINDOW + np.arange(WINDOW)
        vectors = F.normalize(queries.parts[send(bags, backbone.device)].sum(1)[:, :-1], dim=-1)
        values = self.tower.encode(pixels[None]).last_values[0].flatten(1).float()
        shares = as_grid((self.settings.logit_scale / self.value_spread * vectors @ values.T).softmax(1))
        ends = (tokens != NO_TOKEN).sum(1).tolist()
        return [shares[start:end].sum(0) for start, end in pairwise([0, *ends])]
