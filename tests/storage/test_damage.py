"""What users stored is never lost, and never used once it is damaged."""

import os
import shutil

import pytest

from elip import ElipError, Index, Reranker
from elip.data.prepared import PreparedData
from elip.search.files import list_images
from tests.helpers import TEXTS, picture, read_json, write_photos


def flip(path):
    """One bit in the middle, which leaves the file well-formed."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def blank(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.fixture
def index(elip, run, tmp_path):
    """Updates an index, and returns the names of the images in it."""
    for folder, first in (("home", 0), ("home/trip", 4), ("share", 8)):
        (tmp_path / folder).mkdir()
        for number in range(first, first + 4):
            picture(number).save(tmp_path / folder / f"{number}.png")

    def update(*arguments, fails=False):
        elip("index", *arguments, "--model", run, "--out", tmp_path / "index", fails=fails)
        with Index.open(tmp_path / "index").catalog.transaction() as view:
            return sorted(int(name.rpartition("/")[2].removesuffix(".png")) for name in view.entries())

    update(tmp_path / "home", tmp_path / "share")
    return update


def test_an_update_drops_only_what_is_gone_from_a_source_that_was_read(index, tmp_path):
    home, everything = tmp_path / "home", list(range(12))
    assert index(home, "--limit", 2) == everything
    shutil.rmtree(tmp_path / "share")
    assert index(home) == everything
    for path in (home / "trip").iterdir():  # an unmounted share leaves an empty folder
        path.unlink()
    assert index(home) == everything
    (home / "trip").rmdir()
    (home / "0.png").unlink()
    assert index(home) == [1, 2, 3, 8, 9, 10, 11]
    assert index("--drop", tmp_path / "shar", fails=True) == [1, 2, 3, 8, 9, 10, 11]
    assert index("--drop", tmp_path / "share") == [1, 2, 3]


@pytest.mark.parametrize("damage", [flip, halve, blank])
@pytest.mark.parametrize("file", ["vectors", "states-*"])
@pytest.mark.slow
def test_a_damaged_index_is_refused_until_an_update_mends_it(index, tmp_path, file, damage):
    def scores():
        return {hit["id"]: hit["score"] for hit in Index.open(tmp_path / "index").search(TEXTS[0], limit=12)}

    whole = scores()
    damage(next((tmp_path / "index/store").glob(file)))
    with pytest.raises(ElipError, match="`elip index` again to mend"):
        scores()
    index(tmp_path / "home", tmp_path / "share")
    assert scores() == pytest.approx(whole, abs=0.01)


@pytest.mark.parametrize("file", ["tables/pairs.parquet", "features/*/images.npy", "features/*/texts.npy"])
def test_damaged_data_is_refused(data, tmp_path, file):
    flip(path := next(shutil.copytree(data, tmp_path / "data").glob(file)))
    with pytest.raises(ElipError, match=f"{path.name} is damaged"):
        PreparedData(tmp_path / "data").features  # noqa: B018


def test_damaged_weights_are_refused(run, tmp_path):
    flip(shutil.copytree(run / "model", tmp_path / "model") / "mapper.safetensors")
    with pytest.raises(ElipError, match=r"mapper\.safetensors is damaged"):
        Reranker.load(tmp_path / "model")


@pytest.mark.parametrize("has_record", [True, False])
def test_overwriting_keeps_the_files_that_elip_did_not_write(elip, tiny, tmp_path, has_record):
    data, run = tmp_path / "data", tmp_path / "run"
    commands = (
        ("prepare", write_photos(tmp_path / "photos", 12), "--backbone", tiny("open_clip"), "--out", data),
        ("train", "--data", data, "--out", run, "--max-steps", 1, "--hidden-size", 16),
    )
    for command in commands:
        elip(*command)
    mine = [data / "shards/mine.tar", data / "tables/notes/a.csv", run / "model/LICENSE"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for record in [] if has_record else list(tmp_path.rglob(".*.written")):
        record.unlink()
    for command in commands:
        elip(*command, "--overwrite", "--seed", 1)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert read_json(run / "run.json")["settings"]["seed"] == 1
    assert not list(tmp_path.rglob(".elip-unfinished"))


def test_an_output_inside_its_source_is_read_only_when_named(elip, tiny, tmp_path):
    source = write_photos(tmp_path / "photos", 12, "metadata.tsv").parent
    elip("prepare", source, "--backbone", tiny("open_clip"), "--out", source / "data")
    shutil.copy(next((source / "data/shards").glob("validation-*")), source / "mine.tar")
    for path in (source / "metadata.tsv", *source.glob("*.png")):
        path.unlink()
    for folder in (source, source / "**/*.tar"):
        assert "rows: 2 in no split\n" in elip("inspect", folder)
    assert "rows: 10 train, 2 validation\n" in elip("inspect", source / "data/shards")


def test_a_picture_that_elip_drew_is_not_taken_for_a_photo(elip, run, tmp_path):
    picture(0).save(photo := tmp_path / "a.png")
    elip("explain", TEXTS[0], photo, "--model", run, "--out", drawn := tmp_path / "b.png")
    assert list(list_images(tmp_path, None).entries) == [str(photo)]
    assert list(list_images(drawn, None).entries) == [str(drawn)]
    picture(1).save(drawn)
    assert list(list_images(tmp_path, None).entries) == [str(photo), str(drawn)]
