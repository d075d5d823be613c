"""Recall@1 from text to image and from image to text, through `elip eval --direction both`.

python -m benchmarks.directions MODEL NAME=test.tsv...
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

from benchmarks.common import report
from benchmarks.frozen_pass import FrozenPass
from elip import evaluate


def main(model: str, tests: list[str], /, frozen: Path = Path("frozen-pass"), out: Path | None = None):
    rows = {}
    for name, table in (each.split("=", 1) for each in tests):
        with TemporaryDirectory() as folder, FrozenPass(frozen).shared():
            both = evaluate(table, folder, model=model, direction="both", report=False)
        for own in both.directions:
            recalls = {stage: getattr(own, stage)["recall@1"] for stage in ("first_stage", "reranked")}
            rows[f"{name}, {own.direction}"] = recalls | {"interval": own.gain_intervals["recall@1"]}
    report({"backbone": both.backbone, "rows": rows}, out)


if __name__ == "__main__":
    tyro.cli(main)
