"""Stopping and going on, in one process."""

import errno
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate import tracking
from torch.testing import assert_close

from elip import ElipError, Reranker
from elip.data.options import SourceOptions
from elip.data.preparation import prepare
from elip.data.prepared import StoredImages
from elip.errors import StoppedError
from elip.model.scores.prompts import Prompts
from elip.model.tower import PromptedTower
from elip.training import checkpoints
from elip.training.trainer import train
from tests.helpers import read_json, scalars, weights
from tests.train_several import during_step, terminate

pytestmark = pytest.mark.slow
CURVES = ("train/loss", "train/gradient_norm", "validation/recall@1")


class Killed(BaseException):
    pass


def kill():
    raise Killed


def interrupt(step, action, *arguments, **options):
    with during_step(step, action), pytest.raises((Killed, StoppedError)):
        train(*arguments, **options)


def steps_kept(run):
    return [int(path.stem[5:]) for path in sorted((run / "checkpoints").glob("step-*"))]


@pytest.fixture(scope="module")
def long(tmp_path_factory, data, recipe):
    """Three epochs, with dropout, a cache that holds some of the images, and a best step that is not the last."""
    changes = {"max_steps": 18, "num_validations": 6, "learning_rate": 0.05, "prompt_dropout": 0.1}
    seeded = (replace(recipe, cache_gb=3e-4, seed=seed, **changes) for seed in range(1, 20))
    return next(each for each in seeded if train(data, tmp_path_factory.mktemp("seed"), each).saved.step < 15)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, data, long):
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(data, folder, long).saved.step < 15
    return folder


def assert_equal_runs(one, other):
    assert_close(weights(one), weights(other), atol=0, rtol=0)
    assert read_json(one / "model/config.json") == read_json(other / "model/config.json")
    assert read_json(one / "run.json")["validations"] == read_json(other / "run.json")["validations"]
    assert [scalars(one)[name] for name in CURVES] == [scalars(other)[name] for name in CURVES]


@pytest.mark.parametrize("stops", [[(5, terminate)], [(9, terminate), (12, kill), (17, kill), (18, terminate)]])
def test_a_stopped_run_goes_on_bit_for_bit(data, long, unbroken, tmp_path, stops):
    for step, action in stops:
        interrupt(step, action, data, tmp_path, long)
        assert steps_kept(tmp_path)[-1] == (step if action is terminate else (step - 1) // 3 * 3)
        assert len(steps_kept(tmp_path)) == 2
        Reranker.load(tmp_path / ".elip-unfinished/model")
    train(data, tmp_path, long)
    assert_equal_runs(tmp_path, unbroken)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in unbroken.iterdir()}
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1


def test_that_holds_where_a_states_last_bits_depend_on_its_batch(monkeypatch, data, long, tmp_path):
    encode = PromptedTower.encode
    monkeypatch.setattr(PromptedTower, "encode", lambda tower, pixels: shifted(encode(tower, pixels), len(pixels)))

    def shifted(states, size):
        return states._replace(rows=states.rows + 1e-3 * torch.arange(size)[:, None, None])

    train(data, tmp_path / "unbroken", long)
    interrupt(8, terminate, data, tmp_path / "resumed", long)
    train(data, tmp_path / "resumed", long)
    assert_equal_runs(tmp_path / "resumed", tmp_path / "unbroken")


def test_checkpoints_come_by_time_and_a_damaged_one_is_passed_over(data, long, unbroken, tmp_path):
    interrupt(9, kill, data, tmp_path, replace(long, checkpoint_minutes=0, keep_checkpoints=3))
    assert steps_kept(tmp_path) == [6, 7, 8]
    newest = tmp_path / "checkpoints/step-000000008.safetensors"
    newest.write_bytes(newest.read_bytes()[:-9])
    with newest.with_name("step-000000007.safetensors").open("r+b") as file:
        file.seek(-4000, os.SEEK_END)
        file.write(b"\x3f" * 4000)
    (tmp_path / "checkpoints/notes.txt").write_text("mine")
    train(shutil.copytree(data, tmp_path / "moved"), tmp_path, long, overwrite=True)
    assert_equal_runs(tmp_path, unbroken)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["notes.txt"]


def test_another_recipe_or_other_data_is_refused_with_the_difference(data, long, scenes, tmp_path):
    interrupt(4, terminate, data, tmp_path / "run", long)
    with pytest.raises(ElipError, match=r"learning_rate: was 0\.05, is 0\.2"):
        train(data, tmp_path / "run", replace(long, learning_rate=0.2))
    (tmp_path / "edited.csv").write_text(scenes[0].read_text().replace(" above ", " over ", 1))
    prepare(tmp_path / "edited.csv", tmp_path / "data", long, SourceOptions(images=scenes[0].parent))
    with pytest.raises(ElipError, match="the data's hash: was"):
        train(tmp_path / "data", tmp_path / "run", long)
    assert steps_kept(tmp_path / "run") == [3, 4]
    assert train(data, tmp_path / "run", replace(long, max_steps=2), overwrite=True).steps == 2


