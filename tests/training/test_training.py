import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from elip import ElipError, Reranker
from elip.backbones import load_backbone
from elip.data.prepared import PreparedData
from elip.model.folders import DOMAIN
from elip.model.kv_store import KVStore, Pixels
from elip.model.scores.prompts import MLP
from elip.model.tower import PromptedTower
from elip.recipes import load_recipe
from elip.runtime import processes
from elip.training import setup, validation
from elip.training.dataloader import StepInputs
from elip.training.sampler import BatchSampler, Group, batch_of, deal
from elip.training.step import ScoreOptimizer
from elip.training.trainer import train
from tests.helpers import TEXTS, random_pixels, read_json, scalars, weights


def test_a_step_of_elip_c_equals_the_papers_loop(plain):
    library, pixels, own = plain("open_clip"), random_pixels(3), np.eye(3, dtype=bool)
    settings = replace(load_recipe("elip_c"), hidden_size=16, chunk_size=2)
    torch.manual_seed(0)
    model = Reranker(library.backbone, settings)
    mapper = MLP(20, 48, settings)
    mapper.load_state_dict(model.scores.prompts.mapper.state_dict())
    matrices, biases = ([p for p in mapper.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": biases, "weight_decay": 0}], 1e-3, (0.9, 0.98), 1e-6, 0.2
    )
    scores = library.scores(pixels, TEXTS, mapper(library.texts(TEXTS)), "full", 0)
    loss = F.cross_entropy(library.model.logit_scale.exp() * scores, torch.arange(3))
    loss.backward()
    optimizer.step()

    score_optimizer = ScoreOptimizer(
        model.scores,
        {"prompts": model.scores.prompts.objective(settings)},
        KVStore(model.tower, 3, 0),
        settings,
        5,
        processes.join(),
    )
    queries = model.backbone.queries(TEXTS, model.backbone.encode_text(TEXTS))
    three = np.arange(3)
    batch = batch_of([Group(three, three, {"prompts": three})], {0: {"prompts": 2 * own - 1}}, [three >= 0])
    inputs = StepInputs(batch, queries.tokens, queries.embeddings, None, Pixels([0, 1, 2], pixels))
    output = score_optimizer.step(0, inputs)
    assert output.loss == pytest.approx(loss.item(), rel=1e-5)
    assert output.gradient_norm == pytest.approx(
        torch.nn.utils.get_total_norm([p.grad for p in mapper.parameters()]).item(), rel=1e-4
    )
    assert_close(model.scores.prompts.mapper.state_dict(), mapper.state_dict(), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "text_size", "width", "parameters"),
    [
        ("elip_c", 512, 768, 188_771_840),
        ("elip_s", 1152, 1152, 234_650_880),
        ("elip_s2", 1536, 1536, 277_908_480),
        ("elip_b", 256, 1408, 251_692_800),
    ],
)
def test_the_papers_mappers_have_the_papers_sizes(name, text_size, width, parameters):
    with torch.device("meta"):
        assert sum(p.numel() for p in MLP(text_size, width, load_recipe(name)).parameters()) == parameters


@pytest.mark.parametrize(
    ("family", "train_head"), [("open_clip", False), ("siglip", False), ("blip2", False), ("blip2", True)]
)
def test_only_the_mapper_learns(monkeypatch, tiny, data, recipe, tmp_path, family, train_head):
    backbone = load_backbone(tiny(family), precision="fp32")
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    monkeypatch.setattr(setup, "load_backbone", lambda *_: backbone)
    train(data, tmp_path, replace(recipe, train_match_head=train_head))
    assert_close(backbone.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in backbone.parameters())
    torch.manual_seed(recipe.seed)
    untrained = Reranker(backbone, recipe).scores.state_dict()
    saved = {name: tensor for name, tensor in weights(tmp_path).items() if not name.startswith(DOMAIN)}
    changed = {name for name, tensor in saved.items() if not tensor.equal(untrained[name].cpu())}
    assert changed == untrained.keys() - (set() if train_head else {"prompts.match_head"})


@pytest.mark.parametrize(("cache_gb", "encodings"), [(1.0, 60), (0.0, 48 + 3 * 48 + 2 * 12)])
def test_frozen_work_is_done_once_if_it_fits_the_budget(monkeypatch, data, recipe, tmp_path, cache_gb, encodings):
    encode, sizes = PromptedTower.encode, []
    monkeypatch.setattr(
        PromptedTower, "encode", lambda tower, pixels: sizes.append(len(pixels)) or encode(tower, pixels)
    )
    train(data, tmp_path, replace(recipe, max_steps=None, min_steps=0, epochs=3, cache_gb=cache_gb))
    assert sum(sizes) == encodings


def test_the_cache_and_the_chunks_do_not_change_the_result(data, recipe, run, tmp_path):
    train(data, tmp_path, replace(recipe, cache_gb=0, chunk_size=3))
    assert_close(weights(tmp_path), weights(run), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("name", "pairs_per_caption"), [("elip_c", 8), ("elip_b", 2), ("fast", 4)])
def test_each_recipe_scores_only_its_own_pairs(plain, data, name, pairs_per_caption):
    prepared = PreparedData(data)
    settings = replace(load_recipe(name), epochs=1, min_steps=0)
    objective = Reranker(plain("open_clip").backbone, replace(settings, hidden_size=8)).scores.prompts.objective(
        settings
    )
    sampler = BatchSampler(prepared, prepared.features, 100, {"prompts": objective}, settings)
    batches = [sampler.batch(*step) for step in sampler.steps()]
    assert len(np.unique(np.concatenate([batch.images for batch in batches]))) == 48
    for batch in batches:
        assert not np.isin(batch.images, prepared.validation_images).any()
        assert len(batch.captions) == 8 * min(2, settings.captions_per_image)
        assert (abs(batch.pairs["prompts"].labels).sum(1) == pairs_per_caption).all()


