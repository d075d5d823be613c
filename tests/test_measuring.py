"""The programs in benchmarks/ measure what they say, and still run."""

import copy
import json
import pkgutil
from dataclasses import replace
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import benchmarks
from benchmarks import (
    adaptation,
    commands,
    duplicates,
    embedding,
    gpu_check,
    gpu_steps,
    grouping,
    pairs,
    passes,
    recall,
    search,
    speed,
    transfer,
)
from benchmarks.frozen_pass import FrozenPass
from benchmarks.peak import seconds_and_flop
from benchmarks.reference import ReferenceLoop
from elip import Reranker, evaluate
from elip.cli import COMMANDS
from elip.model.tower import PromptedTower
from elip.recipes import load_recipe
from elip.runtime.devices import CPU
from tests.helpers import TEXTS, random_pixels, read_json, write_photos
from tests.pretend_gpu import pretend_gpu


def test_the_benchmarks_baseline_computes_what_elip_c_does(plain):
    library, pixels = plain("open_clip"), random_pixels(5)
    model = Reranker(
        library.backbone, replace(load_recipe("elip_c"), hidden_size=16, mapper_init="torch"), {"prompts": 1}
    )
    reference = ReferenceLoop(library.model, copy.deepcopy(model.scores.prompts.mapper), "cpu", torch.float32)
    expected = reference.rerank(library.texts(TEXTS)[0], library.normalize(pixels), batch_size=2)
    assert_close(model.score(TEXTS[0], [Image.fromarray(image) for image in pixels.numpy()])[0], expected)


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_every_benchmark_imports_and_says_what_it_measures(name):
    assert import_module(f"benchmarks.{name}").__doc__


@pytest.mark.parametrize("family", ["open_clip", "siglip"])
@pytest.mark.parametrize(("attention", "layer"), [("readonly", 1), ("readonly", 2), ("full", 1)])
def test_the_shared_pass_gives_the_towers_own_states(plain, tmp_path, family, attention, layer):
    tower, pixels = PromptedTower(plain(family).backbone, attention == "readonly", layer), random_pixels(3)
    expected, features = tower.encode(pixels), tower.backbone.encode_images(pixels)
    with FrozenPass(tmp_path).shared():
        tower.encode(pixels[1:])
        assert_close(tower.encode(pixels), expected, atol=0.02, rtol=0)
        assert_close(tower.backbone.encode_images(pixels), features, atol=2e-3, rtol=0)
    assert len(list(tmp_path.rglob("*.npy"))) == 3


@pytest.mark.parametrize("attention", ["readonly", "full"])
@pytest.mark.parametrize("training", [False, True])
def test_the_count_of_operations_is_torchs(monkeypatch, plain, recipe, attention, training):
    # The counter's hooks, which only name the modules, do not work with `autograd.grad`.
    monkeypatch.setattr("torch.utils.module_tracker.register_multi_grad_hook", Mock())
    recipe, pixels = replace(recipe, attention=attention, prompt_layer=1), random_pixels(3)
    model = Reranker(plain("open_clip").backbone, recipe)
    job = pairs.evaluation(model, pixels, model.queries(TEXTS))
    if training:
        job = pairs.training_step(model, recipe, pixels, model.queries(TEXTS))(np.ones((3, 3), dtype=bool))
    with FlopCounterMode(display=False) as counter:
        _, flop = seconds_and_flop(job)
    assert flop == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.slow
def test_the_speed_benchmark_covers_every_job(tiny, tmp_path):
    (tmp_path / "paper.yaml").write_text("base: elip_c\nhidden_size: 8")
    speed.main(tiny("open_clip"), (20,), 1, str(tmp_path / "paper.yaml"), tmp_path / "speed.json")
    jobs = read_json(tmp_path / "speed.json")["20 images"]
    assert list(jobs) == ["prepare", "train", "eval", "index", "search", "score", "concepts"]
    assert all(job["ratio"] >= 0 for job in jobs.values())
    assert [name for name, job in jobs.items() if job["percent_of_peak"] is None] == ["concepts"]


@pytest.mark.slow
def test_the_benchmark_of_commands_runs_every_one_whose_time_depends_on_its_input(monkeypatch, elip, tiny, tmp_path):
    monkeypatch.setattr(commands, "run_python", lambda *words: {"printed": elip(*words[2:])})
    jobs = commands.measure(tmp_path, tiny("open_clip"), 20, commands.LARGE_PHOTO_SIZE)["jobs"]
    assert {name for name in COMMANDS if not any(job.startswith(name) for job in jobs)} == {
        "demo",
        "download",
        "import",
    }
    assert "0 added, 0 refreshed" in jobs["index, with no change"]["printed"]


