import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset

from elip import ElipError
from elip.backbones import Backbone
from elip.data import feature_store, features, shards, work
from elip.data.learnability import keep_learnable
from elip.data.options import SourceOptions
from elip.data.preparation import prepare
from elip.data.prepared import PreparedData
from tests.helpers import append, picture, read_json, tar, write_photos


@pytest.fixture
def table(tmp_path):
    return write_photos(tmp_path / "photos", 30)


@pytest.fixture
def embedded(monkeypatch):
    """The size of each batch of images that the backbone embeds, in a job too large for the cache."""
    monkeypatch.setattr(feature_store, "MAX_COPIED", 0)
    encode, sizes = Backbone.encode_images, []
    monkeypatch.setattr(
        Backbone, "encode_images", lambda backbone, pixels: sizes.append(len(pixels)) or encode(backbone, pixels)
    )
    return sizes


def names(data, images):
    return {Path(data.sources[image].as_py()).name for image in images}


def test_the_stock_library_reads_whole_groups_from_the_shards(monkeypatch, table, recipe, tmp_path):
    monkeypatch.setattr(shards, "SHARD_BYTES", 60_000)
    manifest = prepare(table, tmp_path, recipe)
    data = PreparedData(tmp_path)
    paths = sorted(map(str, (tmp_path / "shards").glob("train-*.tar")))
    samples = list(webdataset.WebDataset(paths, shardshuffle=False).decode("pil"))
    assert len(paths) > 1
    assert [int(sample["__key__"]) for sample in samples] == np.concatenate(data.passes[0]).tolist()
    for sample in samples:
        number = int(Path(sample["json"]["source"]).stem)
        assert sample["txt"] == f"photo {number}"
        assert sample["png"].tobytes() == picture(number).tobytes()
        assert data.images.read(int(sample["__key__"])) == (table.parent / f"{number}.png").read_bytes()
    assert sum(shard.samples for shard in manifest.shards) == 30
    assert read_json(tmp_path / "manifest.json")["format_version"] == 1


def test_passes_differ_but_cover_the_same_images_and_none_of_validation(data):
    prepared = PreparedData(data)
    training = sorted(set(range(60)) - set(prepared.validation_images))
    assert len(training) == 48
    assert all(sorted(np.concatenate(groups)) == training for groups in prepared.passes)
    assert len({tuple(np.concatenate(groups)) for groups in prepared.passes}) == len(prepared.passes) > 1


def test_the_same_seed_gives_the_same_bytes(data, scenes, recipe, tmp_path):
    assert prepare(scenes[0], tmp_path / "same", recipe) == PreparedData(data).manifest
    assert prepare(scenes[0], tmp_path / "other", replace(recipe, seed=1)).shards != PreparedData(data).manifest.shards


@pytest.mark.parametrize("seed", range(3))
def test_copies_are_never_negatives_and_never_straddle_the_split(table, recipe, tmp_path, seed):
    for number in range(10):
        shutil.copy(table.parent / f"{number}.png", table.parent / f"same{number}.png")
        picture(number).resize((96, 80)).save(table.parent / f"like{number}.jpg", quality=90)
        append(table, f"same{number}.png\tcopy {number}", f"like{number}.jpg\tlook-alike {number}")
    manifest = prepare(table, tmp_path, replace(recipe, seed=seed, validation_share=0.4))
    assert (manifest.counts["identical_copies"], manifest.counts["images_with_relatives"]) == (10, 20)
    data = PreparedData(tmp_path)
    held_out = names(data, data.validation_images)
    for number in range(10):
        assert (f"{number}.png" in held_out) == (f"like{number}.jpg" in held_out)
        captions = data.relevance.captions_of(number)
        assert data.texts(captions) == [f"photo {number}", f"copy {number}"]
        positive, negative = data.relevance.masks(captions, np.array([number, 31 + 2 * number, 20]))
        assert (positive.tolist(), negative.tolist()) == ([[True, False, False]] * 2, [[False, False, True]] * 2)


