"""Files as people have them: each is read rightly, or refused by name."""

import json
import os
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elip import ElipError
from elip.data.options import SourceOptions
from elip.data.parts import read_for_training
from elip.data.sources.cells import captions_in
from tests.helpers import read_source as read
from tests.helpers import tar
from tests.helpers import write_files as write


def images(*names):
    return dict.fromkeys(names, "")


def test_inspect_says_what_is_used_and_what_is_not(elip, tmp_path):
    table = "My shop\nfile_name,text,similarity,split\na.jpg,a dog,0.31,train\n# note\nb.jpg,a cat,0.2,test\n"
    write(tmp_path, {"metadata.csv": table} | images("a.jpg", "b.jpg", "c.jpg", "clip.MOV", "@eaDir/a.jpg"))
    printed = elip("inspect", tmp_path, only_stdout=True)
    for line in (
        "as a table separated by commas",
        "images: 'file_name'",
        "captions: 'text'",
        "rows: 1 train, 1 test",
        "columns not used (1): 'similarity'",
        "lines above the header, not used (1)",
        "comments and repeated headers, not used (1)",
        "ending in .jpg, not used (1): c.jpg",
        "ending in .mov, not used (1): clip.MOV",
        "bins and thumbnails, not used (1)",
        "b.jpg [test]: 'a cat'",
    ):
        assert line in printed


@pytest.mark.parametrize(
    ("column", "yes", "no"), [("clicks", 7, 0), ("Is Relevant", "TRUE", "no"), ("label", 1, 0), ("qrel", 1, "")]
)
def test_a_row_that_is_no_match_is_no_pair(tmp_path, column, yes, no):
    table = write(tmp_path, {"t.csv": f"title,query,image,{column}\nRex,dog,a.jpg,{yes}\nTom,dog,b.jpg,{no}\n"})
    assert read(table) == [("a.jpg", "dog"), ("b.jpg", "")]
    assert read(table, grade_column="", caption_column="query") == [("a.jpg", "dog"), ("b.jpg", "dog")]


def test_a_scale_of_grades_needs_its_threshold(tmp_path):
    table = write(tmp_path, {"t.csv": "query,image,relevance\ndog,a.jpg,1\ndog,b.jpg,3\n"})
    with pytest.raises(ElipError, match=r"line 3.*'relevance'.*--min-grade"):
        read(table)
    assert read(table, min_grade=2) == [("a.jpg", ""), ("b.jpg", "dog")]


@pytest.mark.parametrize("many", ["1,200", "1.200", "1\u00a0200", "1,200,000"])
def test_clicks_may_have_their_thousands_marked(tmp_path, many):
    table = write(tmp_path, {"t.csv": f"query;image;clicks\ndog;a.jpg;{many}\ndog;b.jpg;4\n"})
    assert read(table, min_grade=5) == [("a.jpg", "dog"), ("b.jpg", "")]


def test_a_class_beside_a_caption_is_no_grade(tmp_path):
    assert read(write(tmp_path, {"t.csv": "image,caption,label\na.jpg,a dog,0\n"})) == [("a.jpg", "a dog")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (images("00000/a.jpg", "00001/b.jpg"), "differ only in a number"),
        (images("2023-01/a.jpg", "2024-02/b.jpg"), "differ only in a number"),
        ({"notes.csv": "photo,words\na.jpg,a dog"} | images("rome/a.jpg", "oslo/b.jpg"), "notes.csv"),
        ({"rome/a.xml": "<x/>"} | images("rome/a.jpg", "oslo/b.jpg"), "a.xml"),
    ],
)
def test_folders_are_classes_only_when_nothing_looks_like_captions_or_shards(tmp_path, files, cause):
    write(tmp_path, files)
    with pytest.raises(ElipError, match=f"{cause}.*--class-folders"):
        read(tmp_path)
    assert len({caption for _, caption in read(tmp_path, class_folders=True)}) == 2


