"""A hub is an image that is close to many captions, and so comes first for queries that are not about it.

This correction follows NNN and QB-Norm, with clusters of the training captions as the bank of queries.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from elip.backbones import Backbone, first_stage_scores
from elip.backbones.heads import AttentionPoolHead
from elip.backbones.layers import frozen
from elip.model.scores.adapter import Adapter
from elip.model.scores.base import Context, Pairs, Score, TrainingData
from elip.recipes.settings import Settings as CheckedSettings
from elip.recipes.settings import bounded

MAX_CAPTIONS_CLUSTERED = 32_768
CAPTIONS_PER_CLUSTER = 6
MIN_CLUSTER_SIZE = 3
"""A smaller cluster would put what is nearly one caption's embedding into a model that others may get."""
CLUSTERING_ROUNDS = 2
VECTORS_PER_BATCH = 1024


class Hubness(Score):
    """A hubness correction: a penalty on images that suit many training captions."""

    name = "hubness"

    @dataclass(frozen=True)
    class Settings(CheckedSettings):
        max_clusters: int = bounded(4096, 1)
        logit_scale: float = bounded(70.0, 1e-3)
        """Of the soft maximum over the clusters."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.centres = frozen(torch.zeros(self.settings.max_clusters, self.backbone.embedding_size))
        self.sizes = frozen(torch.zeros(self.settings.max_clusters))
        # Hubs are measured after the model's adapter, if it has one. Only its methods are kept, or its weights would
        # be saved twice.
        adapter = context.earlier.get(Adapter.name)
        self.adapt_texts = adapter.adapt_texts if isinstance(adapter, Adapter) else torch.clone
        self.adapt_images = adapter.encode_images if adapter else torch.clone

    @classmethod
    def suits(cls, backbone: Backbone) -> bool:
        """SigLIP's scores are already comparable between images, and there the correction has added nothing."""
        return not isinstance(backbone.head, AttentionPoolHead)

    def fit(self, data: TrainingData) -> None:
        """Spherical k-means on a sample of the captions. It runs on the CPU, where sums have a fixed order."""
        sample = np.random.default_rng(0).permutation(data.captions_of(data.images))[:MAX_CAPTIONS_CLUSTERED]
        texts = self.adapt_texts(data.text_embeddings(sample).to(self.backbone.device)).cpu()
        centres, sizes = texts[: min(len(self.centres), len(texts) // CAPTIONS_PER_CLUSTER)], torch.zeros(0)
        for _ in range(CLUSTERING_ROUNDS if len(centres) else 0):
            nearest = torch.cat([(batch @ centres.T).argmax(1) for batch in texts.split(VECTORS_PER_BATCH)])
            centres = F.normalize(torch.zeros_like(centres).index_add_(0, nearest, texts), dim=-1)
            sizes = nearest.bincount(minlength=len(centres))
        for stored, found in ((self.centres, centres), (self.sizes, sizes)):
            kept = found[sizes >= MIN_CLUSTER_SIZE]
            stored.zero_()[: len(kept)] = kept

    def encode_images(self, features: Tensor) -> Tensor:
        """[I]: minus the soft maximum of each image's cosines with the clusters, which count by their sizes."""
        if not self.sizes.any():
            return features.new_zeros(len(features))
        scale, log_shares = self.settings.logit_scale, (self.sizes / self.sizes.sum()).log()[:, None]
        batches = self.adapt_images(features).split(max(1, VECTORS_PER_BATCH // features.shape[1]))
        logits = (scale * first_stage_scores(self.centres, batch) + log_shares for batch in batches)
        return torch.cat([batch.logsumexp(0) for batch in logits]) / -scale

    def forward(self, queries: Tensor, penalties: Tensor, pairs: Pairs) -> Tensor:
        return penalties[pairs.images]
