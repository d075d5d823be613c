"""mAP on class folders: the first stage, a model from another domain, and that model after adaptation.

python -m benchmarks.adaptation CLASSES/train CLASSES/test --model RUN --out DIR
"""

from dataclasses import replace
from pathlib import Path

import tyro

from benchmarks.common import report
from elip.data.preparation import prepare
from elip.evaluation.evaluator import evaluate
from elip.evaluation.options import EvalOptions
from elip.model.folders import find_model, read_config
from elip.recipes import load_recipe
from elip.training.trainer import train


def main(training: Path, test: Path, /, model: str, out: Path):
    backbone = read_config(find_model(model), trust_code=False).backbone.name
    zero_shot = evaluate(test, out / "zero-shot", EvalOptions(model=model))
    prepare(training, out / "data", replace(load_recipe("fast"), backbone=backbone))
    run = train(out / "data", out / "run", init=model)
    adapted = evaluate(test, out / "adapted", EvalOptions(model=str(out / "run")))
    first = adapted.first_stage["map"]
    report(
        {
            "first_stage": round(first, 2),
            **{
                name: {"map": round(results.reranked["map"], 2), "gain_interval": results.gain_intervals["map"]}
                for name, results in (("zero_shot", zero_shot), ("adapted", adapted))
            },
            "error_removed_percent": round(100 * (adapted.reranked["map"] - first) / (100 - first), 1),
            "training_seconds": run.seconds,
        }
    )


if __name__ == "__main__":
    tyro.cli(main)
