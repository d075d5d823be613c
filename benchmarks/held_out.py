"""A test or validation table that is embedded once, and then scored by many models."""

import copy

import numpy as np
import torch

from elip.backbones.images import stack
from elip.data.arrays import in_batches
from elip.data.collection import collect
from elip.data.feature_store import embed_texts
from elip.data.options import SourceOptions
from elip.data.sources import read_rows
from elip.evaluation.bootstrap import resample_captions
from elip.evaluation.metrics import measure
from elip.evaluation.rankings import Ranking, rank, rerank
from elip.evaluation.results import interval
from elip.evaluation.stages import dense_scores


class HeldOut:
    def __init__(self, source, backbone, top_k=20):
        collection = collect(read_rows(source, SourceOptions()))
        self.files, self.texts, self.relevance = (
            list(collection.names()),
            collection.captions.to_pylist(),
            collection.relevance,
        )
        self.pixels = stack(list(map(backbone.spec.preprocessing.load, self.files)))
        self.queries = backbone.queries(self.texts, embed_texts(backbone, self.texts))
        self.gallery = torch.cat([backbone.encode_images(own) for own in self.pixels.split(backbone.images_per_batch)])
        self.ranking = self.ranked(self.queries.embeddings, self.gallery, top_k)

    def ranked(self, texts, images, top_k=1):
        return rank(dense_scores(texts, images), self.relevance, top_k)

    def with_few_queries(self, count, top_k):
        """For a model that is too slow for all: a random few of the queries, and fewer candidates."""
        rows = np.sort(np.random.default_rng(0).permutation(len(self.texts))[:count])
        few = copy.copy(self)
        few.queries, few.relevance = self.queries.select(torch.from_numpy(rows)), self.relevance[rows]
        few.texts, few.ranking = (
            [self.texts[row] for row in rows],
            few.ranked(few.queries.embeddings, few.gallery, top_k),
        )
        return few

    def score(self, model, packer=None):
        """Each of the model's scores [queries, candidates]. With a `packer`, on KV caches as an index stores them."""
        encode = (lambda pixels: packer.unpack(packer.pack(pixels)[0])) if packer else model.tower.encode
        numbers = in_batches(self.ranking.head.unique().numpy(), model.backbone.images_per_batch)
        batches = ((batch.tolist(), encode(self.pixels[batch])) for batch in numbers)
        return model.rescorer(self.queries, model.scores)(self.ranking.head, self.gallery, batches)

    def reranked(self, scores, top_k=None):
        return rerank(Ranking(self.ranking.head[:, :top_k], self.ranking.positives), scores[:, :top_k])

    def recall(self, scores, top_k=None):
        return round(measure(self.reranked(scores, top_k))["recall@1"], 2)

    def gain(self, ranking):
        """In recall@1 over the first stage, with its 95% interval."""
        before, after = (resample_captions(own.positives)["recall@1"] for own in (self.ranking, ranking))
        points = measure(ranking)["recall@1"] - measure(self.ranking)["recall@1"]
        return {"gain": round(points, 2), "interval": [round(end, 1) for end in interval(np.subtract(after, before))]}
