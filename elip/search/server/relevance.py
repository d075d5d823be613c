"""Converts raw scores to `relevance_score`, which depends on no other document of the request."""

from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image
from torch import Tensor

from elip.model.calibration import Calibration
from elip.reranker import Reranker

PROBE_QUERIES = (
    "a man rides a horse along the beach",
    "two children play football in a park",
    "a bowl of soup on a wooden table",
    "a red bus in a busy street",
)
PROBE_IMAGE_SIZES = (2, 8, 32, 224)
MIDPOINT_LOGIT = 10.0
"""How far above the probes' mean a score gives 0.5, in logits of the backbone. With CLIP and SigLIP, a caption's own
image lies 12 to 20 logits above that mean, and nine in ten other images lie below 9."""
SLOPE_FACTOR = 0.5

_default_curves: WeakKeyDictionary[Reranker, Calibration] = WeakKeyDictionary()


def compute_relevance_scores(model: Reranker, scores: Tensor) -> Tensor:
    """Returns values from 0 to 1, in the order of `scores`. They are probabilities if `model` is calibrated."""
    if model.calibration:
        return model.calibration.compute_pairwise(scores)
    if model not in _default_curves:
        _default_curves[model] = _estimate_curve(model)
    return _default_curves[model].compute_pairwise(scores)


def _estimate_curve(model: Reranker) -> Calibration:
    """Places a logistic curve without labels. Each backbone has its own level of scores, which noise images show."""
    images = []
    for seed, size in enumerate(PROBE_IMAGE_SIZES):
        images.append(Image.fromarray(np.random.default_rng(seed).integers(256, size=(size, size, 3), dtype=np.uint8)))
    unrelated_score = model.score(PROBE_QUERIES, images).mean().item()
    backbone_scale = model.backbone.pair_logit_scale if model.reranks else min(model.backbone.logit_scale, 100.0)
    logit_scale = backbone_scale / sum(model.fusion.values())
    return Calibration(slope=SLOPE_FACTOR * logit_scale, midpoint=unrelated_score + MIDPOINT_LOGIT / logit_scale)
