"""A backbone whose values are too large for fp16: nothing that is not finite is stored, cached, indexed or ranked."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from elip import ElipError, Index, Reranker
from elip.backbones import load_backbone
from elip.data.feature_store import embed_texts
from elip.storage.cache import Cache, cache_folder
from tests.helpers import TEXTS, picture

BEYOND_FP16 = 1e6


def enlarged(folder, copy, key):
    file = shutil.copytree(folder, copy) / "model.safetensors"
    weights = load_file(file)
    weights[key] *= BEYOND_FP16
    save_file(weights, file, {"format": "pt"})
    return str(copy)


@pytest.fixture(scope="module", params=["vision", "text"])
def overflowing(request, tmp_path_factory, tiny, recipe):
    """A backbone with one tower that overflows, and an untrained model on it."""
    folder = tmp_path_factory.mktemp("overflowing")
    backbone = enlarged(tiny("clip"), folder / "backbone", f"{request.param}_model.encoder.layers.0.mlp.fc2.weight")
    Reranker(load_backbone(backbone, "cpu", "fp32"), recipe).save(folder / "model")
    return request.param, backbone, folder / "model"


def stored_features(folder):
    for path in folder.rglob("*.npz"):
        with np.load(path) as block:
            yield from (block[name] for name in ("images", "texts") if name in block)
    yield from map(np.load, folder.rglob("*.npy"))
    for path in cache_folder().glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as cache:
            yield from (np.frombuffer(value, np.float32) for (value,) in cache.execute("SELECT value FROM entries"))


@pytest.mark.parametrize("name", ["prepare", "train", "eval", "classify", "explain"])
@pytest.mark.slow
def test_a_command_stops_with_the_remedy_which_works(elip, overflowing, scenes, data, tmp_path, name):
    _, backbone, model = overflowing
    arguments = {
        "train": ["--data", data, "--backbone", backbone, "--max-steps", 1],
        "explain": ["red", scenes[1].parent / "test/00000.png", "--model", model],
    }.get(name, [scenes[1], "--backbone", backbone])
    command = [name, *arguments, "--out", tmp_path / ("out.png" if name == "explain" else "out")]
    printed = elip(*command, "--precision", "fp16", fails=True)
    assert "not finite in float16" in printed
    assert "--precision fp32" in printed
    assert all(np.isfinite(features).all() for features in stored_features(tmp_path))
    assert not [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.png")]
    elip(*command, "--precision", "fp32")


def test_an_index_and_a_model_refuse_them(overflowing, tmp_path):
    tower, _, folder = overflowing
    model = Reranker.load(folder, precision="fp16")
    index = Index.build([], tmp_path, model)
    with pytest.raises(ElipError, match="not finite"):
        index.add([1], [picture(0)])
        index.search("red")
    assert len(index) == (tower == "text")
    with pytest.raises(ElipError, match="not finite"):
        model.rank("red", [picture(0)])
    with pytest.raises(ElipError, match="not finite"):
        model.encode_text("red") if tower == "text" else model.encode_images(picture(0))


def test_such_features_already_on_the_disk_are_not_used(elip, plain, data, tmp_path):
    backbone = plain("clip").backbone
    key, nothing = backbone.tokenize(TEXTS[:1]).numpy().tobytes(), np.full(backbone.embedding_size, np.nan, np.float32)
    Cache("texts", backbone.digest).put([(key, nothing.tobytes())])
    assert_close(embed_texts(backbone, TEXTS), backbone.encode_text(TEXTS))

    (file,) = shutil.copytree(data, tmp_path / "data").glob("features/*/images.npy")
    np.load(file, mmap_mode="r+")[::2] = np.nan
    (file.parent / ".problems.npz.written").unlink()  # as in data that was stored without checksums
    printed = elip("train", "--data", tmp_path / "data", "--max-steps", 1, "--out", tmp_path / "run", fails=True)
    assert f"{file} holds features that are not finite" in printed


def test_blip2s_q_former_keeps_its_fp32_weights_under_fp16(tiny, recipe, tmp_path):
    def scores(precision):
        torch.manual_seed(0)
        model = Reranker(load_backbone(name, "cpu", precision), recipe)
        return model.backbone, model.score(TEXTS, [picture(0), picture(1)])

    name = enlarged(tiny("blip2"), tmp_path / "blip2", "qformer.encoder.layer.0.output_query.dense.weight")
    (exact, expected), (narrow, found) = scores("fp32"), scores("fp16")
    assert_close(found, expected, atol=0.02, rtol=0)
    assert_close(narrow.text.state_dict(), exact.text.state_dict(), atol=0, rtol=0)
    assert {parameter.dtype for block in narrow.blocks for parameter in block.parameters()} == {torch.float16}
