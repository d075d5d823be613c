"""Train on one data set, and measure the gain in recall@1 on it and on others, beside the peers.

python -m benchmarks.transfer train.tsv --tests NAME=test.tsv... --validations validation.tsv... --out DIR

Each method adds its rows to DIR/transfer.json, so they can be run apart with --methods. `elip` must come first, since
the peers that train get as much time as it took. Every choice is made on validation tables.
"""

import json
import time
from pathlib import Path
from typing import Literal

import tyro
from filelock import FileLock

from benchmarks import peers
from benchmarks.common import report
from benchmarks.frozen_pass import FrozenPass, seconds_per_image
from benchmarks.held_out import HeldOut
from elip import Reranker, prepare, train
from elip.backbones import load_backbone
from elip.data.prepared import MANIFEST, PreparedData
from elip.evaluation.evaluator import compute_calibration_errors
from elip.evaluation.metrics import measure
from elip.evaluation.scoring import Mix
from elip.model.fusion import fuse

Method = Literal["elip", "nnn", "fine-tuning", "paper"]


def ours(data, run, frozen, tests, seed):
    began, before = time.perf_counter(), frozen.seconds
    train(data.folder, run, seed=seed, overwrite=True)
    seconds, model = time.perf_counter() - began - (frozen.seconds - before), Reranker.load(run)
    counts = data.manifest.counts
    seconds += seconds_per_image(model.backbone) * (counts["train_images"] + counts["validation_images"])
    rows, details = {}, {}
    for name, own in tests.items():
        raw, distances = own.score(model), model.distances(own.queries)
        mix = Mix(raw, model.apply_gates(raw, distances[:, None]), model.fusion)
        variants = {"elip": mix.final(), "elip, without gating": fuse(model.fusion, raw)}
        variants |= {f"elip, without {score}": mix.without(score) for score in list(raw)[1:]}
        for label, scores in variants.items():
            rows.setdefault(label, {"sets": {}})["sets"][name] = own.gain(own.reranked(scores))
        applied_fractions = model.compute_applied_fractions(own.queries)
        details[name] = {
            "distance": round(distances.median().item(), 2),
            "applied_fraction": round(applied_fractions.mean().item(), 2),
            "calibration_error": compute_calibration_errors(own.ranking, mix, model, applied_fractions),
        }
    rows["elip"] |= {"train_seconds": round(seconds), "train_images": counts["train_images"], "fusion": model.fusion}
    rows["elip"]["details"] = details
    return rows


def main(
    source: Path,
    /,
    tests: tuple[str, ...],
    out: Path,
    validations: tuple[Path, ...] = (),
    backbone: str = "ViT-B-32:openai",
    methods: tuple[Method, ...] = ("elip", "nnn", "fine-tuning", "paper"),
    frozen: Path = Path("frozen-pass"),
    paper_queries: int = 250,
    paper_top_k: int = 5,
    seed: int = 0,
):
    """`frozen` is a folder that keeps the frozen image work. A whole pass for each pair limits the paper's design to
    `paper_queries` of each test."""
    path, shared = out / "transfer.json", FrozenPass(frozen)
    with shared.shared():
        if not (out / "data" / MANIFEST).exists():
            prepare(source, out / "data", backbone=backbone)
        data, loaded = PreparedData(out / "data"), load_backbone(backbone)
        sets = {name: HeldOut(table, loaded) for name, table in (each.split("=", 1) for each in tests)}
        checks = [HeldOut(table, loaded) for table in validations if "nnn" in methods]
    first = {name: {"queries": len(own.texts), **measure(own.ranking, ["recall@1"])} for name, own in sets.items()}

    def stored():
        return json.loads(path.read_text())["rows"] if path.exists() else {}

    for method in methods:
        if method == "elip":
            with shared.shared():
                rows = ours(data, out / "run", shared, sets, seed)
        elif method == "nnn":
            rows = peers.nnn(data, checks, sets)
        elif method == "fine-tuning":
            rows = peers.fine_tuned(data, stored()["elip"]["train_seconds"], sets)
        else:
            few = {name: own.with_few_queries(paper_queries, paper_top_k) for name, own in sets.items()}
            with shared.shared():
                rows = peers.paper(source, out, stored()["elip"]["train_seconds"], few)
        with FileLock(out / "lock"):
            report({"backbone": backbone, "first_stage": first, "rows": stored() | rows}, path)


if __name__ == "__main__":
    tyro.cli(main)
