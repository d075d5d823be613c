"""The time of every command as it is typed, and of every public call, on a small and on a large input.

python -m benchmarks.commands [--out commands.json]

The small input has a real backbone, and shows what a first try takes. The large one has a tiny random backbone, and so
shows the work that would be left beside a very fast GPU. The photos and captions are generated. No command finds
features in the cache. The backbone has been loaded before, except in the first row.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock
from urllib.request import Request, urlopen

import numpy as np
import tyro

from benchmarks.common import report, run_python, seconds
from benchmarks.speed import forget_features, sentences, write_photos
from elip import Index, Reranker
from elip.recipes.settings import DEFAULT_BACKBONE
from tests.helpers import free_port, weigh_every_score
from tests.tiny_models import build

CAPTIONS_PER_IMAGE = 2
TEST_SHARE = 0.1
MIN_TEST_IMAGES = 20
NUM_CANDIDATES = 20
LARGE_PHOTO_SIZE = (64, 48)


def write_inputs(folder, number, photo_size):
    """The photos and their table, a share of them as a test in Karpathy's layout, queries and concepts."""
    rng = np.random.default_rng(1)
    files, texts = write_photos(folder, number, rng, CAPTIONS_PER_IMAGE, photo_size)
    tested = files[: max(MIN_TEST_IMAGES, round(TEST_SHARE * number))]
    images = [
        {"filename": file.name, "split": "test", "sentences": [{"raw": text} for text in sentences(5, rng)]}
        for file in tested
    ]
    (folder / "coco").mkdir()
    (folder / "coco/dataset_coco.json").write_text(json.dumps({"images": images}))
    (folder / "queries.txt").write_text("\n".join(texts[: len(tested)]))
    words = list(dict.fromkeys(" ".join(texts).split()))[: min(number // 2, 1000)]
    (folder / "concepts.json").write_text(json.dumps({word: [f"{word} thing"] for word in words}))
    return tested, texts[: len(tested)]


def commands(backbone, photo, query):
    """By their labels, in an order in which each finds what it needs. Paths start from the inputs' folder."""
    chosen, model, test = ["--backbone", backbone], ["--model", "run"], ["coco/dataset_coco.json", "--images", "photos"]
    return {
        "index one photo, the backbone's first load": ["index", photo, *chosen, "--out", "first"],
        "index one photo": ["index", photo, *chosen, "--out", "second"],
        "inspect a source": ["inspect", "photos.tsv"],
        "prepare": ["prepare", "photos.tsv", *chosen, "--out", "data"],
        "inspect data": ["inspect", "data"],
        "train": ["train", "--data", "data", "--out", "run"],
        "eval": ["eval", *test, *model, "--out", "results"],
        "suite": ["suite", ".", "--benchmarks", "coco", "--images", "photos", *model, "--out", "suite"],
        "compare": ["compare", "results"],
        "explain": ["explain", query, photo, *model, "--out", "why.png"],
        "index": ["index", "photos", *model, "--out", "index"],
        "index, with no change": ["index", "photos", "--out", "index"],
        "search": ["search", "index", query],
        "search --queries": ["search", "index", "--queries", "queries.txt"],
        "concepts synonyms": ["concepts", "synonyms", "concepts.json", *chosen, "--out", "synonyms.json"],
        "concepts count": ["concepts", "count", "concepts.json", "photos.tsv", "--out", "counts.json"],
        "concepts rewrite": ["concepts", "rewrite", "counts.json", query],
        "concepts fit": ["concepts", "fit", "counts.json", "photos.tsv", *chosen, "--out", "classifier"],
        "classify": ["classify", "photos", "--classifier", "classifier", "--out", "classes"],
    }


def seconds_to_serve(query):
    """From the command's start to its first answer."""
    port, began = free_port(), time.perf_counter()
    body, headers = json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
    with subprocess.Popen([sys.executable, "-m", "elip", "serve", "index", "--port", str(port)], stdout=2) as server:
        try:
            while server.poll() is None:
                try:
                    with urlopen(Request(f"http://127.0.0.1:{port}/search", body, headers)):
                        return round(time.perf_counter() - began, 2)
                except OSError:
                    time.sleep(0.02)
        finally:
            server.terminate()
    raise RuntimeError("The server ended before it answered.")


def calls(photos, queries):
    """The model and the index are open and have answered once, as in a program that goes on using them."""
    model, names = Reranker.load("run"), list(range(len(photos)))
    index, pairs = Index.open("index", model), list(zip(queries, photos, strict=True))
    found = [hit["id"] for hit in index.search(queries[-1], NUM_CANDIDATES)]
    return {
        "Reranker.load": partial(Reranker.load, "run"),
        "Reranker.save": partial(model.save, "copy"),
        "Reranker.encode_text": partial(model.encode_text, queries),
        "Reranker.encode_images": partial(model.encode_images, photos),
        "Reranker.rank": partial(model.rank, queries[0], photos),
        "Reranker.score": partial(model.score, queries[:NUM_CANDIDATES], photos),
        "Reranker.predict": partial(model.predict, pairs),
        "Index.open": partial(Index.open, "index", model),
        "Index.search": partial(index.search, queries[1]),
        "Index.search_many": lambda: list(index.search_many(queries)),
        "Index.rerank": partial(index.rerank, queries[2], found),
        "Index.vectors": partial(index.vectors, list(map(str, photos))),
        "Index.add": partial(index.add, names, photos),
        "Index.remove": partial(index.remove, names),
    }


def measure(folder, backbone, number, photo_size):
    photos, queries = write_inputs(folder, number, photo_size)
    figures = {}
    with chdir(folder), mock.patch.dict(os.environ, ELIP_CACHE=str(folder / "cache")):
        for label, arguments in commands(backbone, photos[0], queries[0]).items():
            forget_features()
            figures[label] = run_python("-m", "elip", *arguments)
            if label == "train":  # random data earns some scores no weight, and those would not be computed
                weigh_every_score(folder / "run")
        figures["serve, to its first answer"] = {"seconds": seconds_to_serve(queries[0])}
        for label, call in calls(photos, queries).items():
            forget_features()
            figures[label] = {"seconds": round(seconds(call), 3)}
    return {"images": number, "test_images": len(photos), "jobs": figures}


def main(backbone: str = DEFAULT_BACKBONE, small: int = 20, large: int = 50_000, out: Path | None = None):
    """`small` and `large` are numbers of images. 0 leaves that input out."""
    with TemporaryDirectory() as name:
        folder, figures = Path(name), {"backbone": backbone}
        figures["import torch"] = min(run_python("-c", "import torch")["seconds"] for _ in range(2))
        if small:
            figures["small"] = measure(folder / "small", backbone, small, (640, 480))
        if large:
            figures["large"] = measure(folder / "large", build("open_clip", folder / "tiny"), large, LARGE_PHOTO_SIZE)
    report(figures, out)


if __name__ == "__main__":
    tyro.cli(main)
