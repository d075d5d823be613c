import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elip import ElipError
from elip.data.collection import SPLIT_ORDER, collect
from elip.data.images import content_of, open_in_order
from elip.data.options import SourceOptions
from elip.data.sources import read_rows
from tests.helpers import read_source as read
from tests.helpers import tar
from tests.helpers import write_files as write

DOGS = [("a.jpg", "a dog"), ("a.jpg", "a café"), ("b.jpg", "a cat")]


COCO = {
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 3, "file_name": "b.jpg"}],
    "annotations": [
        {"image_id": 7, "caption": "a dog"},
        {"image_id": 3, "caption": "a cat"},
        {"image_id": 7, "caption": "a café"},
    ],
}
LISTED = [{"image": "x/a.jpg", "caption": ["a dog", "a café"]}, {"image": "x/b.jpg", "caption": "a cat"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.tsv", "filepath\ttitle\na.jpg\ta dog\na.jpg\ta café\nb.jpg\ta cat\n"),
        ("t.CSV", "\ufeffCaption;Image Path;;\r\na dog;a.jpg;;\r\n;;;\r\na café;a.jpg;;\r\n\r\na cat;b.jpg;;"),
        (
            "t.csv",
            'sep=,\nMy photos, 2026\n\nid, file_name, text\n1, a.jpg, "a dog"\n2, a.jpg, a café\n3, b.jpg, a cat',
        ),
        ("t.csv", "image,caption\rx\\a.jpg,a dog\rx\\a.jpg,a café\rimage,caption\r# a note\rx\\b.jpg,a cat\r"),
        ("t.csv", "image_name| comment_number| comment\na.jpg| 0| a dog\na.jpg| 1| a café\nb.jpg| 0| a cat\n"),
        ("t.csv", "image,caption_1,caption_2\na.jpg,a dog,a café\nb.jpg,a cat,\n"),
        ("t.txt", "a.jpg\ta dog\na.jpg\ta café\nb.jpg\ta cat\n"),
        ("t.token", "My captions\na.jpg#0\ta dog\na.jpg#1\ta café\n\nb.jpg#0\ta cat\n"),
        ("t.jsonl", "\n\n".join(map(json.dumps, LISTED))),
        ("t.json", "\n".join(map(json.dumps, LISTED))),
        ("t.json", json.dumps(LISTED, indent=1)),
        ("t.json", json.dumps(COCO)),
    ],
)
def test_every_text_layout_gives_the_same_rows(tmp_path, name, text):
    assert read(write(tmp_path, {name: text})) == DOGS


CAPTIONS = st.lists(st.text("ab é\",;\t\n'", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5)


@given(captions=CAPTIONS, separator=st.sampled_from("\t,;"))
def test_whatever_a_csv_writer_quotes_is_read_back(tmp_path_factory, captions, separator):
    rows = [(f"{number}.jpg", caption) for number, caption in enumerate(captions)]
    csv.writer(buffer := io.StringIO(), delimiter=separator).writerows([("filepath", "title"), *rows])
    assert read(write(tmp_path_factory.getbasetemp(), {"quoted.csv": buffer.getvalue()})) == rows


@pytest.mark.parametrize(
    "captions", [['"open', "plain", 'a 12"'], ['"Stop" says the sign', "plain"], ["plain", '"open']]
)
def test_quotes_in_an_unquoted_tsv_never_swallow_rows(tmp_path, captions):
    rows = [(f"{number}.jpg", caption) for number, caption in enumerate(captions)]
    assert read(write(tmp_path, {"t.tsv": "filepath\ttitle\n" + "".join(f"{a}\t{b}\n" for a, b in rows)})) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "filepath,title\n\n", "has no rows"),
        ("t.csv", "x,y\n1,2\n", "--image-column"),
        ("t.csv", "image,caption,Caption\na.jpg,x,y\n", "two columns"),
        ("t.csv", "image,caption\na.jpg,fine\nb.jpg,a dog, running\n", "line 3 has 3 fields"),
        ("t.csv", 'image,caption\na.jpg,"open\nb.jpg,a 12"\n', "line 2: a quote"),
        ("t.csv", "image,caption\na.jpg,café\n".encode("cp1252"), "--encoding cp1252"),
        ("t.csv", "image,caption,split\na.jpg,x,fold1\n", "line 2: the split is 'fold1'"),
        (
            "t.csv",
            "URL,TEXT\nhttps://example.invalid/a,x\n",
            "img2dataset --url_list .* --url_col URL --caption_col TEXT",
        ),
        ("t.jsonl", '{"image": "a.jpg", "caption": "x"}\n{"image": \n', "line 2 is not valid JSON"),
        ("t.json", json.dumps(COCO | {"annotations": [{"image_id": 7, "bbox": []}]}), "captions_"),
        ("t.json", json.dumps(COCO | {"images": []}), "annotation 1: no image has the id 7"),
        ("t.xlsx", "PK", "Save it as CSV"),
        ("t.parquet", "PAR1", "not a whole Parquet"),
        ("t.tar", tar({"0.jpg": b"x", "1.jpg": b"y"})[:1024], "cut short"),
        ("t.tar", tar({"0.jpg": b"x", "1.jpg": b"y"})[:1100], "cut short"),
        ("t.tar", tar({"0.jpg": b"x" * 900})[:1000], "not a whole tar"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_sources_name_the_file_and_the_remedy(tmp_path, name, content, message):
    with pytest.raises(ElipError, match=f"(?s){name}.*{message}"):
        read(write(tmp_path, {name: content}))


def test_columns_and_encoding_by_option(tmp_path):
    table = write(tmp_path, {"t.txt": "Bild\tWas\ttitle\tTeil\tNr\na.jpg\tcafé\tno\tDev\t7\n".encode("utf-16")})
    options = {"image_column": "bild", "caption_column": "Was", "split_column": "Teil", "item_column": "nr"}
    assert read(table, fields=4, encoding="utf-16", **options) == [("a.jpg", "café", "validation", "7")]


def test_karpathy_and_flickr_splits(tmp_path):
    images = [
        {"filepath": "val2014", "filename": "a.jpg", "split": "restval", "sentences": [{"raw": "a dog", "tokens": []}]}
    ]
    path = write(tmp_path, {"dataset_coco.json": json.dumps({"images": images, "dataset": "coco"})})
    (row,) = read_rows([path], SourceOptions())
    assert (row.image.file, row.caption, row.split) == (str(tmp_path / "val2014/a.jpg"), "a dog", "train")
    files = {
        "F.token.txt": "a.jpg#0\tx\nb.jpg#0\ty\nc.jpg.1#0\tz\n",
        "F_8k.trainImages.txt": "a.jpg\n",
        "val.txt": "b\n",
    }
    assert [split for _, _, split in read(write(tmp_path, files), fields=3)] == ["train", "validation", "unlisted"]


def test_lavis_names_its_split_in_the_file_name(tmp_path):
    path = write(tmp_path, {"coco_karpathy_val.json": json.dumps(LISTED)})
    other = write(tmp_path, {"coco_karpathy_train.json": json.dumps(LISTED[1:])})
    assert [split for _, _, split in read(path, other, fields=3)] == ["validation", "validation", "validation", "train"]
    assert [split for _, _, split in read(path, fields=3)] == ["", "", ""]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": "", "a.txt": "a dog\na café\n", "b.jpg": "", "b.jpg.TXT": "a cat", "._b.jpg": ""},
        {"x/metadata.jsonl": "\n".join(json.dumps({"file_name": a, "text": b}) for a, b in DOGS), "x/a.jpg": ""},
    ],
)
def test_folders_with_sidecars_or_metadata(tmp_path, files):
    write(tmp_path, files)
    assert read(tmp_path) == DOGS


