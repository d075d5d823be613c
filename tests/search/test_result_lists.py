"""Which hits a search returns for a limit, and with deleted or changed files."""

import json
import shutil
from dataclasses import replace

import pytest

from elip import ElipError, Index, Reranker
from elip.model.gating import Gate
from elip.search import candidates
from tests.helpers import TEXTS, picture
from tests.search.helpers import write_images, write_table


@pytest.fixture(scope="module", params=["images", "items"])
def large_index(request, tmp_path_factory, trained_model):
    """45 images or items, of which several are identical."""
    directory = tmp_path_factory.mktemp("large")
    paths = write_images(directory / "images", 45 if request.param == "images" else 90)
    for path in paths[::4][1:]:
        shutil.copy(paths[0], path)
    column = "sku" if request.param == "items" else "note"
    rows = [[path, f"p{number % 45}"] for number, path in enumerate(paths)]
    return Index.build(write_table(directory / "table.csv", [column], rows), directory / "index", trained_model)


@pytest.mark.parametrize("rerank", [True, False])
def test_larger_limit_extends_results(large_index, rerank):
    for query in TEXTS[:2]:
        all_hits = large_index.search(query, 100, rerank=rerank)
        assert len({hit["item"] or hit["id"] for hit in all_hits}) == len(all_hits) == 45
        for limit in (1, 10, 20, 21, 33):
            assert large_index.search(query, limit, rerank=rerank) == all_hits[:limit]


def test_hits_report_how_much_of_the_model_applied(elip, run, photos, tmp_path):
    model = Reranker.load(run, precision="fp32")
    index = Index.build(tmp_path / "photos", tmp_path / "index", model)
    distance = model.distances(model.queries(["red"])).item()
    for onset, expected in ((distance, 1), (distance - 0.5, 0.5)):
        model.tuned = replace(
            model.tuned, gates=dict.fromkeys(model.tuned.gates, Gate(onset=onset, reach=0.5, offset=0))
        )
        assert {hit["applied_fraction"] for hit in index.search("red")} == {expected}
    assert {hit["applied_fraction"] for hit in index.search("red", rerank=False)} == {0}
    model.save(tmp_path / "model")
    options = "--model", tmp_path / "model", "--precision", "fp32"
    assert "50% of the trained model applied" in elip("search", tmp_path / "index", "red", *options)


def test_images_of_one_item_do_not_divide_its_probability(trained_model, tmp_path):
    paths = write_images(tmp_path / "images", 4)
    rows = [[path, f"p{number}"] for number, path in enumerate(paths)]
    copies = [[shutil.copy(path, path.with_stem(f"copy{sku}")), sku] for path, sku in rows]
    probabilities = []
    for name, table_rows in (("single", rows), ("double", rows + copies)):
        table = write_table(tmp_path / f"{name}.csv", ["sku"], table_rows)
        hits = Index.build(table, tmp_path / name, trained_model).search("red")
        probabilities.append([hit["probability"] for hit in hits])
    assert probabilities[1] == pytest.approx(probabilities[0], rel=1e-3)


def test_hits_beyond_top_k_follow_first_stage_without_probability(large_index):
    hits, first_stage = large_index.search("red", 45), large_index.search("red", 45, rerank=False)
    assert hits[:20] == large_index.search("red", 45, top_k=20) == large_index.search("red", 45, min_score=0)
    assert [hit["id"] for hit in hits[:20]] != [hit["id"] for hit in first_stage[:20]]
    shift = hits[19]["score"] - first_stage[19]["score"]
    assert hits[20:] == [hit | {"score": pytest.approx(hit["score"] + shift)} for hit in first_stage[20:]]
    assert hits == sorted(hits, key=lambda hit: -hit["score"])


@pytest.mark.parametrize("rerank", [True, False])
def test_deleted_and_changed_candidates_are_replaced(trained_model, tmp_path, rerank):
    write_images(tmp_path / "images", 45)
    index = Index.build(tmp_path / "images", tmp_path / "index", trained_model)
    for number, hit in enumerate(index.search("red", 15, rerank=False)):
        path = tmp_path / hit["path"]
        path.unlink() if number % 2 else path.write_bytes(b"no image")
    before_update = {limit: index.search("red", limit, rerank=rerank) for limit in (10, 25)}
    Index.build(tmp_path / "images", tmp_path / "index", trained_model)
    for limit, hits in before_update.items():
        assert len(hits) == limit
        assert [hit["id"] for hit in hits] == [hit["id"] for hit in index.search("red", limit, rerank=rerank)]


def test_search_stops_checking_files_of_unmounted_share(monkeypatch, backbone_model, tmp_path):
    write_images(tmp_path / "images", 12)
    index = Index.build(tmp_path / "images", tmp_path / "index", backbone_model)
    shutil.rmtree(tmp_path / "images")
    monkeypatch.setattr(candidates, "MAX_STALE_IMAGES", 7)
    with pytest.raises(ElipError, match=r"(?s)All the candidates.*and 2 more"):
        index.search("red", 2)


def test_rerank_returns_every_id_or_raises(trained_model, tmp_path):
    paths = write_images(tmp_path / "images", 25)
    index, ids = Index.build(tmp_path / "images", tmp_path / "index", trained_model), list(map(str, paths))
    assert sorted(hit["id"] for hit in index.rerank("red", ids + ids[:3])) == sorted(ids)
    paths[1].unlink()
    picture(99).save(paths[2])
    for stale_id in ids[1:3]:
        with pytest.raises(ElipError, match=f"(?s)deleted or changed.*{stale_id}"):
            index.rerank("red", [ids[0], stale_id])


def test_search_prints_one_line_for_any_file_name(elip, backbone_model, tmp_path):
    names = ["tab\t.png", "line\n.png", "return\r.png", "separator\u2028.png", 'plain \\n "é".png']
    for path, name in zip(write_images(tmp_path / "images", len(names)), names, strict=True):
        path.rename(path.with_name(name))
    Index.build(tmp_path / "images", tmp_path / "index", backbone_model)
    fields = [line.split("\t") for line in elip("search", tmp_path / "index", "red", only_stdout=True).splitlines()]
    printed_ids = {json.loads(field) if field.startswith('"') else field for _, field in fields}
    assert printed_ids == {str(tmp_path / "images" / name) for name in names}
    assert sum(field.startswith('"') for _, field in fields) == 4
