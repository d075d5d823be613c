"""Re-rankers that never look at a patch. What they gain is adaptation to the domain, and nothing else."""

import torch
from torch import nn
from torch.nn import functional as F

from elip.losses import info_nce
from elip.model.scores.adapter import LOGIT_SCALE, contrastive_batches

HARDEST = 7
GRID = [
    {"hidden": 512, "rate": 1e-3, "epochs": 2, "dropout": 0.1},
    {"hidden": 512, "rate": 3e-4, "epochs": 3, "dropout": 0.1},
    {"hidden": 1024, "rate": 1e-3, "epochs": 3, "dropout": 0.3},
    {"hidden": 256, "rate": 3e-3, "epochs": 2, "dropout": 0.3},
]


def _rest(hidden, outputs, dropout):
    last = nn.Linear(hidden, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.GELU(), nn.Dropout(dropout), last)


class TextMLP(nn.Module):
    """Moves the text embedding."""

    def __init__(self, size, hidden, dropout):
        super().__init__()
        self.scale, self.shift = size**0.5, nn.Sequential(nn.Linear(size, hidden), _rest(hidden, size, dropout))

    def forward(self, texts, images, candidates):
        moved = F.normalize(texts + self.shift(self.scale * texts) / self.scale)
        return (moved @ images.T).gather(1, candidates)


class PairMLP(nn.Module):
    """Adds to the cosine what it makes of both embeddings and their product."""

    def __init__(self, size, hidden, dropout):
        super().__init__()
        self.size, self.rest = size, _rest(hidden, 1, dropout)
        self.text, self.image, self.product = (nn.Linear(size, hidden) for _ in range(3))

    def forward(self, texts, images, candidates):
        used, candidates = candidates.unique(return_inverse=True)
        images, scale = images[used], self.size**0.5
        products = texts[:, None] * images[candidates]
        hidden = self.text(scale * texts)[:, None] + F.embedding(candidates, self.image(scale * images))
        return products.sum(-1) + self.rest(hidden + self.product(self.size * products))[..., 0] / LOGIT_SCALE


def fit(kind, data, hidden, rate, epochs, dropout):
    torch.manual_seed(data.settings.seed)
    model = kind(data.features.texts.shape[1], hidden, dropout)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    batches = contrastive_batches(data, epochs)
    for share_left, (texts, images, positive, negative) in batches:
        order = (texts @ images[:, 0].T + 2 * positive).masked_fill(~(positive | negative), -2)
        candidates = order.topk(1 + HARDEST if kind is PairMLP else order.shape[1], sorted=False).indices
        masks = (mask.gather(1, candidates) for mask in (positive, negative))
        info_nce(LOGIT_SCALE * model(texts, images[:, 0], candidates), *masks).backward()
        optimizer.param_groups[0]["lr"] = rate * share_left
        optimizer.step()
        optimizer.zero_grad()
    return model.eval().requires_grad_(False)