def test_class_folders(tmp_path):
    write(
        tmp_path,
        dict.fromkeys(["Train/red_fox/é.JPG", "Train/red_fox/more/b.png", "test/cat/c.webp", "README.txt"], ""),
    )
    expected = [("b.png", "a red fox", "train"), ("é.JPG", "a red fox", "train"), ("c.webp", "a cat", "test")]
    assert read(tmp_path, fields=3, templates=("a {}",)) == expected
    assert read(tmp_path)[2] == ("c.webp", "a photo of a cat.")
    assert read(tmp_path / "test") == [("c.webp", "")]


@pytest.mark.parametrize("pattern", ["", "{00..01}.tar", "*.tar"])
def test_shards_by_folder_braces_or_glob(tmp_path, pattern):
    first = {"img.v1.jpg": b"one", "img.v2.PNG": b"two", "img.v1.txt": b"a dog", "img.v2.json": b'{"caption": "a cat"}'}
    write(
        tmp_path,
        {"00.tar": tar(first | {"img.v1.pkl": b"never opened"}), "00.parquet": "", "01.tar": tar({"x.jpg": b"three"})},
    )
    rows = list(read_rows([tmp_path / pattern], SourceOptions()))
    assert [row.caption for row in rows] == ["a dog", "a cat", ""]
    assert list(open_in_order(row.image for row in rows)) == [b"one", b"two", b"three"]


@pytest.mark.parametrize("wrap", [lambda content: content, lambda content: {"bytes": content, "path": "old.jpg"}])
def test_parquet_with_embedded_images(tmp_path, wrap):
    contents = [str(number).encode() for number in range(400)]
    table = pa.table(
        {"image": list(map(wrap, contents)), "filename": ["gone.jpg"] * 400, "caption": [["x", "y"]] * 400}
    )
    pq.write_table(table, tmp_path / "test-00000-of-00001.parquet", row_group_size=150)
    collection = collect(read_rows([tmp_path], SourceOptions()))
    assert collection.in_split("test").sum() == 400
    assert list(map(content_of, open_in_order(list(collection.refs())[3::131]))) == contents[3::131]


def test_collecting_merges_spellings_and_items_and_never_leaks_a_split(tmp_path):
    text = "image,caption,split,SKU\na.jpg,A dog,train,1\n./a.jpg,a  dog,test,1\n"
    text += "b.jpg,a back,,1\nc.jpg,a DOG,train,\nd.jpg,a cat,,\n"
    collection = collect(read_rows([write(tmp_path, {"t.csv": text})], SourceOptions()))
    assert collection.captions.to_pylist() == ["A dog", "a back", "a cat"]
    assert collection.relevance.toarray().tolist() == [[1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]]
    assert [SPLIT_ORDER[split] for split in collection.images["split"].to_pylist()] == ["test", "", "train", ""]


def test_a_placeholder_item_is_refused_before_it_ties_every_caption_to_every_image(tmp_path):
    text = "image,caption,sku\n" + "".join(f"{number}.jpg,thing {number},misc\n" for number in range(1001))
    with pytest.raises(ElipError, match="line 2: the item 'misc' has 1,001 photos"):
        collect(read_rows([write(tmp_path, {"t.csv": text})], SourceOptions()))


@pytest.mark.parametrize("images", [None, ".", "val2017"])
def test_coco_finds_its_own_image_folder(tmp_path, images):
    path = write(tmp_path, {"annotations/captions_val2017.json": json.dumps(COCO), "val2017/a.jpg": ""})
    row = next(read_rows([path], SourceOptions(images=images and tmp_path / images)))
    assert row.image.file == str(tmp_path / "val2017/a.jpg")
