from dataclasses import replace

import numpy as np
import pytest
import torch

from elip.data.preparation import prepare
from elip.training.cross_fitting import deal_folds
from elip.training.trainer import train
from elip.training.validation import Validator
from tests.helpers import write_photos


def score_with(monkeypatch, make):
    """Replaces every part but the first stage."""
    score = Validator.score

    def replaced(validator):
        scores, of_captions = score(validator)
        return {name: own if name == "first_stage" else make(validator) for name, own in scores.items()}, of_captions

    monkeypatch.setattr(Validator, "score", replaced)


@pytest.fixture(scope="module")
def photos(tmp_path_factory, recipe):
    """32 validation images, which are few enough for a choice to fit their noise."""
    folder = tmp_path_factory.mktemp("photos")
    prepare(write_photos(folder, 80), folder / "data", replace(recipe, validation_share=0.4))
    return folder / "data"


def test_the_queries_of_an_image_share_a_fold():
    images = np.random.default_rng(0).integers(30, size=200)
    folds = deal_folds(images)
    assert (np.sum(folds, 0) == 1).all()
    assert all(set(images[fold]).isdisjoint(images[~fold]) for fold in folds)
    assert deal_folds(images % 7) == []


def test_a_gain_that_the_choice_found_in_noise_is_not_claimed(monkeypatch, photos, recipe, tmp_path):
    noise = torch.Generator().manual_seed(0)
    score_with(monkeypatch, lambda validator: torch.randn(validator.ranking.head.shape, generator=noise))
    run = train(photos, tmp_path, replace(recipe, max_steps=12, num_validations=12))
    assert run.held_out.first_stage == pytest.approx(run.saved.first_stage)
    assert run.saved.reranked["recall@1"] > run.saved.first_stage["recall@1"]
    assert run.held_out.reranked["recall@1"] < run.saved.reranked["recall@1"]
    assert run.held_out.gain_intervals["recall@1"][0] <= 0


def test_a_true_gain_is_claimed_with_its_interval(monkeypatch, elip, photos, tmp_path):
    score_with(monkeypatch, lambda validator: torch.from_numpy(validator.ranking.grades > 0).float())
    printed = elip("train", "--data", photos, "--out", tmp_path, "--max-steps", 1, "--hidden-size", 16)
    assert "95% interval" in printed
    assert "no gain is shown" not in printed
