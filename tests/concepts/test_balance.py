"""The balanced subset, and the three classifiers."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional as F

from elip import ElipError
from elip.backbones import Backbone, load_backbone
from elip.concepts.balance import choose_subset
from elip.concepts.classification import classify
from elip.concepts.linear import fit_weights
from elip.concepts.options import BalanceOptions, EncoderOptions, MatchOptions
from elip.concepts.vocabulary import Concept, inherit_match_options, save_concepts
from elip.data.prepared import PreparedData
from tests.helpers import picture, read_json, write_photos
from tests.tiny_models import WORDS

COLOURS = ["red"] * 14 + ["blue"] * 8 + ["green"] * 2 + ["circle"] * 6
CAPTIONS = [f"{colour} {['one', 'two', 'three'][n % 3]} {'square ' * (n // 3)}" for n, colour in enumerate(COLOURS)]
PROMPTS = ("one {}", "{} above")


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "concepts.txt").write_text("red\nblue\ngreen\nyellow\n")
    return write_photos(tmp_path / "pool", len(CAPTIONS), caption=CAPTIONS.__getitem__)


def zero_shot(backbone, name):
    return F.normalize(backbone.encode_text([prompt.format(name) for prompt in PROMPTS]).mean(0), dim=0)


def test_each_concept_keeps_the_images_whose_captions_are_nearest_its_synonyms(tiny):
    backbone = load_backbone(tiny("clip"), precision="fp32")
    concepts, images = [Concept("red", ("green",)), Concept("blue")], [number // 2 for number in range(len(CAPTIONS))]
    batches = pa.table({"caption": CAPTIONS, "image": images}).to_batches(7)
    table, kept = choose_subset(concepts, batches, backbone, BalanceOptions(per_concept=5), PROMPTS, 0)
    for number, concept in enumerate(concepts):
        scores = backbone.encode_text(CAPTIONS) @ torch.stack([zero_shot(backbone, s) for s in concept.synonyms]).T
        order = scores.mean(1).argsort(descending=True).tolist()
        expected = list(dict.fromkeys(images[row] for row in order if COLOURS[row] in concept.synonyms))[:5]
        assert [row["image"] for row in table.to_pylist() if row["concept"] == number] == expected
    assert [(concept.matches, concept.kept) for concept in kept] == [(16, 5), (8, 4)]


@pytest.mark.parametrize(
    ("flags", "expected_counts"),
    [
        (["--plurals"], [4, 4]),
        (["--plurals", "--context", "field"], [2, 3]),
    ],
)
def test_prepare_and_fit_match_the_counted_captions(elip, tiny, tmp_path, flags, expected_counts):
    captions = [
        "dog field",
        "dog road",
        "dogs field",
        "dogs road",
        "fox field",
        "foxes field",
        "foxes road",
        "field foxes",
    ]
    source = write_photos(tmp_path / "pool", len(captions), caption=captions.__getitem__)
    (tmp_path / "concepts.txt").write_text("dog\nfox\n")
    counts_path, backbone_flags = tmp_path / "counts.json", ["--backbone", tiny("open_clip")]
    elip("concepts", "count", tmp_path / "concepts.txt", source, "--out", counts_path, *flags)
    assert [entry["actual_freq"] for entry in read_json(counts_path).values()] == expected_counts
    elip("prepare", source, "--concepts", counts_path, "--out", tmp_path / "data", *backbone_flags)
    elip("concepts", "fit", counts_path, source, "--per-concept", 4, "--out", tmp_path / "fit", *backbone_flags)
    for path in (tmp_path / "data/manifest.json", tmp_path / "fit/classifier.json"):
        assert [concept["matches"] for concept in read_json(path)["concepts"]] == expected_counts


def test_stored_match_options_can_be_extended_but_must_agree():
    concepts = [Concept("dog", match_options=MatchOptions(context="field")), Concept("fox")]
    options = BalanceOptions(plurals=True, context="road")
    assert inherit_match_options(options, concepts) == options
    with pytest.raises(ElipError, match="different --plurals or --context"):
        inherit_match_options(options, [*concepts, Concept("yak", match_options=MatchOptions(plurals=True))])


@pytest.mark.parametrize("num_general", [0, 5])
def test_prepare_embeds_only_the_images_that_it_keeps(monkeypatch, elip, tiny, pool, tmp_path, num_general):
    encode, embedded = Backbone.encode_images, []
    monkeypatch.setattr(Backbone, "encode_images", lambda self, pixels: embedded.extend(pixels) or encode(self, pixels))
    options = ["--concepts", tmp_path / "concepts.txt", "--per-concept", 4, "--num-general", num_general]
    printed = elip("prepare", pool, "--backbone", tiny("clip"), "--out", tmp_path / "data", *options)
    assert "2 of 4 concepts have 4 images" in printed
    assert "yellow: 0\n  green: 2" in printed
    data = PreparedData(tmp_path / "data")
    assert len(embedded) == len(data.sources) == 10 + num_general
    assert [concept.kept for concept in data.manifest.concepts] == [4, 4, 2, 0]
    assert "need --concepts" in elip("prepare", pool, "--out", tmp_path / "other", "--per-concept", 4, fails=True)


@pytest.mark.parametrize("with_split", [False, True])
def test_a_pool_of_urls_becomes_a_table_to_download(elip, tiny, pool, tmp_path, with_split):
    columns = {"URL": [f"https://example.invalid/{n}.jpg" for n in range(len(CAPTIONS))], "TEXT": CAPTIONS}
    splits = {"split": ["test" if colour == "green" else "train" for colour in COLOURS]} if with_split else {}
    pq.write_table(pa.table(columns | splits), tmp_path / "urls.parquet")
    options = ["--concepts", tmp_path / "concepts.txt", "--per-concept", 3, "--backbone", tiny("clip")]
    printed = elip("prepare", tmp_path / "urls.parquet", *options, "--out", tmp_path / "out")
    assert f"img2dataset --url_list {tmp_path / 'out/subset.parquet'} --input_format parquet --url_col url" in printed
    rows = pq.read_table(tmp_path / "out/subset.parquet").to_pylist()
    assert [row["concept"] for row in rows] == ["red"] * 3 + ["blue"] * 3 + ["green"] * 2 * (not with_split)
    assert all(CAPTIONS[columns["URL"].index(row["url"])] == row["caption"] for row in rows)


def test_the_linear_classifier_learns_what_the_prompts_get_wrong():
    torch.manual_seed(0)
    centres, labels = torch.randn(3, 64), torch.arange(3).repeat(40)
    images = F.normalize(centres[labels] + 0.5 * torch.randn(120, 64), dim=-1)
    texts = F.normalize(torch.randn(64) + 0.05 * torch.randn(3, 2, 64) + 0.01 * centres.roll(1, 0)[:, None], dim=-1)
    start = F.normalize(texts.mean(1), dim=-1)
    weights = fit_weights(images[:, None], labels, texts, 600, 0)
    assert ((images @ start.T).argmax(1) == labels).float().mean() < 0.6
    assert ((images @ weights.T).argmax(1) == labels).float().mean() > 0.9
    # Adam's first step moves every weight by the rate, and the average with the zero-shot weights halves that.
    assert (fit_weights(images[:, None], labels, texts, 1, 0) - start).abs().median() == pytest.approx(5e-6, rel=0.02)


@pytest.fixture
def classes(tmp_path):
    """Seven class folders of unequal sizes."""
    for number in range(28):
        folder = tmp_path / "classes" / WORDS[int((2 * number + 0.25) ** 0.5 - 0.5)].title()
        folder.mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"{number}.png")
    return tmp_path / "classes"


@pytest.mark.parametrize("method", ["zero-shot", "real-prompt"])
def test_predictions_and_accuracy_equal_a_plain_classifier(tiny, classes, method):
    concepts = [Concept(word, matches=9 - n, prompt_name=WORDS[n + 7]) for n, word in enumerate(WORDS[:7])]
    encoder = EncoderOptions(backbone=tiny("clip"), precision="fp32", prompts=PROMPTS)
    summary, predictions = classify(classes, concepts, encoder=encoder, method=method)
    backbone, paths = load_backbone(tiny("clip"), precision="fp32"), sorted(classes.glob("*/*"))
    weights = torch.stack([zero_shot(backbone, c.name if method == "zero-shot" else c.prompt_name) for c in concepts])
    pixels = torch.stack([torch.tensor(backbone.spec.preprocessing.load(path)) for path in paths])
    guesses = (backbone.encode_images(pixels)[:, 0] @ weights.T).topk(5).indices
    assert [prediction.concepts for prediction in predictions] == [[WORDS[n] for n in row] for row in guesses]
    labels = torch.tensor([WORDS.index(path.parent.name.lower()) for path in paths])
    right = 100.0 * (guesses == labels[:, None])
    per_class = torch.stack([right[labels == number, 0].mean() for number in range(7)])
    expected = {"top1": right[:, 0], "top5": right.sum(1), "mean_per_class": per_class}
    expected |= {"head": per_class[:6], "tail": per_class[6:]}
    assert summary.accuracy == {name: pytest.approx(values.mean().item()) for name, values in expected.items()}


@pytest.mark.parametrize("family", ["clip", "blip2"])
def test_fit_then_classify_a_folder(elip, tiny, pool, tmp_path, family):
    fit = ["concepts", "fit", tmp_path / "concepts.txt", pool, "--per-concept", 4, "--out", tmp_path / "linear"]
    assert "Fitted 5 steps on 10 images" in elip(*fit, "--backbone", tiny(family))
    command = ["classify", pool.parent, "--classifier", tmp_path / "linear"]
    (pool.parent / "broken.png").write_text("no")
    assert "30 images, 0 with labels: real-linear" in elip(*command, "--out", tmp_path / "out")
    with (tmp_path / "out/predictions.csv").open() as file:
        assert {row["prediction"] for row in csv.DictReader(file)} <= {"red", "blue", "green", "yellow"}
    assert read_json(tmp_path / "out/classification.json")["skipped_images"] == [str(pool.parent / "broken.png")]
    assert elip(*command).count(".png\t") == 30
    assert "was made with another" in elip(*command, "--backbone", tiny("siglip"), fails=True)


def test_labels_come_from_folders_ids_or_a_column(elip, tiny, classes, tmp_path):
    backbone = ["--backbone", tiny("clip")]
    assert "28 with labels: zero-shot" in elip("classify", classes, *backbone)
    save_concepts([Concept("red", id=WORDS[0]), Concept("green", (WORDS[1],))], tmp_path / "c.json")
    printed = elip("classify", classes, "--concepts", tmp_path / "c.json", *backbone)
    assert "28 images, 3 with labels" in printed
    assert f"not scored:\n  {WORDS[2].title()}" in printed
    rows = [{"file": str(path), "label": path.parent.name} for path in classes.glob("*/*")]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    assert "28 with labels" in elip("classify", tmp_path / "t.json", *backbone)
    assert "--concepts FILE" in elip("classify", classes / WORDS[1].title(), *backbone, fails=True)
    assert "with counts" in elip("classify", classes, "--method", "real-prompt", fails=True)
