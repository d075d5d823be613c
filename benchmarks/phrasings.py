"""Trains on class directories, and measures the gain in mAP for several phrasings of the class names.

python -m benchmarks.phrasings TRAIN_DIRECTORY TEST_DIRECTORY --out DIR
"""

from pathlib import Path

import tyro

from benchmarks.common import report
from benchmarks.frozen_pass import FrozenPass
from elip import evaluate, prepare, train
from elip.data.options import SourceOptions

TEMPLATES = ("{}", "a photo of a {}.", "a photo of a {}", "{} for sale", "i need a new {}")
"""Training sees the first two. Neither training nor validation sees the others."""


def main(
    train_directory: Path,
    test_directory: Path,
    /,
    out: Path,
    backbone: str = "ViT-B-32:openai",
    frozen: Path = Path("frozen-pass"),
):
    rows = {}
    with FrozenPass(frozen).shared():
        prepare(train_directory, out / "data", backbone=backbone, overwrite=True)
        train(out / "data", out / "run", overwrite=True)
        for template in TEMPLATES:
            results = evaluate(
                test_directory,
                out / "results",
                options=SourceOptions(templates=(template,)),
                model=out / "run",
                report=False,
                overwrite=True,
            )
            rows[template] = {
                "first_stage": round(results.first_stage["map"], 2),
                "reranked": round(results.reranked["map"], 2),
                "interval": [round(end, 1) for end in results.gain_intervals["map"]],
                "applied_fraction": results.applied_fraction,
            }
    report({"backbone": backbone, "images": results.images, "rows": rows}, out / "phrasings.json")


if __name__ == "__main__":
    tyro.cli(main)
