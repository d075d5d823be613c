from torch import Tensor

from elip.model.fusion import FIRST_STAGE
from elip.model.scores.base import Pairs, Score


class FirstStage(Score):
    """The frozen backbone's own cosine."""

    name = FIRST_STAGE
    default_weight = 0.05

    def forward(self, texts: Tensor, images: Tensor, pairs: Pairs) -> Tensor:
        """`texts` are [T, D] and `images` [I, vectors, D]. The best of an image's vectors counts."""
        return (images[pairs.images] * texts[pairs.queries, None]).sum(2).amax(1)
