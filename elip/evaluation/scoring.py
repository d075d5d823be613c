"""Running both stages on a task. Each process embeds and re-scores its own share of the images."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from elip.backbones import Backbone, Preprocessing
from elip.data.arrays import in_batches
from elip.data.collection import Collection
from elip.data.feature_store import embed_images, embed_texts
from elip.data.images import Decoded, decode_collection, read_digests, stack_pixels
from elip.errors import ElipError
from elip.evaluation.loading import check_problems
from elip.evaluation.options import IMAGE_TO_TEXT, TEXT_TO_IMAGE, ScoringOptions
from elip.evaluation.paper import default_top_k, preprocessing_for, score_rule
from elip.evaluation.rankings import Ranking, Scores, rank, rerank
from elip.evaluation.stages import both_directions, captioned_images, dense_scores, given_scores, rank_captions
from elip.evaluation.tasks import Task
from elip.model.fusion import FIRST_STAGE, Fusion, fuse
from elip.model.kv_store import KVStore
from elip.model.tower import KVCache
from elip.reranker import Reranker
from elip.runtime.processes import my_share
from elip.runtime.progress import log, progress_bar


class Mix(NamedTuple):
    """A model's scores, each [queries, k], and their weights."""

    raw: Mapping[str, Tensor]
    gated: Mapping[str, Tensor]
    fusion: Fusion

    def final(self) -> Tensor:
        return fuse(self.fusion, self.gated)

    def without(self, name: str) -> Tensor | None:
        """The other weights stay as they are. None if no score is left."""
        others = {other: weight for other, weight in self.fusion.items() if other != name}
        return fuse(others, self.raw if name == FIRST_STAGE else self.gated) if others else None


class Stages(NamedTuple):
    """One direction's rankings."""

    scores: Scores
    first_stage: Ranking
    reranked: Ranking | None = None
    mix: Mix | None = None


class Scored(NamedTuple):
    task: Task
    """Without the skipped images."""
    skipped: list[str]
    digests: np.ndarray
    directions: dict[str, Stages]
    distance: float | None
    """The median query's from the model's training captions, if it knows them."""
    applied_fractions: Tensor | None
    """[texts]: how much of the model applied to each. None for a backbone alone."""

    @property
    def main(self) -> Stages:
        """Text to image, unless only the other direction was asked for."""
        return next(iter(self.directions.values()))


