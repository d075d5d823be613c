"""Which backbone, data, recipe and options a run really has."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from elip import ElipError, Reranker
from elip.backbones import check_same_backbone, load_backbone
from elip.data.preparation import prepare
from elip.evaluation.provenance import describe_run
from elip.training.trainer import train
from tests.helpers import TEXTS, picture, read_json, write_photos


@pytest.mark.parametrize("part", ["visual.transformer.resblocks.1.attn.in_proj_weight", "resblocks.0.mlp.c_fc.bias"])
def test_one_changed_weight_makes_another_backbone(run, tiny, tmp_path, part):
    copy = shutil.copytree(tiny("open_clip"), tmp_path / "tuned")
    Reranker.load(run, backbone=str(copy))
    weights = load_file(path := copy / "open_clip_model.safetensors")
    next(value for name, value in weights.items() if name.endswith(part)).view(-1)[-3] += 0.01
    save_file(weights, path)
    with pytest.raises(ElipError, match="weights"):
        Reranker.load(run, backbone=str(copy))


def test_another_tokenizer_makes_another_backbone(tiny, tmp_path):
    copy = shutil.copytree(tiny("siglip"), tmp_path / "other")
    tokenizer = read_json(path := copy / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    first, second = list(vocabulary)[-2:]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ElipError, match="tokenizer"):
        check_same_backbone(load_backbone(tiny("siglip")).spec, load_backbone(str(copy)).spec, "The model")


def test_a_model_with_only_the_sampled_fingerprint_opens(run, tmp_path):
    config = read_json(path := shutil.copytree(run / "model", tmp_path / "old") / "config.json")
    del config["backbone"]["weights"], config["backbone"]["tokenizer"]
    path.write_text(json.dumps(config))
    old, new = (Reranker.load(folder).score(TEXTS[0], [picture(0)]) for folder in (path.parent, run))
    assert old.equal(new)


def test_runs_are_one_setup_by_their_data_s_content(scenes, recipe, tmp_path):
    recipe, setups = replace(recipe, max_steps=1, num_validations=1), []
    for seed, (folder, grouping) in enumerate([("data", "hard"), ("moved", "hard"), ("data", "random")]):
        prepare(scenes[0], tmp_path / folder, replace(recipe, grouping=grouping), overwrite=True)
        train(tmp_path / folder, tmp_path / f"run{seed}", replace(recipe, seed=seed))
        setups.append(describe_run(str(tmp_path / f"run{seed}")))
    assert setups[0] == setups[1] != setups[2]


def test_a_typed_option_counts_though_it_equals_the_default(elip, data, tmp_path):
    command = "train", "--data", data, "--max-steps", 1, "--hidden-size", 16
    elip(*command, "--out", tmp_path / "first", "--num-prompts", 2)
    command += "--init", tmp_path / "first", "--out", tmp_path / "second"
    assert "num_prompts" in elip(*command, "--num-prompts", 4, fails=True)
    elip(*command)
    assert Reranker.load(tmp_path / "second").settings.num_prompts == 2


def test_train_follows_the_recipe_of_its_data_and_says_which(elip, tiny, tmp_path):
    source, data = write_photos(tmp_path / "photos", 12), tmp_path / "data"
    elip("prepare", source, "--config", "elip_c", "--backbone", tiny("open_clip"), "--out", data)
    command = "train", "--data", data, "--max-steps", 1, "--hidden-size", 16, "--out"
    assert "with the recipe elip_c." in elip(*command, tmp_path / "paper")
    assert "fast, though the data was prepared with elip_c" in elip(*command, tmp_path / "fast", "--config", "fast")
    assert [Reranker.load(tmp_path / name).settings.attention for name in ("paper", "fast")] == ["full", "readonly"]
