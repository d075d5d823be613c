import io
import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elip import ElipError, Index, Reranker
from elip.model.pooling import PoolingTower
from elip.search import catalog, packing, records, scan, updates, vectors
from elip.search.options import IndexOptions
from tests.helpers import GPU, TEXTS, picture, random_pixels, randomize_fitted_scores
from tests.tiny_models import FAMILIES, WORDS

EXACT = IndexOptions(budget_gb=0)
FINE = IndexOptions(bits=8, keep_patches=1.0)


@pytest.fixture(scope="module")
def models(plain, recipe):
    def make(family="open_clip", seed=0, layer=1):
        torch.manual_seed(seed)
        model = Reranker(plain(family).backbone, replace(recipe, prompt_layer=layer))
        model.fusion |= {"prompts": 0.7}
        return randomize_fitted_scores(model)

    return cache(make)


def scores_of(index, query=TEXTS[0]):
    return {hit["id"]: hit["score"] for hit in index.search(query, limit=1000, top_k=1000)}


def expected(model, images, query=TEXTS[0], tolerance=1e-3):
    images = images if isinstance(images, dict) else {str(path): path for path in images}
    return pytest.approx(dict(zip(images, model.score(query, images.values())[0].tolist(), strict=True)), abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("options", "tolerance"), [(EXACT, 1e-3), (FINE, 3e-3), (IndexOptions(), 0.05)])
def test_a_search_equals_two_plain_stages(models, photos, tmp_path, family, options, tolerance):
    model = models(family)
    index = Index.build(tmp_path / "photos", tmp_path / "index", model, options)
    assert index.count_kv_caches() == (0 if options is EXACT or family == "blip2" else 12)
    first = (model.encode_images(photos) @ model.encode_text(TEXTS[1])[0]).view(12, -1).amax(1)
    candidates = [photos[number] for number in first.argsort(descending=True)[:7]]
    hits = index.search(TEXTS[1], top_k=7)
    assert {hit["path"]: hit["score"] for hit in hits} == expected(model, candidates, TEXTS[1], tolerance)
    assert [str(candidates[hit["rank_before"] - 1]) for hit in hits] == [hit["path"] for hit in hits]
    assert hits == sorted(hits, key=lambda hit: -hit["score"])
    assert index.search(TEXTS[1], limit=2, top_k=7) == hits[:2]


@pytest.mark.parametrize("family", ["open_clip", "siglip"])
def test_folding_the_projections_equals_projecting_the_patches(models, photos, tmp_path, family):
    index = Index.build(tmp_path / "photos", tmp_path / "index", models(family))
    packer = next(iter(index._packers.values()))
    states = packer.unpack(packer.pack(torch.tensor(np.stack([index.pixels(str(path)) for path in photos])))[0])
    folded, projected = states.patches(1, 1), states.patches(1, 1000)
    assert type(folded) is not type(projected)
    queries = torch.randn_like(projected.keys[:, :, :3])
    weights = torch.rand_like(projected.logits(queries))
    torch.testing.assert_close(folded.logits(queries), projected.logits(queries), atol=1e-4, rtol=0)
    torch.testing.assert_close(folded.gather(weights), projected.gather(weights), atol=1e-4, rtol=0)
    for query, hits in zip(WORDS, index.search_many(WORDS, limit=12), strict=True):
        assert {hit["id"]: hit["score"] for hit in hits} == pytest.approx(scores_of(index, query), abs=1e-4)


@pytest.mark.parametrize("family", ["open_clip", "siglip"])
@pytest.mark.parametrize(("bits", "error"), [(2, 0.4), (4, 0.13), (8, 0.015)])
def test_stored_patches_come_back_with_the_error_of_their_bits(plain, family, bits, error):
    tower, pixels = PoolingTower(plain(family).backbone), random_pixels(3)
    exact, packer = tower.encode(pixels).last_values, packing.Packer(tower, bits, 1.0)
    found = packer.unpack(packer.pack(pixels)[0]).patches(0, 10_000).values.transpose(1, 2)
    # The patches are stored in the order of their attention, so each is compared with its nearest.
    distances = torch.cdist(found.flatten(2), exact.flatten(2)).amin(2)
    assert distances.mean() < error * (exact - exact.mean(1, keepdim=True)).flatten(2).norm(dim=2).mean()


