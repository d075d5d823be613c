import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from elip.evaluation import bootstrap
from elip.evaluation.metrics import best_ranks, measure, per_query, recall_at
from elip.evaluation.rankings import Scores, rank, rerank, whole_lists
from tests.helpers import trec_eval


def as_scores(matrix):
    return Scores(torch.as_tensor(matrix).float().__getitem__, batch_size=3)


def ranked(scores, grades, top_k):
    return rank(as_scores(scores), sparse.csr_array(np.asarray(grades)), top_k)


def random_task(seed, queries=7, images=30):
    rng = np.random.default_rng(seed)
    grades = rng.integers(1, 4, (queries, images)) * (rng.random((queries, images)) < 0.2)
    grades[np.arange(queries), rng.integers(images, size=queries)] = 1
    return rng.permutation(queries * images).reshape(queries, images) * 1.0, grades, rng


def test_a_hand_worked_case():
    first = [[0.9, 0.8, 0.1, 0.0], [0.9, 0.8, 0.7, 0.6], [0.5, 0.4, 0.3, 0.6], [0.9, 0.8, 0.1, 0.0]]
    second = torch.tensor([[0.0, 1.0, 9.0, 9.0], [0.0, 0.0, 0.0, 9.0], [1.0, 0.0, 9.0, 2.0], [0.0, 1.0, 0.0, 0.0]])
    ranking = ranked(first, [[0, 1, 0, 0], [0, 0, 0, 1], [1, 0, 1, 0], [1, 0, 0, 0]], top_k=2)
    assert best_ranks(ranking.positives).tolist() == [1, 3, 1, 0]
    # Promoted; outside the top 2, so missed whatever its second score; still second; demoted.
    assert best_ranks(rerank(ranking, second.gather(1, ranking.head)).positives).tolist() == [0, 3, 1, 1]
    assert recall_at(ranking, np.array([1, 2, 4])).tolist() == [25, 75, 100]


def test_the_authors_average_precision_flatters_a_rare_class():
    values = measure(ranked([range(100, 0, -1)], [[0] * 99 + [1]], top_k=1))
    assert (values["map"], values["map_authors"]) == pytest.approx((1.0, 50.5))


def test_a_model_that_scores_everything_alike_finds_nothing():
    ranking = ranked(np.ones((12, 12)), np.eye(12), top_k=5)
    assert not (ranking.head == torch.arange(12)[:, None]).any()
    assert measure(rerank(ranking, torch.ones(12, 5)))["recall@10"] == 0


@given(
    gallery=st.lists(st.tuples(st.integers(-2, 2), st.booleans()), min_size=1, max_size=12).filter(
        lambda g: any(p for _, p in g)
    ),
    second=st.lists(st.integers(-2, 2), min_size=12, max_size=12),
    top_k=st.integers(1, 14),
)
def test_ranks_equal_two_plain_sorts(gallery, second, top_k):
    def places(entries):
        return [place for place, (_, is_positive) in enumerate(entries) if is_positive]

    first, positive = zip(*gallery, strict=True)
    ranking = ranked([first], [positive], top_k)
    ordered = sorted(gallery, key=lambda entry: (-entry[0], entry[1]))
    assert ranking.positives.ranks.tolist() == places(ordered)
    assert [gallery[image] for image in ranking.head[0]] == ordered[:top_k]
    head = sorted((-score, is_positive) for score, (_, is_positive) in zip(second, ordered[:top_k], strict=False))
    reranked = rerank(ranking, torch.tensor([second[: len(head)]]).float())
    assert reranked.positives.ranks.tolist() == places(head + ordered[top_k:])


@given(seed=st.integers(0, 10_000), top_k=st.integers(1, 35), unranked=st.sampled_from([0, 0.5]))
def test_metrics_equal_trec_evals(seed, top_k, unranked):
    scores, grades, rng = random_task(seed)
    scores[:, 1:][rng.random(scores[:, 1:].shape) < unranked] = -np.inf
    second = torch.from_numpy(rng.random(scores.shape))
    first = ranked(scores, grades, top_k)
    reranked = rerank(first, second.gather(1, first.head.clamp(0)))
    qrels, run = {}, {}
    for query, own in enumerate(scores):
        order = [image for image in np.argsort(-own) if own[image] > -np.inf]
        order = sorted(order[:top_k], key=lambda image: -second[query, image]) + order[top_k:]
        qrels[str(query)] = {str(image): int(grade) for image, grade in enumerate(grades[query])}
        run[str(query)] = {str(image): -float(place) for place, image in enumerate(order)}
    ours = per_query(reranked.positives)
    for name, theirs in trec_eval(qrels, run).items():
        assert ours[name] == pytest.approx(theirs), name


@pytest.fixture
def draws(monkeypatch):
    monkeypatch.setattr(bootstrap, "NUM_RESAMPLES", 12)
    monkeypatch.setattr(bootstrap, "DRAWS_PER_BATCH", 100)
    return lambda count: np.concatenate(list(bootstrap._draws(count)), 1).T.astype(int)


def test_an_images_captions_are_resampled_together(draws):
    image_of_query = np.array([0, 0, 0, 1, 2, 2, 3, 4])
    scores, _, _ = random_task(0, queries=8, images=5)
    positives = ranked(scores, np.eye(5)[image_of_query], 3).positives
    expected = [per_query(positives)["mrr"].repeat(copies[image_of_query]).mean() for copies in draws(5)]
    assert bootstrap.resample_captions(positives)["mrr"] == pytest.approx(expected, abs=1e-3)
    assert len(set(expected)) > 5


@pytest.mark.parametrize("seed", range(3))
def test_a_resampled_gallery_equals_one_that_holds_the_copies(draws, seed):
    scores, grades, _ = random_task(seed)
    ranking, expected = ranked(scores, grades, 4), []
    for copies in draws(30):
        own_scores, own_grades = scores.repeat(copies, 1), grades.repeat(copies, 1)
        present = own_grades.any(1)
        expected.append(measure(ranked(own_scores[present], own_grades[present], 1))["map"])
    lists = whole_lists(as_scores(scores), ranking, 1)
    assert bootstrap.resample_gallery(ranking.positives, lists, 30)["map"] == pytest.approx(expected, abs=1e-3)
