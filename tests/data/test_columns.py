"""Columns are matched by whole name, once for a file, and their cells keep their meaning."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elip import ElipError
from elip.data.images import open_in_order
from elip.data.options import ForIndex, SourceOptions
from elip.data.sources import read_rows, samples
from elip.data.sources.captions import read_captions
from elip.data.sources.cells import captions_in, parse_item
from elip.data.sources.rows import image_at
from tests.helpers import read_source, tar, write_files


def write_parquet(directory, columns):
    pq.write_table(pa.table(columns), directory / "table.parquet")
    return directory / "table.parquet"


def write_records(directory, layout, records):
    """Writes one record for each of the images 0.jpg, 1.jpg and so on, and returns the source."""
    directory.mkdir(exist_ok=True)
    with_paths = [{"image": f"{index}.jpg", **record} for index, record in enumerate(records)]
    if layout == "json":
        return write_files(directory, {"table.json": json.dumps(with_paths)})
    if layout == "jsonl":
        return write_files(directory, {"table.jsonl": "\n".join(map(json.dumps, with_paths))})
    files = {}
    for index, record in enumerate(records):
        files |= {f"{index}.jpg": b"pixels", f"{index}.json": json.dumps(record).encode()}
    if layout == "tar":
        return write_files(directory, {"shard.tar": tar(files)})
    return write_files(directory, files).parent


def read_captions_by_index(source, **options):
    return [caption for _, caption in read_source(source, **options)]


@pytest.mark.parametrize("name", ["purchase_date", "Click & Collect", "is_clickable", "irrelevant", "ad clicks"])
def test_name_that_contains_a_grade_name_is_not_a_grade(tmp_path, name):
    table = write_files(tmp_path, {"t.csv": f"{name},image,title\n0,a.jpg,a lamp\n,b.jpg,a desk\n"})
    assert read_source(table) == [("a.jpg", "a lamp"), ("b.jpg", "a desk")]


@given(names=st.permutations(["query", "image", "Clicks", "last_click_rank", "purchases", "label", "grade"]))
def test_grade_column_follows_documented_order(tmp_path, names):
    records = [{"query": "lamp", "image": "a.jpg", "Clicks": "2"}, {"query": "lamp", "image": "b.jpg", "Clicks": "0"}]
    rows = [[record.get(name, str(index)) for name in names] for index, record in enumerate(records)]
    table = write_files(tmp_path, {"t.csv": "\n".join(map(";".join, [names, *rows]))})
    assert read_source(table) == [("a.jpg", "lamp"), ("b.jpg", "")]


@pytest.mark.parametrize("name", ["clicks_7d", "userClicked", "click_flag", "ctr_30d"])
def test_unknown_grade_name_beside_queries_requires_option(tmp_path, name):
    table = write_files(tmp_path, {"t.csv": f"query,image,{name}\nlamp,a.jpg,4\nlamp,b.jpg,0\n"})
    with pytest.raises(ElipError, match=f"t.csv.*--grade-column {name}"):
        read_source(table)
    assert read_captions_by_index(table, grade_column=name) == ["lamp", ""]
    assert read_captions_by_index(table, grade_column="") == ["lamp", "lamp"]


@pytest.mark.parametrize("layout", ["json", "jsonl", "tar", "sidecars"])
@pytest.mark.parametrize("cached_record_count", [1, 100])
def test_missing_key_is_an_empty_cell(monkeypatch, tmp_path, layout, cached_record_count):
    monkeypatch.setattr(samples, "MAX_CACHED_RECORDS", cached_record_count)
    clicks = [{"query": "lamp", "title": "Desk"}, {"query": "lamp", "clicks": 2}, {"query": "lamp", "grade": 1}]
    assert read_captions_by_index(write_records(tmp_path / "clicks", layout, clicks)) == ["", "lamp", ""]
    captions = [{"label": "3", "title": "IMG 1"}, {"caption": "a lamp"}, {"description": "ships soon"}]
    assert read_captions_by_index(write_records(tmp_path / "captions", layout, captions)) == ["", "a lamp", ""]
    splits = write_records(tmp_path / "splits", layout, [{"text": "a lamp"}, {"text": "a desk", "part": "test"}])
    assert [row[2] for row in read_source(splits, fields=3, split_column="part")] == ["", "test"]


@pytest.mark.parametrize(
    "text",
    [
        "image_name| comment_number| comment\na.jpg| 0| a lamp\na.jpg| 1   a desk\n",
        "image\tcaption\na.jpg\ta lamp\nb.jpg a desk\n",
        "caption;image\na lamp;a.jpg\na desk b.jpg\n",
        "image,caption,split\na.jpg,a lamp,train\nb.jpg,a desk test\n",
        "query,image,clicks\nlamp,a.jpg,1\ndesk b.jpg,3\n",
    ],
)
def test_row_without_separator_is_rejected_by_line(tmp_path, text):
    with pytest.raises(ElipError, match=r"t\.csv, line 3 has \d fields.*Add the missing"):
        read_source(write_files(tmp_path, {"t.csv": text}))


def test_omitted_trailing_fields_are_empty_and_reported(elip, tmp_path):
    table = write_files(tmp_path, {"t.csv": "image,caption,split,note\na.jpg,a lamp,test,new\nb.jpg,a desk\nc.jpg\n"})
    assert read_source(table, fields=3) == [("a.jpg", "a lamp", "test"), ("b.jpg", "a desk", ""), ("c.jpg", "", "")]
    assert f"{table}, line 3, {table}, line 4" in elip("inspect", table)


@given(texts=st.lists(st.text("ab é\"',[]()\\", min_size=5).map("a {}".format), min_size=1, max_size=4))
def test_printed_sequence_is_its_captions(texts):
    array = np.array(texts)
    encoded = [text.encode() for text in texts]
    for value in (list(array), array, array.astype(object), tuple(texts), tuple(array), encoded, [*texts, None]):
        assert captions_in(repr(value), "") == texts


@pytest.mark.parametrize("text", ['("quoted")', "(left, right)", "['a', b]", "np.str_ is a type"])
def test_text_that_is_not_a_sequence_is_one_caption(text):
    assert captions_in(text, "") == [text]


def test_counting_reads_the_same_sequences(tmp_path):
    source = write_parquet(tmp_path, {"caption": ["('a', 'b')", "array(['c'], dtype=object)", "[np.str_('d')]"]})
    assert [text for batch in read_captions(source) for text in batch["caption"].to_pylist()] == list("abcd")


@pytest.mark.parametrize("value", ["5.90123E+12", "5,90123E+12", "5.901230e+12", "6E+12", "5.9E12", 2.0**63])
def test_rounded_item_id_is_rejected(value):
    with pytest.raises(ElipError, match=r"line 2: the item ID .* as text"):
        parse_item(value, "line 2")


@pytest.mark.parametrize("value", ["5901234123457", "5.901234123457E+12", "1E10", "12E345", "A1.5E+12"])
def test_exact_item_id_is_kept(value):
    assert parse_item(value, "") == value


@pytest.mark.parametrize("data_type", [pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.binary())])
def test_parquet_binary_strings_are_decoded(tmp_path, data_type):
    values = {"image": "ö.jpg", "title": "crème brûlée", "split": "test", "sku": "S1", "brand": "Müller"}
    columns = {name: pa.array([value.encode()], data_type) for name, value in values.items()}
    source = write_parquet(tmp_path, columns | {"vector": [np.float32([0.5, -1]).tobytes()]})
    assert read_source(source, fields=4) == [("ö.jpg", "crème brûlée", "test", "S1")]
    (row,) = read_rows(source, ForIndex())
    assert row.metadata == {name: value for name, value in values.items() if name != "image"}


def test_parquet_binary_captions_follow_encoding(tmp_path):
    source = write_parquet(tmp_path, {"image": [b"\x89PNG"], "captions": [[b"tea", "crème".encode("cp1252")]]})
    with pytest.raises(ElipError, match=r"table\.parquet, row 1.*--encoding"):
        read_source(source)
    assert read_captions_by_index(source, encoding="cp1252") == ["tea", "crème"]


@pytest.mark.parametrize("name", ["depth", "thumbnail", "embedding"])
def test_parquet_binary_column_needs_an_image_name(tmp_path, name):
    source = write_parquet(tmp_path, {name: [b"other"], "file_name": ["a.jpg"], "text": ["a lamp"]})
    assert read_source(source) == [("a.jpg", "a lamp")]
    source = write_parquet(tmp_path, {name: [b"other"], "url": ["http://a.invalid"], "png": [b"own"], "text": ["x"]})
    assert list(open_in_order(row.image for row in read_rows(source, SourceOptions()))) == [b"own"]


def test_failed_downloads_are_counted_and_are_not_rows(elip, tmp_path):
    columns = {
        "caption": ["a lamp", "a desk", "a sofa", "a rug"],
        "url": ["http://a.invalid"] * 4,
        "status": ["failed_to_download", "success", "failed_to_resize", "success"],
        "jpg": [None, b"desk", None, b"rug"],
    }
    rows = list(read_rows(write_parquet(tmp_path, columns), SourceOptions()))
    assert [row.caption for row in rows] == ["a desk", "a rug"]
    assert list(open_in_order(row.image for row in rows)) == [b"desk", b"rug"]
    assert "failed downloads, not used (2)" in elip("inspect", tmp_path / "table.parquet")


@pytest.mark.parametrize(
    ("image_part", "caption_part", "caption"),
    [("img", "cap", b"a lamp"), ("rgb.bin", "en.desc", b"a lamp"), ("rgb.png", "en.json", b'["a lamp"]')],
)
def test_options_name_shard_members(tmp_path, image_part, caption_part, caption):
    members = {"0.json": b'{"caption": "other"}', "0.mask.png": b"mask", "0.txt": b"other"}
    members |= {f"0.{image_part}": b"lamp", f"0.{caption_part}": caption}
    members |= {"1.mask.png": b"mask", f"1.{caption_part}": caption, f"2.{image_part}": b"desk", "2.txt": b"other"}
    options = SourceOptions(image_column=image_part, caption_column=f".{caption_part}")
    rows = list(read_rows(write_files(tmp_path, {"s.tar": tar(members)}), options))
    assert [row.caption for row in rows] == ["a lamp", ""]
    assert list(open_in_order(row.image for row in rows)) == [b"lamp", b"desk"]


def test_inspect_reports_negatives_as_negatives(elip, tmp_path):
    printed = elip("inspect", write_files(tmp_path, {"t.csv": "query,image,clicks\nlamp,a.jpg,0\nlamp,b.jpg,1\n"}))
    assert "1 rows are not a match for their query. 0 rows have no caption" in printed
    assert "a.jpg [not a match, file not found]: 'lamp'" in printed


def test_source_options_accept_strings(tmp_path):
    table = write_files(tmp_path, {"t.csv": "image,label\na.jpg,lamp\n", "photos/a.jpg": ""})
    (row,) = read_rows(table, SourceOptions(images=str(tmp_path / "photos"), templates="one {}"))
    assert (row.image.file, row.caption) == (str(tmp_path / "photos/a.jpg"), "one lamp")


@given(path=st.text("a./ -", min_size=1, max_size=8).map(str.strip).filter(bool), root=st.sampled_from([".", "/", "x"]))
def test_image_path_is_joined_as_pathlib_joins_it(path, root):
    assert image_at(path, Path(root, "t.csv"), SourceOptions(), "").file == str(Path(root, path))
