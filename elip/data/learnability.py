"""Learnability selection (JEST): keep the groups that the learner finds hard and a reference model does not."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from elip.backbones import Backbone, first_stage_scores, load_backbone
from elip.backbones.images import stack
from elip.data.collection import Collection
from elip.data.prepared import StoredImages
from elip.data.relevance import Relevance
from elip.losses import info_nce
from elip.model.folders import local_model
from elip.recipes import PrepareSettings
from elip.reranker import Reranker
from elip.runtime.progress import progress_bar, read_ahead

Judge = Callable[[list[str], list[bytes]], Tensor]
"""Captions and encoded images -> logits [captions, images]"""


def load_judges(settings: PrepareSettings, backbone: Backbone) -> tuple[Judge, Judge] | None:
    """The learner and the reference, if the settings ask for selection."""

    def load(name: str | None) -> Judge:
        if name is None:
            return partial(_first_stage_logits, backbone)
        if not local_model(name):
            return partial(_first_stage_logits, load_backbone(name, backbone.device, settings.precision))
        model = Reranker.load(name, device=backbone.device, precision=settings.precision)
        return lambda texts, images: model.score(texts, images) * model.backbone.pair_logit_scale

    return None if settings.reference is None else (load(settings.learner), load(settings.reference))


def _first_stage_logits(backbone: Backbone, texts: list[str], images: list[bytes]) -> Tensor:
    pixels = stack(list(read_ahead(backbone.spec.preprocessing.load, images, len(images))))
    features = torch.cat([backbone.encode_images(batch) for batch in pixels.split(backbone.images_per_batch)])
    return first_stage_scores(backbone.encode_text(texts), features.cpu()) * backbone.logit_scale


def keep_learnable(
    passes: list[list[np.ndarray]],
    judges: tuple[Judge, Judge],
    share: float,
    collection: Collection,
    relevance: Relevance,
    stored: StoredImages,
) -> list[list[np.ndarray]]:
    def learnability(images: np.ndarray) -> float:
        captions = relevance.all_captions(images)
        positive, negative = map(torch.from_numpy, relevance.masks(captions, images))
        texts, contents = (collection.captions.take(captions).to_pylist(), [stored.read(image) for image in images])
        learner, reference = (info_nce(judge(texts, contents), positive, negative) for judge in judges)
        bar.update()
        return float(learner - reference)

    kept = []
    with progress_bar("Judging groups", sum(map(len, passes)), " groups") as bar:
        for groups in passes:
            order = np.argsort([-learnability(group) for group in groups], kind="stable")
            kept.append([groups[number] for number in sorted(order[: max(1, round(share * len(groups)))])])
    return kept