def test_things_that_share_an_id_or_a_name_are_not_merged(tmp_path):
    listed = [{"id": 1, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}]
    coco = json.dumps({"images": listed, "annotations": [{"image_id": 1, "caption": "a dog"}]})
    with pytest.raises(ElipError, match=r"a\.jpg and b\.jpg share the id 1"):
        read(write(tmp_path, {"coco.json": coco}))
    write(tmp_path, {"w/README.txt": "n02012849 crane\nn03126707 crane\n"} | images("w/n02012849/a.jpg"))
    write(tmp_path, images("w/n03126707/b.jpg"))
    with pytest.raises(ElipError, match="both called 'crane'"):
        read(tmp_path / "w")


@pytest.mark.parametrize(
    ("members", "captions"),
    [
        ({"0.jpg": b"x", "0.txt": b"a dog\r\na pup\n"}, ["a dog", "a pup"]),
        ({"0.jpg": b"x", "0.txt": b"a\ndog", "0.json": b'{"caption": "a\\ndog"}'}, ["a\ndog"]),
        ({"0.input.png": b"x", "0.output.txt": b"a dog"}, ["a dog"]),
        ({"0.JPEG": b"x", "0.caption": b"a dog"}, ["a dog"]),
        ({"0.webp": b"x", "0.json": b'{"text": "a dog"}'}, ["a dog"]),
    ],
)
def test_the_members_of_a_shard(tmp_path, members, captions):
    assert [caption for _, caption in read(write(tmp_path, {"s.tar": tar(members)}))] == captions


def test_hugging_face_s_class_labels_get_their_names(tmp_path):
    features = {"info": {"features": {"breed": {"_type": "ClassLabel", "names": ["pug", "great_dane"]}}}}
    table = pa.table({"image": [{"bytes": b"x", "path": "a"}] * 3, "breed": [1, 0, -1]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "t.parquet")
    captions = [caption for _, caption in read(tmp_path / "t.parquet")]
    assert captions == ["a photo of a great dane.", "a photo of a pug.", ""]


@given(st.lists(st.text("ab é\"',[]\\", min_size=5), min_size=1, max_size=4))
def test_a_list_in_a_cell_is_its_captions(texts):
    texts = [f"a {text}" for text in texts]
    for cell in (json.dumps(texts), repr(texts), f"[{' '.join(map(repr, texts))}]"):
        assert captions_in(cell, "") == texts
    assert captions_in("[New] a dog", "") == ["[New] a dog"]


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_however_they_are_stored(tmp_path, on_disk, in_table):
    write(tmp_path, {unicodedata.normalize(on_disk, "été/café.jpg"): "pixels"})
    table = write(tmp_path, {"t.csv": unicodedata.normalize(in_table, "image,caption\nété/café.jpg,a café\n")})
    collection = read_for_training(table, (), SourceOptions(), 0)
    assert os.path.getsize(collection.images["file"][0].as_py()) == 6  # noqa: PTH202 (the name is in bytes)
    assert collection.captions.to_pylist() == ["a caf\u00e9"]


def test_one_bad_sidecar_or_folder_is_skipped_and_named(elip, monkeypatch, tmp_path):
    write(tmp_path, {"a.txt": "a dog", "b.txt": b"caf\xe9"} | images("a.jpg", "b.jpg", "locked/c.jpg"))
    scandir = os.scandir

    def guarded(path):
        if os.fspath(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", os.fspath(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert read(tmp_path) == [("a.jpg", "a dog"), ("b.jpg", "")]
    printed = elip("inspect", tmp_path)
    assert f"sidecars that cannot be read, not used (1): {tmp_path / 'b.txt'}" in printed
    assert f"folders that cannot be read, not used (1): {tmp_path / 'locked'}" in printed


@pytest.mark.parametrize("bin_", ["@eaDir", "#recycle", "$RECYCLE.BIN", ".Trash-1000", "__MACOSX"])
def test_a_file_server_s_bins_are_not_photos(tmp_path, bin_):
    write(tmp_path, images("cat/a.jpg", "dog/b.jpg", f"{bin_}/c.jpg", f"dog/{bin_}/b.jpg/thumb.jpg"))
    assert read(tmp_path) == [("a.jpg", "a photo of a cat."), ("b.jpg", "a photo of a dog.")]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train2017", "test2017"),
        ("images/train", "images/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training Set", "Testing Set"),
        ("all", "holdout"),
    ],
)
@pytest.mark.parametrize("by_table", [False, True])
def test_a_test_folder_is_never_trained_on(tmp_path, train, test, by_table):
    names = [f"{train}/a", f"{train}/b", f"{test}/c"]
    write(tmp_path, {f"photos/{name}.{suffix}": name for name in names for suffix in ("jpg", "txt")})
    table = write(tmp_path, {"t.csv": "image,caption\n" + "".join(f"photos/{n}.jpg,{n}\n" for n in names)})
    collection = read_for_training(table if by_table else tmp_path / "photos", (), SourceOptions(), 0)
    assert collection.in_split("test").tolist() == [collection.name(n).endswith("c.jpg") for n in range(3)]


