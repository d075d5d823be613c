"""From final scores to the probability that an image is what the query asks for.

Shapes: T queries, k candidates of each. A missing candidate has the score -inf.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
lazy from scipy.optimize import minimize

NUM_BINS = 10
MIN_EXAMPLES = 5
"""Of matches, and of other candidates. With fewer, a curve would be a guess."""
NO_MATCH_QUANTILE = 0.01
"""The quantile of the validation matches' scores that stands for the outcome that no candidate matches."""
GATED_SLOPE_FACTOR = 0.75
"""Scales the listwise slope when the gates are closed, since out-of-distribution rankings are less reliable."""
PAIRWISE_FLOOR = 0.5
"""A softmax divides one match among the candidates. This fraction of the pairwise probability is a lower bound, so
that the many matches of a broad query do not suppress each other."""


@dataclass(frozen=True, kw_only=True)
class ListwiseCalibration:
    """A softmax over a query's candidates and the outcome that none of them matches."""

    slope: float
    bias: float
    """Added to each candidate's log-odds."""
    no_match_score: float

    def compute_logits(self, scores: Tensor, applied_fractions: Tensor) -> Tensor:
        """Returns the log-odds [T, k], from `scores` [T, k] and the queries' `applied_fractions` [T]."""
        margins = scores.double() - self.no_match_score
        return _compute_log_odds(self.slope * _get_slope_factors(applied_fractions) * margins) + self.bias


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A logistic curve for single pairs, as in Platt scaling, and a softmax for lists. Both keep the scores' order."""

    slope: float
    midpoint: float
    """The score whose pairwise probability is one half."""
    listwise: ListwiseCalibration | None = None
    """None if the other candidates did not improve the fit, as when each query has many matches."""

    def compute_pairwise(self, scores: Tensor) -> Tensor:
        """Returns a probability for each of `scores`, which depends on that score alone."""
        return (self.slope * (scores.double() - self.midpoint)).sigmoid()

    def compute_listwise(self, scores: Tensor, applied_fractions: Tensor) -> Tensor:
        """Returns the probabilities [T, k] of each query's best candidates in a gallery, which compete."""
        pairwise = self.compute_pairwise(scores)
        if self.listwise is None:
            return pairwise
        listwise = self.listwise.compute_logits(scores, applied_fractions).sigmoid()
        return torch.maximum(listwise, PAIRWISE_FLOOR * pairwise)


def _get_slope_factors(applied_fractions: Tensor) -> Tensor:
    """[T] -> [T, 1]"""
    return GATED_SLOPE_FACTOR + (1 - GATED_SLOPE_FACTOR) * applied_fractions.double()[:, None]


def _compute_log_odds(logits: Tensor) -> Tensor:
    """Returns the log-odds [T, k] of a softmax over `logits` [T, k] and one more outcome, whose logit is 0."""
    log_probabilities = F.pad(logits, (0, 1)).log_softmax(1)[:, :-1].clamp(max=-1e-12)
    return log_probabilities - (-log_probabilities.expm1()).log()


def fit_calibration(scores: Tensor, is_match: Tensor, applied_fractions: Tensor) -> Calibration | None:
    """Fits both forms to the validation queries' candidates, by maximum likelihood.

    Args:
        scores: The final scores [T, k].
        is_match: [T, k], boolean.
        applied_fractions: [T], as `compute_applied_fractions` returns them.

    Returns:
        None if the scores say nothing about which pairs match.
    """
    scores = scores.double()
    match_count = int(is_match.sum())
    other_count = is_match.numel() - match_count
    mean = scores.mean().item()
    deviation = scores.std(correction=0).item()
    if min(match_count, other_count) < MIN_EXAMPLES or not deviation:
        return None
    # Platt's targets stop short of 0 and 1, which keeps the slope finite when every match outscores the rest.
    targets = torch.where(is_match, (match_count + 1) / (match_count + 2), 1 / (other_count + 2)).double()

    standardized = (scores - mean) / deviation
    slope, bias, pairwise_loss = _fit_slope_and_bias(lambda slope: slope * standardized, targets)
    if slope < 1e-3:
        return None
    pairwise_slope = _round(slope / deviation, 4)
    midpoint = _round(mean - bias * deviation / slope, 5)

    no_match_score = _round(scores[is_match].quantile(NO_MATCH_QUANTILE).item(), 5)
    margins = _get_slope_factors(applied_fractions) * (scores - no_match_score) / deviation
    slope, bias, listwise_loss = _fit_slope_and_bias(lambda slope: _compute_log_odds(slope * margins), targets)
    listwise = None
    if slope >= 1e-3 and listwise_loss < pairwise_loss:
        listwise = ListwiseCalibration(
            slope=_round(slope / deviation, 4), bias=round(bias, 3), no_match_score=no_match_score
        )
    return Calibration(slope=pairwise_slope, midpoint=midpoint, listwise=listwise)


@torch.enable_grad()
def _fit_slope_and_bias(compute_logits: Callable[[Tensor], Tensor], targets: Tensor) -> tuple[float, float, float]:
    """Minimizes the cross-entropy of `compute_logits(slope) + bias`. Returns the slope, the bias and the loss."""

    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, requires_grad=True)
        logits = compute_logits(parameters[0]) + parameters[1]
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    result = minimize(compute_loss_and_gradient, np.zeros(2), jac=True, method="L-BFGS-B")
    return float(result.x[0]), float(result.x[1]), float(result.fun)


def _round(value: float, significant_digits: int) -> float:
    return float(f"{value:.{significant_digits}g}")


def compute_calibration_error(probabilities: np.ndarray, is_match: np.ndarray) -> float:
    """Returns the expected calibration error (ECE) in percent, over `NUM_BINS` bins of equal width."""
    bins = np.minimum(probabilities * NUM_BINS, NUM_BINS - 1).astype(np.int64)
    return 100 * float(np.abs(np.bincount(bins, probabilities - is_match)).sum()) / len(bins)
