import csv
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
import torch
from PIL import Image
from torch.testing import assert_close

from elip import ElipError, Reranker
from elip.backbones import Preprocessing
from elip.data.options import SourceOptions
from elip.data.preparation import prepare
from elip.data.sources import ImageRef, Row
from elip.evaluation import trec
from elip.evaluation.tasks import task_of_rows
from elip.model.attention import attention_maps
from elip.model.tower import PromptedTower
from elip.training.trainer import train
from tests.helpers import (
    TEXTS,
    append,
    picture,
    random_pixels,
    randomize_fitted_scores,
    read_json,
    trec_eval,
    write_files,
    write_photos,
)
from tests.tiny_models import DEPTH, WORDS


def plain_recalls(model, table, top_k):
    with table.open() as file:
        rows = list(csv.DictReader(file))
    paths = list(dict.fromkeys(row["filepath"] for row in rows))
    arguments = [row["title"] for row in rows], [table.parent / path for path in paths]
    final = model.score(*arguments)
    model.fusion = {"first_stage": 1}
    ranks = {"first_stage": [], "reranked": []}
    for row, first, second in zip(rows, model.score(*arguments), final, strict=True):
        order = first.argsort(descending=True).tolist()
        reordered = sorted(order[:top_k], key=lambda image: -second[image]) + order[top_k:]
        for stage, ranking in (("first_stage", order), ("reranked", reordered)):
            ranks[stage].append(ranking.index(paths.index(row["filepath"])))
    return {
        stage: {f"recall@{k}": pytest.approx(100 * sum(r < k for r in found) / len(rows)) for k in (1, 5, 10)}
        for stage, found in ranks.items()
    }


@pytest.mark.parametrize("family", ["open_clip", "siglip", "blip2"])
@pytest.mark.parametrize(("top_k", "cache_gb"), [(7, 1), (7, 2e-5), (500, 0)])
@pytest.mark.slow
def test_results_equal_a_plain_two_stage_ranking(elip, plain, scenes, recipe, tmp_path, family, top_k, cache_gb):
    torch.manual_seed(0)
    model = Reranker(plain(family).backbone, replace(recipe, prompt_layer=0))
    randomize_fitted_scores(model).save(tmp_path / "model")
    options = ["--top-k", top_k, "--cache-gb", cache_gb, "--precision", "fp32"]
    elip("eval", scenes[0], "--model", tmp_path / "model", "--out", tmp_path, *options)
    results = read_json(tmp_path / "results.json")
    assert (results["queries"], results["images"], results["top_k"]) == (120, 60, min(top_k, 60))
    expected = plain_recalls(model, scenes[0], top_k)
    assert {stage: {name: results[stage][name] for name in expected[stage]} for stage in expected} == expected


@pytest.mark.parametrize(("cache_gb", "decodings"), [(1, 16), (0, 32)])
def test_an_image_is_decoded_once_or_at_most_twice(monkeypatch, elip, run, scenes, tmp_path, cache_gb, decodings):
    load, calls = Preprocessing.load, []
    monkeypatch.setattr(Preprocessing, "load", lambda *arguments: calls.append(1) or load(*arguments))
    elip("eval", scenes[1], "--model", run, "--out", tmp_path, "--cache-gb", cache_gb, "--no-report")
    assert len(calls) == decodings


def test_equal_captions_are_one_query_with_all_their_images(elip, tiny, tmp_path):
    table = write_photos(tmp_path, 12, caption=lambda number: ["red circle", "Red  Circle "][number % 2])
    elip("eval", table, "--backbone", tiny("clip"), "--out", tmp_path)
    results = read_json(tmp_path / "results.json")
    assert (results["queries"], results["images"], results["first_stage"]["recall@1"], results["reranked"]) == (
        1,
        12,
        100,
        None,
    )


@pytest.mark.parametrize("content", [None, b"not an image"])
def test_a_bad_image_stops_evaluation_unless_it_may_be_skipped(elip, run, tmp_path, content):
    table = write_photos(tmp_path, 6)
    (tmp_path / "2.png").unlink() if content is None else (tmp_path / "2.png").write_bytes(content)
    command = ["eval", table, "--model", run, "--out", tmp_path / "out"]
    assert f"photos.tsv, line 4: {tmp_path / '2.png'}" in elip(*command, fails=True)
    assert not (tmp_path / "out/results.json").exists()
    assert "Skipped 1 images" in elip(*command, "--skip-bad-images")
    results = read_json(tmp_path / "out/results.json")
    assert (results["queries"], results["images"], results["skipped_images"]) == (5, 5, [str(tmp_path / "2.png")])
    assert "--overwrite" in elip(*command, "--skip-bad-images", fails=True)


