"""What one command writes or prints is a valid input of the next."""

import csv
import io
import json
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from elip import ElipError, prepare
from elip.data.images import content_of, open_in_order
from elip.data.options import SourceOptions
from elip.data.prepared import PreparedData
from elip.data.sources import read_rows
from elip.data.sources.captions import read_captions
from tests.helpers import picture, read_source, tar, write_files

URL = "https://example.invalid/{}".format


def encode_png(seed):
    picture(seed).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def simulate_img2dataset(command):
    """Parses the URL list and writes a shard as img2dataset 1.47 does. The image of `URL(n)` is `picture(n)`."""
    options = dict(zip(command[1::2], command[2::2], strict=True))
    path, input_format = options["--url_list"], options["--input_format"]
    new_names = {options["--url_col"]: "url"}
    if "--caption_col" in options:
        new_names[options["--caption_col"]] = "caption"
    additional_columns = json.loads(options.get("--save_additional_columns", "[]"))
    assert not {"key", "caption", "url", "status"}.intersection(additional_columns)
    if input_format == "parquet":
        table = pq.read_table(path, columns=[*new_names, *additional_columns])
    elif input_format == "jsonl":
        table = pyarrow.json.read_json(path)
    else:
        delimiter = {"csv": ",", "tsv": "\t"}[input_format]
        table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter))
    table = table.rename_columns([new_names.get(name, name) for name in table.column_names])
    members = {}
    for index, record in enumerate(table.select([*additional_columns, *new_names.values()]).to_pylist()):
        members[f"{index}.png"] = encode_png(int(record["url"].rpartition("/")[2]))
        members[f"{index}.json"] = json.dumps(record | {"key": str(index), "status": "success"}).encode()
        if "caption" in record:
            members[f"{index}.txt"] = str(record["caption"] or "").encode()
    assert not Path(options["--output_folder"], "00000_stats.json").exists()
    write_files(Path(options["--output_folder"]), {"00000.tar": tar(members), "00000_stats.json": "{}"})


def run_download(sources, output_directory, **options):
    """Runs the img2dataset commands that `prepare` prints. Returns the sources and options of its next command."""
    with pytest.raises(ElipError, match="never downloads") as error:
        prepare(sources, output_directory, options=SourceOptions(**options))
    *downloads, command = (shlex.split(line) for line in str(error.value).splitlines() if line.startswith("  "))
    for download in downloads:
        simulate_img2dataset(download)
    end = command.index("--out")
    names = (name.removeprefix("--").replace("-", "_") for name in command[end + 2 :: 2])
    return command[2:end], dict(zip(names, command[end + 3 :: 2], strict=True))


@pytest.mark.parametrize(
    ("name", "delimiter", "header", "options"),
    [
        ("log.csv", ",", "query,image_url,clicks,split,sku", {}),
        ("log.tsv", "\t", "Search Term,URL,label,Subset,Product ID", {}),
        ("log.csv", ";", "query,image_url,clicks,split,sku", {}),
        ("log.txt", ", ", "query,url,score,split,item_id", {}),
        ("log.csv", ",", "query,image_url,clicks,split,sku,url,caption", {}),
        ("log.csv", ",", "query,url,good,status,key", {"grade": "good", "split": "status", "item": "key"}),
        ("log.jsonl", None, "query,url,relevant,split,sku", {}),
        ("log.json", None, "query,url,rating,split,sku", {}),
        ("log.parquet", None, "query,url,clicked,split,sku", {}),
    ],
)
def test_download_keeps_grades_splits_and_items(tmp_path, name, delimiter, header, options):
    names, table = header.split(","), tmp_path / name
    rows = [["lämp", URL(0), 1, "train", "A", "x", "y"], ["desk", URL(1), 0, "test", "B", "x", "y"]]
    records = [dict(zip(names, row, strict=False)) for row in rows]
    if delimiter:
        lines = [names, *(map(str, record.values()) for record in records)]
        write_files(tmp_path, {name: "\n".join(map(delimiter.join, lines))})
    elif table.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), table)
    else:
        table.write_text(json.dumps(records) if table.suffix == ".json" else "\n".join(map(json.dumps, records)))
    options = {f"{role}_column": column for role, column in options.items()}
    sources, next_options = run_download(table, tmp_path / "data", **options)
    downloaded = read_rows(sources, SourceOptions(**(next_options if options else {})))
    actual = [(row.caption, row.shown_for, row.split, row.item) for row in downloaded]
    assert actual == [("lämp", "", "train", "A"), ("", "desk", "test", "B")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"a lamp\t{URL(0)}\n", ["a lamp"]),
        (f'url\ttext\n{URL(0)}\t"a lamp\n{URL(1)}\ta desk\n', ['"a lamp', "a desk"]),
        (f"url\tcaption_1\tcaption_2\n{URL(0)}\ta lamp\ta light\n", ["a lamp", "a light"]),
        (f"url\tlabel\n{URL(0)}\tlamp\n", ["one lamp"]),
    ],
)
def test_download_keeps_captions(tmp_path, text, expected):
    sources, _ = run_download(write_files(tmp_path, {"urls.tsv": text}), tmp_path / "data")
    assert [caption for _, caption in read_source(*sources, templates=("one {}",))] == expected


