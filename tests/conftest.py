import logging
import os
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

from elip.backbones.encoders import Stem
from elip.cli import main
from elip.cli.scenes import write_splits
from elip.data.preparation import prepare
from elip.recipes import load_recipe
from elip.training.trainer import train
from tests import tiny_models
from tests.helpers import weigh_every_score
from tests.plain import Plain

SMALL_SNAPSHOT = 20_000_000

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Keeps the fixtures out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ELIP_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def hidden_gpu():
    """Tests compare with runs on the CPU, so on every machine that is the default. Gives what was hidden."""
    real = torch.cuda.is_available, torch.cuda.device_count, os.environ.get("CUDA_VISIBLE_DEVICES")
    torch.cuda.is_available()  # CUDA reads the variable once, and must do so before it changes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield real


@pytest.fixture(autouse=True)
def gpu_if_marked(request, monkeypatch, hidden_gpu):
    if request.node.get_closest_marker("gpu"):
        is_available, device_count, visible = hidden_gpu
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", device_count)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path_factory, shared_cache):
    """It holds no features. The small backbones' snapshots are passed on, which spares a new process five seconds."""

    def snapshots_in(folder):
        return list(folder.glob("backbone-*.pt"))

    def link_snapshots(source, target):
        for path in snapshots_in(source):
            if path.stat().st_size < SMALL_SNAPSHOT and not (target / path.name).exists():
                (target / path.name).hardlink_to(path)

    link_snapshots(shared_cache, folder := tmp_path_factory.mktemp("cache"))
    monkeypatch.setenv("ELIP_CACHE", str(folder))
    yield
    link_snapshots(folder, shared_cache)
    for path in snapshots_in(folder):  # a real backbone's takes a gigabyte
        path.unlink()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Family -> the folder of a small random backbone."""
    return cache(lambda family: tiny_models.build(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def plain(tiny):
    return cache(lambda family: Plain(tiny(family)))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A table of 60 training scenes, and one of 16 test scenes."""
    return write_splits(tmp_path_factory.mktemp("scenes"), 60, 16)


@pytest.fixture(scope="session")
def recipe(tiny):
    small = {"group_size": 8, "validation_share": 0.2, "hidden_size": 32, "max_steps": 6, "num_validations": 2}
    return replace(load_recipe("fast"), backbone=tiny("open_clip"), precision="fp32", **small)


@pytest.fixture(scope="session")
def data(tmp_path_factory, scenes, recipe):
    folder = tmp_path_factory.mktemp("data")
    prepare(scenes[0], folder, recipe)
    return folder


@pytest.fixture(scope="session")
def run(tmp_path_factory, data, recipe):
    """The default recipe, with every part of its score in use."""
    folder = tmp_path_factory.mktemp("run")
    train(data, folder, recipe)
    weigh_every_score(folder)
    return folder


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch of images that the backbone got."""
    forward, sizes = Stem.forward, []
    monkeypatch.setattr(Stem, "forward", lambda stem, pixels: sizes.append(len(pixels)) or forward(stem, pixels))
    return sizes


@pytest.fixture
def elip(capsys):
    """Runs a command, checks its exit status, and returns all that it printed."""

    def call(*arguments, fails=False, only_stdout=False):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            status = exit_.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, out + err
        return out if only_stdout else out + err

    yield call
    logging.getLogger("elip").setLevel(logging.WARNING)
