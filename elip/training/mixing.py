"""Fitting the fusion's weights to the validation ranking."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from elip.losses import info_nce
from elip.model.fusion import Fusion

SHARES = (0.25, 0.5, 1.0)
"""How far to go from the first score to the fitted mix. Going part of the way helps where the mix harms some metric."""
MIN_FIRST_SHARE = 0.01
"""The first score always stays in the mix, since the others fall back on it."""
L2_PENALTY = 0.5
"""On the weights, divided by the number of positives. It keeps them finite where a few queries are ranked perfectly."""


def candidate_fusions(scores: Mapping[str, Tensor], positive: Tensor) -> list[Fusion]:
    """The first of `scores` alone, which is the first stage if the model has it, and steps from it to the best mix.

    Each score, and `positive`, is [queries, candidates].
    """
    alone = {next(iter(scores)): 1.0}
    stacked = torch.stack(list(scores.values()), -1).double()
    stacked -= stacked.mean(1, keepdim=True)
    # Cosines and BLIP-2's logits differ a hundredfold, so each score is divided by its standard deviation.
    spreads = stacked.square().mean((0, 1)).sqrt()
    units = torch.where(spreads > 1e-9, 1 / spreads, 0)
    if not (positive.any() and units[0] and (fitted := _likeliest_weights(stacked * units, positive)).any()):
        return [alone]
    fitted[0] = max(fitted[0], MIN_FIRST_SHARE * fitted.sum())
    mixes = ((share * fitted / fitted.sum() + (1 - share) * torch.eye(len(scores))[0]) * units for share in SHARES)
    named = (zip(scores, mix / mix.sum(), strict=True) for mix in mixes)
    return [alone, *({name: float(f"{weight:.3g}") for name, weight in mix if weight} for mix in named)]


@torch.enable_grad()
def _likeliest_weights(scores: Tensor, positive: Tensor) -> Tensor:
    """Softmax regression on [queries, candidates, scores], with no weight below zero."""

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(values, requires_grad=True)
        loss = info_nce(scores @ weights, positive, ~positive) + L2_PENALTY * weights.square().sum() / positive.sum()
        return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

    count = scores.shape[-1]
    found = minimize(loss_and_gradient, np.zeros(count), jac=True, method="L-BFGS-B", bounds=[(0, None)] * count)
    return torch.from_numpy(found.x)
