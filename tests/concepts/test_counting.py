import csv
import json
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.full_text import count_with_fts5
from elip import ElipError
from elip.concepts.counting import count
from elip.concepts.matching import scan
from elip.concepts.options import CountOptions, MatchOptions
from elip.concepts.prompts import choose_name, rewrite
from elip.concepts.vocabulary import Concept, in_tail, load_concepts, save_concepts
from elip.concepts.words import words_of
from tests.helpers import ROOT, read_json

CONCEPTS = [
    Concept("tiger", ("Panthera tigris", "big cat")),
    Concept("tiger shark", ("shark",)),
    Concept("château", ("chateau", "CHÂTEAU fort")),
    Concept("T-shirt", ("tee", "t shirt shirt", "big cat")),
    Concept("sheep's wool", ("straße", "тигр", "虎", "Ⱥ")),
]
CAPTIONS = [
    "A Tiger shark, a tiger... and a TIGER",
    "antitiger tigers tiger2",
    "Chateau-Fort; cha\u0302teau",
    "t_shirt shirt shirt",
    "sheeps wool and sheep\u2019s wool",
    "ТИГР 虎 ⱥ",
    "big",
    "cat",
    'a "big"\tcat',
]
PIECES = [word for concept in CONCEPTS for name in concept.synonyms for word in (name, *name.split())]
PIECES += [*"  --_'\".,\n\0", "\u0301", "\u2019", "\u00a0", "🐯", "🥰", "İ", "É", "s"]
generated = st.lists(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=12).map("".join))


def scanned(concepts, captions, batch_size=1000, sample_size=0, seed=0, **options):
    batches = pa.table({"caption": captions, "row": range(len(captions))}).to_batches(batch_size)
    return scan(concepts, batches, MatchOptions(**options), sample_size, seed)


def assert_equal_to_fts5(concepts, captions, batch_size=1000, context=None):
    found = scanned(concepts, captions, batch_size, context=context)
    expected = count_with_fts5([concept.synonyms for concept in concepts], captions, context)
    assert list(zip(found.synonym_counts, found.concept_counts, strict=True)) == expected
    return found


def test_whole_words_in_any_case_and_accent_count_once_per_caption():
    found = assert_equal_to_fts5(CONCEPTS, CAPTIONS)
    assert found.concept_counts.tolist() == [2, 1, 1, 2, 2]
    assert found.synonym_counts[0] == {"tiger": 1, "Panthera tigris": 0, "big cat": 1}


@given(generated, st.integers(1, 9), st.sampled_from([None, "shark", "big cat"]))
def test_counts_equal_fts5_on_generated_captions(captions, batch_size, context):
    assert_equal_to_fts5(CONCEPTS, [*captions, *CAPTIONS], batch_size, context)


def test_counts_equal_fts5_on_prose():
    lines = [line for page in (ROOT / "docs").glob("*.md") for line in page.read_text().splitlines()]
    words = words_of(" ".join(lines))
    concepts = [Concept(words[at], (" ".join(words[at : at + 2]),)) for at in range(0, len(words), 23)]
    assert assert_equal_to_fts5(concepts, lines, 100).concept_counts.all()


def test_every_character_is_read_as_fts5_reads_it():
    characters = [chr(code) for code in (*range(1, 0x3000), *range(0x1F300, 0x1FA00))]
    concepts = [Concept("a"), Concept("ab"), *(Concept(f"a{character}b") for character in characters[::7])]
    assert_equal_to_fts5(concepts, [f"a{character}b" for character in characters])


def test_plurals_are_an_option():
    concepts, captions = (
        [Concept("goose"), Concept("teddy bear"), Concept("bus")],
        ["geese, a goose", "geese", "Teddy bears in buses"],
    )
    assert scanned(concepts, captions).concept_counts.tolist() == [1, 0, 0]
    assert scanned(concepts, captions, plurals=True).concept_counts.tolist() == [2, 1, 1]


def test_the_sample_is_uniform_and_depends_on_the_seed_alone():
    captions = ["tiger"] * 250_000 + ["shark"] * 3

    def rows(batch_size, seed):
        return scanned(CONCEPTS, captions, batch_size, 400, seed).sample["row"].to_pylist()

    sample = rows(30_000, 0)
    assert sample == rows(10**6, 0) != rows(10**6, 1)
    assert sorted(sample[400:]) == [250_000, 250_001, 250_002]
    assert 160 < sum(row < 125_000 for row in set(sample)) < 240


@pytest.mark.parametrize(
    ("name", "counts", "chosen"),
    [
        ("automated teller machine", {"automated teller machine": 5, "atm": 90}, "atm"),
        ("laptop computer", {"laptop computer": 5, "laptop": 90, "notebook": 50}, "laptop computer"),
        ("Hound, Afghan", {"hound afghan": 1, "afghan hound": 2}, "afghan hound"),
        ("T-shirt", {"tee": 5, "t shirt": 5}, "T-shirt"),
        ("ray", {"ray": 0, "skate": 0}, "ray"),
    ],
)
def test_the_most_frequent_synonym_wins_unless_it_is_part_of_the_name(name, counts, chosen):
    assert choose_name(name, counts) == chosen