def test_an_image_without_a_caption_stays_in_the_gallery(elip, run, tmp_path):
    table = write_photos(tmp_path, 4)
    shutil.copy(tmp_path / "0.png", tmp_path / "extra.png")
    append(table, "extra.png\t")
    assert "4 queries, 5 images" in elip("eval", table, "--model", run, "--out", tmp_path)


@pytest.mark.parametrize(
    ("options", "printed"),
    [([], "2 images (test split)"), (["--split", "train"], "3 images (train split)"), (["--split", "all"], "6 images")],
)
def test_the_test_split_is_the_default(elip, run, tmp_path, options, printed):
    splits = ["train", "Test", "val", "train", "test", "restval"]
    table = write_photos(tmp_path, 6, caption=lambda number: f"photo {number}\t{splits[number]}")
    table.write_text(table.read_text().replace("title", "title\tsplit"))
    assert printed in elip("eval", table, "--model", run, "--out", tmp_path, *options)


def test_cached_features_are_reused_and_never_stale(monkeypatch, elip, tiny, tmp_path):
    table, load, decoded = write_photos(tmp_path, 8, caption=WORDS.__getitem__), Preprocessing.load, []

    def count_decoded_files(preprocessing, image):
        if not isinstance(image, Image.Image):  # loading a backbone checks its preprocessing on a generated image
            decoded.append(image)
        return load(preprocessing, image)

    monkeypatch.setattr(Preprocessing, "load", count_decoded_files)

    def score(family="clip"):
        decoded.clear()
        elip("eval", table, "--backbone", tiny(family), "--precision", "fp32", "--out", tmp_path, "--overwrite")
        return len(decoded), read_json(tmp_path / "results.json")["first_stage"]

    _, before = score()
    assert score() == (0, before)
    stamp = (tmp_path / "3.png").stat()
    picture(99).save(tmp_path / "3.png")
    os.utime(tmp_path / "3.png", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    table.write_text(table.read_text().replace(f"\t{WORDS[5]}\n", f"\t{WORDS[12]} {WORDS[9]}\n"))
    count, after = score()
    assert (count, score("siglip")[0]) == (1, 8)
    monkeypatch.setenv("ELIP_CACHE", str(tmp_path / "empty"))
    assert score() == (8, after)
    assert after != before


def test_trec_eval_scores_the_exported_files_as_we_do(elip, run, scenes, tmp_path):
    elip("eval", scenes[0], "--model", run, "--top-k", 7, "--trec", "--out", tmp_path)
    results = read_json(tmp_path / "results.json")
    qrels = pytrec_eval.parse_qrel((tmp_path / "trec/qrels.txt").read_text().splitlines())
    for stage in ("first_stage", "reranked"):
        lines = (tmp_path / f"trec/{stage}.run").read_text().splitlines()
        for name, values in trec_eval(qrels, pytrec_eval.parse_run(lines)).items():
            assert results[stage][name] == pytest.approx(np.mean(values))


@pytest.fixture
def judged(tmp_path):
    """A gallery without captions, and the options that give it queries."""
    (tmp_path / "gallery").mkdir()
    for number in range(6):
        picture(number).save(tmp_path / f"gallery/my {number}.png")
    (tmp_path / "queries.tsv").write_text(f'"Query_ID"\t"Text"\na\t{TEXTS[0]}\n\n"b"\t"{TEXTS[1]}"\n')
    (tmp_path / "qrels.txt").write_text("a 0 my%200.png 2\na 0 my%201 1\na 0 my%202.png 0\nb 0 gallery/my%205.png 1\n")
    return [tmp_path / "gallery", "--queries", tmp_path / "queries.tsv", "--qrels", tmp_path / "qrels.txt"]


def test_another_engines_results_are_reranked_and_compared_with_their_own_order(elip, run, judged, tmp_path):
    theirs = {"a": {4: 9.0, 1: 8.0, 3: 7.0, 0: -1.0}, "b": {2: 0.5, 3: 0.1}}
    lines = (f"{q} Q0 my%20{image}.png 1 {score} bm25\n" for q, own in theirs.items() for image, score in own.items())
    (tmp_path / "theirs.run").write_text("".join(lines))
    options = ["--candidates", tmp_path / "theirs.run", "--model", run, "--precision", "fp32"]
    assert "candidates" in elip("eval", *judged, *options, "--out", tmp_path)
    results = read_json(tmp_path / "results.json")
    scores = Reranker.load(run, precision="fp32").score(TEXTS[:2], sorted((tmp_path / "gallery").iterdir())).tolist()
    ours = {query: {image: row[image] for image in theirs[query]} for query, row in zip("ab", scores, strict=True)}
    for stage, ranked in (("first_stage", theirs), ("reranked", ours)):
        named = {query: {str(image): score for image, score in own.items()} for query, own in ranked.items()}
        for name, values in trec_eval({"a": {"0": 2, "1": 1}, "b": {"5": 1}}, named).items():
            assert results[stage][name] == pytest.approx(np.mean(values))


@pytest.mark.parametrize(
    ("line", "message"),
    [("a 0 gone.png 1", "line 5: gone.png"), ("c 0 my%201 1", "lacks"), ("a 0 my 1.png 1", "line 5: expected")],
)
def test_judgements_that_do_not_fit_are_named(elip, run, judged, tmp_path, line, message):
    append(tmp_path / "qrels.txt", line)
    assert message in elip("eval", *judged, "--model", run, "--out", tmp_path, fails=True)


def build_task(names):
    return task_of_rows([Row(ImageRef(f"gallery/{name}"), f"photo of {name}", "") for name in names], "all")


def read_grades(directory, qrels, queries=None):
    queries_path = write_files(directory, queries or {"queries.tsv": "q1\ta lamp\nq2\ta desk\n"})
    qrels_path = write_files(directory, {"qrels.txt": qrels})
    task = trec.with_qrels(build_task(["a.png", "b c.png"]), queries_path, qrels_path, SourceOptions())
    return task.grades.toarray().tolist()


@pytest.mark.parametrize(
    "qrels",
    [
        "q1 0 a 2.0\nq1 0 b%20c 0.0\nq2\t0 b%20c 1.0\n",
        "query-id\tcorpus-id\tscore\nq1\ta\t2\nq1\tb c\t0\nq2\tb c\t1\n",
        "q1\ta\t2\nq2\tb c.png\t1\n",
        "q1 a 2\nq2 b%20c 1\n",
        '"label","docno","qid"\r\n2,"a","q1"\r\n1,"b c","q2"\r\n',
        "Query ID;Doc ID;Relevance\nq1;a;2,0\n;;\nq2;b c;1,0\n",
        "topic iteration item judgement\nq1 0 a 2\nq2 0 b%20c 1\n",
    ],
)
def test_qrels_layouts_give_equal_grades(tmp_path, qrels):
    assert read_grades(tmp_path, qrels) == [[2, 0], [0, 1]]


def test_beir_queries_are_read(tmp_path):
    queries = {"queries.jsonl": '{"_id": "q2", "text": "a desk", "metadata": {}}\n{"_id": "q1", "text": "a lamp"}\n'}
    assert read_grades(tmp_path, "q1 a 2\nq2 b%20c 1\n", queries) == [[0, 1], [2, 0]]


@pytest.mark.parametrize("line", ["q2 a 1", "q2 0 a nan", "q2 0 a high"])
def test_qrels_line_in_another_layout_is_rejected(tmp_path, line):
    with pytest.raises(ElipError, match="line 2: expected `query_id 0 image_id grade`"):
        read_grades(tmp_path, f"q1 0 a 1\n{line}\n")


def test_exported_qrels_name_the_same_images(tmp_path):
    task = build_task(["a b.png", "a%20b.png", "a%2520b.png", "x/a b.png", "a b.png.jpg", "c#d.png", "c/d.png"])
    trec.export(tmp_path / "trec", task, {})
    loaded = trec.with_qrels(task, tmp_path / "trec/queries.tsv", tmp_path / "trec/qrels.txt", SourceOptions())
    assert np.array_equal(loaded.grades.toarray(), np.eye(7))


def test_images_seen_in_training_are_reported_by_bytes_and_by_name(elip, recipe, data, scenes, tmp_path):
    table = write_photos(tmp_path / "train", 12)
    for number, name in enumerate(["COCO_val2014_000000000042.png", "1000268201_693b08cb0e.png"], 50):
        picture(number).save(table.parent / name)
        append(table, f"{name}\tphoto {number}")
    prepare(table, tmp_path / "data", recipe)
    train(tmp_path / "data", tmp_path / "first", recipe)
    train(data, tmp_path / "second", recipe, init=tmp_path / "first")
    (tmp_path / "test").mkdir()
    seeds = {"renamed.png": 3, "000000000042.png": 60, "1000268201.png": 61, "0.png": 62, "000000000043.png": 63}
    for name, seed in seeds.items():
        picture(seed).save(tmp_path / "test" / name)
    (tmp_path / "test/metadata.csv").write_text("file_name,text\n" + "".join(f"{n},{n}\n" for n in seeds))
    printed = elip("eval", tmp_path / "test", "--model", tmp_path / "second", "--out", tmp_path)
    overlap = read_json(tmp_path / "results.json")["overlap"]
    assert ([Path(name).name for name in overlap["examples"]], overlap["same_bytes"]) == (list(seeds)[:3], 1)
    assert "saw 3 of these 5 images" in printed
    assert "No image here has the bytes" in elip(
        "eval", scenes[1], "--model", tmp_path / "second", "--out", tmp_path / "b"
    )


def test_adaptation_on_class_folders_is_validated_by_map(elip, run, tiny, tmp_path):
    for seed in range(48):
        colour = ("red", "green", "blue")[seed % 3]
        (tmp_path / "train" / colour).mkdir(parents=True, exist_ok=True)
        Image.blend(picture(seed), Image.new("RGB", (48, 40), colour), 0.6).save(
            tmp_path / f"train/{colour}/{seed}.png"
        )
    preparing = ["--backbone", tiny("open_clip"), "--group-size", 12, "--validation-share", 0.3]
    elip("prepare", tmp_path / "train", *preparing, "--out", tmp_path / "data")
    training = ["--init", run, "--hidden-size", 32, "--max-steps", 40, "--learning-rate", 0.01]
    assert "validation map" in elip("train", "--data", tmp_path / "data", *training, "--out", tmp_path / "run")
    saved = read_json(tmp_path / "run/run.json")["saved"]
    assert saved["reranked"]["map"] > saved["first_stage"]["map"] + 10


def test_the_report_is_one_file_in_which_markup_stays_text(elip, run, tmp_path):
    table = write_photos(tmp_path, 12, caption=lambda n: f'{WORDS[n]} <script src="//x">{n}</script>')
    model = Reranker.load(run)
    model.domain.whitening.zero_()  # opens the gates, since the report shows only queries whose ranking changed
    model.save(tmp_path / "model")
    elip("eval", table, "--model", tmp_path / "model", "--out", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script" in page
    assert "<script" not in page
    assert {source[:10] for source in re.findall(r'src="([^"]*)"', page)} == {"data:image"}
    assert page.count("<polyline") == 2


@pytest.mark.parametrize("attention", ["full", "readonly"])
def test_attention_maps_are_the_librarys_own_weights(plain, attention):
    library, pixels, weights = plain("clip"), random_pixels(1)[0], []
    prompts = torch.randn(3, library.backbone.stem.width)

    def note(module, args, kwargs):
        x, mask = kwargs["hidden_states"][0], kwargs.get("attention_mask")
        q, k = (f(x).unflatten(1, (module.num_heads, -1)).transpose(0, 1) for f in (module.q_proj, module.k_proj))
        weights.append((q @ k.mT * module.scale + (0 if mask is None else mask[0])).softmax(-1).mean(0))

    with library.blocks[-1].self_attn.register_forward_pre_hook(note, with_kwargs=True):
        library.images(pixels[None])
        library.pair(pixels, "one", prompts, attention, DEPTH - 1)
    maps = attention_maps(PromptedTower(library.backbone, attention == "readonly", DEPTH - 1), pixels, prompts)
    count = maps.plain.numel()
    rows = weights[1][:4, 4:] if attention == "full" else weights[1][-4:, 1 : 1 + count]
    assert_close([each.flatten() for each in maps], [weights[0][0, 1:], rows[0], rows[1:].mean(0)])


@pytest.mark.parametrize("family", ["open_clip", "siglip", "blip2"])
def test_explain_writes_a_picture(elip, plain, recipe, tmp_path, family):
    Reranker(plain(family).backbone, recipe).save(tmp_path / "model")
    picture(0).save(tmp_path / "in.png")
    command = ["explain", "one red circle", tmp_path / "in.png", "--model", tmp_path / "model"]
    elip(*command, "--out", tmp_path / "out.png")
    assert Image.open(tmp_path / "out.png").width > 4 * 224
    assert "already exists" in elip(*command, "--out", tmp_path / "in.png", fails=True)
