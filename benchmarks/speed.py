"""The main jobs, small and large, each beside its baseline. `benchmarks.commands` times them as commands.

python -m benchmarks.speed [--out speed.json] [--backbone ViT-B-16:openai]

Without --backbone, it runs on a ViT-B/16 with random weights and downloads nothing. The data is generated.
"""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro
from PIL import Image
from safetensors.torch import save_file

from benchmarks import pairs
from benchmarks.common import report, seconds
from benchmarks.embedding import UsualLoop
from benchmarks.full_text import count_with_fts5
from benchmarks.peak import find_peak, seconds_and_flop
from elip import Index, Reranker
from elip.backbones import load_backbone
from elip.concepts.counting import count
from elip.data.preparation import prepare
from elip.data.prepared import PreparedData
from elip.evaluation.evaluator import evaluate
from elip.evaluation.options import EvalOptions
from elip.model.scores import Objective
from elip.recipes import load_recipe
from elip.storage.cache import cache_folder
from elip.training.sampler import BatchSampler, sized_to
from elip.training.trainer import train
from elip.training.validation import validation_depth

CAPTIONS_PER_IMAGE = 5
COUNTED_PER_IMAGE = 5000
NUM_CONCEPTS = 1000
SEARCH_DEPTH = 100
QUERIES_SCORED = 20
VOCABULARY = 1000


class Job(NamedTuple):
    python: Callable[[], object]
    baseline: Callable[[], float]
    """Its seconds. It gets its model loaded and warm, where ours loads its own, except in `search` and `score`."""


def random_backbone(folder):
    folder.mkdir()
    config = open_clip.get_model_config("ViT-B-16")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return str(folder)


def sentences(number, rng):
    """About as long as COCO's, with words as unevenly frequent."""
    whole = (token.removesuffix("</w>") for token in open_clip.SimpleTokenizer().encoder if token.endswith("</w>"))
    words = np.array([word for word in whole if word.isascii() and word.isalpha()][:VOCABULARY])
    return [" ".join(row) for row in words[rng.zipf(1.2, (number, 11)) % len(words)]]