def test_a_resumed_run_takes_the_settings_that_were_not_typed_from_its_checkpoint(elip, data, long, unbroken, tmp_path):
    interrupt(5, terminate, data, tmp_path, long)
    command = "train", "--data", data, "--out", tmp_path, "--cache-gb", long.cache_gb
    assert "learning_rate: was 0.05, is 0.001" in elip(*command, "--learning-rate", 0.001, fails=True)
    assert "'learning_rate': 0.05" in elip(*command)
    assert_equal_runs(tmp_path, unbroken)
    assert "--overwrite" in elip(*command, fails=True)  # once it is finished, fewer options mean another run


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_change_of_defaults_strands_no_run(monkeypatch, data, long, unbroken, tmp_path, overwrite):
    interrupt(5, terminate, data, tmp_path, long)
    monkeypatch.setattr(Prompts, "first_block", classmethod(lambda *_: 0))
    train(data, tmp_path, long, overwrite=overwrite)
    assert_equal_runs(tmp_path, unbroken)
    assert train(data, tmp_path, long).steps == 18


def test_overwrite_without_an_earlier_option_starts_anew(data, long, tmp_path):
    interrupt(5, terminate, data, tmp_path, long)
    assert train(data, tmp_path, replace(long, learning_rate=1e-3), overwrite=True).settings.learning_rate == 1e-3


def test_two_runs_cannot_share_a_folder(data, recipe, tmp_path):
    def second():
        with pytest.raises(ElipError, match="Another elip command"):
            train(data, tmp_path, recipe)
        tried.append(True)

    tried = []
    with during_step(5, second):
        train(data, tmp_path, recipe)
    assert tried


def test_a_finished_run_is_not_trained_again(data, long, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    with during_step(1, kill):
        assert train(data, tmp_path, long).steps == 18


def test_a_full_disk_is_named_and_the_last_checkpoint_stays_whole(monkeypatch, data, long, unbroken, tmp_path):
    def fill(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        during_step(5, lambda: monkeypatch.setattr(checkpoints, "save_file", fill)),
        pytest.raises(ElipError, match=r"step-000000006.*No space left"),
    ):
        train(data, tmp_path, long)
    monkeypatch.undo()
    assert steps_kept(tmp_path) == [3]
    train(data, tmp_path, long)
    assert_equal_runs(tmp_path, unbroken)


def test_another_backbones_features_survive_a_stop(monkeypatch, data, recipe, tiny, tmp_path):
    interrupt(2, terminate, data, tmp_path, recipe, backbone=tiny("siglip"))
    monkeypatch.setattr("elip.data.features.embed_blocks", None)
    train(data, tmp_path, recipe, backbone=tiny("siglip"))
    assert not (tmp_path / "checkpoints").exists()


def test_other_trackers_get_the_curves(monkeypatch, elip, data, tmp_path):
    class Listener(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "listener", False, None

        def __init__(self, project):
            super().__init__()

        def log(self, values, step):
            heard.extend((step, name) for name in values)

    heard = []
    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "listener", Listener)
    command = ["train", "--data", data, "--out", tmp_path, "--max-steps", 2, "--trackers"]
    assert "'wnadb' is unknown or not installed" in elip(*command, "wnadb", fails=True)
    assert "waiting for data" in elip(*command, "listener")
    assert {(1, "train/loss"), (2, "train/waiting_share"), (2, "validation/recall_at_1")} < set(heard)


def test_a_dry_run_forecasts_and_writes_nothing(elip, data, tiny, tmp_path):
    printed = elip("train", "--data", data, "--out", tmp_path / "run", "--dry-run", "--backbone", tiny("blip2"))
    assert all(text in printed for text in ("Expected time for 150 steps", "Disk", "Host memory", "The pace is set by"))
    assert not list(tmp_path.iterdir())


def test_a_slow_disk_shows_as_waiting(monkeypatch, data, recipe, tmp_path):
    read = StoredImages.read
    monkeypatch.setattr(StoredImages, "read", lambda *arguments: time.sleep(0.05) or read(*arguments))
    run = train(data, tmp_path, replace(recipe, max_steps=1))
    assert run.step_seconds >= run.step_seconds * run.waiting_percent / 100 >= 8 * 0.05
