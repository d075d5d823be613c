"""Any subset of the scores, or one's own, works through every command."""

from dataclasses import replace
from itertools import combinations

import pytest
from torch.testing import assert_close

from elip import ElipError, Index, Reranker, evaluate, train
from elip.backbones.encoders import Stem
from elip.errors import StoppedError
from elip.model.folders import DOMAIN
from elip.model.scores import BUILT_IN
from elip.search.options import IndexOptions
from tests.helpers import ROOT, TEXTS, picture, read_json, scalars, weigh_every_score, weights
from tests.tiny_models import DEPTH
from tests.train_several import during_step, terminate

CUSTOM = "examples.custom_score:PairMLP"


@pytest.mark.parametrize("names", [*combinations(BUILT_IN, 1), *combinations(BUILT_IN, 4)], ids="+".join)
@pytest.mark.slow
def test_a_model_holds_only_its_scores_and_searches_as_it_scores(data, recipe, tmp_path, names):
    train(data, run := tmp_path / "run", recipe, scores=names[::-1], max_steps=2)
    assert {key.partition(".")[0] for key in weights(run)} - {DOMAIN} == set(names) - {"first_stage"}
    weigh_every_score(run)
    exact = IndexOptions(bits=8, keep_patches=1)
    index, images = Index.build([], tmp_path / "index", run, exact, precision="fp32"), [picture(n) for n in range(3)]
    index.add(range(3), images)
    assert index.model.settings.scores == names
    assert index.count_kv_caches() == 3 * bool({"prompts", "late_interaction"} & set(names))
    found = {hit["id"]: hit["score"] for hit in index.search(TEXTS[0])}
    assert found == pytest.approx(dict(enumerate(index.model.score(TEXTS[0], images)[0].tolist())), abs=0.005)


