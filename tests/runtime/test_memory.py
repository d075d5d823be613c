"""Running out of memory, and half precision's range."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from elip import ElipError
from elip.backbones import load_backbone
from elip.backbones.layers import Block
from elip.model.pairs import FP16_GRADIENT_SCALES, PromptedQueries, score_pairs
from elip.model.tower import PromptedTower
from elip.training.engines import Engine
from elip.training.trainer import train
from tests.helpers import random_pixels, weights


@pytest.fixture
def small_device(monkeypatch):
    """Raises as a GPU would, once the rows held for a backward pass, or in one block, pass a limit."""
    finish, call, held = Block.finish, PromptedTower.__call__, [0]

    def limit(rows):
        def limited_finish(block, x, attended):
            if x.shape[-1] == 48 and x.shape[:2].numel() > 3 * rows:  # the image tower
                raise torch.OutOfMemoryError
            held[0] += x.shape[:2].numel() * (x.requires_grad and not recomputed[0])
            if held[0] > rows:
                held[0] = 0
                raise torch.OutOfMemoryError
            return finish(block, x, attended)

        def fresh_call(tower, *arguments):
            held[0], recomputed[0] = 0, tower.memory.recompute
            return call(tower, *arguments)

        recomputed = [False]
        monkeypatch.setattr(Block, "finish", limited_finish)
        monkeypatch.setattr(PromptedTower, "__call__", fresh_call)

    return limit


@pytest.mark.parametrize(("rows", "remedy"), [(300, "half as many"), (30, "activation checkpointing")])
@pytest.mark.slow
def test_running_out_of_memory_does_not_change_the_result(elip, small_device, data, tmp_path, rows, remedy):
    command = [
        "train",
        "--data",
        data,
        "--config",
        "elip_c",
        "--hidden-size",
        16,
        "--precision",
        "fp32",
        "--max-steps",
        2,
    ]
    elip(*command, "--out", tmp_path / "roomy")
    small_device(rows)
    assert remedy in elip(*command, "--out", tmp_path / "small")
    assert_close(weights(tmp_path / "small"), weights(tmp_path / "roomy"), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_device_too_small_for_one_image_is_named(small_device, data, recipe, tmp_path):
    small_device(1)
    with pytest.raises(ElipError, match="on a single image"):
        train(data, tmp_path, replace(recipe, scores=("first_stage", "prompts")))


def jacobian(tower, scale=1.0):
    """And the bytes kept for the backward pass."""
    prompts = torch.randn(1, 2, 48, generator=torch.Generator().manual_seed(0), requires_grad=True)
    queries = PromptedQueries(prompts, scale * torch.ones(1, 20), torch.empty(1, 0))
    states, pair, kept = tower.encode(random_pixels(1)), torch.zeros(1, dtype=torch.long), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        score = score_pairs(tower, states, queries, pair, pair)
    return torch.autograd.grad(score.sum(), prompts)[0], sum(kept)


@pytest.mark.parametrize("attention", ["full", "readonly"])
def test_activation_checkpointing_keeps_less_and_gives_the_same_gradient(plain, attention):
    tower = PromptedTower(plain("open_clip").backbone, attention == "readonly", 0)
    expected, everything = jacobian(tower)
    tower.memory.recompute = True
    found, kept = jacobian(tower)
    assert_close(found, expected)
    assert kept < everything / 5


@pytest.mark.parametrize("scale", [1e-7, 65_504 / FP16_GRADIENT_SCALES[0] * 100])
def test_fp16_gradients_neither_vanish_nor_overflow(plain, tiny, scale):
    expected, _ = jacobian(PromptedTower(plain("open_clip").backbone, False, 0), scale)
    found, _ = jacobian(PromptedTower(load_backbone(tiny("open_clip"), "cpu", "fp16"), False, 0), scale)
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_what_is_held_for_the_backward_pass_hardly_grows_with_the_group(plain):
    class Held:
        now = most = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Held.now += tensor.nbytes
            Held.most = max(Held.most, Held.now)

        def __del__(self):
            Held.now -= self.tensor.nbytes

    tower, peaks = PromptedTower(plain("open_clip").backbone, False, 0), []
    for size in (10, 40):
        prompts = torch.randn(size, 1, 48, requires_grad=True)
        queries = PromptedQueries(prompts, torch.ones(size, 20), torch.empty(size, 0))
        pairs = torch.cartesian_prod(torch.arange(size), torch.arange(size))
        with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
            score_pairs(tower, tower.encode(random_pixels(size)), queries, *pairs.T, chunk_size=40)
        peaks.append(Held.most)
    assert 0 < peaks[1] < 1.2 * peaks[0]


def test_a_mapper_that_does_not_fit_gets_a_short_error(monkeypatch, elip, data, tmp_path):
    monkeypatch.setattr(Engine, "step", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    assert "ZeRO shares" in elip("train", "--data", data, "--out", tmp_path, fails=True)
