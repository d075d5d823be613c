"""Two real processes, on the CPU."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from elip.data.preparation import prepare
from elip.data.prepared import PreparedData
from tests.helpers import finish, launch, read_json, scalars, start, write_photos
from tests.tiny_models import FAMILIES, PAPER_RECIPES, WORDS

pytestmark = pytest.mark.slow

SMALL = ["--precision", "fp32", "--hidden-size", "32"]
LEARNING = [(family, recipe) for family in FAMILIES for recipe in ("fast", PAPER_RECIPES[family])]
PARITY = {
    "paper": ["--config", "elip_c", "--loss", "symmetric", "--prompt-dropout", "0.1", "--groups-per-step", "2"],
    "whole_groups": ["--groups-per-step", "4", "--cache-gb", "0"],
    "a_shared_group": ["--groups-per-step", "3", "--negative-choice", "sampled"],
    "custom": ["--config", "examples/custom.yaml"],
    "own_score": ["--scores", "adapter", "examples.custom_score:PairMLP", "--groups-per-step", "3"],
    "match_head": ["--config", "elip_b", "--train-match-head", "--learning-rate", "0.001"],
}


def assert_same_run(one, two):
    assert (read_json(one / "run.json")["processes"], read_json(two / "run.json")["processes"]) == (1, 2)
    assert_close(
        load_file(two / "model/mapper.safetensors"), load_file(one / "model/mapper.safetensors"), atol=2e-5, rtol=0
    )
    # Adam hides a gradient of the wrong scale, so its norm is compared too.
    for name in ("train/loss", "train/gradient_norm", "validation/recall@1"):
        assert scalars(two)[name] == pytest.approx(scalars(one)[name], rel=1e-3)


def test_the_script_gives_the_same_mapper_on_two_processes_as_on_one(elip, data, tmp_path):
    options = ["--data", data, *SMALL, "--max-steps", "8", "--prompt-dropout", "0.1", "--selection", "last"]
    elip("train", *options, "--out", tmp_path / "one")
    printed = launch("train/elip.py", *options, "--out", tmp_path / "two", "--chunk-size", "5")
    assert printed.count("Trained 8 steps") == 1
    assert_same_run(tmp_path / "one", tmp_path / "two")


@pytest.fixture(scope="module")
def launched(tmp_path_factory, tiny, data, recipe):
    """The folder of many two-process runs, and the options of each."""
    folder = tmp_path_factory.mktemp("launched")
    # One group, so that every step sees the same images and the loss must fall.
    table = write_photos(folder / "photos", 8, caption=lambda number: " ".join(WORDS[2 * number : 2 * number + 2]))
    prepare(table, folder / "data", replace(recipe, validation_share=0))
    learning = ["--data", folder / "data", "--max-steps", "40", "--learning-rate", "0.01"]
    jobs = {f"{family}-{name}": [*learning, "--config", name, "--backbone", tiny(family)] for family, name in LEARNING}
    jobs |= {name: ["--data", data, "--max-steps", "4", *options] for name, options in PARITY.items()}
    jobs["match_head"] += ["--backbone", tiny("blip2")]
    jobs = {name: [str(option) for option in (*options, *SMALL)] for name, options in jobs.items()}
    (folder / "jobs.json").write_text(
        json.dumps([[*options, "--out", str(folder / name)] for name, options in jobs.items()])
    )
    launch("tests/train_several.py", folder / "jobs.json")
    return folder, jobs


@pytest.mark.parametrize(("family", "name"), LEARNING)
def test_a_few_steps_lower_the_loss(launched, family, name):
    run = launched[0] / f"{family}-{name}"
    assert read_json(run / "run.json")["processes"] == 2
    losses = scalars(run)["train/loss"]
    assert sum(losses[-8:]) < 0.95 * sum(losses[:8])


@pytest.mark.parametrize("name", PARITY)
def test_other_recipes_also_equal_one_process(elip, launched, tmp_path, name):
    folder, jobs = launched
    elip("train", *jobs[name], "--out", tmp_path)
    assert_same_run(tmp_path, folder / name)


def test_more_processes_than_images(elip, scenes, recipe, tmp_path):
    prepare(scenes[1], tmp_path / "data", replace(recipe, group_size=2, grouping="file", validation_share=0))
    options = ["--data", tmp_path / "data", *SMALL, "--max-steps", "3"]
    elip("train", *options, "--out", tmp_path / "one")
    launch("train/elip.py", *options, "--out", tmp_path / "three", options=["--num_processes", "3"])
    assert read_json(tmp_path / "three/run.json")["processes"] == 3
    assert scalars(tmp_path / "three")["train/loss"] == pytest.approx(scalars(tmp_path / "one")["train/loss"], rel=1e-3)


AS_IF_LARGE = """import sys
from elip.cli import main
from elip.data import cells, feature_store, features, grouping, shards
cells.EXACT_LIMIT = grouping.EXACT_LIMIT = cells.CELL_SIZE = cells.ROWS_PER_JOB = 50
features.IMAGES_PER_BLOCK = shards.IMAGES_PER_JOB = 70
shards.SHARD_BYTES, feature_store.MAX_COPIED = 200_000, 0
sys.exit(main(sys.argv[1:]))
"""


def test_preparing_on_two_processes_gives_the_same_bytes(data, tmp_path, tiny):
    (tmp_path / "large.py").write_text(AS_IF_LARGE)
    sources = write_photos(tmp_path / "photos", 200), shutil.copytree(data / "shards", tmp_path / "shards")
    command = (
        tmp_path / "large.py",
        "prepare",
        *sources,
        "--backbone",
        tiny("open_clip"),
        "--precision",
        "fp32",
        "--out",
    )
    finish(start(sys.executable, *command, tmp_path / "one"))
    launch(*command, tmp_path / "two")
    one, two = PreparedData(tmp_path / "one"), PreparedData(tmp_path / "two")
    assert len(two.manifest.shards) > 4
    assert (two.manifest, two.digest) == (one.manifest, one.digest)


def test_a_launch_that_starts_too_few_processes_is_refused(data, tmp_path):
    printed = launch(
        "train/elip.py",
        "--data",
        data,
        "--out",
        tmp_path,
        config=None,
        options=["--cpu", "--num_processes", "2"],
        fails=True,
    )
    assert "Add --multi_gpu" in printed
