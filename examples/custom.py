"""A mapper and a loss of one's own. From the repository's root:

elip train --data DATA --out RUN --config examples/custom.yaml
"""

from torch import Tensor, nn

from elip.losses import Loss
from elip.recipes import ModelSettings


class GatedMapper(nn.Module):
    """One gated layer in place of the paper's MLP."""

    def __init__(self, text_size: int, width: int, settings: ModelSettings) -> None:
        super().__init__()
        self.width = width
        self.layers = nn.Sequential(
            nn.Linear(text_size, 2 * settings.hidden_size),
            nn.GLU(),
            nn.Linear(settings.hidden_size, settings.num_prompts * width),
        )

    def forward(self, texts: Tensor) -> Tensor:
        """[queries, text_size] -> [queries, prompts, width]"""
        return self.layers(texts).unflatten(1, (-1, self.width))


class MarginLoss(Loss):
    """Each caption's positives should, on average, lead each of its negatives by a margin."""

    margin = 0.05

    def forward(self, scores: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """All three are [captions, images]. Only the scores that a mask marks are meaningful."""
        own = (scores * positive).sum(1, keepdim=True) / positive.sum(1, keepdim=True)
        return ((self.margin + scores - own).relu() * negative).sum() / negative.sum().clamp(min=1)