def test_rewriting_replaces_whole_names_once(elip, tmp_path):
    names = {
        "cash machine": "atm",
        "tiger": "big cat",
        "tiger shark": "tiger shark",
        "kite": "kite bird",
        "café": "bar",
    }
    concepts = [Concept(name, matches=1, counts={name: 1}, prompt_name=chosen) for name, chosen in names.items()]
    texts = ['Cash-machine by a tiger shark, "tiger" and tigers', "a kite bird, a kite, a CAFE!", ""]
    expected = ['Atm by a tiger shark, "big cat" and tigers', "a kite bird, a kite bird, a Bar!", ""]
    assert rewrite(concepts, texts) == rewrite(concepts, expected) == expected
    save_concepts(concepts, tmp_path / "counts.json")
    assert elip("concepts", "rewrite", tmp_path / "counts.json", "one tiger") == "one big cat\n"
    with pytest.raises(ElipError, match="no counts"):
        rewrite(CONCEPTS, "tiger")


@pytest.mark.parametrize("layout", ["parquet", "shards", "lists", "csv", "urls", "alone", "jsonl", "txt"])
def test_every_source_gives_the_same_counts_without_images(tmp_path, layout):
    captions = [" ".join(caption.split()) for caption in CAPTIONS]
    urls = [f"https://example.invalid/{number}.jpg" for number in range(len(captions))]
    path = tmp_path / f"pool.{ {'lists': 'parquet', 'urls': 'tsv', 'alone': 'csv'}.get(layout, layout) }"
    if layout == "shards":
        path.mkdir()
        for number, part in enumerate([captions[:4], [*captions[4:], None]]):
            pq.write_table(pa.table({"TEXT": part}), path / f"{number}.parquet")
    elif path.suffix == ".parquet":
        pq.write_table(
            pa.table({"URL": urls, "TEXT": [[c] for c in captions] if layout == "lists" else captions}), path
        )
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            rows = zip(["id", *urls], ["Caption", *captions], strict=True)
            csv.writer(file).writerows([["Our pool"], [], *(row[layout == "alone" :] for row in rows)])
    else:
        line = {"urls": "{}\t{}".format, "jsonl": lambda c, _: json.dumps({"text": c}), "txt": lambda c, _: c}[layout]
        path.write_text("\n".join(map(line, captions, urls, strict=True)))
    concepts, num_captions = count(CONCEPTS, path)
    assert (num_captions, [concept.matches for concept in concepts]) == (9, [2, 1, 1, 2, 2])


def test_the_command_writes_reals_layout_a_table_and_a_plot(elip, tmp_path):
    (tmp_path / "concepts.json").write_text(json.dumps({"=cash machine": ["atm"], "<b>tiger": [], "unicorn": []}))
    (tmp_path / "pool.txt").write_text("an atm\nATM, or cash machine\nb tiger\n")
    command = ["concepts", "count", tmp_path / "concepts.json", tmp_path / "pool.txt", "--out", tmp_path / "out.json"]
    assert "1 never named, 1 renamed" in elip(*command)
    assert read_json(tmp_path / "out.json")["0"] == {
        **{"name": "=cash machine", "alternates": {"=cash machine": 1, "atm": 2}, "most_common_name": "atm"},
        **{"freq": 3, "actual_freq": 2, "format_version": 1},
    }
    rows = (tmp_path / "out.table.csv").read_text().splitlines()[1:]
    assert rows == ["'=cash machine,head,2,2,atm", "<b>tiger,head,1,1,<b>tiger", "unicorn,tail,0,0,unicorn"]
    assert len(ElementTree.parse(tmp_path / "out.plot.svg").findall(".//{*}circle")) == 3
    assert load_concepts(tmp_path / "out.json") == count(tmp_path / "concepts.json", tmp_path / "pool.txt").concepts
    assert "--overwrite" in elip(*command, fails=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "\ufeff# animals\r\n\r\n1. tiger \r\n- sea lion\r\nTiger\r\n"),
        ("README.txt", "Some prose, then the classes.\n\nn02129604 tiger\nn02077923 sea_lion\n"),
        ("c.json", '["tiger", {"Name": "sea lion", "definition": "an eared seal"}]'),
        ("c.json", '{"tiger": null, "sea lion": {"synonyms": "otary, eared seal"}}'),
        ("c.json", '{"10": {"name": "sea lion", "alternates": {"otary": 2}}, "9": {"name": "tiger", "max_freq": ""}}'),
    ],
)
def test_concept_files(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [concept.name for concept in load_concepts(tmp_path / name)] == ["tiger", "sea lion"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "lists no concept"),
        ("tiger\nlion\t3\n", "line 2 has several columns"),
        ('[{"synonyms": []}]', "concept 1: name"),
        ('["tiger", "?!"]', "concept 2: a name needs"),
        ('{"0": {"name": "a", "format_version": 9}}', "Upgrade elip"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_concept_files(tmp_path, content, message):
    (tmp_path / "c.txt").write_text(content)
    with pytest.raises(ElipError, match=message):
        load_concepts(tmp_path / "c.txt")


def test_the_tail_is_the_rarest_fifth_by_the_corrected_estimate():
    concepts = [Concept(f"c{n}", matches=100 + n, relevant_share=0.1 if n == 7 else None) for n in range(10)]
    assert in_tail(concepts).nonzero()[0].tolist() == [0, 7]


def test_a_pool_without_captions_is_refused(tmp_path):
    pq.write_table(pa.table({"text": pa.array([None, " "], pa.string())}), tmp_path / "pool.parquet")
    with pytest.raises(ElipError, match="no captions"):
        count(CONCEPTS, tmp_path / "pool.parquet", settings=CountOptions())
