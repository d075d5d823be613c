"""What a search team needs of an index: no model at first, moving it, filters, items and probabilities."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elip import ElipError, Index, Reranker
from elip.search import scan
from elip.search.index import Search
from elip.search.options import IndexOptions
from tests.helpers import TEXTS, picture, write_shop

EXACT = IndexOptions(budget_gb=0)


@pytest.fixture(scope="module")
def shop(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("shop")
    return Index.build(write_shop(folder), folder / "index", run, EXACT)


def numbers(hits):
    return [int(hit["id"].rpartition("/")[2].removesuffix(".png")) for hit in hits]


def test_a_backbone_alone_searches_and_a_model_joins_later(elip, tiny, run, photos, encoded, tmp_path):
    index, backbone = tmp_path / "index", tiny("open_clip")
    elip("index", tmp_path / "photos", "--backbone", backbone, "--out", index)
    model = Reranker.load(run)
    cosines = model.encode_images(photos) @ model.encode_text("red")[0]
    alone = json.loads(elip("search", index, "red", "--limit", 12, "--json", only_stdout=True))
    assert [hit["path"] for hit in alone] == [str(photos[n]) for n in cosines.argsort(descending=True)]
    assert "elip train" in elip("search", index, "red", "--min-score", 0.5, fails=True)
    encoded.clear()
    assert "0 added, 0 refreshed" in elip("index", tmp_path / "photos", "--model", run, "--out", index)
    assert sum(encoded) == 12  # once each, for the KV cache
    opened = Index.open(index)
    assert [hit["id"] for hit in opened.search("red", 12, rerank=False)] == [hit["id"] for hit in alone]
    assert {hit["id"]: hit["rank_before"] for hit in opened.search("red", 12)} == {
        hit["id"]: hit["rank_before"] for hit in alone
    }
    assert opened.search("red", 12)[0]["score"] != alone[0]["score"]


def test_everything_moves_together_and_nothing_is_encoded(elip, tiny, run, encoded, tmp_path):
    old, new = tmp_path / "old", tmp_path / "else/where"
    table = write_shop(old / "shop")
    shutil.copytree(run / "model", old / "model")
    shutil.copytree(tiny("open_clip"), old / "backbone")
    before = Index.build(table, old / "index", old / "model", backbone=str(old / "backbone")).search("red")
    new.parent.mkdir()
    old.rename(new)
    encoded.clear()
    after = Index.open(new / "index").search("red")
    assert json.dumps(after) == json.dumps(before).replace(str(old), str(new))
    assert "0 added, 0 refreshed, 0 dropped" in elip("index", new / "shop" / table.name, "--out", new / "index")
    assert not encoded


def test_an_index_that_moves_alone_keeps_its_photos_and_ignores_others_beside_it(run, photos, tmp_path):
    before = Index.build(tmp_path / "photos", tmp_path / "index", run).search("red")
    shutil.copytree(tmp_path / "photos", tmp_path / "other/photos")
    assert Index.open((tmp_path / "index").rename(tmp_path / "other/index")).search("red") == before


def test_photos_that_move_alone_are_known_by_their_content(elip, run, photos, encoded, tmp_path):
    before = Index.build(tmp_path / "photos", tmp_path / "index", run).search("red", 12)
    (tmp_path / "photos").rename(tmp_path / "album")
    (tmp_path / "album/0.png").rename(tmp_path / "album/first.png")
    picture(77).save(tmp_path / "album/new.png")
    encoded.clear()
    printed = elip("index", tmp_path / "album", "--out", tmp_path / "index")
    assert ("13 images" in printed, "12 found at a new place" in printed, sum(encoded)) == (True, True, 1)
    after = Index.open(tmp_path / "index").search("red", 13)
    assert [hit["score"] for hit in after if "new" not in hit["id"][-7:]] == pytest.approx(
        [hit["score"] for hit in before], abs=1e-5
    )


@settings(max_examples=25)
@given(
    st.sets(st.sampled_from(["red", "blue", "green", "pink"]), min_size=1),
    st.sets(st.sampled_from([38, 39]), max_size=1),
    st.integers(1, 6),
)
def test_a_filtered_search_equals_a_plain_one_over_the_passing_items(shop, colours, sizes, top_k):
    rows = [n for n in range(24) if ["red", "blue", "green"][n // 2 % 3] in colours and {38 + n // 12} >= sizes]
    where = {"COLOUR": [colour.upper() for colour in colours]} | ({"size": min(sizes)} if sizes else {})
    hits = shop.search(TEXTS[0], top_k, top_k, where=where)
    images = [picture(n) for n in rows]
    first = (shop.model.encode_images(images) @ shop.model.encode_text(TEXTS[0])[0]).argsort(descending=True)
    items = list(dict.fromkeys(rows[place] // 2 for place in first.tolist()))[:top_k]
    assert {hit["item"]: hit["rank_before"] for hit in hits} == {f"p{item}": n for n, item in enumerate(items, 1)}
    assert len(hits) == len(items)
    scores = dict(zip(rows, shop.model.score(TEXTS[0], images)[0].tolist(), strict=True))
    assert [hit["score"] for hit in hits] == pytest.approx([scores[n] for n in numbers(hits)], abs=1e-3)


def test_an_item_is_shown_by_its_best_photo_with_its_columns(shop):
    hits = shop.search("red", 50)
    scores = shop.model.score("red", map(picture, range(24)))[0].view(12, 2)
    assert sorted(numbers(hits)) == (2 * torch.arange(12) + scores.argmax(1)).tolist()
    (hit,) = (hit for hit in hits if hit["item"] == "p1")
    assert hit["metadata"] == {"title": "<b>Shoe</b> 1", "sku": "p1", "colour": "blue", "size": "38.0"}
    assert shop.choices()["colour"] == ["blue", "green", "red"]


def test_searches_with_unlike_options_give_together_what_they_give_alone(shop):
    searches = [Search("red", 3), Search("blue", 2, 2, {"colour": "red"}), Search("one", rerank=False)]
    searches += [Search("two", where={"colour": "pink"}), Search("green", 20)]
    for together, search in zip(shop.answer(searches), searches, strict=True):
        (alone,) = shop.answer([search])
        assert numbers(together) == numbers(alone)
        assert [hit["score"] for hit in together] == pytest.approx([hit["score"] for hit in alone], abs=1e-5)


@pytest.mark.parametrize("max_unscanned", [5, 100])
def test_a_filter_also_comes_before_the_scan_of_a_large_index(monkeypatch, shop, run, tmp_path, max_unscanned):
    for name, value in {"EXACT_LIMIT": 10, "MAX_UNSCANNED": max_unscanned}.items():
        monkeypatch.setattr(scan, name, value)
    index = Index.build(shop.catalog.folder.parent / "shop.csv", tmp_path / "index", run, EXACT)
    assert numbers(index.search("red", 3, where={"colour": "green"})) == numbers(
        shop.search("red", 3, where={"colour": "green"})
    )
    assert index._candidates.first_stage.scan is not None


def test_columns_follow_the_table_and_the_command_filters_by_them(elip, run, encoded, tmp_path):
    table, index = write_shop(tmp_path), tmp_path / "index"
    assert "kept with the images" in elip("index", table, "--model", run, "--out", index)

    def found(*filters):
        options = [*("--where", each) for each in filters]
        return len(elip("search", index, "red", "--limit", 50, *options, only_stdout=True).splitlines())

    assert (found(), found("colour=red"), found("colour=red", "colour=blue"), found("colour=red", "size=38")) == (
        12,
        4,
        8,
        2,
    )
    assert "Nothing matches" in elip("search", index, "red", "--where", "colour=' OR 1=1 --")
    assert "columns are: title, sku, colour, size" in elip("search", index, "red", "--where", "color=red", fails=True)
    assert "COLUMN=VALUE" in elip("search", index, "red", "--where", "red", fails=True)
    encoded.clear()
    table.write_text(table.read_text().replace("red", "pink"))
    elip("index", table, "--out", index)
    assert (found("colour=red"), found("colour=pink"), encoded) == (0, 4, [])


def test_parquet_keeps_numbers_lists_and_empty_cells(run, photos, tmp_path):
    columns = {"image": [str(path) for path in photos[:2]], "tags": [["a", "b"], []], "price": [9.5, None]}
    pq.write_table(pa.table(columns), tmp_path / "shop.parquet")
    index = Index.build(tmp_path / "shop.parquet", tmp_path / "index", run)
    assert [hit["metadata"] for hit in index.search("red", where={"tags": "b"})] == [
        {"tags": ["a", "b"], "price": "9.5"}
    ]
    assert {} in [hit["metadata"] for hit in index.search("red")]


def test_min_score_cuts_by_probability_and_the_score_stays_raw(shop):
    hits = shop.search("red", 12)
    chances = [hit["probability"] for hit in hits]
    scores = torch.tensor([[hit["score"] for hit in shop.search("red", 20)]])
    applied_fractions = shop.model.compute_applied_fractions(shop.model.queries(["red"]))
    expected = shop.model.calibration.compute_listwise(scores, applied_fractions)[0, : len(hits)]
    assert chances == pytest.approx(expected.tolist(), rel=1e-3)
    reranked = shop.rerank("red", [hit["id"] for hit in hits[:3]])
    assert [hit["probability"] for hit in reranked] == pytest.approx(shop.model.probabilities(scores[0, :3]).tolist())
    assert 0 < chances[-1] < chances[0] < 1
    assert shop.search("red", 12, min_score=chances[3]) == hits[:4]
    assert shop.search("red", min_score=1) == []
    for options, message in (({"min_score": 30}, "from 0 to 1"), ({"min_score": 0.1, "rerank": False}, "re-ranked")):
        with pytest.raises(ElipError, match=message):
            shop.search("red", **options)