def test_tensorboard_has_every_curve(run):
    lengths = {name: len(values) for name, values in scalars(run).items()}
    assert [lengths[f"train/{name}"] for name in ("loss", "learning_rate", "gradient_norm", "pairs_per_second")] == [
        6
    ] * 4
    assert lengths["validation/recall@1"] == lengths["validation/recall@1_first_stage"] == 2


def test_the_saved_model_is_the_best_validated_one(data, recipe, tmp_path):
    run = train(data, tmp_path, replace(recipe, max_steps=12, num_validations=6, learning_rate=0.05, seed=1))
    assert run.saved.reranked["recall@1"] == max(each.reranked["recall@1"] for each in run.validations)
    prepared = PreparedData(data)
    images = prepared.validation_images
    captions = prepared.relevance.all_captions(images)
    scores = Reranker.load(tmp_path, precision="fp32").score(
        prepared.texts(captions), map(prepared.images.read, images)
    )
    positive, _ = prepared.relevance.masks(captions, images)
    assert 100 * positive[np.arange(len(captions)), scores.argmax(1)].mean() == pytest.approx(
        run.saved.reranked["recall@1"]
    )


def test_a_model_that_only_does_harm_is_saved_as_the_first_stage(monkeypatch, elip, data, tmp_path):
    def worst_scores(validator):
        positive = (validator.ranking.head == torch.from_numpy(validator.ranking.positives.images)[:, None]).float()
        scores, of_captions = score(validator)
        return {name: own if name == "first_stage" else -positive for name, own in scores.items()}, of_captions

    score = validation.Validator.score
    monkeypatch.setattr(validation.Validator, "score", worst_scores)
    printed = elip("train", "--data", data, "--out", tmp_path, "--max-steps", "2")
    assert "did not beat the first stage" in printed
    assert read_json(tmp_path / "model/config.json")["fusion"] == {"first_stage": 1}


def test_a_paper_recipe_records_departures_and_guesses_and_keeps_the_last_step(elip, data, tiny, tmp_path):
    printed = elip("train", "--data", data, "--out", tmp_path, "--config", "elip_c", "--hidden-size", "8")
    record = read_json(tmp_path / "run.json")
    assert record["departures"]["group_size"] == {"recipe": 40, "used": 8}
    assert record["departures"]["backbone"] == {"recipe": "ViT-B-16:datacomp_xl_s13b_b90k", "used": tiny("open_clip")}
    assert "hidden_size is 8, not 10240" in printed
    assert record["guessed"]["weight_decay"] == 0.2
    assert record["saved"]["step"] == record["steps"] == 6
    assert record["saved"]["fusion"] == {"prompts": 1}


def test_a_custom_mapper_and_loss_train_and_load_only_when_trusted(elip, data, scenes, tmp_path):
    elip("train", "--data", data, "--out", tmp_path, "--config", "examples/custom.yaml", "--max-steps", "3")
    assert "prompts.mapper.layers.0.weight" in weights(tmp_path)
    assert scalars(tmp_path)["train/loss_prompts"][0] < 0.5  # a margin loss; InfoNCE starts above 1
    with pytest.raises(ElipError, match="trust_code"):
        Reranker.load(tmp_path)
    assert "re-ranked" in elip("eval", scenes[1], "--model", tmp_path, "--trust-code", "--out", tmp_path / "results")


def test_init_starts_from_a_model(data, recipe, run, tmp_path):
    train(data, tmp_path, replace(recipe, learning_rate=0, seed=5), init=run)
    assert_close(weights(tmp_path), weights(run), atol=0, rtol=0)
    with pytest.raises(ElipError, match="has prompt_entry pooling, and this run has tokens"):
        train(data, tmp_path / "other", replace(recipe, prompt_layer=0), init=run)


def test_a_diverging_run_stops_and_leaves_the_finished_one(elip, data, run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    assert "--overwrite" in elip("train", "--data", data, "--out", tmp_path, fails=True)
    diverging = ["--learning-rate", "10", "--weight-decay", "100", "--max-steps", "60", "--num-validations", "1"]
    assert "not finite" in elip("train", "--data", data, "--out", tmp_path, "--overwrite", *diverging, fails=True)
    assert_close(weights(tmp_path), weights(run), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda b: b[:-700], "is not its"), (lambda b: b.replace(b"IDAT", b"XDAT", 1), "damaged at sample")],
)
def test_a_damaged_shard_is_named(elip, data, tmp_path, damage, message):
    shard = shutil.copytree(data, tmp_path / "data") / "shards/train-00000.tar"
    shard.write_bytes(damage(shard.read_bytes()))
    printed = elip("train", "--data", tmp_path / "data", "--out", tmp_path / "run", "--max-steps", "6", fails=True)
    assert message in printed
    assert "train-00000.tar" in printed


@given(pairs=st.lists(st.integers(0, 50), min_size=1, max_size=40), count=st.integers(1, 5))
def test_processes_are_dealt_equal_work(pairs, count):
    owners = deal(np.array(pairs), count)
    assert np.ptp(np.bincount(owners, minlength=count)) <= 1
    assert np.ptp(np.bincount(owners, pairs, count)) <= max(pairs)
