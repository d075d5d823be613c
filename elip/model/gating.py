"""Out-of-distribution gating: far from its training captions, a model ranks as the frozen first stage does.

The fusion's weights are fitted on queries like the training captions, and on other queries some scores add only noise.
Beyond the distance that covers most validation queries, each score's weight therefore moves to the first stage.

Shapes: T queries, D embedding size.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from elip.model.fusion import FIRST_STAGE, Fusion

MAX_CAPTIONS = 32_768
STEEPNESS = 4
"""With a lower exponent, a model of one narrow domain still lost a little recall on the most distant ones."""
RIDGE = 0.1
"""Added to every variance, as a fraction of their mean, so that a few captions also give a usable distance."""
ONSET_QUANTILE = 0.95
"""The fraction of the validation queries to which the whole fusion applies."""
MAX_NOTED_FRACTION = 0.9
"""Commands mention gating if the applied fraction of the model is below this."""


@dataclass(frozen=True, kw_only=True)
class Gate:
    onset: float
    """The distance up to which the score keeps all of its weight."""
    reach: float
    """The distance beyond `onset` at which the score keeps half of its weight."""
    offset: float
    """The score's mean minus the first stage's, on validation pairs. It keeps gating from shifting the final score."""

    def compute_openness(self, distances: Tensor) -> Tensor:
        """Returns the fraction of its weight that the score keeps at each of `distances`."""
        excess = (distances - self.onset).clamp(min=0)
        return 1 / (1 + (excess / self.reach) ** STEEPNESS)


class Domain(nn.Module):
    """The mean and the covariance of the training captions' embeddings."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.whitening = nn.Buffer(torch.zeros(size, size))

    def fit(self, captions: Tensor, queries: Tensor, is_caption: Tensor) -> Tensor:
        """Fits the distribution, and scales the distance so that its median over `queries` is 1.

        Args:
            captions: The training captions' embeddings [N, D].
            queries: The validation queries' embeddings [T, D].
            is_caption: [T], True for a query that is also one of `captions`. Its leave-one-out distance is used.
                Otherwise data with a few repeated captions would make every new query look distant.

        Returns:
            The distances [T] of `queries`.
        """
        captions = captions.double()
        variances, axes = torch.linalg.eigh(captions.T.cov(correction=0))
        self.mean.copy_(captions.mean(0))
        self.whitening.copy_(axes / (variances.clamp(min=0) + RIDGE * variances.mean() + 1e-12).sqrt())
        distances = self(queries)
        distances = torch.where(is_caption, _compute_leave_one_out(distances, len(captions)), distances)
        median = distances.median().clamp(min=1e-6)
        self.whitening.div_(median)
        return distances / median

    def forward(self, embeddings: Tensor) -> Tensor:
        """The Mahalanobis distances [T] of queries [T, D]. All of this is on the CPU, as fusion is."""
        return ((embeddings.cpu() - self.mean) @ self.whitening).norm(dim=1)


def _compute_leave_one_out(distances: Tensor, caption_count: int) -> Tensor:
    """Returns the distances that captions have from the mean and scatter of the others (Sherman-Morrison)."""
    other_count = max(caption_count - 1, 1)
    leverages = distances.square() / other_count
    return caption_count / other_count * distances / (1 - leverages).clamp(min=1e-6).sqrt()


def choose_onset(validation_distances: Tensor) -> float:
    """Returns the distance at which the gates start to close."""
    return round(validation_distances.quantile(ONSET_QUANTILE).item(), 3)


def apply_gates(scores: Mapping[str, Tensor], gates: Mapping[str, Gate], distances: Tensor) -> dict[str, Tensor]:
    """Interpolates each gated score toward the first stage's. `distances` must broadcast to the scores."""
    gated = dict(scores)
    for name in gates.keys() & scores.keys():
        gate = gates[name]
        gated[name] = torch.lerp(scores[FIRST_STAGE] + gate.offset, scores[name], gate.compute_openness(distances))
    return gated


def compute_applied_fractions(fusion: Fusion, gates: Mapping[str, Gate], distances: Tensor) -> Tensor:
    """Returns, for each of `distances`, the fraction of the trained scores' total weight that passes the gates.

    It is 0 if only the first stage has a weight.
    """
    weights = {name: weight for name, weight in fusion.items() if name != FIRST_STAGE}
    applied = torch.zeros_like(distances)
    for name, weight in weights.items():
        applied += weight * (gates[name].compute_openness(distances) if name in gates else 1)
    return applied / (sum(weights.values()) or 1)
