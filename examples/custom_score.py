"""A score of one's own. From the repository's root:

elip train --data DATA --out RUN --scores first_stage adapter examples.custom_score:PairMLP
elip eval test.tsv --model RUN --trust-code --out RESULTS
"""

from dataclasses import dataclass

from torch import Tensor, nn

from elip.backbones import Queries
from elip.losses import InfoNCE
from elip.model.scores import Context, Objective, Pairs, Score
from elip.recipes import TrainSettings


class PairMLP(Score):
    """An MLP on a text's embedding, an image's embedding, and their product."""

    name = "pair_mlp"

    @dataclass(frozen=True)
    class Settings:
        hidden_size: int = 256  # change it with --score-settings '{pair_mlp: {hidden_size: 64}}'

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.size, hidden = self.backbone.embedding_size, self.settings.hidden_size
        self.from_text, self.from_image, self.from_product = (nn.Linear(self.size, hidden) for _ in range(3))
        self.output = nn.Sequential(nn.GELU(), nn.Linear(hidden, 1, bias=False))

    def objective(self, settings: TrainSettings) -> Objective:
        """Each caption is trained against the 7 images of its group that the first stage finds hardest."""
        return Objective(InfoNCE(scale=1.0, learn_scale=False), num_negatives=7)

    def encode_queries(self, queries: Queries) -> Tensor:
        """[queries, D], scaled from unit length to unit variance."""
        return queries.embeddings * self.size**0.5

    def encode_images(self, features: Tensor) -> Tensor:
        """[images, vectors, D] -> [images, D]"""
        return features.mean(1) * self.size**0.5

    def forward(self, texts: Tensor, images: Tensor, pairs: Pairs) -> Tensor:
        """[pairs]"""
        texts, images = texts[pairs.queries], images[pairs.images]
        hidden = self.from_text(texts) + self.from_image(images) + self.from_product(texts * images)
        return self.output(hidden)[:, 0]