@pytest.mark.parametrize(("layer", "bits"), [(None, None), (1, None), (None, 2)])
def test_kv_cache_has_four_bits_by_default_and_scores_near_the_exact_ones(models, photos, tmp_path, layer, bits):
    model = models("siglip", layer=layer)
    index = Index.build(tmp_path / "photos", tmp_path / "index", model, IndexOptions(bits=bits))
    assert next(index.catalog.store.glob("states-*")).name.endswith(f"x{bits or 4}")
    assert scores_of(index) == expected(model, photos, tolerance=0.1)


def test_indexing_again_encodes_only_what_changed(models, photos, encoded, tmp_path):
    Index.build(tmp_path / "photos", tmp_path / "index", models(), FINE)
    earlier = Index.open(tmp_path / "index", models())
    scores_of(earlier)
    status = photos[1].stat()
    picture(50).save(photos[1])
    os.utime(photos[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    photos[2].touch()
    photos.pop(3).unlink()
    photos.pop(3).write_bytes(b"no longer an image")
    photos.append(tmp_path / "photos/new.JPG")
    picture(51).save(photos[-1])
    for encodings in (2, 0):
        encoded.clear()
        Index.build(tmp_path / "photos", tmp_path / "index", models())
        assert sum(encoded) == encodings
    assert scores_of(earlier) == expected(models(), photos, tolerance=3e-3)


def test_other_sources_and_added_images_stay(models, photos, tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        archive.add(photos[0], "a.png")
    Index.build(tmp_path / "shard.tar", tmp_path / "index", models(), EXACT).add([7], [picture(70)])
    index = Index.build(tmp_path / "photos/trip", tmp_path / "index", models())
    images = {str(path): path for path in photos[1::2]} | {7: picture(70), f"{tmp_path}/shard.tar#a.png": photos[0]}
    assert scores_of(index) == expected(models(), images)


@pytest.mark.parametrize("method", ["write", "stage", "publish"])
def test_a_kill_leaves_the_old_index_and_the_work_done(monkeypatch, models, photos, encoded, tmp_path, method):
    index = Index.build(tmp_path / "photos", tmp_path / "index", models(), FINE)
    before = scores_of(index)
    for seed in range(20, 26):
        photos.append(tmp_path / f"photos/{seed}.png")
        picture(seed).save(photos[-1])
    owner = records.RecordFile if method == "write" else catalog.Transaction
    done = getattr(owner, method)

    def dying(*arguments):
        done(*arguments)
        # The folder as a SIGKILL would leave it, with SQLite's journal.
        shutil.copytree(tmp_path / "index", tmp_path / "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, dying)
        Index.build(tmp_path / "photos", tmp_path / "index", models(), IndexOptions(bits=4))
    assert scores_of(Index.open(tmp_path / "killed", models())) == before
    encoded.clear()
    index = Index.build(tmp_path / "photos", tmp_path / "killed", models(), IndexOptions(bits=4))
    assert sum(encoded) == (0 if method == "publish" else 18)
    assert scores_of(index) == expected(models(), photos, tolerance=0.03)


def test_states_keep_within_the_budget_and_the_rest_is_computed(models, photos, encoded, tmp_path):
    index = Index.build(tmp_path / "photos", tmp_path / "index", models(), FINE)
    (states,) = (tmp_path / "index/store").glob("states-*")
    size, right = states.stat().st_size // 12, expected(models(), photos, tolerance=3e-3)
    for room in (5, 9):
        Index.build([], tmp_path / "index", models(), IndexOptions(budget_gb=(room + 0.5) * size / 1e9))
        encoded.clear()
        assert scores_of(index) == right
        assert (sum(encoded), states.stat().st_size) == (12 - room, room * size)


def test_a_retrained_mapper_keeps_the_index_and_another_backbone_is_refused(models, photos, encoded, tmp_path):
    models().save(tmp_path / "model")
    Index.build(tmp_path / "photos", tmp_path / "index", tmp_path / "model", FINE, precision="fp32")
    for model, encodings in ((models(seed=1), 0), (models(layer=2), 12)):
        model.save(tmp_path / "model", overwrite=True)
        right = expected(model, photos, tolerance=3e-3)
        encoded.clear()
        assert scores_of(Index.open(tmp_path / "index", precision="fp32")) == right
        assert sum(encoded) == encodings
    assert Index.build([], tmp_path / "index").count_kv_caches() == 12
    assert len(list((tmp_path / "index/store").glob("states-*"))) == 1
    with pytest.raises(ElipError, match="fingerprint"):
        Index.open(tmp_path / "index", models("clip"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(ElipError, match="--model"):
        Index.open(tmp_path / "index")


@settings(max_examples=15)
@given(st.lists(st.dictionaries(st.sampled_from([0, 1, "1", "a", 2**40]), st.none() | st.integers(0, 9)), max_size=5))
def test_any_adds_and_removes_leave_each_id_its_own_image(models, tmp_path_factory, changes):
    index, held = Index.build([], tmp_path_factory.mktemp("index"), models(), replace(FINE, budget_gb=7e-6)), {}
    for change in changes:
        added = {name: picture(seed) for name, seed in change.items() if seed is not None}
        assert index.remove(change.keys() - added.keys()) == len(held.keys() & change.keys() - added.keys())
        index.add(added, added.values())
        held = {name: image for name, image in held.items() if name not in change} | added
        hits = index.rerank(TEXTS[0], held)
        assert {hit["id"]: hit["score"] for hit in hits} == expected(models(), held, tolerance=3e-3)
        assert [list(held)[hit["rank_before"] - 1] for hit in hits] == [hit["id"] for hit in hits]
        assert len(index) == len(held)


def test_a_bad_addition_adds_nothing(monkeypatch, models, tmp_path):
    monkeypatch.setattr(updates, "IMAGES_PER_COMMIT", 1)
    index, good = Index.build([], tmp_path, models()), [picture(0)] * 300
    for ids, images, message in [
        (range(301), [*good, b"junk"], "the id 300"),
        ([1, 2], good[:1], "fewer images"),
        ([1], good[:2], "more images"),
        ([1, 1], good[:2], "twice"),
        ([1.5], good[:1], "string or a 64-bit integer"),
        ("ab", good[:2], "a list of ids"),
    ]:
        with pytest.raises(ElipError, match=message):
            index.add(ids, images)
    with pytest.raises(ElipError, match="holds no images"):
        index.search("red")
    index.add(np.arange(2), good[:2])
    assert (len(index), 1 in index, "1" in index) == (2, True, False)
    with pytest.raises(ElipError, match="not in the index"):
        index.rerank("red", [0, 2])


def test_threads_search_while_others_change_the_index(models, tmp_path):
    model, images = models("siglip"), {seed: picture(seed) for seed in range(24)}
    index, right = Index.build([], tmp_path, model, FINE), model.score(TEXTS[0], images.values())[0]
    index.add([0], [images[0]])

    def work(seed):
        images[seed].save(content := io.BytesIO(), "PNG")
        index.add([seed], [content.getvalue()])
        found = scores_of(index)
        index.remove([seed] * (seed % 2))
        return seed in found and found == pytest.approx({name: right[name].item() for name in found}, abs=3e-3)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(1, 24)))
    assert scores_of(index).keys() == set(range(0, 24, 2))


@pytest.mark.parametrize("family", ["open_clip", "blip2"])
def test_the_scan_of_a_large_index_finds_nearly_all_that_exact_search_does(monkeypatch, models, tmp_path, family):
    exact, scanned = (Index.build([], tmp_path / name, models(family), EXACT) for name in ("exact", "scanned"))

    def change(index):
        index.add(range(300), map(picture, range(300)))
        index.remove(hit["id"] for hit in index.search(TEXTS[0], 60))
        index.add(range(300, 303), map(picture, range(300, 303)))
        return [{hit["id"] for hit in hits} for hits in index.search_many(TEXTS, 4, top_k=4)]

    wanted = change(exact)
    monkeypatch.setattr(scan, "EXACT_LIMIT", 100)
    monkeypatch.setattr(scan, "MAX_UNSCANNED", 50)
    monkeypatch.setattr(vectors, "MIN_RESCORED", 10)
    assert sum(len(ours & theirs) for ours, theirs in zip(change(scanned), wanted, strict=True)) >= 11  # of 12
    assert (len(scanned._candidates.first_stage.exact), exact._candidates.first_stage.scan) == (3, None)


@pytest.fixture
def indexed(elip, run, photos, tmp_path):
    (tmp_path / "photos/notes.txt").write_text("not a caption")
    assert "12 images" in elip("index", tmp_path / "photos", "--model", run, "--out", tmp_path / "index")
    return tmp_path / "index"


def test_the_command_prints_lines_json_and_a_page(elip, indexed, tmp_path):
    elip = partial(elip, only_stdout=True)
    hits = Index.open(indexed).search(TEXTS[0], 3)
    lines = elip("search", indexed, TEXTS[0], "--limit", 3).splitlines()
    assert lines == [f"{hit['score']:.4f}\t{hit['path']}" for hit in hits]
    assert json.loads(elip("search", indexed, TEXTS[0], "--limit", 3, "--json")) == hits
    assert len(elip("search", indexed, "red", "--limit", 500, "--top-k", 900).splitlines()) == 12
    (tmp_path / "queries.txt").write_text("\ufeffred\r\n\r\n<b>blue</b>\r\n")
    printed = elip("search", indexed, "--queries", tmp_path / "queries.txt", "--json", "--page", tmp_path / "p.html")
    assert [json.loads(line)["query"] for line in printed.splitlines()] == ["red", "<b>blue</b>"]
    page = (tmp_path / "p.html").read_text()
    assert (page.count("<img"), "<b>" in page, "&lt;b&gt;blue" in page) == (40, False, True)


def test_deleted_and_changed_images_are_left_out_and_named(elip, indexed, photos, tmp_path):
    photos[0].unlink()
    picture(99).save(photos[1])
    photos[2].touch()
    printed = elip("search", indexed, "red", "--limit", 20)
    assert "Left out 2 images" in printed
    assert printed.count("\t") == 10
    assert "0 added, 1 refreshed, 1 dropped" in elip("index", tmp_path / "photos", "--out", indexed)
    shutil.rmtree(tmp_path / "photos")
    assert "All the candidates were deleted" in elip("search", indexed, "red", fails=True)


def test_mistakes_are_named(elip, indexed, run, tmp_path):
    assert "Give some words" in elip("search", indexed, " ", fails=True)
    assert "only the start" in elip("search", indexed, "red " * 100)
    assert "Shorten it" in elip("search", indexed, "red " * 5000, fails=True)
    assert "at least 1" in elip("search", indexed, "red", "--limit", 0, fails=True)
    assert "not an index" in elip("search", tmp_path, "red", fails=True)
    (tmp_path / "empty").mkdir()
    assert "holds no images" in elip("index", tmp_path / "empty", "--model", run, "--out", tmp_path / "new", fails=True)
    assert not (tmp_path / "new").exists()
    os.truncate(next(indexed.glob("store/states-*")), 100)
    assert "cut short" in elip("search", indexed, "red", fails=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close(models, photos, tmp_path, device, precision):
    models().save(tmp_path / "model")
    loading = {"device": device, "precision": precision}
    index = Index.build(tmp_path / "photos", tmp_path / "index", tmp_path / "model", FINE, **loading)
    assert scores_of(index) == expected(models(), photos, tolerance=0.05)