def test_scores_on_embeddings_train_without_the_image_encoder(monkeypatch, elip, data, scenes, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(Stem, "forward", None)
        printed = elip("train", "--data", data, "--out", tmp_path / "run", "--scores", "First-Stage,", "adapter")
    assert "no training steps" in printed
    assert weights(tmp_path / "run")["adapter.for_texts.weight"].any()
    assert "re-ranked" in elip("eval", scenes[1], "--model", tmp_path / "run", "--out", tmp_path / "results")
    elip("index", scenes[1], "--model", tmp_path / "run", "--out", tmp_path / "index")
    assert not list(tmp_path.glob("index/store/*states*"))
    explain = "explain", "red", scenes[1].parent / "test/00000.png", "--out", tmp_path / "a.png"
    assert "no prompts" in elip(*explain, "--model", tmp_path / "run", fails=True)


@pytest.mark.parametrize(
    ("family", "left_out", "entry"),
    [
        ("clip", set(), "pooling"),
        ("siglip", {"late_interaction", "hubness"}, "pooling"),
        ("blip2", {"late_interaction"}, "tokens"),
    ],
)
def test_each_backbone_has_its_own_defaults(plain, recipe, family, left_out, entry):
    settings = Reranker(plain(family).backbone, recipe).settings
    assert (BUILT_IN.keys() - settings.scores, settings.prompt_entry) == (left_out, entry)


def test_late_interaction_alone_caches_only_the_last_block(plain, recipe):
    backbone = plain("open_clip").backbone
    assert Reranker(backbone, replace(recipe, scores=("late_interaction",))).settings.prompt_layer == DEPTH - 1


def test_the_example_score_trains_resumes_evaluates_and_searches(data, recipe, scenes, tmp_path):
    assert len((ROOT / "examples/custom_score.py").read_text().splitlines()) < 60
    own = {"scores": ("first_stage", CUSTOM), "score_settings": {"pair_mlp": {"hidden_size": 64}}, "fusion": "add"}
    recipe, run = replace(recipe, max_steps=40, learning_rate=0.01, selection="last", **own), tmp_path / "run"
    train(data, tmp_path / "unbroken", recipe)
    with during_step(7, terminate), pytest.raises(StoppedError):
        train(data, run, recipe)
    with pytest.raises(ElipError, match="trust_code"):  # only the checkpoint names the class now
        train(data, run, precision="fp32")
    train(data, run, recipe)
    assert_close(weights(run), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    assert weights(run)["pair_mlp.from_text.weight"].shape == (64, 20)
    assert sum((losses := scalars(run)["train/loss_pair_mlp"])[-6:]) < sum(losses[:6])
    assert "`pair_mlp`: An MLP on a text" in (run / "model/README.md").read_text()
    with pytest.raises(ElipError, match="trust_code"):
        Reranker.load(run)
    results = evaluate(scenes[1], tmp_path / "results", model=run, trust_code=True, precision="fp32")
    assert results.fusion == {"first_stage": 1, "pair_mlp": 1}
    assert results.reranked != results.first_stage
    index = Index.build(scenes[1], tmp_path / "index", run, trust_code=True, precision="fp32")
    best = index.search(TEXTS[0])[0]
    assert best["score"] == pytest.approx(index.model.score(TEXTS[0], best["path"]).item(), abs=0.01)


def test_a_score_can_be_added_to_a_trained_model(data, run, recipe, tmp_path):
    train(data, tmp_path, recipe, init=run, scores=("first_stage", "prompts", CUSTOM), learning_rate=0)
    assert weights(tmp_path)["prompts.mapper.0.weight"].equal(weights(run)["prompts.mapper.0.weight"])
    assert {key.partition(".")[0] for key in weights(tmp_path)} == {"prompts", "pair_mlp", DOMAIN}


@pytest.mark.parametrize("names", [("first_stage", "adapter"), ("first_stage", "late_interaction")], ids="+".join)
def test_init_with_fewer_scores_keeps_the_remaining_score(data, run, recipe, tmp_path, names):
    train(data, tmp_path, recipe, init=run, scores=names, learning_rate=0, max_steps=1)
    actual, expected = Reranker.load(tmp_path), Reranker.load(run)
    assert tuple(actual.scores) == names
    for model in (actual, expected):
        model.fusion = {names[1]: 1.0}
    images = list(map(picture, range(3)))
    assert_close(actual.score(TEXTS, images), expected.score(TEXTS, images))


def test_prompts_added_to_a_model_without_kv_cache_get_the_default_design(data, recipe, tmp_path):
    train(data, tmp_path / "adapter", recipe, scores=("first_stage", "adapter"))
    names = ("first_stage", "prompts", "adapter")
    train(data, tmp_path / "prompts", recipe, init=tmp_path / "adapter", scores=names, max_steps=1)
    assert Reranker.load(tmp_path / "prompts").settings.prompt_entry == "pooling"


def test_a_scores_settings_are_saved_with_the_model(elip, data, tmp_path):
    options = "--scores", "first_stage", "hubness", "--score-settings", "{hubness: {max_clusters: 5}}"
    elip("train", "--data", data, "--out", tmp_path, *options)
    assert len(weights(tmp_path)["hubness.centres"]) == 5
    saved = read_json(tmp_path / "model/config.json")["settings"]["score_settings"]
    assert saved["hubness"] == {"max_clusters": 5, "logit_scale": 70}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--scores", "rarity"], "Unknown score 'rarity'. Use first_stage"),
        (["--scores"], "at least one score"),
        (["--scores", "pathlib:Path"], "must subclass"),
        (["--scores", "adapter", "elip.model.scores:Adapter"], "Two of the scores"),
        (["--scores", "late_interaction", "--attention", "full"], "needs read-only attention"),
        (["--scores", "first_stage", "--fusion", "replace"], "must name another score"),
        (["--score-settings", "{hubness: {clusters: 5}}"], "Did you mean 'max_clusters'"),
        (["--score-settings", "{hubness: {max_clusters: 0}}"], "at least 1"),
        (["--score-settings", "{hub: {}}"], "none of the model's scores"),
        (["--score-settings", "max_clusters=5"], "under its name"),
    ],
)
def test_a_bad_choice_is_named(elip, data, tmp_path, options, message):
    assert message in " ".join(
        elip("train", "--data", data, "--out", tmp_path, *options, fails=True).replace("│", "").split()
    )