@pytest.mark.slow
def test_the_smaller_benchmarks_run(capsys, tiny, data, run, tmp_path):
    def figures(job, *arguments, **options):
        capsys.readouterr()
        job(*arguments, **options)
        return json.loads((printed := capsys.readouterr().out)[printed.index("{") :])

    table, backbone = write_photos(tmp_path / "photos", 24), tiny("open_clip")
    both = figures(embedding.main, [table], backbone=backbone, rounds=1)
    assert both["elip"]["recall@5"] == pytest.approx(both["open_clip"]["recall@5"], abs=5)
    assert figures(duplicates.main, table, 12, backbone)["joined_to_another"] == 0
    grouped = figures(grouping.scale, 1000)
    assert grouped["hardest_negative"] > grouped["hardest_negative_random"]
    assert figures(search.million, data, 2000, 3)["kept_percent"] > 99
    assert figures(passes.main, backbone, 64)["passes"] > 1
    assert figures(adaptation.main, table, table, str(run), tmp_path / "adapted")["adapted"]["map"] > 0


@pytest.mark.slow
def test_the_gpu_check_runs_on_the_cpu_and_a_failed_step_hides_no_other(monkeypatch, tiny, tmp_path):
    def with_train_broken(check, name, *arguments, **counted):
        return command(check, name, *arguments, *["--loss", "broken"] * (name == "train"), **counted)

    command = gpu_check.Check.command
    monkeypatch.setattr(gpu_check.Check, "command", with_train_broken)
    monkeypatch.setenv("PYTEST_ADDOPTS", "tests/runtime/test_gpu.py")  # collecting every test file takes much longer
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(tmp_path / "check.json", "cpu", tiny("open_clip"), images=20, steps=2, minutes=30)
    steps = read_json(tmp_path / "check.json")["steps"]
    statuses = dict.fromkeys(gpu_check.DEADLINES, "passed") | {"tests": "skipped", "train": "failed"}
    assert {name: step["status"] for name, step in steps.items()} == statuses
    assert "Unknown loss 'broken'" in steps["train"]["output"]
    assert steps["index"]["images_per_second"] > 0 < steps["index"]["peak_host_gb"]
    assert steps["search"]["device"].startswith("the CPU")


def test_the_gpu_check_ends_a_step_that_hangs_and_notices_wrong_scores(monkeypatch, run, scenes, tmp_path):
    check = gpu_check.Check(tmp_path, "cpu", 1, seconds=1)
    check.run("train", "sleep", 600)
    assert "ran out of time" in check.steps["train"]["output"]

    score, photos = Reranker.score, sorted(scenes[1].parent.glob("test/*"))[:8]
    with pretend_gpu():
        assert gpu_steps.scores(run, "cuda", *photos)["status"] == "passed"
        monkeypatch.setattr(Reranker, "score", lambda *job: score(*job).roll(int(job[0].backbone.device != CPU), 1))
        assert gpu_steps.scores(run, "cuda", *photos)["status"] == "failed"


def test_the_recall_benchmark_reports_what_eval_does(monkeypatch, elip, data, scenes, recipe, tmp_path):
    monkeypatch.setattr(recall, "load_recipe", lambda _: replace(recipe, precision="auto"))
    recall.main(
        data, scenes[1], tmp_path, seeds=(0,), changes=("prompt tokens",), with_one_epoch=False, frozen=tmp_path
    )
    elip("eval", scenes[1], "--model", tmp_path / "seed-0", "--out", tmp_path)
    figures, results = read_json(tmp_path / "recall.json"), read_json(tmp_path / "results.json")
    assert figures["seed 0"]["saved"]["top 20"] == pytest.approx(results["reranked"]["recall@1"], abs=0.01)
    assert figures["controls 0"].keys() == {"text MLP", "pair MLP", "pair MLP without hubness"}


@pytest.mark.slow
def test_the_transfer_benchmark_has_every_peer_and_reports_what_eval_does(tiny, scenes, tmp_path):
    options = {"backbone": tiny("open_clip"), "frozen": tmp_path / "frozen", "validations": scenes[1:]}
    transfer.main(scenes[0], (f"scenes={scenes[1]}",), tmp_path, methods=("elip", "nnn"), **options)
    figures = read_json(tmp_path / "transfer.json")
    results = evaluate(scenes[1], tmp_path / "results", model=str(tmp_path / "run"), report=False)
    gain = results.reranked["recall@1"] - results.first_stage["recall@1"]
    assert figures["rows"]["elip"]["sets"]["scenes"]["gain"] == pytest.approx(gain, abs=0.01)
    figures["rows"]["elip"]["train_seconds"] = 0.3
    (tmp_path / "transfer.json").write_text(json.dumps(figures))
    transfer.main(scenes[0], (f"scenes={scenes[1]}",), tmp_path, methods=("fine-tuning", "paper"), **options)
    rows = read_json(tmp_path / "transfer.json")["rows"]
    assert rows["Fine-tuning with WiSE-FT"]["steps"] > 0 < rows["The paper's design"]["steps"]