def score_task(
    task: Task,
    problems: dict[int, str],
    backbone: Backbone,
    model: Reranker | None,
    settings: ScoringOptions,
    accelerator: Accelerator,
) -> Scored:
    """Every process calls this, and gets the whole result."""
    whole, preprocessing = task.gallery, preprocessing_for(task, backbone)
    top_k = (settings.top_k or default_top_k(task, model)) if model else 1
    present = np.setdiff1d(np.arange(len(whole)), list(problems))
    # With another engine's results, the rest of the gallery needs no features.
    needed = present if task.candidates is None else np.intersect1d(task.candidates.indices, present)
    mine = needed[my_share(len(needed), accelerator)]
    store = KVStore(model.tower, len(mine), settings.cache_gb) if model and _reads_kv_cache(model, settings) else None

    def encode(batch: Sequence[Decoded[int]]) -> Tensor:
        check_problems(task, problems, settings)
        pixels = stack_pixels(batch)
        return store.embed_and_keep([image.key for image in batch], pixels) if store else backbone.encode_images(pixels)

    parts = gather_object([(*embed_images(backbone, whole, mine, problems, preprocessing, encode), problems)])
    problems = {image: problem for *_, found in parts for image, problem in found.items()}
    check_problems(task, problems, settings)
    features = torch.zeros(len(whole), backbone.vectors_per_image, backbone.embedding_size)
    features[torch.from_numpy(needed)] = torch.cat([part[0] for part in parts])
    digests, others = np.zeros((len(whole), 32), np.uint8), np.setdiff1d(present, needed)
    digests[needed], digests[others] = np.concatenate([part[1] for part in parts]), read_digests(whole, others)
    del parts
    readable = np.setdiff1d(present, list(problems))
    if problems:
        task, features = task.subset(np.isin(np.arange(len(whole)), readable)), features[torch.from_numpy(readable)]
        if not task.texts:
            raise ElipError(f"No image with a caption could be read:{whole.describe(problems)}")
        log.warning(f"Skipped {len(problems):,} images, and the queries that had no other:{whole.describe(problems)}")

    features, texts = features.to(backbone.device), task.texts
    queries = backbone.queries(
        texts, torch.cat(gather_object([embed_texts(backbone, texts[my_share(len(texts), accelerator)])]))
    )
    stages = {way: _first_stage(task, queries.embeddings, features, way, top_k) for way in settings.directions}
    if model:
        heads = {direction: stage.first_stage.head for direction, stage in stages.items()}
        forward, backward = heads.get(TEXT_TO_IMAGE), heads.get(IMAGE_TO_TEXT)
        owners = captioned_images(task.grades)
        needed = np.union1d([] if forward is None else forward, [] if backward is None else owners).astype(np.int64)
        # The store numbers the images as the whole gallery does, and the ranking only the readable ones.
        wanted = np.intersect1d(readable[needed[needed >= 0]], mine)
        caches = _kv_caches(store, whole, wanted, preprocessing) if store else ()
        batches = ((readable.searchsorted(images).tolist(), cache) for images, cache in caches)
        rescore = model.rescorer(queries, settings.scores or model.scores)
        found = both_directions(rescore, forward, backward, owners, features, batches, accelerator.reduce)
        distances = model.distances(queries)
        for direction, scores in zip((TEXT_TO_IMAGE, IMAGE_TO_TEXT), found, strict=True):
            if stage := stages.get(direction):
                own = distances[:, None] if direction == TEXT_TO_IMAGE else distances[stage.first_stage.head]
                mix = Mix(scores, model.apply_gates(scores, own), score_rule(task, model, direction, settings.scores))
                stages[direction] = stage._replace(reranked=rerank(stage.first_stage, mix.final()), mix=mix)
    skipped = list(whole.names(np.array(sorted(problems), dtype=np.int64)))
    return Scored(
        task=task,
        skipped=skipped,
        digests=digests[readable],
        directions=stages,
        distance=distances.median().item() if model and model.domain else None,
        applied_fractions=model.compute_applied_fractions(queries) if model else None,
    )


def _first_stage(task: Task, texts: Tensor, images: Tensor, direction: str, top_k: int) -> Stages:
    if direction == IMAGE_TO_TEXT:
        return Stages(*rank_captions(texts, images, task.grades, top_k))
    scores = dense_scores(texts, images, task.pool) if task.candidates is None else given_scores(task.candidates)
    return Stages(scores, rank(scores, task.grades, top_k))


def _reads_kv_cache(model: Reranker, settings: ScoringOptions) -> bool:
    for name in set(settings.scores or ()) - model.scores.keys():
        raise ElipError(f"The model has no score '{name}'. Give --scores some of: {' '.join(model.scores)}.")
    return any(model.scores.by_name[name].needs_kv_cache for name in settings.scores or model.scores)


def _kv_caches(
    store: KVStore, gallery: Collection, images: np.ndarray, preprocessing: Preprocessing
) -> Iterator[tuple[list[int], KVCache]]:
    size = store.tower.backbone.images_per_batch
    kept = np.array([image in store for image in images.tolist()], dtype=bool)
    problems: dict[int, str] = {}
    with progress_bar("Re-ranking", len(images), " images") as bar:
        for numbers in in_batches(images[kept], size):
            yield numbers.tolist(), store.fetch(numbers.tolist())
            bar.update(len(numbers))
        for batch in decode_collection(gallery, images[~kept], preprocessing, size, problems):
            yield [decoded.key for decoded in batch], store.tower.encode(stack_pixels(batch))
            bar.update(len(batch))
    if problems:
        raise ElipError(f"Images changed during the evaluation. Run it again:{gallery.describe(problems)}")