def write_photos(folder, number, rng, captions_per_image=CAPTIONS_PER_IMAGE, size=(640, 480)):
    """JPEGs, by default of COCO's size, and their table."""
    (folder / "photos").mkdir(parents=True)
    files, texts = [folder / f"photos/{n}.jpg" for n in range(number)], sentences(number * captions_per_image, rng)
    for file in files:
        coarse = Image.fromarray(rng.integers(256, size=(size[1] // 10, size[0] // 10, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(file, quality=90)
    rows = (f"{files[n // captions_per_image]}\t{text}\n" for n, text in enumerate(texts))
    (folder / "photos.tsv").write_text("filepath\ttitle\n" + "".join(rows))
    return files, texts


def counting_job(folder, number, rng):
    words = np.array([f"w{n}" for n in range(20 * NUM_CONCEPTS)])
    captions = [" ".join(row) for row in words[rng.zipf(1.2, (number, 11)) % len(words)].tolist()]
    names, table, concepts = words[100::20][:NUM_CONCEPTS].tolist(), folder / "web.parquet", folder / "concepts.txt"
    pq.write_table(pa.table({"TEXT": captions}), table)
    concepts.write_text("\n".join(names))
    return Job(
        partial(count, concepts, [table]),
        partial(seconds, partial(count_with_fts5, [[name] for name in names], captions)),
    )


def jobs(folder, number, recipe, usual, rates, rng):
    """In order, each once the one before has run. The loop's seconds for some pairs come from its measured `rates`."""
    (files, texts), table = write_photos(folder, number, rng), folder / "photos.tsv"
    embedding = {"images": seconds(partial(usual.images, files)), "texts": seconds(partial(usual.texts, texts))}
    data, run, index = (folder / name for name in ("data", "run", "index"))
    yield "prepare", Job(partial(prepare, table, data, recipe), lambda: sum(embedding.values()))

    prepared, recipe = PreparedData(data), replace(recipe, min_steps=0)
    objectives = {"prompts": Objective(None, recipe.num_negatives, recipe.max_prompted_captions)}
    schedule = BatchSampler(prepared, prepared.features, 100, objectives, sized_to(recipe, number, recipe.group_size))
    validated = len(prepared.relevance.all_captions(prepared.validation_images)) * validation_depth(prepared, recipe)
    loop = sum(len(schedule.batch(*step).pairs["prompts"].cells) for step in schedule.steps()) / rates["training"]
    loop += len(schedule.validated_steps) * validated / rates["evaluation"]
    yield "train", Job(partial(train, data, run, recipe), lambda: loop)

    # Random weights earn no weight in a tuned mix, and a part without weight is not computed.
    model = Reranker.load(run)
    model.fusion = dict.fromkeys(model.scores, 1.0)
    model.save(run / "model", overwrite=True)
    loop = sum(embedding.values()) + len(texts) * min(recipe.top_k, number) / rates["evaluation"]
    job = partial(evaluate, table, folder / "results", EvalOptions(model=str(run)))
    yield "eval", Job(job, lambda: loop)

    yield "index", Job(partial(Index.build, folder / "photos", index, run), lambda: embedding["images"])

    opened, depth = Index.open(index, model), min(SEARCH_DEPTH, number)
    opened.search(texts[1])
    job = partial(opened.search, texts[0], top_k=depth)
    yield "search", Job(job, lambda: depth / rates["evaluation"])

    job = partial(model.score, texts[:QUERIES_SCORED], files)
    yield "score", Job(job, lambda: QUERIES_SCORED * number / rates["evaluation"])
    yield "concepts", counting_job(folder, number * COUNTED_PER_IMAGE, rng)


def forget_features():
    """The cache keeps its copy of the backbone, as it does after a user's first command."""
    for kind in ("images", "texts"):
        for path in cache_folder().glob(f"{kind}-*.sqlite"):
            path.unlink()


def time_job(job, peak):
    forget_features()
    before, (ours, flop), after = peak.rate(), seconds_and_flop(job.python), peak.rate()
    theirs = job.baseline()
    return {
        "python_seconds": round(ours, 2),
        "baseline_seconds": round(theirs, 2),
        "ratio": round(theirs / ours, 2),
        "percent_of_peak": round(100 * flop / ours / max(before, after)) if flop else None,
    }


def main(
    backbone: str | None = None,
    sizes: tuple[int, ...] | None = None,
    rounds: int = 2,
    paper_recipe: str = "elip_c",
    out: Path | None = None,
):
    """`sizes` are numbers of images: by default 20 and 100 on a CPU, and 100 and 2,000 on a GPU."""
    sizes = ((100, 2000) if torch.cuda.is_available() else (20, 100)) if sizes is None else sizes
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as name, mock.patch.dict(os.environ, ELIP_CACHE=f"{name}/cache"):
        folder = Path(name)
        recipe = replace(load_recipe("fast"), backbone=backbone or random_backbone(folder / "backbone"))
        frozen = load_backbone(recipe.backbone)
        usual, peak = UsualLoop(recipe.backbone, frozen.device, frozen.dtype), find_peak(frozen)
        files, texts = write_photos(folder, pairs.GROUP, rng)[0], sentences(pairs.QUERIES_PER_IMAGE, rng)
        usual.images(files[:2])
        designs = pairs.measure(frozen, usual.model, usual.load, files, texts, peak, rounds, load_recipe(paper_recipe))
        rates = {job: designs[f"reference {job}"]["pairs_per_second"] for job in ("training", "evaluation")}
        figures = {"backbone": backbone or "random ViT-B/16", "precision": frozen.dtype_name}
        figures |= {"peak_gflops": designs.pop("peak_gflops"), "pairs": designs}
        for size in sizes:
            todo = jobs(folder / str(size), size, recipe, usual, rates, rng)
            figures[f"{size} images"] = {name: time_job(job, peak) for name, job in todo}
    report(figures, out)


if __name__ == "__main__":
    tyro.cli(main)
