"""Scoring the held-out images during training, and choosing the fusion weights on them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import Tensor

from elip.data.arrays import in_batches
from elip.data.features import Features, rows_of
from elip.data.prepared import PreparedData
from elip.evaluation.metrics import RECALLS, measure, per_query
from elip.evaluation.rankings import Ranking, rank, rerank
from elip.evaluation.stages import both_directions, captioned_images, dense_scores, rank_captions
from elip.model.calibration import fit_calibration
from elip.model.fusion import FIRST_STAGE, Fusion, fuse
from elip.model.gating import MAX_CAPTIONS, Domain, Gate, apply_gates, choose_onset, compute_applied_fractions
from elip.model.kv_store import KVStore
from elip.model.tuning import Tuned
from elip.recipes import TrainSettings
from elip.reranker import Reranker
from elip.training.cross_fitting import Estimate, Fold, Merit, deal_folds, estimate
from elip.training.mixing import candidate_fusions
from elip.training.validation_queries import build_validation_queries

MANY_POSITIVES = 2
"""With this many positives for a caption on average, recall says little, so validation goes by mAP."""
DEPTH_PER_POSITIVE = 10


@dataclass(frozen=True, kw_only=True)
class Validation:
    step: int
    fusion: Fusion
    first_stage: dict[str, float]
    reranked: dict[str, float]
    tuned: Tuned = field(default_factory=Tuned)

    @property
    def metric(self) -> str:
        return "map" if "map" in self.first_stage else "recall@1"

    @property
    def merit(self) -> Merit:
        """A key to choose by: first that no metric falls below the first stage's, then the main metric, then the sum of
        all."""
        guarded = ["map"] if self.metric == "map" else RECALLS
        harmless = all(self.reranked[name] >= self.first_stage[name] for name in guarded)
        return harmless, self.reranked[self.metric], sum(self.reranked.values())


def validation_depth(data: PreparedData, settings: TrainSettings) -> int:
    images, depth = data.validation_images, settings.top_k
    if len(images) and data.validation_relevance.positives_per_caption >= MANY_POSITIVES:
        pairs = data.validation_relevance.by_image[images].nnz
        depth = max(depth, DEPTH_PER_POSITIVE * pairs // len(data.validation_relevance.all_captions(images)))
    return min(depth, len(images))


class Validator:
    def __init__(
        self,
        data: PreparedData,
        features: Features,
        model: Reranker,
        store: KVStore,
        settings: TrainSettings,
        accelerator: Accelerator,
    ) -> None:
        self.data = data
        self.model = model
        self.store = store
        self.settings = settings
        self.accelerator = accelerator
        images = data.validation_images
        texts, embeddings, captions, relevance = build_validation_queries(data, features, model.backbone)
        self.queries = model.backbone.queries(texts, embeddings)
        self.gallery = gallery = rows_of(features.images, images).to(model.backbone.device)
        self.metrics = (
            ("map", *RECALLS) if data.validation_relevance.positives_per_caption >= MANY_POSITIVES else RECALLS
        )
        self.ranking = rank(dense_scores(self.queries.embeddings, gallery), relevance, validation_depth(data, settings))
        self.owners = captioned_images(relevance)
        _, self.caption_ranking = rank_captions(self.queries.embeddings, gallery, relevance, settings.top_k)
        self.domain, self.distances = None, torch.zeros(len(captions))
        if settings.fallback and settings.fusion == "tuned" and FIRST_STAGE in model.scores and len(model.scores) > 1:
            trained_on = data.relevance.all_captions(np.concatenate(data.passes[0]))
            some = np.sort(np.random.default_rng(0).permutation(trained_on)[:MAX_CAPTIONS])
            self.domain = Domain(model.backbone.embedding_size)
            is_trained_on = torch.from_numpy(np.isin(captions, some))
            self.distances = self.domain.fit(rows_of(features.texts, some), self.queries.embeddings, is_trained_on)

    def score(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each of the model's scores, for every query's candidates and then for every image's candidate captions.

        This process encodes its share of the images.
        """
        accelerator, size = self.accelerator, self.model.backbone.images_per_batch
        needed = np.union1d(self.ranking.head.numpy(), self.owners.numpy())
        mine = in_batches(needed[accelerator.process_index :: accelerator.num_processes], size)
        images = [self.data.validation_images[places].tolist() for places in mine]
        caches = self.store.fetch_all(images, self.data.images.read, "Validating")
        batches = zip(map(np.ndarray.tolist, mine), caches, strict=True)
        rescore = self.model.rescorer(self.queries, self.model.scores)
        heads = self.ranking.head, self.caption_ranking.head
        return both_directions(rescore, *heads, self.owners, self.gallery, batches, accelerator.reduce)

    def run(self, step: int) -> tuple[Validation, list[Fold]]:
        """The choice on all the queries, and for each fold the one that is made without it."""
        (scores, of_captions), folds = self.score(), []
        gates = self._fit_gates(scores)
        scores = apply_gates(scores, gates, self.distances[:, None])
        of_captions = apply_gates(of_captions, gates, self.distances[self.caption_ranking.head])
        for inside in deal_folds(self.ranking.positives.first_images):
            choice = self.choose(step, scores, ~inside)
            values = self._per_query(rerank(self.ranking, fuse(choice.fusion, scores)))
            folds.append(Fold(merit=choice.merit, values={name: own[inside].tolist() for name, own in values.items()}))
        chosen = self.choose(step, scores)
        calibration = fit_calibration(
            scores=fuse(chosen.fusion, scores),
            is_match=torch.from_numpy(self.ranking.grades > 0),
            applied_fractions=compute_applied_fractions(chosen.fusion, gates, self.distances),
        )
        for_captions = self._choose_for_captions(of_captions) if self.settings.fusion == "tuned" else None
        tuned = Tuned(gates=gates, calibration=calibration, fusion_for_captions=for_captions)
        return replace(chosen, tuned=tuned), folds

    def _fit_gates(self, scores: Mapping[str, Tensor]) -> dict[str, Gate]:
        if self.domain is None:
            return {}
        onset = choose_onset(self.distances)
        gates = {}
        for name, score in self.model.scores.by_name.items():
            if name != FIRST_STAGE:
                offset = (scores[name] - scores[FIRST_STAGE]).mean().item()
                gates[name] = Gate(onset=onset, reach=score.reach, offset=round(offset, 4))
        return gates

    def _choose_for_captions(self, scores: Mapping[str, Tensor]) -> Fusion:
        """Among one image's captions, the scores are not worth what they are among one caption's images."""
        ranking = self.caption_ranking
        fusions = candidate_fusions(scores, torch.from_numpy(ranking.grades > 0))
        return max(fusions, key=lambda fusion: measure(rerank(ranking, fuse(fusion, scores)), ["mrr"])["mrr"])

    def choose(self, step: int, scores: Mapping[str, Tensor], queries: np.ndarray | slice = slice(None)) -> Validation:
        """The best mix for those queries, with its figures on them."""

        def means(ranking: Ranking) -> dict[str, float]:
            return {name: float(values[queries].mean()) for name, values in self._per_query(ranking).items()}

        if self.settings.fusion == "tuned":
            rows = torch.from_numpy(np.arange(len(self.ranking.head))[queries])
            own = {name: values[rows] for name, values in scores.items()}
            positive = torch.from_numpy(self.ranking.grades > 0)[rows]
            # Processes on unlike processors might round the fit differently, and must save the same step.
            (fusions,) = broadcast_object_list([candidate_fusions(own, positive)])
        else:
            fusions = [self.model.fusion]
        before = means(self.ranking)
        candidates = (
            Validation(
                step=step, fusion=fusion, first_stage=before, reranked=means(rerank(self.ranking, fuse(fusion, scores)))
            )
            for fusion in fusions
        )
        return max(candidates, key=lambda candidate: candidate.merit)

    def estimate(self, folds: list[Fold]) -> Estimate:
        return estimate(folds, self._per_query(self.ranking), self.ranking.positives.first_images)

    def _per_query(self, ranking: Ranking) -> dict[str, np.ndarray]:
        values = per_query(ranking.positives)
        return {name: values[name] for name in self.metrics}
