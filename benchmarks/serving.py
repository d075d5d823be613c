"""How fast a search is, as a command, in Python and over HTTP, and how fast a folder is indexed. Each has its baseline.

python -m benchmarks.serving MODEL test.tsv --photos DIR

DIR holds JPEGs at their original size. The backbone must be one of open_clip's.
"""

import http.client
import json
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
import tyro

from benchmarks.common import best_seconds, report, run_python, seconds
from benchmarks.embedding import UsualLoop
from benchmarks.frozen_pass import FrozenPass
from benchmarks.reference import ReferenceLoop
from elip import Index, Reranker
from elip.data.collection import collect
from elip.data.options import SourceOptions
from elip.data.sources import read_rows
from elip.model.scores.prompts import MLP
from elip.recipes import load_recipe

TOP_K, CLIENTS = 100, 8


@contextmanager
def server(folder):
    command = [sys.executable, "-u", "-m", "elip", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(re.search(r":(\d+)/", process.stdout.readline())[1])
        finally:
            process.terminate()


def ask(port, queries, **options):
    """One client's queries in turn, on one connection. Returns each one's status and seconds."""
    found = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:

        def one(query):
            connection.request(
                "POST", "/search", json.dumps({"query": query, **options}), {"Content-Type": "application/json"}
            )
            (response := connection.getresponse()).read()
            found.append(response.status)

        times = [seconds(partial(one, query)) for query in queries]
    return found, times


def latency(index, port, texts, usual):
    """The top 100 re-ranked. The reference gets decoded pixels and the text's embedding for free."""
    backbone, size = index.model.backbone, index.model.backbone.spec.preprocessing.size
    mapper = MLP(backbone.embedding_size, backbone.stem.width, load_recipe("elip_c"))
    reference = ReferenceLoop(usual.model, mapper, backbone.device, backbone.dtype)
    text = index.model.encode_text(texts[0])[0].to(backbone.device)
    loop = partial(reference.rerank, text, torch.randn(TOP_K, 3, size, size, device=backbone.device))
    served, in_python, theirs = [], [], []
    for turn, batch_size in zip(
        np.array_split(texts, 2), (10, TOP_K), strict=True
    ):  # the reference gets its better size
        served += ask(port, turn.tolist(), top_k=TOP_K)[1]
        in_python += [seconds(partial(index.search, text, top_k=TOP_K)) for text in turn.tolist()]
        theirs.append(seconds(partial(loop, batch_size)))
    return {"served": statistics.median(served), "python": statistics.median(in_python), "reference": min(theirs)}


def throughput(port, texts):
    """Queries a second with the default top k. One client is timed before and after the eight."""
    alone, statuses = ask(port, texts[:100].tolist())[1], []
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = pool.map(lambda own: ask(port, own.tolist())[0], np.array_split(texts, CLIENTS))
        together = seconds(lambda: statuses.extend(status for own in answers for status in own))
    alone += ask(port, texts[-100:].tolist())[1]
    errors = sum(status != 200 for status in statuses)
    return {"one": len(alone) / sum(alone), "eight": len(texts) / together, "requests": len(texts), "errors": errors}


def indexing(photos, usual, backbone):
    """Both sides have their model loaded, and nothing is cached."""
    model, paths = Reranker.first_stage_only(backbone), sorted(photos.rglob("*.jpg"))

    def ours():
        with TemporaryDirectory() as folder, mock.patch.dict(os.environ, ELIP_CACHE=f"{folder}/cache"):
            Index.build(paths, f"{folder}/index", model)

    times = best_seconds({"elip": ours, "open_clip": partial(usual.images, paths)}, 2)
    return {"images": len(paths)} | {name: len(paths) / time for name, time in times.items()}


def main(
    model: str,
    test: Path,
    /,
    photos: Path,
    requests: int = 10_000,
    frozen: Path = Path("frozen-pass"),
    out: Path | None = None,
):
    texts = np.random.default_rng(0).choice(collect(read_rows(test, SourceOptions())).captions.to_pylist(), requests)
    with TemporaryDirectory() as folder:
        with FrozenPass(frozen).shared():
            index = Index.build(test, folder, model)
        backbone = index.model.backbone
        usual = UsualLoop(backbone.spec.name, backbone.device, backbone.dtype)
        commands = {"search": ("-m", "elip", "search", folder, texts[0]), "import torch": ("-c", "import torch")}
        figures = {"backbone": backbone.spec.name, "images": len(index)}
        figures["command_seconds"] = best_seconds(
            {name: partial(run_python, *own) for name, own in commands.items()}, 3
        )
        figures["images_per_second"] = indexing(photos, usual, backbone.spec.name)
        with server(folder) as port:
            figures["query_seconds"] = latency(index, port, texts[:60], usual)
            figures["queries_per_second"] = throughput(port, texts)
    report(figures, out)


if __name__ == "__main__":
    tyro.cli(main)
