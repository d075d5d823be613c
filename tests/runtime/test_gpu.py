"""Whole commands on a GPU, with small random models. `./launch.sh test -m gpu` runs every test that needs one."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec

import faiss
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from elip.data import cells
from elip.errors import StoppedError
from elip.model.pairs import PromptedQueries, score_pairs
from elip.reranker import Reranker
from elip.runtime.devices import CPU, pick_device
from elip.training.trainer import train
from tests.helpers import GPU, finish, launch, random_pixels, read_json, scalars, start, weights
from tests.train_several import during_step, terminate

pytestmark = GPU
SMALL = ["--hidden-size", 32, "--max-steps", 6, "--selection", "last"]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("on_cpu")
    finish(start(sys.executable, "-m", "elip", "train", "--data", data, *SMALL, "--precision", "fp32", "--out", folder))
    return scalars(folder)["train/loss"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("fp16", 0.05), ("bf16", 0.2)])
def test_training_and_evaluation_follow_the_cpu(elip, data, scenes, on_cpu, tmp_path, precision, tolerance):
    assert "Peak memory" in elip("train", "--data", data, "--out", tmp_path, "--precision", precision, "--dry-run")
    elip("train", "--data", data, *SMALL, "--precision", precision, "--out", tmp_path)
    assert torch.cuda.get_device_name() in read_json(tmp_path / "run.json")["device"]
    assert scalars(tmp_path)["train/loss"] == pytest.approx(on_cpu, rel=tolerance)
    assert "re-ranked" in elip(
        "eval", scenes[1], "--model", tmp_path, "--precision", precision, "--out", tmp_path / "r"
    )


@pytest.mark.parametrize("config", ["two_processes", "zero1", "zero2"])
def test_every_engine_follows_the_cpu(data, on_cpu, tmp_path, config):
    options = ["--num_processes", min(2, torch.cuda.device_count())]
    if config == "two_processes" and options[1] < 2:
        pytest.skip("needs two GPUs")
    if config != "two_processes" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    arguments = ["--data", data, *SMALL, "--precision", "fp32", "--out", tmp_path]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    launch("train/elip.py", *arguments, config=config, options=options, CUDA_VISIBLE_DEVICES=visible)
    assert scalars(tmp_path)["train/loss"] == pytest.approx(on_cpu, rel=0.01)


def test_a_stopped_run_goes_on(data, recipe, tmp_path):
    recipe, unbroken = replace(recipe, selection="last"), tmp_path / "unbroken"
    train(data, unbroken, recipe)
    with during_step(4, terminate), pytest.raises(StoppedError):
        train(data, tmp_path, recipe)
    train(data, tmp_path, recipe)
    assert_close(weights(tmp_path), weights(unbroken), atol=1e-4, rtol=0)


def test_faiss_and_torch_share_the_card_with_their_two_cuda_versions(monkeypatch):
    def nearest(device):
        return cells.nearest_cells(vectors.__getitem__, np.arange(4000), 1, np.random.default_rng(0), device)

    if not faiss.get_num_gpus():
        pytest.skip("needs faiss-gpu")
    monkeypatch.setattr(cells, "EXACT_LIMIT", 1000)
    monkeypatch.setattr(cells, "CELL_SIZE", 500)
    vectors = torch.nn.functional.normalize(torch.randn(4000, 32, generator=torch.Generator().manual_seed(0)))
    assert (nearest(pick_device()) == nearest(CPU)).mean() > 0.95
    assert_close((vectors.cuda().T @ vectors.cuda()).cpu(), vectors.T @ vectors, atol=1e-2, rtol=0)


def test_the_chunk_shrinks_on_a_real_shortage(run):
    tower, count = Reranker.load(run, precision="fp32").tower, 100_000
    prompts = torch.randn(1, 64, 48, device="cuda", requires_grad=True)
    queries = PromptedQueries(prompts, torch.ones(1, 20, device="cuda"), torch.empty(1, 0, device="cuda"))
    pairs, states = torch.zeros(count, dtype=torch.long), tower.encode(random_pixels(1))
    torch.cuda.set_per_process_memory_fraction(6e9 / torch.cuda.get_device_properties().total_memory)
    try:
        scores = score_pairs(tower, states, queries, pairs, pairs, chunk_size=count)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert tower.memory.halvings > 0
    assert_close(scores[-1:], score_pairs(tower, states, queries, pairs[:1], pairs[:1]), atol=1e-3, rtol=0)
