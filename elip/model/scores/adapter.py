"""The adapter is fitted on the stored features in seconds, apart from the other scores.

It therefore makes other errors than they do, which is why a mix of them beats any one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from elip.backbones import Queries, first_stage_scores
from elip.losses import info_nce
from elip.model.scores.base import Context, TrainingData
from elip.model.scores.first_stage import FirstStage
from elip.runtime.devices import send

PAIRS_PER_STEP = 160
RANDOM_IMAGES_PER_STEP = 600
EPOCHS = 3
STEP_LIMITS = (20, 2000)
SHARE_OF_LEARNING_RATE = 0.3
LOGIT_SCALE = 50.0


class Adapter(FirstStage):
    """The cosine after a linear adapter on each embedding."""

    name = "adapter"
    default_weight = 0.3
    reach = 0.6

    @dataclass(frozen=True)
    class Settings:
        adapt_texts: bool = True
        adapt_images: bool = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        size = self.backbone.embedding_size
        self.for_texts = _zero_layer(size) if self.settings.adapt_texts else None
        self.for_images = _zero_layer(size) if self.settings.adapt_images else None

    def adapt_texts(self, embeddings: Tensor) -> Tensor:
        return _adapted(embeddings, self.for_texts)

    def encode_queries(self, queries: Queries) -> Tensor:
        return self.adapt_texts(queries.embeddings)

    def encode_images(self, features: Tensor) -> Tensor:
        return _adapted(features, self.for_images)

    def fit(self, data: TrainingData) -> None:
        if not (parameters := list(self.requires_grad_().parameters())):
            return
        optimizer = torch.optim.Adam(parameters, fused=True)
        for share_left, batch in contrastive_batches(data):
            texts, images, positive, negative = (send(part, self.backbone.device) for part in batch)
            scores = first_stage_scores(self.adapt_texts(texts), self.encode_images(images))
            info_nce(LOGIT_SCALE * scores, positive, negative).backward()
            optimizer.param_groups[0]["lr"] = SHARE_OF_LEARNING_RATE * (data.settings.learning_rate or 0) * share_left
            optimizer.step()
            optimizer.zero_grad()
        self.requires_grad_(False)


def contrastive_batches(data: TrainingData, epochs: int = EPOCHS) -> Iterator[tuple[float, tuple[Tensor, ...]]]:
    """For each step: the share of the steps that is left, and texts [T, D], images [I, vectors, D] and both masks."""
    rng, (all_captions, all_images) = np.random.default_rng(data.settings.seed), data.positive_pairs()
    num_steps = int(np.clip(math.ceil(epochs * len(all_images) / PAIRS_PER_STEP), *STEP_LIMITS))
    for step, chosen in enumerate(np.resize(rng.permutation(len(all_images)), (num_steps, PAIRS_PER_STEP))):
        captions = np.unique(all_captions[chosen])
        images = np.union1d(all_images[chosen], rng.choice(data.images, RANDOM_IMAGES_PER_STEP))
        images = np.union1d(images, data.draw_rejected(captions, RANDOM_IMAGES_PER_STEP, rng))
        masks = map(torch.from_numpy, data.masks(captions, images))
        yield 1 - step / num_steps, (data.text_embeddings(captions), data.image_features(images), *masks)


def _zero_layer(size: int) -> nn.Linear:
    """The adapter is a residual, so it starts by changing nothing."""
    layer = nn.Linear(size, size).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    return layer


def _adapted(vectors: Tensor, layer: nn.Linear | None) -> Tensor:
    return vectors if layer is None else F.normalize(vectors + layer(vectors), dim=-1)
