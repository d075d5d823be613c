"""elip through the real sentence-transformers, MTEB and LanceDB, on local data, and through a mock of the hub."""

import runpy
import sys
from dataclasses import replace
from unittest.mock import create_autospec

import huggingface_hub
import numpy as np
import pytest
import torch

from elip import ElipError, Reranker, evaluate
from elip.model.scores.prompts import MLP
from tests.helpers import ROOT, TEXTS, picture, write_photos
from tests.tiny_models import WORDS


@pytest.fixture(scope="module")
def model(run):
    return Reranker.load(run)


def test_predict_scores_any_pairs_and_encodes_each_image_once(monkeypatch, model, encoded):
    images, numbers = list(map(picture, range(5))), np.random.default_rng(0).integers([3, 5], size=(20, 2))
    right = model.score(TEXTS, images)[*numbers.T].numpy()
    monkeypatch.setattr(type(model.backbone), "images_per_batch", 2)
    encoded.clear()
    pairs = [(TEXTS[text], images[image]) for text, image in numbers]
    assert model.predict(pairs) == pytest.approx(right, abs=1e-5)
    assert encoded == [2, 2, 1]
    assert model.predict(pairs[0], activation_fn=torch.sigmoid) == pytest.approx(1 / (1 + np.exp(-right[0])))
    assert model.predict([]).shape == (0,)
    with pytest.raises(ElipError, match="Pair 1"):
        model.predict([pairs[0], pairs[1][::-1]])


def test_rank_accepts_cross_encoder_arguments(model):
    images = [picture(seed) for seed in range(4)]
    expected_scores, expected_indices = model.score(TEXTS[0], images)[0].sigmoid().topk(3)
    options = {"top_k": 3, "return_documents": True, "batch_size": 8, "show_progress_bar": False}
    results = model.rank(query=TEXTS[0], documents=images, activation_fn=torch.sigmoid, **options)
    assert [result["corpus_id"] for result in results] == expected_indices.tolist()
    assert [result["score"] for result in results] == pytest.approx(expected_scores.tolist())
    assert all(result["text"] is images[result["corpus_id"]] for result in results)


@pytest.mark.parametrize("is_repository_private", [False, True])
@pytest.mark.parametrize("options", [{}, {"private": True}, {"private": False}])
def test_private_upload_rejects_public_repository(monkeypatch, model, options, is_repository_private):
    api = create_autospec(huggingface_hub.HfApi, instance=True)
    api.repo_info.return_value.private = is_repository_private
    api.file_exists.return_value = False
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda token: api)
    monkeypatch.setattr(model.backbone, "spec", replace(model.backbone.spec, name="lab/backbone"))
    if is_repository_private or options == {"private": False}:
        model.push_to_hub("lab/model", **options)
        api.upload_folder.assert_called_once()
    else:
        with pytest.raises(ElipError, match="exists and is public"):
            model.push_to_hub("lab/model", **options)
        api.upload_folder.assert_not_called()


class CustomMapper(MLP):
    pass


@pytest.mark.parametrize("mapper", ["mlp", f"{__name__}:CustomMapper"])
def test_model_card_names_custom_code(model, tmp_path, mapper):
    Reranker(model.backbone, replace(model.settings, mapper=mapper)).save(tmp_path)
    card, is_custom = (tmp_path / "README.md").read_text(), mapper != "mlp"
    assert (f"`{mapper}`" in card) == is_custom
    assert ('Reranker.load("OWNER/NAME", trust_code=True)' in card) == is_custom
    assert ("mapper of hidden width 32" in card) != is_custom


@pytest.mark.slow
def test_sentence_transformers_evaluates_it_as_a_cross_encoder(model, tmp_path):
    evaluation = pytest.importorskip("sentence_transformers.cross_encoder.evaluation")
    write_photos(tmp_path, 6)
    paths = [str(tmp_path / f"{number}.png") for number in range(6)]
    samples = [{"query": text, "positive": [paths[n]], "negative": paths[3:]} for n, text in enumerate(TEXTS)]
    found = evaluation.CrossEncoderRerankingEvaluator(samples)(model)
    orders = ([hit["index"] for hit in model.rank(text, [paths[n], *paths[3:]])] for n, text in enumerate(TEXTS))
    assert found["mrr@10"] == pytest.approx(np.mean([1 / (1 + order.index(0)) for order in orders]))


@pytest.mark.slow
@pytest.mark.parametrize("has_candidates", [False, True], ids=["retrieval", "re-ranking"])
def test_mteb_gets_the_figures_of_eval_and_each_image_is_encoded_once(model, run, encoded, tmp_path, has_candidates):
    """A re-ranking task gives each query's candidates. Here those are all the images, which is eval's top 12."""
    mteb, datasets = pytest.importorskip("mteb"), pytest.importorskip("datasets")
    from elip.search.for_mteb import MtebSearch

    table, names = write_photos(tmp_path, 12, caption=WORDS.__getitem__), list(map(str, range(12)))

    class Local(mteb.abstasks.AbsTaskRetrieval):
        metadata = mteb.get_task("Flickr30kT2IRetrieval").metadata.model_copy(update={"name": "Local"})

        def load_data(self, **_):
            split = {
                "corpus": datasets.Dataset.from_dict({"id": names, "image": list(map(picture, range(12)))}),
                "queries": datasets.Dataset.from_dict({"id": [f"q{name}" for name in names], "text": WORDS[:12]}),
                "relevant_docs": {f"q{name}": {name: 1} for name in names},
                "top_ranked": {f"q{name}": names for name in names} if has_candidates else None,
            }
            self.dataset, self.data_loaded = {"default": {"test": split}}, True

    (theirs,) = mteb.evaluate(MtebSearch(model, top_k=5), Local(), cache=None, co2_tracker=False)[0].scores["test"]
    assert sum(encoded) == 12
    ours = evaluate(table, tmp_path / "results", model=str(run), top_k=12 if has_candidates else 5).reranked
    assert [theirs["recall_at_1"], theirs["ndcg_at_10"]] == pytest.approx(
        [ours["recall@1"] / 100, ours["ndcg@10"] / 100], abs=1e-4
    )


@pytest.mark.slow
def test_the_lancedb_example_reranks_that_databases_hits(monkeypatch, capsys, model, run, tmp_path):
    pytest.importorskip("lancedb")
    write_photos(tmp_path / "photos", 30)
    monkeypatch.setattr(sys, "argv", ["", str(run), str(tmp_path / "photos"), str(tmp_path / "out"), TEXTS[0]])
    runpy.run_path(example := ROOT / "examples/lancedb_rerank.py")
    assert len(example.read_text().splitlines()) < 30
    first = (model.encode_images(map(picture, range(30))) @ model.encode_text(TEXTS[0])[0]).argsort(descending=True)[
        :20
    ]
    best = model.rank(TEXTS[0], map(picture, first.tolist()), top_k=1)[0]["index"]
    assert f"{first[best]}.png was number {best + 1}" in capsys.readouterr().out.splitlines()[:2]