@pytest.mark.parametrize(
    ("names", "splits", "command_count"),
    [(["0", "1"], ["", ""], 1), (["test-0", "train-0"], ["test", "train"], 2), (["a/0", "b/0"], ["", ""], 2)],
)
def test_download_covers_every_table_in_a_new_directory(tmp_path, names, splits, command_count):
    for index, name in enumerate(names):
        (path := tmp_path / f"urls/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"url": [URL(index)], "text": [f"photo {index}"]}), path)
    sources = sorted(tmp_path.glob("urls/*/*.parquet")) or tmp_path / "urls"
    first, _ = run_download(sources, tmp_path / "data")
    assert len(first) == command_count
    assert [row[1:] for row in read_source(*first, fields=3)] == [("photo 0", splits[0]), ("photo 1", splits[1])]
    second, _ = run_download(sorted(tmp_path.glob("urls/**/*.parquet")), tmp_path / "data")
    assert not set(first) & set(second)


def test_url_subset_has_only_matches(tmp_path):
    table = write_files(tmp_path, {"log.csv": f"query,url,clicks\nlamp,{URL(0)},0\nlamp,{URL(1)},2\n"})
    rows = [row for batch in read_captions(table, to_download=True) for row in batch.to_pylist()]
    assert [row["image"] for row in rows if row["caption"]] == [URL(1)]


def test_downloaded_click_log_is_prepared_and_never_read_as_a_source(recipe, tmp_path):
    """The log shows each query's match twice, and only one of these impressions has a click."""
    lines = [
        f"query {query},{URL(image)},{clicks}"
        for query in range(8)
        for image, clicks in ((query, 0), (query, 1), (8 + query, 0))
    ]
    table = write_files(tmp_path, {"log.csv": "\n".join(["My log", "query,url,clicks", *lines])})
    sources, _ = run_download(table, data_directory := tmp_path / "classes/data")
    prepare(sources, data_directory, recipe)
    relevance = PreparedData(data_directory).relevance
    assert relevance.pairs.nnz == relevance.rejected.nnz == 6
    assert not relevance.pairs.multiply(relevance.rejected).nnz
    write_files(tmp_path, {"classes/lamp/a.jpg": "", "classes/desk/b.jpg": ""})
    assert read_source(tmp_path / "classes", templates=("{}",)) == [("b.jpg", "desk"), ("a.jpg", "lamp")]


@pytest.mark.parametrize("layout", ["files", "tar", "parquet"])
def test_predictions_are_a_source(elip, monkeypatch, tiny, tmp_path, layout):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("elip.data.images.PARQUET_BATCH", 2)
    contents = [encode_png(seed) for seed in range(5)]
    files = {f"{index}.png": content for index, content in enumerate(contents)}
    write_files(tmp_path / "source", files if layout == "files" else {"a.tar": tar(files)})
    if layout == "parquet":
        Path("source/a.tar").unlink()
        pq.write_table(pa.table({"image": contents}), "source/a.parquet")
    write_files(tmp_path, {"concepts.txt": "+red\nblue\ngreen\n"})
    elip("classify", "source", "--concepts", "concepts.txt", "--backbone", tiny("open_clip"), "--out", "out")
    table = tmp_path / "out/predictions.csv"
    header, *lines = table.read_text().splitlines()
    table.write_text("\n".join([header, *reversed(lines)]))
    expected = [record["prediction"].lstrip("'") for record in csv.DictReader(table.read_text().splitlines())]
    monkeypatch.chdir(tmp_path.parent)
    rows = list(read_rows(table, SourceOptions(templates=("{}",))))
    assert [(row.caption, row.is_class) for row in rows] == [(name, True) for name in expected]
    assert list(map(content_of, open_in_order(row.image for row in rows))) == contents[::-1]


def test_predictions_keep_known_labels(elip, tiny, tmp_path):
    files = {"t.csv": "image,label\n0.png,red\n0.png,blue\n1.png,+green\n"}
    table = write_files(tmp_path, files | {f"{seed}.png": encode_png(seed) for seed in range(2)})
    elip("classify", table, "--backbone", tiny("open_clip"), "--out", tmp_path / "out")
    actual = read_source(tmp_path / "out/predictions.csv", templates=("{}",))
    assert sorted(actual) == [("0.png", "blue"), ("0.png", "red"), ("1.png", "+green")]
