"""A snapshot computes what the library's model does, and is never used in another's place."""

import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import filelock
import pytest
import torch

from elip import backbones
from elip.backbones import load_backbone, snapshots
from elip.runtime.devices import DTYPES
from elip.storage import cache, hub
from elip.storage.cache import cache_folder
from tests.helpers import TEXTS, finish, random_pixels, start
from tests.tiny_models import DUAL_ENCODERS, build

ODD_TEXTS = [*TEXTS, "RED &lt; Circle", "naïve 犬", "red " * 99]


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """The names that were loaded through their library, from a cache without any snapshot."""
    load, names = backbones._load_from_library, []
    monkeypatch.setenv("ELIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backbones, "_load_from_library", lambda name, token=None: names.append(name) or load(name))
    return names


def stored():
    return list(cache_folder().glob("backbone-*"))


@pytest.mark.parametrize("family", DUAL_ENCODERS)
def test_a_snapshot_equals_the_backbone(tiny, loads, monkeypatch, family):
    monkeypatch.setattr(cache.Cache, "get", lambda *_: ())  # each computes its own digest
    original, again = load_backbone(tiny(family)), load_backbone(os.path.relpath(tiny(family)))
    assert (len(loads), again.spec, again.digest) == (1, original.spec, original.digest)
    assert torch.equal(again.encode_text(ODD_TEXTS), original.encode_text(ODD_TEXTS))
    assert torch.equal(again.encode_images(random_pixels(3)), original.encode_images(random_pixels(3)))


def test_a_remembered_digest_is_the_one_that_the_weights_give(tiny, loads, monkeypatch):
    def digests():
        return [load_backbone(tiny(family), precision=kind).digest for family in ("clip", "siglip") for kind in DTYPES]

    computed, remembered = digests(), digests()
    monkeypatch.setattr(cache.Cache, "get", lambda *_: ())
    assert computed == remembered == digests()
    assert len(set(computed)) == len(computed)


def test_a_damaged_or_outdated_snapshot_is_replaced(tiny, loads, tmp_path):
    folder = shutil.copytree(tiny("clip"), tmp_path / "backbone")
    spec, (path,) = load_backbone(str(folder)).spec, stored()
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")
    assert load_backbone(str(folder)).spec == spec
    path.with_suffix(".part").write_text("left by a killed process")
    build("siglip", folder)
    assert load_backbone(str(folder)).spec.differences(spec)
    assert (len(loads), len(stored())) == (3, 1)


def test_weights_that_are_saved_during_a_load_are_not_hidden_by_its_snapshot(tiny, loads, monkeypatch, tmp_path):
    def load_and_overwrite(name, token):
        loaded = load(tiny("clip"))
        loaded[0].spec = replace(loaded[0].spec, name=name)
        build("siglip", folder)
        return loaded

    folder, load = shutil.copytree(tiny("clip"), tmp_path / "backbone"), backbones._load_from_library
    (folder / "latest").symlink_to("nowhere")
    with monkeypatch.context() as patch:
        patch.setattr(backbones, "_load_from_library", load_and_overwrite)
        old = load_backbone(str(folder)).spec
    assert stored()
    assert load_backbone(str(folder)).spec.differences(old)


def test_a_hub_names_snapshot_holds_until_a_download_or_a_model_needs_other_weights(elip, tiny, loads, monkeypatch):
    def from_the_hub(name, token=None):
        backbone, *rest = load(tiny(on_the_hub))
        backbone.spec = replace(backbone.spec, name=name)
        return backbone, *rest

    load, on_the_hub = backbones._load_from_library, "clip"
    monkeypatch.setattr(backbones, "_load_from_library", from_the_hub)
    old, on_the_hub = load_backbone("lab/model").spec, "siglip"
    assert load_backbone("lab/model").spec == old
    elip("download", "lab/model")
    new, on_the_hub = load_backbone("lab/model").spec, "clip"
    assert new.differences(old)
    assert load_backbone("lab/model", expected=old).spec == load_backbone("lab/model").spec == old
    assert (len(loads), len(stored())) == (3, 1)


def test_no_snapshot_is_written_beside_another_writer_or_on_a_full_disk(tiny, loads, monkeypatch):
    with filelock.FileLock(cache_folder() / f".{snapshots._family(tiny('clip'))}.lock"):
        load_backbone(tiny("clip"))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        load_backbone(tiny("clip"))
    assert not stored()
    load_backbone(tiny("clip"))
    assert stored()


@pytest.mark.parametrize("first_use", ["a download", "a snapshot", "an entry"])
def test_the_cache_is_private_whatever_makes_it(tiny, loads, monkeypatch, first_use):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    {
        "a download": lambda: hub.cache_first("lab/model", dict),
        "a snapshot": lambda: load_backbone(tiny("clip")),
        "an entry": lambda: cache.Cache("texts").put([(b"key", b"value")]),
    }[first_use]()
    assert cache_folder().stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_after_the_first_load_no_command_imports_a_model_library(tiny, run, scenes, tmp_path):
    load_backbone(backbone := tiny("open_clip"))
    (tmp_path / "colours.txt").write_text("red\nblue")
    commands = [
        ["index", scenes[1], "--backbone", backbone, "--out", tmp_path / "index"],
        ["index", scenes[1], "--model", run, "--out", tmp_path / "index"],
        ["search", tmp_path / "index", "red"],
        ["classify", scenes[1], "--backbone", backbone, "--concepts", tmp_path / "colours.txt"],
        ["prepare", scenes[1], "--backbone", backbone, "--out", tmp_path / "data"],
        ["train", "--data", tmp_path / "data", "--max-steps", 1, "--out", tmp_path / "run"],
        ["eval", scenes[1], "--backbone", backbone, "--out", tmp_path / "results"],
    ]
    program = f"""import sys
from elip.cli import main
for command in {[list(map(str, command)) for command in commands]}:
    assert main(command) == 0
    assert not sys.modules.keys() & {{"open_clip", "transformers", "timm"}}, command
    assert "accelerate" not in sys.modules or command[0] not in ("index", "search"), command"""
    finish(start(sys.executable, "-c", program))
