"""Probabilities from scores, for single pairs and for a query's candidates."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from elip.model.calibration import (
    GATED_SLOPE_FACTOR,
    Calibration,
    ListwiseCalibration,
    compute_calibration_error,
    fit_calibration,
)

CALIBRATION = Calibration(
    slope=60, midpoint=0.3, listwise=ListwiseCalibration(slope=100, bias=0.0, no_match_score=0.15)
)


def fit_ungated(scores, is_match):
    return fit_calibration(scores, is_match, torch.ones(len(scores)))


def draw_single_match_queries(query_count, seed):
    """Each query has a score level of its own, and one match that is drawn from the softmax of its scores."""
    generator = torch.Generator().manual_seed(seed)
    levels = 0.2 + 0.02 * torch.randn(query_count, 1, generator=generator)
    scores = levels + 0.02 * torch.randn(query_count, 20, generator=generator)
    matches = torch.multinomial((100 * scores).softmax(1), 1, generator=generator)
    return scores, torch.arange(20) == matches


def test_pairwise_fit_recovers_the_curve_of_independent_matches():
    generator = torch.Generator().manual_seed(0)
    scores = 0.2 + 0.03 * torch.randn(2500, 20, generator=generator)
    is_match = torch.rand(scores.shape, generator=generator) < (80 * (scores - 0.25)).sigmoid()
    calibration = fit_ungated(scores, is_match)
    assert (calibration.slope, calibration.midpoint) == pytest.approx((80, 0.25), rel=0.03)
    assert calibration.listwise is None
    probabilities = calibration.compute_listwise(scores, torch.ones(len(scores)))
    assert compute_calibration_error(probabilities.flatten().numpy(), is_match.flatten().numpy()) < 0.5


def test_fit_needs_enough_examples_and_scores_that_predict_matches():
    scores, is_match = draw_single_match_queries(100, seed=0)
    assert fit_ungated(-scores, is_match) is None
    assert fit_ungated(scores[:4], is_match[:4]) is None
    separable = fit_ungated(scores, scores == scores.amax(1, keepdim=True))
    assert np.isfinite([separable.slope, separable.listwise.slope]).all()


def test_calibration_error_is_the_mean_gap_within_bins():
    assert compute_calibration_error(np.array([0.95, 0.95, 0.05, 0.05]), np.array([1, 0, 0, 0])) == pytest.approx(25)


def test_listwise_fit_calibrates_first_results_where_the_pairwise_fit_does_not():
    calibration = fit_ungated(*draw_single_match_queries(1000, seed=1))
    scores, is_match = draw_single_match_queries(4000, seed=2)
    first_results = torch.arange(len(scores)), scores.argmax(1)

    def compute_first_result_error(probabilities):
        return compute_calibration_error(probabilities[first_results].numpy(), is_match[first_results].numpy())

    assert calibration.listwise.slope == pytest.approx(100, rel=0.1)
    assert compute_first_result_error(calibration.compute_listwise(scores, torch.ones(len(scores)))) < 3
    assert compute_first_result_error(calibration.compute_pairwise(scores)) > 15


@given(st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=30), st.floats(0, 1))
def test_listwise_probabilities_equal_a_plain_softmax_and_keep_the_order(values, applied_fraction):
    scores = torch.tensor(sorted(values), dtype=torch.float64)
    slope = 100 * (GATED_SLOPE_FACTOR + (1 - GATED_SLOPE_FACTOR) * applied_fraction)
    exponentials = (slope * (scores - 0.15)).exp()
    expected = torch.maximum(exponentials / (1 + exponentials.sum()), (60 * (scores - 0.3)).sigmoid() / 2)
    padded = torch.cat([scores, torch.tensor([-torch.inf])])
    (actual,) = CALIBRATION.compute_listwise(padded[None], torch.tensor([applied_fraction], dtype=torch.float64))
    assert_close(actual, torch.cat([expected, torch.zeros(1)]))
    assert (actual[:-1].diff() >= -1e-12).all()


@pytest.mark.parametrize(
    ("scores", "expected_count"),
    [([0.24] + [0.2] * 19, 1), ([0.1] + [0.05] * 19, 0), ([0.1], 0), ([0.3] * 20, 20)],
    ids=["clear winner", "nothing matches", "one poor candidate", "many matches"],
)
def test_threshold_keeps_the_plausible_candidates(scores, expected_count):
    probabilities = CALIBRATION.compute_listwise(torch.tensor([scores]), torch.ones(1))
    assert (probabilities >= 0.1).sum() == expected_count
