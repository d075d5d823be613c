"""The named benchmarks, from small copies of their publishers' layouts."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from elip import Reranker
from elip.evaluation import evaluator, paper
from elip.evaluation.benchmarks import BENCHMARKS
from elip.evaluation.occlusion import occluded_instances
from tests.helpers import launch, picture, read_json
from tests.tiny_models import WORDS

IDS = [42, 139, 7, 581_929, 300, 12]
CAPTIONS = [[f"{WORDS[n]} {WORDS[n + 1]}", "one red circle" if n < 2 else WORDS[n + 5]] for n in range(len(IDS))]
TEXTS = [text for own in CAPTIONS for text in own]
FILES = [f"val2014/COCO_val2014_{number:012d}.jpg" for number in IDS]
OCCLUDED = "karpathy_test_cat_id_2_occ_img_negative_img.json"


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(content).save(path) if isinstance(content, int) else path.write_text(json.dumps(content))
    return path


def karpathy(folder):
    images = [
        {"filepath": "val2014", "filename": file[8:], "split": "test", "sentences": [{"raw": text} for text in own]}
        for file, own in zip(FILES, CAPTIONS, strict=True)
    ]
    unused = {"filepath": "train2014", "filename": "gone.jpg", "split": "restval", "sentences": [{"raw": "red"}]}
    return save(folder / "dataset_coco.json", {"images": [unused, *images], "dataset": "coco"})


def lavis(folder):
    records = [{"image": file, "caption": own} for file, own in zip(FILES, CAPTIONS, strict=True)]
    return save(folder / "annotations/coco_karpathy_test.json", records)


def coco_captions(folder):
    images = [{"id": number, "file_name": file[8:]} for number, file in zip(IDS, FILES, strict=True)]
    annotations = [{"image_id": n, "caption": text} for n, own in zip(IDS, CAPTIONS, strict=True) for text in own]
    return save(folder / "annotations/captions_val2014.json", {"images": images, "annotations": annotations})


def elips_table(folder):
    """The authors' own paths, and later rows whose path is not their image: the map is the ground truth."""
    rows = [f"/scratch/coco/{FILES[row % len(FILES)]}\t{text}\n" for row, text in enumerate(TEXTS)]
    (folder / "coco_test.csv").write_text("filepath\ttitle\n" + "".join(rows))
    save(folder / "coco_test_txtid2imgid.json", {str(row): row // 2 for row in range(len(TEXTS))})
    return folder / "coco_test.csv"


@pytest.fixture
def coco(tmp_path):
    for seed, file in enumerate(FILES):
        save(tmp_path / "coco" / file, seed)
    return tmp_path / "coco"


@pytest.fixture
def occluded(coco):
    positives = {"1": [IDS[0]], "18": [IDS[0], str(IDS[1])], "90": [IDS[5]], "2": []}
    negatives = {"1": IDS[1:], "18": IDS[3:], "90": IDS[:3], "2": IDS}
    return save(coco / OCCLUDED, {"cat_id_2_occ_img": positives, "cat_id_2_negative_img": negatives})


@pytest.fixture
def imagenet_r(tmp_path):
    folder = tmp_path / "imagenet-r"
    for seed in range(9):
        save(folder / f"n0000000{seed // 3}/art_{seed % 3}.jpg", seed)
    (folder / "README.txt").write_text("Classes:\n\nn00000000 red_circle\nn00000001 blue\nn00000002 green_square\n")
    return folder


def write_imagenet_r_files(folder):
    names = [f"n0000000{seed // 3}/art_{seed % 3}.jpg" for seed in range(9)]
    own = {str(key): names[3 * key : 3 * key + 3] for key in range(3)}
    others = {key: sorted(set(names) - set(images)) for key, images in own.items()}
    save(folder / "imagenet-r-annfile.json", {"cat_id_2_occ_img": own, "cat_id_2_negative_img": others})
    save(folder / "imagenet-r-cat2name.json", {"0": "red_circle", "1": "blue", "2": "green square"})


@pytest.fixture
def score(elip, run, tmp_path):
    def call(*arguments):
        printed = elip("eval", *arguments, "--model", run, "--precision", "fp32", "--out", tmp_path, "--overwrite")
        return read_json(tmp_path / "results.json"), printed

    return call


def plain_precision(scores, positives):
    hits = np.isin(np.argsort(-scores), positives)
    return 100 * (hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean()


@pytest.mark.parametrize("layout", [karpathy, lavis, coco_captions, elips_table])
@pytest.mark.parametrize("by_folder", [False, True])
def test_every_coco_layout_keeps_each_caption_as_a_query(score, run, coco, layout, by_folder):
    file = layout(coco)
    results, printed = score(coco if by_folder else file, "--benchmark", "coco")
    scores = Reranker.load(run, precision="fp32").score(TEXTS, [coco / file for file in FILES])
    ranks = (scores > scores[np.arange(12), np.arange(12) // 2, None]).sum(1)
    assert results["reranked"]["mrr"] == pytest.approx(100 * (1 / (ranks + 1)).mean().item())
    assert "COCO (partial): 12 queries, 6 images" in printed


def test_standard_counts_get_the_plain_name_and_the_published_figures(monkeypatch, score, coco, tiny, tmp_path):
    monkeypatch.setitem(
        BENCHMARKS,
        "flickr",
        replace(BENCHMARKS["flickr"], queries=[12], images=[6], published_first_stage={tiny("open_clip"): (58.78,)}),
    )
    results, printed = score(karpathy(coco), "--benchmark", "flickr")
    assert "Flickr: 12 queries, 6 images (test split)" in printed
    assert "58.8" in printed
    summary = read_json(tmp_path / "clip_benchmark.json")
    assert summary["dataset"] == "flickr30k"
    assert summary["metrics"]["image_retrieval_recall@5"] == pytest.approx(results["reranked"]["recall@5"] / 100)


def test_occluded_coco_ranks_each_class_over_its_own_squashed_images(score, run, coco, occluded):
    results, _ = score(occluded, "--benchmark", "occluded-coco")
    model = Reranker.load(run, precision="fp32")
    squash = replace(model.backbone.spec.preprocessing, resize="squash")
    images = [Image.fromarray(squash.load(coco / file)) for file in FILES]
    dog, toothbrush = model.score(["dog", "toothbrush"], images).numpy()
    expected = plain_precision(dog[[0, 1, 3, 4, 5]], [0, 1]), plain_precision(toothbrush[[5, 0, 1, 2]], [0])
    assert [(row["query"], row["positives"]) for row in results["per_class"]] == [("dog", 2), ("toothbrush", 1)]
    assert [row["reranked"] for row in results["per_class"]] == pytest.approx(expected)
    assert results["reranked"]["map"] == pytest.approx(np.mean(expected))


def test_imagenet_r_is_the_same_from_its_readme_and_from_elips_files(score, imagenet_r):
    from_folder, _ = score(imagenet_r, "--benchmark", "imagenet-r")
    assert [row["query"] for row in from_folder["per_class"]] == ["red circle", "blue", "green square"]
    write_imagenet_r_files(imagenet_r)
    from_files, _ = score(imagenet_r, "--benchmark", "imagenet-r")
    assert from_files["reranked"] == pytest.approx(from_folder["reranked"])


def test_classes_are_asked_for_by_template_or_by_their_most_frequent_name(elip, score, imagenet_r, tmp_path):
    assert score(imagenet_r)[0]["per_class"][1]["query"] == "a photo of a blue."
    save(tmp_path / "concepts.json", [{"name": "blue", "synonyms": ["navy"]}])
    (tmp_path / "captions.txt").write_text("a navy coat\nnavy shoes\nblue sky\n")
    elip("concepts", "count", tmp_path / "concepts.json", tmp_path / "captions.txt", "--out", tmp_path / "counts.json")
    results, _ = score(imagenet_r, "--benchmark", "imagenet-r", "--concepts", tmp_path / "counts.json")
    assert [row["query"] for row in results["per_class"]] == ["red circle", "navy", "green square"]


@pytest.mark.parametrize(
    ("family", "name", "top_k", "rule"),
    [("clip", "flickr", 100, (1, 1)), ("siglip", "flickr", 50, (1, 1)), ("blip2", "occluded-coco", 100, (1, 0.05))],
)
def test_the_papers_depth_and_score_rule_depend_on_the_variant(plain, recipe, family, name, top_k, rule):
    model = Reranker(plain(family).backbone, recipe, {"first_stage": 1, "prompts": 1})
    task = SimpleNamespace(benchmark=BENCHMARKS[name], classes=None)
    assert (paper.default_top_k(task, model), tuple(paper.score_rule(task, model, "text-to-image", None).values())) == (
        top_k,
        rule,
    )


def test_missing_files_are_named_before_any_model_work(monkeypatch, elip, run, coco, tmp_path):
    monkeypatch.setattr(evaluator, "_load", None)
    command = ["eval", "--benchmark", "coco", "--model", run, "--out", tmp_path / "out"]
    assert "caption_datasets.zip" in elip(*command, coco, fails=True)
    table = elips_table(coco)
    (coco / FILES[3]).unlink()
    assert FILES[3] in elip(*command, table, fails=True)
    save(coco / "coco_test_txtid2imgid.json", {"0": 0})
    assert "does not belong to the table" in elip(*command, table, fails=True)
    printed = elip("suite", tmp_path, "--model", run, "--out", tmp_path / "out", fails=True)
    assert all(text in printed for text in ("flickr30k-images", "imagenet-r.tar", OCCLUDED))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_suite_on_two_processes_equals_one(monkeypatch, elip, run, coco, occluded, imagenet_r, tmp_path):
    karpathy(coco)
    names = ["coco", "occluded-coco", "imagenet-r"]
    options = [tmp_path, "--model", run, "--precision", "fp32", "--top-k", 4, "--benchmarks", *names]
    printed = launch("eval/suite.py", *options, "--out", tmp_path / "two")
    assert printed.count("R@10") == 1
    monkeypatch.setenv("ELIP_CACHE", str(tmp_path / "another cache"))
    elip("suite", *options, "--out", tmp_path / "one")
    for name in names:
        assert read_json(tmp_path / "two" / name / "results.json") == read_json(
            tmp_path / "one" / name / "results.json"
        )


def test_the_authors_folders_which_hold_no_images_score_as_ours(elip, run, coco, occluded, imagenet_r, tmp_path):
    def suite(root, out, *options):
        elip("suite", root, "--model", run, "--no-report", "--out", tmp_path / out, *options)
        return {path.parent.name: read_json(path)["reranked"] for path in (tmp_path / out).glob("*/results.json")}

    names = ["--benchmarks", "occluded-coco", "imagenet-r"]
    ours = suite(tmp_path, "ours", *names)
    (tmp_path / "occ_coco").mkdir()
    occluded.move_into(tmp_path / "occ_coco")
    imagenet_r.move(tmp_path / "imagenet_r")
    assert suite(tmp_path, "renamed", *names) == ours

    (root := tmp_path / "standard_benchmarks").mkdir()
    (tmp_path / "occ_coco").move_into(root)
    write_imagenet_r_files(root / "imagenet_r")
    assert suite(root, "apart", *names, "--images", tmp_path) == ours
    assert len(ours) == 2


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


SCENES = {
    "split by a post": ([[box(5, 10, 18, 30), box(26, 10, 40, 30)], [box(18, 2, 26, 38)]], [0]),
    "covered at a side": ([[[5, 5, 35, 5, 35, 12, 20, 12, 20, 28, 35, 28, 35, 35, 5, 35]], [box(20, 12, 45, 28)]], [0]),
    "a part of it": ([[box(2, 2, 46, 38)], [box(10, 10, 35, 30)]], []),
    "side by side": ([[box(2, 2, 20, 30)], [box(20, 2, 40, 30)]], []),
    "split by nothing known": ([[box(2, 2, 10, 20), box(20, 2, 30, 20)], [box(35, 25, 45, 38)]], []),
}


@pytest.mark.parametrize("scene", SCENES)
def test_the_occlusion_rule(scene):
    masks, hidden = SCENES[scene]
    annotations = [{"id": number, "segmentation": mask} for number, mask in enumerate(masks)]
    assert [each["id"] for each in occluded_instances({"height": 40, "width": 48}, annotations)] == hidden


def test_our_occlusion_set_leaves_out_images_with_only_a_clear_instance(score, tmp_path):
    images, annotations = [], []
    for number, (masks, _) in enumerate([*SCENES.values(), ([], [])]):
        images.append({"id": number, "file_name": save(tmp_path / f"{number}.png", number).name})
        images[-1] |= {"height": 40, "width": 48}
        annotations += [{"image_id": number, "category_id": n, "segmentation": mask} for n, mask in enumerate(masks)]
    categories = [{"id": 0, "name": "dog"}, {"id": 1, "name": "post"}]
    file = save(tmp_path / "mine.json", {"images": images, "annotations": annotations, "categories": categories})
    results, printed = score(file, "--benchmark", "occlusion", "--trec")
    assert [(row["query"], row["positives"]) for row in results["per_class"]] == [("dog", 2)]
    ranked = {line.split()[2] for line in (tmp_path / "trec/reranked.run").read_text().splitlines()}
    assert ranked == {"0.png", "1.png", "5.png"}
    assert "Our occlusion set" in printed
    assert "occluded-coco" not in printed + json.dumps(results)
