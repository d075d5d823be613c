"""Each score's figures, the other direction, and `explain`, against `Reranker.score` on every pair."""

import csv
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from elip import Reranker, evaluate
from elip.evaluation.explanation import shares, word_maps
from elip.model.attention import attention_maps
from elip.model.pooling import PROMPT_SCALES, PoolingTower
from tests.helpers import picture, random_pixels, read_json


@pytest.fixture(scope="module")
def gallery(run, scenes):
    """The model, its first stage [captions, images], the positives, and a function that scores with some fusion."""
    model, rows = Reranker.load(run), list(csv.DictReader(scenes[1].open()))
    names, texts = list(dict.fromkeys(row["filepath"] for row in rows)), [row["title"] for row in rows]
    images = [scenes[1].parent / name for name in names]
    positive = np.array([[row["filepath"] == name for name in names] for row in rows])

    def score(fusion, fades=True):
        other = Reranker.load(run)
        other.fusion, other.domain = fusion, other.domain if fades else None
        return other.score(texts, images).numpy()

    return model, (model.encode_text(texts) @ model.encode_images(images).T).numpy(), positive, score


def mrr(first, final, positive, top_k):
    ranks = []
    for before, after, own in zip(first, final, positive, strict=True):
        order = list(np.argsort(-before))
        order[:top_k] = sorted(order[:top_k], key=lambda place: -after[place])
        ranks.append(1 + own[order].argmax())
    return pytest.approx(100 * np.mean(1 / np.array(ranks)))


def test_each_score_alone_and_the_mix_without_it(elip, gallery, run, scenes, tmp_path):
    model, first, positive, score = gallery
    printed = elip("eval", scenes[1], "--model", run, "--top-k", 7, "--out", tmp_path)
    results = read_json(tmp_path / "results.json")
    assert list(results["scores"]) == list(model.scores)
    for name, found in results["scores"].items():
        assert found["alone"]["mrr"] == mrr(first, score({name: 1}, fades=False), positive, 7)
        others = {other: weight for other, weight in model.fusion.items() if other != name}
        assert found["without"]["mrr"] == mrr(first, score(others), positive, 7)
        assert re.search(rf"{name} .* {found['alone']['recall@1']:.1f} +{found['without']['recall@1']:.1f}", printed)
    assert "the mix without it" in (tmp_path / "report.html").read_text()


def test_a_subset_of_the_scores_reranks(elip, gallery, run, scenes, tmp_path):
    model, first, positive, score = gallery
    results = evaluate(scenes[1], tmp_path, model=str(run), scores=("First-Stage,adapter",), top_k=7)
    assert results.fusion == {name: model.fusion[name] for name in ("first_stage", "adapter")}
    assert results.reranked["mrr"] == mrr(first, score(results.fusion), positive, 7)
    command = "eval", scenes[1], "--model", run, "--out", tmp_path / "other"
    assert "no score 'words'" in elip(*command, "--scores", "words", fails=True)


def test_images_as_queries_equal_a_plain_ranking_of_the_captions(gallery, run, scenes, tmp_path):
    model, first, positive, score = gallery
    one, usual, both = (
        evaluate(scenes[1], tmp_path / way, model=str(run), direction=way, top_k=5)
        for way in ("image-to-text", "text-to-image", "both")
    )
    assert (one.queries, one.captions) == (16, 32)
    assert one.first_stage["mrr"] == mrr(first.T, first.T, positive.T, 5)
    assert one.reranked["mrr"] == mrr(first.T, score(model.fusion).T, positive.T, 5)
    assert (both.scores, both.reranked, both.image_to_text.scores) == (usual.scores, usual.reranked, one.scores)
    assert len(read_json(tmp_path / "both/clip_benchmark.json")["metrics"]) == 6


def test_the_shares_add_up_to_the_score_and_two_images_stand_side_by_side(elip, gallery, run, scenes, tmp_path):
    model, images = gallery[0], [scenes[1].parent / f"test/0000{number}.png" for number in (0, 1)]
    for query in ("one red circle", "an unheard-of zebra"):
        assert_close(sum(shares(model, query, images).values()), model.score(query, images)[0])
    first, second = model.score("one red circle", images)[0].tolist()
    printed = elip("explain", "one red circle", *images, "--model", run, "--out", tmp_path / "maps.png")
    assert re.search(rf"final score +{first:.4f} +{second:.4f} +{re.escape(f'{first - second:+.4f}')}", printed)
    assert Image.open(tmp_path / "maps.png").height == 4 * 254  # for each image, two rows hold its 7 panels


def test_a_words_map_sums_its_tokens_shares_of_the_patches(gallery):
    model = gallery[0]
    words = ["red", "unpronounceable", "circle"]
    maps = word_maps(model, " ".join(words), model.backbone.spec.preprocessing.load(picture(0)))
    counts = [float((model.backbone.query_tokens([word]) >= 0).sum()) for word in words]
    assert counts[1] > 1
    assert [own.sum().item() for own in maps] == pytest.approx(counts, abs=1e-4)
    assert not torch.allclose(maps[0], maps[2], atol=1e-3)


def test_the_pooling_layers_map_is_the_librarys_own_attention(plain):
    library, pixels, seen = plain("siglip"), random_pixels(1)[0], []
    prompts, attention = torch.randn(2, 32), library.model.vision_model.head.attention
    with attention.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs[1].flatten())):
        for own in (0 * prompts, prompts):
            library.pooled_pair(pixels, "one", *(own * torch.tensor(PROMPT_SCALES)[:, None]))
    maps = attention_maps(PoolingTower(library.backbone), pixels, prompts)
    assert_close([maps.plain.flatten(), maps.prompted.flatten()], seen)