def test_copies_of_excluded_images_are_left_out(elip, table, tiny, tmp_path):
    (test := tmp_path / "test").mkdir()
    shutil.copy(table.parent / "3.png", test / "same.png")
    picture(4).save(test / "like.jpg", quality=90)
    printed = elip("prepare", table, "--backbone", tiny("open_clip"), "--out", tmp_path, "--exclude", test)
    assert "2 images were left out as copies of a test image" in printed
    data = PreparedData(tmp_path)
    assert names(data, np.flatnonzero(data.images.places[:, 0] >= 0)) == {
        f"{n}.png" for n in range(30) if n not in (3, 4)
    }


def test_the_sources_own_splits_and_items_are_honoured(recipe, tmp_path):
    splits = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    items = {0: "shoe", 8: "shoe", 1: "hat", 11: "hat"}
    table = write_photos(tmp_path, 12, caption=lambda n: f"photo {n}\t{splits[n]}\t{items.get(n, '')}")
    table.write_text(table.read_text().replace("title", "title\tsplit\titem_id"))
    prepare(table, tmp_path / "data", recipe)
    data = PreparedData(tmp_path / "data")
    assert data.validation_images.tolist() == [0, 8, 9]
    assert sorted(np.concatenate(data.passes[0])) == [2, 3, 4, 5, 6, 7]
    assert "photo 10" not in data.captions.to_pylist()


def test_bad_rows_are_counted_and_listed_until_there_are_too_many(elip, table, tiny, tmp_path):
    (table.parent / "1.png").write_bytes((table.parent / "1.png").read_bytes()[:200])
    append(table, "gone.png\tmissing")
    picture(99).save(table.parent / "mute.png")
    append(table, "mute.png\t")
    command = ["prepare", table, "--backbone", tiny("clip"), "--out", tmp_path / "data"]
    assert "3 of 32 images cannot be used" in elip(*command, "--max-bad-share", "0.07", fails=True)
    assert not (tmp_path / "data/manifest.json").exists()
    assert "Skipped 3 images" in elip(*command)
    skipped = [json.loads(line) for line in (tmp_path / "data/skipped.jsonl").read_text().splitlines()]
    assert [(Path(entry["image"]).name, entry["origin"][-7:]) for entry in skipped] == [
        ("1.png", " line 3"),
        ("gone.png", "line 32"),
        ("mute.png", "line 33"),
    ]


def test_features_are_reused_until_an_image_or_a_caption_changes(table, recipe, tmp_path, embedded):
    prepare(table, tmp_path, recipe)
    with pytest.raises(ElipError, match="--overwrite"):
        prepare(table, tmp_path, recipe)
    assert prepare(table, tmp_path, replace(recipe, group_size=4), overwrite=True).counts["groups"] == 6
    assert sum(embedded) == 30
    picture(77).save(table.parent / "0.png")
    prepare(table, tmp_path, recipe, overwrite=True)
    append(table, "0.png\tanother caption")
    prepare(table, tmp_path, recipe, overwrite=True)
    assert sum(embedded) == 90
    assert len(list((tmp_path / "features").iterdir())) == 1
    assert table.exists()


def test_an_interrupted_run_is_not_whole_and_resumes(monkeypatch, table, recipe, tmp_path, embedded):
    monkeypatch.setattr(features, "IMAGES_PER_BLOCK", 8)
    save = work.save_arrays

    def interrupt(*arguments):
        if len(embedded) == 3:
            raise KeyboardInterrupt
        save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(work, "save_arrays", interrupt)
        prepare(table, tmp_path / "data", recipe)
    with pytest.raises(ElipError, match="not prepared data"):
        PreparedData(tmp_path / "data")
    resumed = prepare(table, tmp_path / "data", recipe)
    assert embedded == [8, 8, 8, 8, 6]
    assert resumed == prepare(table, tmp_path / "unbroken", recipe)


def test_a_full_disk_is_found_before_any_embedding(monkeypatch, table, recipe, tmp_path, embedded):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(ElipError, match="Free some space"):
        prepare(table, tmp_path, recipe)
    assert not embedded


