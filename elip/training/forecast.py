"""`elip train --dry-run`: a few real steps, and what they say of the whole run."""

import time
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from elip.data.prepared import PreparedData
from elip.model.kv_store import KVStore
from elip.reranker import Reranker
from elip.runtime.forecast import Forecast, overlapped, peak_gpu_gb, peak_host_gb, timed
from elip.runtime.progress import num_threads
from elip.training.dataloader import PrefetchingDataLoader
from elip.training.fitting import TrainingSplit
from elip.training.sampler import BatchSampler
from elip.training.setup import Setup
from elip.training.step import ScoreOptimizer
from elip.training.validation import validation_depth

MAX_STEPS = 8
ENOUGH_SECONDS = 15
"""No further step is started after this long, once two have run."""
CAPTIONS_FOR_VOCABULARY = 20_000


class Costs(NamedTuple):
    """In seconds, on one process."""

    decoding: float = 0
    """Making a step's inputs, on one thread."""
    cold_step: float = 0
    """A step whose images must be encoded."""
    warm_step: float = 0
    """A step whose images' KV caches are in the store."""
    pair: float = 0
    """Scoring one pair in validation."""
    token: float = 0
    """Embedding a token that no caption had before."""
    image_bytes: float = 0
    """The size of an image's KV cache."""


def forecast(setup: Setup, accelerator: Accelerator, started: float) -> Forecast:
    model, data, settings, processes = setup.model, setup.data, setup.settings, accelerator.num_processes
    backbone, features = model.backbone, data.features
    if is_other := bool(data.manifest.backbone.differences(backbone.spec)):
        # The real run would embed the data again. Any features take the same time to train on.
        size, vectors = backbone.embedding_size, backbone.vectors_per_image
        texts, images = (
            np.broadcast_to(size**-0.5, (*shape, size)) for shape in [[len(data.captions)], [len(data), vectors]]
        )
        features = features._replace(texts=texts, images=images)
    sampler = setup.sampler(features)
    for score in model.scores.by_name.values():
        score.fit(TrainingSplit(data, sampler.features, KVStore(model.tower, 0, 0), settings))
    setting_up = time.monotonic() - started
    costs = _time_steps(model, data, sampler, accelerator) if sampler.num_steps else Costs()

    # These count one process's images. The store keeps what it meets first, and in one epoch only validation images.
    per_step, held_out = sampler.images_per_step / processes, len(data.validation_images) / processes
    visits, validations = sampler.num_steps * per_step, len(sampler.validated_steps)
    revisited = min(visits, sum(map(len, data.passes[0])) / processes) * sampler.repeats_images
    stored = min(revisited + held_out, settings.cache_gb * 1e9 / max(costs.image_bytes, 1))
    hits = (visits - revisited) * min(1, stored / revisited) if revisited else 0
    hits += max(0, stored - revisited) * (validations - 1)
    encoded = (
        visits + held_out * validations - hits + is_other * len(data) / processes
    ) / per_step  # in steps' worth of images
    computing = sampler.num_steps * costs.warm_step + encoded * (costs.cold_step - costs.warm_step)
    if held_out:
        queries = len(data.validation_relevance.all_captions(data.validation_images))
        computing += validations * queries * validation_depth(data, settings) / processes * costs.pair
    if backbone.known_tokens:
        some = np.random.default_rng(0).permutation(len(data.captions))[:CAPTIONS_FOR_VOCABULARY]
        computing += (
            max(0, len(backbone.query_tokens(data.texts(some)).unique()) - len(backbone.known_tokens)) * costs.token
        )

    weights = sum(tensor.nbytes for tensor in model.scores.state_dict().values())
    copies = 1 + bool(sampler.num_steps) * (settings.keep_checkpoints + 1) * (3 + (settings.selection == "best"))
    return Forecast(
        work=f"{sampler.num_steps:,} steps of {sampler.images_per_step:,} images",
        total_seconds=setting_up + overlapped(encoded * costs.decoding, computing, backbone.device),
        decoded_per_second=num_threads() * per_step / costs.decoding if costs.decoding else 0,
        computed_per_second=per_step / costs.cold_step if costs.cold_step else 0,
        disk_gb=copies * weights / 1e9,
        peak_gb=peak_host_gb() + stored * costs.image_bytes / 1e9,
        gpu_gb=peak_gpu_gb(backbone.device),
    )


def _time_steps(model: Reranker, data: PreparedData, sampler: BatchSampler, accelerator: Accelerator) -> Costs:
    backbone, device, empty = model.backbone, model.backbone.device, KVStore(model.tower, 0, 0)
    optimizer = ScoreOptimizer(
        model.scores, sampler.objectives, empty, sampler.settings, sampler.num_steps, accelerator
    )
    data_loader = PrefetchingDataLoader(data, sampler, empty, model.scores, accelerator)

    def time_step(step: tuple[int, list[np.ndarray]]) -> Costs:
        inputs, decoding = timed(lambda: data_loader.load_step(*step), device)
        queries, known = backbone.queries_of(inputs.tokens, inputs.embeddings), len(backbone.known_tokens)
        token = timed(lambda: model.rescorer(queries, model.scores), device)[1] / max(
            1, len(backbone.known_tokens) - known
        )
        images, optimizer.store = inputs.batch.images.tolist(), empty
        cold = timed(lambda: optimizer.step(step[0], inputs), device)[1]
        if not data_loader.needs_pixels:
            return Costs(decoding, cold, cold, 0, token)
        optimizer.store = KVStore(model.tower, len(images), budget_gb=1e6)
        cache = optimizer.store.fetch(images, inputs.pixels)
        warm = timed(lambda: optimizer.step(step[0], inputs), device)[1]
        if not images:
            return Costs(decoding, cold, warm, 0, token)
        rows = torch.arange(model.tower.pairs_per_batch(model.settings.num_prompts or 1))
        rescore = model.rescorer(queries.select(rows % len(queries.tokens)), model.scores)
        pairs = timed(lambda: rescore.from_kv_cache(rows, 0 * rows, [([0], cache)]), device)[1]
        return Costs(decoding, cold, warm, pairs / len(rows), token, sum(part[0].nbytes for part in cache))

    found: list[list[float]] = []
    for step in islice(sampler.steps(), MAX_STEPS):
        found.append(accelerator.gather(torch.tensor([time_step(step)], device=device)).amax(0).tolist())
        if len(found) > 1 and np.sum(found, 0)[:3].sum() > ENOUGH_SECONDS:
            break
    return Costs(*np.median(found[1:] or found, 0).tolist())  # the first step warms up
