"""Click logs and graded tables: hard negatives, a split by query, and nDCG on the grades."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elip import Reranker, evaluate, prepare, train
from elip.data.collection import collect
from elip.data.options import SourceOptions
from elip.data.prepared import PreparedData
from elip.data.sources import read_rows
from elip.training.sampler import BatchSampler, sized_to
from tests.helpers import picture, trec_eval, write_photos
from tests.tiny_models import WORDS

QUERIES = [f"{first} {second}" for first in WORDS[:6] for second in WORDS[6:11]]


def clicks_of(number):
    """Each query shows five of 60 images, and two of them are clicked. Images from 40 on never are."""
    rng = np.random.default_rng(number)
    return dict(zip([*rng.permutation(40)[:3], *(40 + rng.permutation(20)[:2])], [3, 1, 0, 0, 0], strict=True))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    table = write_photos(tmp_path_factory.mktemp("log"), 60)
    rows = [
        f"{query},{image}.png,{count},{'test' * (number >= 24)}"
        for number, query in enumerate(QUERIES)
        for image, count in clicks_of(number).items()
    ]
    table.write_text("\n".join(["query,image,clicks,split", *rows, "never clicked,0.png,0,"]))
    return table


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, log, recipe):
    prepare(log, folder := tmp_path_factory.mktemp("data"), recipe)
    return PreparedData(folder)


def pairs_in(matrix, data):
    names = [int(name.rpartition("/")[2].removesuffix(".png")) for name in data.sources.to_pylist()]
    return {(QUERIES.index(data.captions[q].as_py()), names[i]) for q, i in zip(*matrix.nonzero(), strict=True)}


def test_validation_has_new_queries_and_test_queries_are_in_neither_split(prepared):
    trained, held_out = (pairs_in(own.pairs, prepared) for own in (prepared.relevance, prepared.validation_relevance))
    queries, new = {query for query, _ in trained}, {query for query, _ in held_out}
    assert (len(new), sorted([*queries, *new])) == (5, list(range(24)))
    judged = {(query, image): count for query in range(24) for image, count in clicks_of(query).items()}
    assert trained | held_out == {pair for pair, count in judged.items() if count}
    rejected = {pair for pair, count in judged.items() if not count and pair[0] in queries}
    assert pairs_in(prepared.relevance.rejected, prepared) == rejected
    assert len(prepared.validation_images) == len({image for query, image in judged if query in new})


def test_images_that_were_shown_and_not_clicked_are_the_negatives(prepared, recipe, run):
    objectives = Reranker.load(run).scores.objectives(replace(recipe, num_negatives=3))
    sampler = BatchSampler(prepared, prepared.features, 100, objectives, sized_to(recipe, 30, 8))
    rejected, met = prepared.relevance.rejected.toarray(), 0
    for step in sampler.steps():
        batch = sampler.batch(*step)
        own = batch.pairs["prompts"]
        captions, images = batch.captions[own.captions[own.query_of_pair]], batch.images[own.image_of_pair]
        labels = own.labels.flatten()[own.cells]
        assert (labels[rejected[captions, images]] == -1).all()
        assert rejected[captions, images].sum() == rejected[np.unique(captions)][:, batch.images].sum()
        met += rejected[captions, images].sum()
    assert met > (labels == -1).sum()


def test_eval_scores_the_test_queries_by_ndcg_on_the_grades(prepared, log, recipe, tmp_path):
    assert train(prepared.folder, tmp_path / "run", recipe).saved
    results = evaluate(log, tmp_path / "results", model=str(tmp_path / "run"), trec=True)
    shown = sorted({image for number in range(30) for image in clicks_of(number)} | {0})
    assert (results.main_metric, results.queries, results.images) == ("ndcg@10", 6, len(shown))
    model = Reranker.load(tmp_path / "run")
    cosines = model.encode_text(QUERIES[24:]) @ model.encode_images(map(picture, shown)).T
    qrels = {str(n): {str(image): count for image, count in clicks_of(n).items()} for n in range(24, 30)}
    ranked = {str(n): dict(zip(map(str, shown), row.tolist(), strict=True)) for n, row in enumerate(cosines, 24)}
    assert results.first_stage["ndcg@10"] == pytest.approx(np.mean(trec_eval(qrels, ranked)["ndcg@10"]))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=20))
def test_the_best_grade_of_a_pair_counts_and_holds_for_its_whole_item(tmp_path, rows):
    rows = [*rows, ("a", 0, 2)]
    lines = (f"{query},{image}.png,item{image // 2},{grade}\n" for query, image, grade in rows)
    (tmp_path / "log.csv").write_text("query,image,sku,grade\n" + "".join(lines))
    found = collect(read_rows(tmp_path / "log.csv", SourceOptions(min_grade=2)))
    for query, grades in zip(found.captions.to_pylist(), found.judgements.grades.toarray(), strict=True):
        for name, grade in zip(found.names(), grades, strict=True):
            given = [g if g >= 2 else -1 for q, image, g in rows if q == query and image // 2 == int(name[-5]) // 2]
            assert grade == max(given, default=0)
    assert set(found.captions.to_pylist()) == {query for query, _, grade in rows if grade >= 2}