def test_a_test_file_beside_an_unnamed_one_is_the_test_split(tmp_path):
    write(tmp_path, {"data.csv": "image,caption\na.jpg,a dog", "test.csv": "image,caption\nb.jpg,a cat"})
    assert read(tmp_path / "*.csv", fields=3) == [("a.jpg", "a dog", ""), ("b.jpg", "a cat", "test")]


def test_classes_that_sound_like_splits_stay_classes(tmp_path):
    write(tmp_path, images("bus/a.jpg", "test_tube/b.jpg", "train/c.jpg"))
    expected = [(f"a photo of a {name}.", "") for name in ("bus", "test tube", "train")]
    assert [row[1:] for row in read(tmp_path, fields=3)] == expected


@pytest.mark.parametrize("missing", ["N/A", "nan", "NULL", "-", "unknown"])
def test_a_missing_item_id_ties_nothing_together(tmp_path, missing):
    table = write(tmp_path, {"t.csv": f"image,caption,sku\na.jpg,a dog,{missing}\nb.jpg,a cat,{missing}\n"})
    assert read_for_training(table, (), SourceOptions(), 0).relevance.nnz == 2


HUGE = "dog " * 2_500_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", lambda: f"image,caption\na.jpg,{HUGE}\n", "line 2: a caption may have 131,072"),
        ("t.tsv", lambda: f"image\tcaption\na.jpg\t{HUGE}\n", "line 2: a caption may have 131,072"),
        ("t.jsonl", lambda: json.dumps({"image": "a.jpg", "caption": HUGE}), "line 1: a caption may have"),
        ("t.json", lambda: json.dumps([{"image": "a.jpg", "caption": [HUGE]}]), "record 1: a caption may have"),
        ("t.jsonl", lambda: HUGE * 2, "line 1 has over 16,"),
        ("t.tar", lambda: tar({"0.jpg": b"x", "0.txt": HUGE.encode()}), r"0\.txt has 10,000,000 bytes"),
        ("t.csv", lambda: "image,caption\n" + "".join(f"a.jpg,dog {n}\n" for n in range(10_001)), "10,001 captions"),
    ],
)
def test_input_past_a_limit_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(ElipError, match=f"{name}.*{message}"):
        read_for_training(write(tmp_path, {name: content()}), (), SourceOptions(), 0)


def test_a_json_file_past_the_limit_is_refused_unread(tmp_path):
    os.truncate(write(tmp_path, {"t.json": "["}), 3 * 10**9)
    with pytest.raises(ElipError, match=r"t\.json has 3\.0 GB.*JSON Lines"):
        read(tmp_path / "t.json")
