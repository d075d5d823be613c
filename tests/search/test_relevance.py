"""`relevance_score`, with and without a calibration."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from elip import Reranker
from elip.search.server.relevance import compute_relevance_scores


def test_calibrated_model_gives_pairwise_probabilities(trained_model):
    scores = torch.tensor([0.3, 0.1, -0.2])
    assert_close(compute_relevance_scores(trained_model, scores).float(), trained_model.probabilities(scores))


@pytest.mark.parametrize(("unrelated_score", "matching_score"), [(0.19, 0.32), (-0.04, 0.16)], ids=["CLIP", "SigLIP 2"])
def test_uncalibrated_scores_separate_matches_at_any_level(backbone_model, unrelated_score, matching_score):
    model = Reranker(backbone_model.backbone, backbone_model.settings, backbone_model.fusion)
    model.backbone = SimpleNamespace(logit_scale=100.0)
    model.score = lambda queries, images: torch.full((len(queries), len(images)), unrelated_score)
    unrelated, matching = compute_relevance_scores(model, torch.tensor([unrelated_score, matching_score]))
    assert unrelated < 0.05
    assert matching > 0.8
