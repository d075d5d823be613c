"""What REAL's steps are worth.

python -m benchmarks.balance reranker CONCEPTS train.tsv test.tsv --out DIR
python -m benchmarks.balance classifiers CONCEPTS TEST --counted-in CAPTIONS... --pool SOURCE...
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import tyro

from benchmarks.common import report
from benchmarks.frozen_pass import FrozenPass
from benchmarks.held_out import HeldOut
from elip import Reranker
from elip.concepts.balance import prepare_balanced
from elip.concepts.classification import classify
from elip.concepts.counting import count
from elip.concepts.linear import fit
from elip.concepts.matching import scan
from elip.concepts.options import BalanceOptions, EncoderOptions, MatchOptions
from elip.concepts.vocabulary import TAIL_SHARE
from elip.data.options import SourceOptions
from elip.data.preparation import prepare
from elip.evaluation.bootstrap import resample_means
from elip.evaluation.metrics import per_query
from elip.evaluation.results import interval
from elip.recipes import load_recipe
from elip.training.trainer import train

BACKBONE = "ViT-B-32:openai"


def head_and_tail(concepts, texts):
    """Of the queries that name a concept, the tail is the fifth whose rarest concept is rarest in the pool."""
    batch = pa.record_batch({"caption": pa.array(texts, pa.large_string()), "query": np.arange(len(texts))})
    named = scan(concepts, [batch], MatchOptions(), len(texts), 0).sample
    rarest, frequencies = np.full(len(texts), np.inf), np.array([concept.frequency for concept in concepts])
    np.minimum.at(rarest, named["query"].to_numpy(), frequencies[named["concept"].to_numpy()])
    order = np.argsort(rarest, kind="stable")[: np.isfinite(rarest).sum()]
    cut = int(TAIL_SHARE * len(order))
    return {"all": np.arange(len(texts)), "head": order[cut:], "tail": order[:cut]}


def reranker(
    concepts: Path,
    pool: Path,
    test: Path,
    /,
    out: Path,
    per_concept: int = 8,
    seeds: tuple[int, ...] = (0, 1, 2),
    frozen: Path = Path("frozen-pass"),
):
    """Recall@1 after training on a balanced subset, and on a random one of the same size."""
    hits, held_out = {"balanced": [], "random": []}, None
    with FrozenPass(frozen).shared():
        for seed in seeds:
            recipe = replace(load_recipe("fast"), backbone=BACKBONE, seed=seed, num_validations=2)
            balance = BalanceOptions(per_concept=per_concept)
            counts = prepare_balanced(pool, out / "balanced", concepts, balance, recipe, overwrite=True).counts
            size = counts["train_images"] + counts["validation_images"]
            prepare(pool, out / "random", recipe, SourceOptions(limit=size), overwrite=True)
            for subset, own in hits.items():
                train(out / subset, out / "run", recipe, overwrite=True)
                model = Reranker.load(out / "run")
                held_out = held_out or HeldOut(test, model.backbone)
                ranking = held_out.reranked(model.fuse(held_out.queries, held_out.score(model)))
                own.append(per_query(ranking.positives)["recall@1"])
    means = {"first_stage": per_query(held_out.ranking.positives)["recall@1"]}
    means, parts = means | {subset: np.mean(own, 0) for subset, own in hits.items()}, {}
    for part, queries in head_and_tail(count(concepts, pool).concepts, held_out.texts).items():
        difference = {"gain": (means["balanced"] - means["random"])[queries]}
        drawn = resample_means(difference, held_out.ranking.positives.first_images[queries])["gain"]
        parts[part] = {name: round(own[queries].mean(), 1) for name, own in means.items()}
        parts[part] |= {"queries": len(queries), "balanced_minus_random": interval(np.array(drawn))}
    report({"images": size, "seeds": len(seeds), "parts": parts}, out / "balance.json")


def classifiers(concepts: Path, test: Path, /, counted_in: list[str], pool: list[str], per_concept: int = 100):
    """Zero-shot, REAL-Prompt and REAL-Linear on the class folders TEST."""
    encoder, counted = EncoderOptions(backbone=BACKBONE), count(concepts, counted_in).concepts
    figures = {
        method: classify(test, counted, encoder=encoder, method=method).summary.accuracy
        for method in ("zero-shot", "real-prompt")
    }
    with TemporaryDirectory() as folder:
        fitted = fit(counted, pool, folder, BalanceOptions(per_concept=per_concept), encoder)
        figures["real-linear"] = classify(test, classifier=folder).summary.accuracy
    renamed = {concept.name: concept.prompt_name for concept in counted if concept.name != concept.prompt_name}
    report({"renamed": renamed, "images_fitted_on": fitted.images, **figures})


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"reranker": reranker, "classifiers": classifiers})
