import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss
from torch.nn import functional as F
from torch.testing import assert_close

from elip.losses import LOSSES, InfoNCE, Match, Sigmoid, SymmetricInfoNCE
from elip.recipes import TrainSettings
from elip.training.sampler import choose_negatives
from elip.training.step import compute_learning_rate

OWN = torch.eye(5, dtype=torch.bool)


def test_square_batches_equal_the_libraries_losses():
    texts, images = F.normalize(torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0)), dim=-1)
    scores, scale = texts @ images.T, torch.tensor(20.0)
    assert_close(InfoNCE(20, False)(scores, OWN, ~OWN), F.cross_entropy(20 * scores, torch.arange(5)))
    assert_close(SymmetricInfoNCE(20, False)(scores, OWN, ~OWN), ClipLoss()(images, texts, scale))
    assert_close(Sigmoid(20, False)(scores, OWN, ~OWN), SigLipLoss()(images, texts, scale, torch.tensor(-10.0)))


def test_match_is_two_class_cross_entropy_over_the_scored_pairs():
    logits, negative = torch.randn(5, 5, 2, generator=torch.Generator().manual_seed(0)), OWN.roll(1, 1)
    expected = F.cross_entropy(torch.cat([logits[OWN], logits[negative]]), torch.tensor([1] * 5 + [0] * 5))
    assert_close(Match(1, False)(logits[..., 1] - logits[..., 0], OWN, negative), expected)


def test_positives_do_not_compete():
    scores, positive = torch.tensor([[2.0, 1.0, 0.0]]), torch.tensor([[True, True, False]])
    expected = F.cross_entropy(torch.tensor([[2.0, 0.0], [1.0, 0.0]]), torch.tensor([0, 0]))
    assert_close(InfoNCE(1, False)(scores, positive, ~positive), expected)


@pytest.mark.parametrize("name", LOSSES)
def test_unmarked_pairs_have_no_gradient_and_a_row_may_lack_negatives(name):
    scores, negative = (0.1 * torch.arange(25.0).sin().view(5, 5)).requires_grad_(), OWN.roll(1, 1)
    negative[0] = False
    (gradient,) = torch.autograd.grad(LOSSES[name](10, True)(scores, OWN, negative), scores)
    assert gradient.isfinite().all()
    assert (gradient[negative] > 0).all()
    assert not gradient[~OWN & ~negative].any()


@given(seed=st.integers(0, 1000), count=st.integers(1, 4), skip=st.integers(0, 3))
def test_hardest_negatives_equal_a_plain_sort(seed, count, skip):
    rng = np.random.default_rng(seed)
    logits, allowed = rng.normal(size=(6, 7)), rng.random((6, 7)) < 0.6
    chosen = choose_negatives(logits, allowed, count, TrainSettings(skip_hardest=skip), rng)
    for row in range(6):
        ordered = sorted(np.flatnonzero(allowed[row]), key=lambda column: -logits[row, column])
        assert set(np.flatnonzero(chosen[row])) == set((ordered[skip:] or ordered[-1:])[:count])


def test_elip_b_drops_the_three_hardest_and_draws_one_by_softmax():
    logits = np.tile(np.log([50, 9, 8, 7, 6, 3, 1]), (20_000, 1))
    allowed = np.tile(np.arange(7) > 0, (20_000, 1))
    settings = TrainSettings(num_negatives=1, skip_hardest=3, negative_choice="sampled")
    chosen = choose_negatives(logits, allowed, settings.num_negatives, settings, np.random.default_rng(0))
    assert (chosen.sum(1) == 1).all()
    assert chosen.mean(0) == pytest.approx([0, 0, 0, 0, 0.6, 0.3, 0.1], abs=0.012)


def test_the_rate_warms_up_and_decays():
    linear = TrainSettings(learning_rate=1, warmup_steps=4)
    assert [compute_learning_rate(step, 104, linear) for step in (0, 3, 4, 29, 103)] == pytest.approx(
        [0.25, 1, 1, 0.75, 0.01]
    )
    cosine = TrainSettings(learning_rate=1, warmup_steps=10_000, schedule="cosine")
    assert [compute_learning_rate(step, 100, cosine) for step in (0, 10, 40, 55)] == pytest.approx([0.1, 1, 0.75, 0.5])
