"""What hard groups are worth: the scores that train on groups, with hard and with random ones, at equal steps.

python -m benchmarks.hard_groups train.tsv test.tsv --out DIR
"""

from pathlib import Path

import numpy as np
import tyro

from benchmarks.common import report
from benchmarks.frozen_pass import FrozenPass
from benchmarks.held_out import HeldOut
from elip import Reranker, prepare, train


def main(
    source: Path,
    test: Path,
    /,
    out: Path,
    backbone: str = "ViT-B-32:openai",
    scores: tuple[str, ...] = ("first_stage", "prompts"),
    seeds: tuple[int, ...] = (0, 1, 2),
    frozen: Path = Path("frozen-pass"),
):
    figures, held_out = {}, None
    with FrozenPass(frozen).shared():
        for grouping in ("hard", "random"):
            manifest, recalls = prepare(source, out / "data", backbone=backbone, grouping=grouping, overwrite=True), []
            for seed in seeds:
                train(out / "data", out / "run", scores=scores, seed=seed, num_validations=1, overwrite=True)
                model = Reranker.load(out / "run")
                held_out = held_out or HeldOut(test, model.backbone)
                recalls.append(held_out.recall(model.fuse(held_out.queries, held_out.score(model))))
            outranked = round(manifest.hardness.outranked_percent, 1)
            figures[grouping] = {
                "recall@1": round(np.mean(recalls), 2),
                "seeds": recalls,
                "outranked_percent": outranked,
            }
    report({"groupings": figures}, out / "hard_groups.json")


if __name__ == "__main__":
    tyro.cli(main)
