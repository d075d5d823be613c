"""What a released elip stored still opens whole. write_released.py made the archives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from elip import ElipError, Index, Reranker, evaluate, train
from elip.backbones import Backbone
from elip.evaluation.comparison import compare
from tests.helpers import read_json
from tests.storage.releases import RELEASES, unpack_release

RUNS = [*(("f101152", name) for name in ("fast", "partial", "added", "paper")), ("90a0015", "default")]
PHOTOS = [f"photos/{number}.png" for number in range(3)]
for_each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def expected(monkeypatch, tmp_path, release):
    """Unpacks the release's archive into the working directory, and returns what the release computed."""
    monkeypatch.chdir(tmp_path)
    return unpack_release(release, tmp_path)


def load(name):
    return Reranker.load(name, precision="fp32")


def command(expected, name):
    """The release's own. `--scores` replaced the switches, and a run goes on without them."""
    options = [word for word in expected["options"][name].split() if not word.startswith("--no-")]
    return "train", "--data", "data", "--precision", "fp32", *options


@pytest.mark.parametrize(("release", "name"), [*RUNS, ("90a0015", "fast")])
def test_a_model_scores_the_same_also_when_saved_again(expected, name):
    load(name).save("again")
    for folder in (name, "again"):
        assert_close(load(folder).score(expected["queries"], PHOTOS), torch.tensor(expected["scores"][name]))


@pytest.mark.parametrize("release", ["90a0015"])
def test_model_keeps_fusion_gates_and_calibration(expected):
    model = load("fast")
    assert len(model.fusion) == 5
    assert model.tuned.gates.keys() == model.fusion.keys() - {"first_stage"}
    assert_close(model.probabilities(model.score(expected["queries"], PHOTOS)), torch.tensor(expected["probabilities"]))


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_an_unfinished_run_ends_as_the_release_ended_it(elip, expected, name):
    assert "Continuing from step 2" in elip(*command(expected, name), "--out", f"{name}-unfinished")
    ours, theirs = load(f"{name}-unfinished").scores.state_dict(), load(name).scores.state_dict()
    assert_close(ours, {key: theirs[key] for key in ours}, atol=1e-4, rtol=0)
    assert name == "added" or ours.keys() == theirs.keys()  # a fixed fusion's model held scores that it never used
    ours, theirs = (read_json(Path(run, "run.json"))["validations"] for run in (f"{name}-unfinished", name))
    assert [each["reranked"] for each in ours] == [each["reranked"] for each in theirs]


@pytest.mark.parametrize(("release", "name"), [run for run in RUNS if run[1] != "partial"])
def test_a_finished_run_is_not_trained_again(elip, expected, name):
    assert "already holds this run" in elip(*command(expected, name), "--out", name)
    assert "--overwrite" in elip(*command(expected, name), "--out", name, "--seed", 1, fails=True)


@pytest.mark.parametrize(("release", "name"), [("f101152", "partial"), ("90a0015", "default")])
def test_a_model_can_be_fine_tuned(expected, name):
    train("data", "tuned", init=name, max_steps=1, learning_rate=0, precision="fp32")
    assert_close(load("tuned").scores.state_dict(), load(name).scores.state_dict(), atol=0, rtol=0)


@for_each_release
def test_results_compare_with_new_ones_which_come_from_the_cache(monkeypatch, expected):
    monkeypatch.setenv("ELIP_CACHE", "cache")
    monkeypatch.setattr(Backbone, "encode_images", None)
    evaluate("photos.tsv", "alone", backbone="backbone", precision="fp32")
    new, old = evaluate("photos.tsv", "new", model="fast", precision="fp32"), read_json(Path("results/results.json"))
    assert new.reranked == pytest.approx(old["reranked"])
    assert compare(["results", "new"])[-1][-1] == "+0.00 (+0.00 to +0.00)"


@for_each_release
def test_an_index_gives_the_same_hits_and_needs_no_update(elip, expected):
    hits = Index.open("index", precision="fp32").search(expected["queries"][0], limit=100, top_k=100)
    ours, theirs = ({hit["id"]: hit["score"] for hit in own} for own in (hits, expected["hits"]))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert "0 added, 0 refreshed, 0 dropped" in elip("index", "photos", "--out", "index", "--precision", "fp32")


@for_each_release
def test_a_classifier_and_its_concepts_give_the_same_predictions(elip, expected):
    elip("classify", "photos", "--classifier", "classifier", "--out", "new", "--precision", "fp32")
    ours, theirs = (Path(folder, "predictions.csv").read_text().splitlines() for folder in ("new", "classified"))
    assert [line.split(",")[:2] for line in ours] == [line.split(",")[:2] for line in theirs]
    assert "a red car" in elip("concepts", "rewrite", "counted.json", "a red car")


def as_format_1(text):
    new = {"match_words", "correct_images", "max_prompted_captions", "words", "rarity", "engine"}
    return json.loads(text, object_hook=lambda found: {key: found[key] for key in found if key not in new})


@pytest.mark.parametrize("release", ["f101152"])
def test_format_1_is_upgraded_through_format_2(expected):
    for path in (Path("partial/run.json"), Path("partial/model/config.json")):
        path.write_text(json.dumps(as_format_1(path.read_text()) | {"format_version": 1}))
    assert_close(load("partial").score(expected["queries"], PHOTOS), torch.tensor(expected["scores"]["partial"]))
    (path,) = Path("partial-unfinished/checkpoints").iterdir()
    with safe_open(path, "pt") as file:
        metadata = {"format_version": "1", "progress": json.dumps(as_format_1(file.metadata()["progress"]))}
    save_file(load_file(shutil.copy(path, "copy")), path, metadata)
    run = train("data", "partial-unfinished")
    assert (run.settings.max_prompted_captions, run.settings.learning_rate, run.steps) == (None, 0.01, 4)
    with pytest.raises(ElipError, match="already exists"):
        train("data", "partial")
