"""Out-of-distribution gating: the distance, the gates, and what training fits."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from torch.testing import assert_close

from elip import Reranker, train
from elip.data.prepared import PreparedData
from elip.model.gating import RIDGE, Domain, Gate, apply_gates, compute_applied_fractions
from tests.helpers import TEXTS, picture


def draw_embeddings(count, seed):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed + count))


@given(st.integers(2, 41), st.integers(0, 99))
def test_distance_is_mahalanobis_in_units_of_the_median(caption_count, seed):
    captions = draw_embeddings(caption_count, seed)
    queries = draw_embeddings(77, seed)
    domain = Domain(6)
    fitted_distances = domain.fit(captions, queries, torch.zeros(77, dtype=torch.bool))
    covariance = np.cov(captions.T, bias=True)
    inverse = np.linalg.inv(covariance + RIDGE * covariance.diagonal().mean() * np.eye(6))
    expected = np.array([mahalanobis(query, captions.mean(0), inverse) for query in queries])
    assert domain(queries).numpy() == pytest.approx(expected / np.median(expected), rel=1e-3)
    assert_close(fitted_distances, domain(queries))


@given(st.integers(1, 10), st.integers(0, 99))
def test_query_that_is_a_training_caption_gets_its_leave_one_out_distance(half_count, seed):
    caption_count = 2 * half_count + 1
    captions = draw_embeddings(caption_count, seed)
    actual = Domain(6).fit(captions, captions, torch.ones(caption_count, dtype=torch.bool))
    ridge = RIDGE * captions.var(0, correction=0).mean().item() * np.eye(6)
    expected = []
    for index, caption in enumerate(captions.numpy()):
        others = np.delete(captions.numpy(), index, 0)
        covariance = np.cov(others.T, bias=True) * len(others) / caption_count + ridge
        expected.append(mahalanobis(caption, others.mean(0), np.linalg.inv(covariance)))
    assert actual.numpy() == pytest.approx(expected / np.median(expected), rel=2e-3)


def test_gate_is_open_up_to_its_onset_half_open_at_its_reach_and_closed_when_far():
    scores = {"first_stage": torch.full((4,), 0.3), "custom": torch.full((4,), 5.0)}
    gates = {"custom": Gate(onset=1.4, reach=0.5, offset=0.7)}
    distances = torch.tensor([0, 1.4, 1.9, 1e4])
    expected = {"first_stage": scores["first_stage"], "custom": torch.tensor([5, 5, 3, 1.0])}
    assert_close(apply_gates(scores, gates, distances), expected)
    fusion = {"first_stage": 0.6, "custom": 0.3, "ungated": 0.1}
    assert_close(compute_applied_fractions(fusion, gates, distances), torch.tensor([1, 1, 0.625, 0.25]))
    assert compute_applied_fractions({"first_stage": 1.0}, gates, distances).tolist() == [0, 0, 0, 0]


def test_whole_model_applies_to_most_validation_queries(data, run):
    model = Reranker.load(run)
    prepared = PreparedData(data)
    queries = model.queries(prepared.texts(prepared.relevance.all_captions(prepared.validation_images)))
    onset = model.tuned.gates["prompts"].onset
    assert onset > 1
    assert onset == pytest.approx(np.quantile(model.distances(queries), 0.95), rel=0.02)
    assert model.compute_applied_fractions(queries).mean() > 0.97


def test_trained_model_is_gated_by_default_and_stays_so_when_saved(data, run, recipe, tmp_path):
    model, prepared, images = Reranker.load(run), PreparedData(data), list(map(picture, range(9)))
    held_out = prepared.texts(prepared.relevance.all_captions(prepared.validation_images))
    assert model.distances(model.queries(held_out)).median() == pytest.approx(1, abs=0.02)
    assert model.distances(model.queries(["a quarterly tax report"])) > 1.2
    cosines = model.encode_text(TEXTS) @ model.encode_images(images).T
    assert not torch.equal(model.score(TEXTS, images).argsort(), cosines.argsort())
    model.domain.whitening *= 1e4
    model.save(tmp_path / "far")
    assert torch.equal(Reranker.load(tmp_path / "far").score(TEXTS, images).argsort(), cosines.argsort())
    train(data, tmp_path / "without", recipe, fallback=False)
    assert Reranker.load(tmp_path / "without").domain is None
