"""Losses over a step's score matrix.

`scores`, `positive` and `negative` are [captions, images]. A pair marked in neither mask was not scored,
or must not count, and its entry of `scores` means nothing.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SIGMOID_BIAS = -10.0
"""The authors fix this, and ignore the bias that SigLIP learned."""


def info_nce(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """The mean cross-entropy of each positive against its row's negatives. Positives never compete."""
    # A finite floor keeps the gradient of a row without negatives at zero, where -inf would give NaN.
    rivals = logits.masked_fill(~negative, torch.finfo(logits.dtype).min / 2).logsumexp(1, keepdim=True)
    return (F.softplus(rivals - logits) * positive).sum() / positive.sum()


class Loss(nn.Module):
    """Subclass this for a loss of your own, and define `forward(scores, positive, negative)`."""

    def __init__(self, scale: float, learn_scale: bool) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)), requires_grad=learn_scale)

    @property
    def scale(self) -> Tensor:
        """The inverse temperature."""
        return self.log_scale.exp()


class InfoNCE(Loss):
    """Text to image, as ELIP-C."""

    def forward(self, scores: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return info_nce(self.scale * scores, positive, negative)


class SymmetricInfoNCE(Loss):
    """CLIP's mean of both directions."""

    def forward(self, scores: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        logits = self.scale * scores
        return (info_nce(logits, positive, negative) + info_nce(logits.T, positive.T, negative.T)) / 2


def _binary_total(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    return (F.softplus(-logits) * positive + F.softplus(logits) * negative).sum()


class Sigmoid(Loss):
    """SigLIP's pairwise loss, as ELIP-S: summed over pairs, divided by the number of captions."""

    def forward(self, scores: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return _binary_total(self.scale * scores + SIGMOID_BIAS, positive, negative) / len(scores)


class Match(Loss):
    """BLIP-2's binary cross-entropy, as ELIP-B: the mean over the scored pairs."""

    def forward(self, scores: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return _binary_total(self.scale * scores, positive, negative) / (positive | negative).sum()


ROW_WISE = (InfoNCE, Sigmoid, Match)
"""These never compare the rows of a column, so the groups of a step can share their columns."""
LOSSES = {"infonce": InfoNCE, "symmetric": SymmetricInfoNCE, "sigmoid": Sigmoid, "match": Match}
