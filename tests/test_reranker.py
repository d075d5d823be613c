import json
import os
import shutil
from dataclasses import replace
from unittest.mock import DEFAULT, create_autospec

import huggingface_hub
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.testing import assert_close

from elip import ElipError, Reranker
from elip.backbones import first_stage_scores
from tests.helpers import TEXTS, picture, randomize_fitted_scores, read_json
from tests.tiny_models import FAMILIES

PICTURES = [picture(seed) for seed in range(4)]

MODEL_FILES = {"config.json", "mapper.safetensors", "README.md", ".config.json.written"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_scores_as_the_plain_loop_does(plain, recipe, tmp_path, family):
    library = plain(family)
    fusion = {"first_stage": 0.25, "prompts": 0.75, "adapter": 0.5, "hubness": 0.4}
    made = randomize_fitted_scores(Reranker(library.backbone, replace(recipe, scores=tuple(fusion)), fusion))
    made.save(tmp_path)
    pixels = torch.stack([torch.tensor(library.backbone.spec.preprocessing.load(image)) for image in PICTURES])
    prompts = made.scores.prompts.prompts(library.backbone.queries(TEXTS, library.texts(TEXTS))).detach()
    prompted = library.scores(
        pixels, TEXTS, prompts, "full" if family == "blip2" else "pooling", made.settings.prompt_layer
    )
    expected = 0.25 * first_stage_scores(library.texts(TEXTS), library.images(pixels)) + 0.75 * prompted
    adapter, hubness, texts, images = (
        made.scores.adapter,
        made.scores.hubness,
        library.texts(TEXTS),
        library.images(pixels),
    )
    images = F.normalize(images + adapter.for_images(images), dim=-1)
    expected += 0.5 * first_stage_scores(F.normalize(texts + adapter.for_texts(texts)), images)
    captions = hubness.centres.repeat_interleave(hubness.sizes.long(), 0).double()
    expected -= 0.4 * (70 * first_stage_scores(captions, images.double())).exp().mean(0).log() / 70
    assert_close(Reranker.load(tmp_path, precision="fp32").score(TEXTS, PICTURES), expected)
    assert {path.name for path in tmp_path.iterdir()} == MODEL_FILES
    with pytest.raises(ElipError, match="already exists"):
        made.save(tmp_path)


def test_paths_bytes_and_images_rank_alike(run, tmp_path):
    model = Reranker.load(run, precision="fp32")
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for image, path in zip(PICTURES, paths, strict=True):
        image.save(path)
    scores = model.score(TEXTS, PICTURES)
    with Image.open(paths[3]) as lazy:
        assert_close(model.score(TEXTS, [paths[0], str(paths[1]), paths[2].read_bytes(), lazy]), scores)
    assert_close(model.score(TEXTS[1], str(paths[2])), scores[1:2, 2:3])
    ranked = model.rank(TEXTS[0], iter(paths))
    assert [entry["index"] for entry in ranked] == scores[0].argsort(descending=True).tolist()
    assert [entry["score"] for entry in ranked] == pytest.approx(sorted(scores[0].tolist(), reverse=True), abs=1e-5)
    assert model.rank(TEXTS[0], paths, top_k=2) == ranked[:2]
    assert model.rank(TEXTS[0], []) == []
    assert model.score([], paths).shape == (0, 4)


@pytest.mark.parametrize(
    ("query", "image", "message"),
    [(" ", PICTURES[0], "Query 0"), ("a", "gone.jpg", "gone.jpg: No such"), ("a", 3, "not int")],
)
def test_bad_arguments_are_named(run, query, image, message):
    with pytest.raises(ElipError, match=message):
        Reranker.load(run).rank(query, [image])


def test_a_hub_id_is_fetched_but_a_mistyped_path_is_not(monkeypatch, run, tmp_path):
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: asked.append(name) or run / "model")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert Reranker.load("lab/model").fusion == Reranker.load(run).fusion
    with pytest.raises(ElipError, match="not a finished run"):
        Reranker.load("runs/typo")
    assert asked == ["lab/model"]


def test_a_moved_backbone_is_accepted_and_another_is_not(run, tiny, tmp_path):
    moved = shutil.copytree(tiny("open_clip"), tmp_path / "moved")
    assert_close(
        Reranker.load(run, backbone=str(moved)).score(TEXTS, PICTURES), Reranker.load(run).score(TEXTS, PICTURES)
    )
    with pytest.raises(ElipError, match="fingerprint"):
        Reranker.load(run, backbone=tiny("clip"))
    config = moved / "open_clip_config.json"
    config.write_text(config.read_text().replace('"quick_gelu": true', '"quick_gelu": false'))
    with pytest.raises(ElipError, match="quick_gelu then, and gelu now"):
        Reranker.load(run, backbone=str(moved))


def test_a_newer_or_damaged_model_is_named(run, tmp_path):
    shutil.copytree(run / "model", tmp_path, dirs_exist_ok=True)
    (tmp_path / "mapper.safetensors").write_bytes(b"cut")
    with pytest.raises(ElipError, match="safetensors is damaged"):
        Reranker.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(read_json(tmp_path / "config.json") | {"format_version": 99}))
    with pytest.raises(ElipError, match="format version 99"):
        Reranker.load(tmp_path)


def test_rank_answers_as_a_cross_encoder_does(run):
    ranked = Reranker.load(run).rank(TEXTS[0], iter(PICTURES), top_k=3, return_documents=True)
    assert len(ranked) == 3
    assert all(entry["image"] is PICTURES[entry["corpus_id"]] for entry in ranked)


@pytest.mark.parametrize("family", ["siglip", "blip2"])
def test_the_encoders_give_the_librarys_first_stage(plain, recipe, family):
    library = plain(family)
    model = Reranker(library.backbone, recipe)
    pixels = torch.stack([torch.tensor(library.backbone.spec.preprocessing.load(image)) for image in PICTURES])
    assert_close(model.encode_images(PICTURES), library.images(pixels).squeeze(1))
    assert_close(model.encode_text(TEXTS), library.texts(TEXTS))
    assert len(model.encode_images([])) == len(model.encode_text([])) == 0


def test_the_card_describes_the_training_and_never_replaces_the_users_own(run, tmp_path):
    model = Reranker.from_pretrained(run)
    model.save_pretrained(tmp_path)
    card, saved = huggingface_hub.ModelCard.load(tmp_path / "README.md"), read_json(run / "run.json")["held_out"]
    assert card.data.library_name == "elip"
    assert "48 images with 96 captions, from `train.csv`" in card.text
    assert f"| recall@5 | {saved['first_stage']['recall@5']:.1f} | {saved['reranked']['recall@5']:.1f} |" in card.text
    assert str(run.parent) not in card.text
    (tmp_path / "README.md").write_text("mine")
    model.save(tmp_path, overwrite=True)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_an_upload_is_private_and_holds_only_the_model(monkeypatch, run):
    model, api, files = Reranker.load(run), create_autospec(huggingface_hub.HfApi), []
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    with pytest.raises(ElipError, match="others cannot load"):
        model.push_to_hub("lab/model")
    model.backbone.spec = replace(model.backbone.spec, name="lab/backbone")
    api.return_value.file_exists.return_value = False
    api.return_value.upload_folder.side_effect = lambda repo_id, folder_path: (
        files.extend(os.scandir(folder_path)) or DEFAULT
    )
    model.push_to_hub("lab/model")
    api.return_value.create_repo.assert_called_once_with("lab/model", private=True, exist_ok=True)
    assert {file.name for file in files} == MODEL_FILES
