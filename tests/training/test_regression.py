"""Seeded training gives the losses, weights and scores in regression.json.

After a change that is meant to alter them, write the file anew:
ELIP_RECORD=1 ./launch.sh test -n 0 -k regression
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from elip import Reranker
from elip.data.preparation import prepare
from elip.recipes import load_recipe
from elip.training.trainer import train
from tests import tiny_models
from tests.helpers import picture, read_json, scalars, weigh_every_score, weights, write_photos

EXPECTED = Path(__file__).with_name("regression.json")
RUNS = [
    ("fast", "clip"),
    ("fast", "siglip"),
    ("fast", "blip2"),
    ("elip_c", "clip"),
    ("elip_s", "open_clip_siglip"),
    ("elip_s2", "siglip"),
    ("elip_b", "blip2"),
]


def caption(number):
    return " ".join(np.random.default_rng(number).choice(tiny_models.WORDS, 3 + number % 4))


def compute_checksum(name, tensor):
    """Returns the product with a fixed sinusoid, which unlike a norm depends on the order and signs of the values."""
    # Rounding may rotate the axes of a whitening matrix, but does not change the distances that it gives.
    if name.endswith("whitening"):
        tensor = tensor @ tensor.T / 1e3
    return round((tensor.flatten() @ torch.arange(1.0, tensor.numel() + 1).sin()).item(), 6)


def figures(name, family, folder):
    small = {"group_size": 8, "grouping": "file", "validation_share": 0.5, "hidden_size": 16, "max_steps": 5}
    backbone = tiny_models.build(family, folder / "backbone", portable=True)
    recipe = replace(load_recipe(name), backbone=backbone, precision="fp32", num_validations=1, **small)
    prepare(write_photos(folder / "photos", 64, caption=caption), folder / "data", recipe)
    train(folder / "data", run := folder / "run", recipe)
    fusion = read_json(run / "model/config.json")["fusion"]
    checksums = {key: compute_checksum(key, tensor) for key, tensor in sorted(weights(run).items())}
    if name == "fast":
        weigh_every_score(run)
    model = Reranker.load(run, precision="fp32")
    scores = model.score([caption(100), caption(101)], map(picture, range(100, 103))).flatten().tolist()
    return {
        "fusion": fusion,
        "losses": [round(loss, 6) for loss in scalars(run)["train/loss"]],
        "weights": checksums,
        "scores": [round(score, 6) for score in scores],
    }


@pytest.mark.parametrize(("name", "family"), RUNS)
def test_seeded_training_gives_the_recorded_figures(name, family, tmp_path):
    found, key = figures(name, family, tmp_path), f"{name} on {family}"
    if os.environ.get("ELIP_RECORD"):
        rows = (f" {json.dumps(run)}: {json.dumps(own)}" for run, own in (read_json(EXPECTED) | {key: found}).items())
        EXPECTED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        pytest.skip("recorded")
    # Processors round differently, and the fusion's weights are stored to three digits.
    tolerances = {"fusion": 2e-3, "losses": 2e-4, "weights": 5e-4, "scores": 1e-4}
    for kind, expected in read_json(EXPECTED)[key].items():
        assert found[kind] == pytest.approx(expected, abs=tolerances[kind], rel=1e-4), kind