def test_limit_and_the_share_of_long_captions(recipe, tmp_path):
    table = write_photos(tmp_path, 20, caption=lambda n: f"photo {n}" + " word" * 30 * (n < 5))
    assert prepare(table, tmp_path / "all", recipe).truncated_captions_percent == 25
    limited = prepare(table, tmp_path / "some", recipe, SourceOptions(limit=10))
    assert limited.counts["train_images"] + limited.counts["validation_images"] == 10


def test_prepared_shards_are_a_source(data, recipe, tmp_path):
    counts = prepare(data / "shards", tmp_path, recipe).counts
    assert counts == PreparedData(data).manifest.counts


def test_data_without_any_negative_is_refused(recipe, tmp_path):
    with pytest.raises(ElipError, match="No caption has a negative"):
        prepare(write_photos(tmp_path, 8, caption=lambda _: "a photo"), tmp_path / "data", recipe)


def test_a_paper_recipe_sets_the_group_size(elip, scenes, tiny, tmp_path):
    elip("prepare", scenes[0], "--config", "elip_s", "--backbone", tiny("siglip"), "--out", tmp_path)
    assert [len(group) for group in PreparedData(tmp_path).passes[0]] == [10] * 5 + [4]


def test_learnability_keeps_what_only_the_reference_solves(data):
    prepared = PreparedData(data)
    groups = prepared.passes[0]
    solved = {prepared.images.read(groups[number][0]): groups[number] for number in (1, 4)}

    def reference(texts, images):
        if images[0] not in solved:
            return torch.zeros(len(texts), len(images))
        members = solved[images[0]]
        return (
            9 * torch.from_numpy(prepared.relevance.masks(prepared.relevance.all_captions(members), members)[0]).float()
        )

    judges = (lambda texts, images: torch.zeros(len(texts), len(images))), reference
    (kept,) = keep_learnable([groups], judges, 1 / 3, prepared.as_collection(), prepared.relevance, prepared.images)
    assert list(map(list, kept)) == [list(groups[1]), list(groups[4])]


def test_learnability_through_the_command(elip, scenes, tiny, run, tmp_path):
    options = ["--group-size", "9", "--keep-share", "0.5", "--learner", run, "--reference", tiny("blip2")]
    assert "in 3 groups" in elip("prepare", scenes[0], "--backbone", tiny("open_clip"), "--out", tmp_path, *options)
    assert "Trained 2 steps" in elip("train", "--data", tmp_path, "--out", tmp_path / "run", "--max-steps", "2")


def test_inspect_escapes_captions_and_finds_a_flipped_byte(elip, recipe, tmp_path):
    prepare(write_photos(tmp_path, 12, caption='<script>alert("{}")</script>'.format), tmp_path / "data", recipe)
    assert "shards match the manifest" in elip("inspect", tmp_path / "data")
    page = (tmp_path / "data/groups.html").read_text()
    assert "<script>" not in page
    assert page.count("<img") == page.count("<p>&lt;script&gt;") == 10
    shard = tmp_path / "data/shards/validation-00000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"alert", b"alarm"))
    assert "validation-00000.tar does not match" in elip("inspect", tmp_path / "data", fails=True)


@pytest.mark.parametrize("is_shard", [False, True])
def test_overwrite_detects_new_content_with_equal_size_and_mtime(recipe, tmp_path, is_shard):
    def write_source(first_seed):
        files = {}
        for index in range(6):
            picture(first_seed + index).save(buffer := io.BytesIO(), "BMP")
            files |= {f"{index}.bmp": buffer.getvalue(), f"{index}.txt": f"photo {index}".encode()}
        for name, content in ({"0.tar": tar(files)} if is_shard else files).items():
            (source / name).write_bytes(content)
            os.utime(source / name, (0, 0))
        return files["0.bmp"]

    (source := tmp_path / "source").mkdir()
    for first_seed in (0, 10):
        expected = write_source(first_seed)
        prepare(source, tmp_path / "data", recipe, overwrite=True)
        assert PreparedData(tmp_path / "data").images.read(0) == expected
