"""Pairs per second of both designs, beside the reference loop at the same precision. Part of `benchmarks.speed`."""

import copy
from functools import partial

import numpy as np
import torch

from benchmarks.common import best_seconds
from benchmarks.peak import seconds_and_flop
from benchmarks.reference import ReferenceLoop
from elip import Reranker
from elip.backbones import NO_TOKEN
from elip.backbones.images import stack
from elip.model.kv_store import KVStore, Pixels
from elip.model.scores.prompts import MLP
from elip.recipes import load_recipe
from elip.runtime import processes
from elip.runtime.devices import pinned
from elip.training.dataloader import StepInputs
from elip.training.sampler import Group, batch_of, sized_to
from elip.training.step import ScoreOptimizer

GROUP = 40
QUERIES_PER_IMAGE = 500
IMAGES = 8


def training_step(model, recipe, pixels, queries):
    """Makes real steps with nothing cached: image work, mapper, loss and optimizer, on the pairs of a mask."""
    recipe = sized_to(recipe, len(pixels), len(pixels))
    objectives = model.scores.objectives(recipe)
    optimizer = ScoreOptimizer(
        model.scores, objectives, KVStore(model.tower, len(pixels), budget_gb=0), recipe, 100, processes.join()
    )

    def step(scored):
        own, (rows, images) = np.eye(*scored.shape, dtype=bool), map(np.arange, scored.shape)
        labels = dict.fromkeys(objectives, scored * (2 * own - 1))
        batch = batch_of([Group(images, rows, dict.fromkeys(objectives, rows))], {0: labels}, [images >= 0])
        own_pixels = Pixels(images.tolist(), pinned(pixels[: len(images)], model.backbone.device))
        return partial(optimizer.step, 0, StepInputs(batch, queries.tokens, queries.embeddings.cpu(), None, own_pixels))

    return step


def evaluation(model, pixels, queries):
    """Every query against every image: the mapper, the image work and every score."""
    candidates = torch.arange(len(pixels)).expand(len(queries.embeddings), -1)

    def job():
        states, features = model.tower.encode_and_embed(pixels)
        model.rescorer(queries)(candidates, features, [(list(range(len(pixels))), states)])

    return job


def measure(frozen, clip, transform, files, texts, peak, rounds, paper_recipe):
    """A whole pass per pair costs the same for every pair, so on a CPU those sides are timed on a few."""
    turns, few = (1, 30) if frozen.device.type == "cpu" else (GROUP, 100)
    pixels = stack([frozen.spec.preprocessing.load(file) for file in files[:GROUP]])

    def decode(count):
        return torch.stack([transform(files[number % len(files)]) for number in range(count)]).to(frozen.device)

    images = decode(max(turns, few))
    queries = frozen.queries(texts[:QUERIES_PER_IMAGE], frozen.encode_text(texts[:QUERIES_PER_IMAGE]))
    group, text = queries.select(slice(GROUP)), queries.embeddings[0]
    recipes = load_recipe("fast"), paper_recipe
    fast, paper = (Reranker(frozen, recipe) for recipe in recipes)
    mapper = MLP(frozen.embedding_size, frozen.stem.width, recipes[1])
    shipped = ReferenceLoop(copy.deepcopy(clip), copy.deepcopy(mapper), frozen.device, torch.float32)
    reference = ReferenceLoop(copy.deepcopy(clip), mapper, frozen.device, frozen.dtype)
    paper_step = training_step(paper, recipes[1], pixels, group)

    states, features = paper.tower.encode_and_embed(pixels[:1])
    rescorer, candidates = (
        paper.rescorer(queries.select(slice(2 * few)), ["prompts"]),
        torch.zeros(2 * few, 1, dtype=torch.long),
    )

    jobs = {
        "fast training": training_step(fast, recipes[0], pixels, group)(np.ones((GROUP, GROUP), dtype=bool)),
        "peak": peak.job,
        "paper training": paper_step(np.ones((GROUP, turns), dtype=bool)),
        "paper, one pair": paper_step(np.eye(GROUP, 1, dtype=bool)),
        "turns": lambda: [reference.train_on_image(image, group.embeddings) for image in images[:turns]],
        "optimizer": reference.optimizer.step,
        "fast evaluation": evaluation(fast, pixels[:IMAGES], queries),
        "paper mapper": partial(paper.rescorer, queries),
        "paper images": partial(paper.tower.encode_and_embed, pixels[:IMAGES]),
        "paper pairs": partial(rescorer, candidates, features, [([0], states)]),
        "one batch": partial(reference.rerank, text, images[:few], few),
        "small batches": partial(reference.rerank, text, images[:few], 10),  # the reference gets the better of the two
        "as shipped": lambda: shipped.rerank(text, decode(few), few),
    }
    frozen.embed_single_tokens(
        queries.tokens[queries.tokens != NO_TOKEN].unique().tolist()
    )  # no side pays for the text encoder
    flop = {name: seconds_and_flop(jobs[name])[1] for name in jobs if name.startswith("fast")}
    times = best_seconds(jobs, rounds)
    per_pair = (times["paper training"] - times["paper, one pair"]) / (GROUP * turns - 1)
    count = IMAGES * len(queries.embeddings)
    rates = {
        "reference training": GROUP**2 / (times["turns"] / turns * GROUP + times["optimizer"]),
        "reference evaluation": few / min(times["one batch"], times["small batches"]),
        "fast training": GROUP**2 / times["fast training"],
        "fast evaluation": count / times["fast evaluation"],
        "paper training": GROUP**2 / (times["paper, one pair"] + per_pair * (GROUP**2 - 1)),
        "paper evaluation": count
        / (times["paper mapper"] + times["paper images"] + times["paper pairs"] * count / (2 * few)),
    }
    figures = {
        name: {"pairs_per_second": round(rate, 2), "ratio": round(rate / rates[f"reference {name.split()[1]}"], 2)}
        for name, rate in rates.items()
    }
    for name, done in flop.items():
        figures[name]["percent_of_peak"] = round(100 * done / times[name] * times["peak"] / peak.flop)
    figures["paper evaluation"]["ratio_to_as_shipped"] = round(rates["paper evaluation"] * times["as shipped"] / few, 2)
    return figures | {"peak_gflops": round(peak.flop / times["peak"] / 1e9)}
