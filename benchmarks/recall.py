"""Recall of the default recipe over several seeds, of its scores, of two controls, and of changed prompts.

python -m benchmarks.recall DATA test.tsv --out runs/recall

Every choice (steps, weights, the controls' settings) is made on DATA's validation images.
"""

import json
import time
from dataclasses import replace
from pathlib import Path

import tyro

from benchmarks import controls
from benchmarks.common import report
from benchmarks.frozen_pass import FrozenPass
from benchmarks.held_out import HeldOut
from elip import Reranker
from elip.data.prepared import PreparedData
from elip.model.fusion import fuse
from elip.model.kv_store import KVStore
from elip.recipes import Recipe, load_recipe
from elip.runtime import processes
from elip.training.fitting import TrainingSplit
from elip.training.trainer import train
from elip.training.validation import Validator

MIXES = {
    "all scores": ("prompts", "late_interaction", "adapter", "hubness"),
    "without prompts": ("late_interaction", "adapter", "hubness"),
    "without late interaction": ("prompts", "adapter", "hubness"),
    "without hubness": ("prompts", "late_interaction", "adapter"),
    "without adapter or hubness": ("prompts", "late_interaction"),
    "prompts": ("prompts",),
    "late interaction": ("late_interaction",),
}
"""Each also has the first stage."""
SHORT = {"scores": ("first_stage", "prompts"), "epochs": 1, "num_validations": 1, "top_k": 10}
CHANGES = {
    "default": {},
    "prompt tokens": {"prompt_entry": "tokens"},
    "block 8": {"prompt_layer": 8},
    "full attention": {"attention": "full"},
}


class Study:
    def __init__(self, data, test, out, frozen):
        self.data, self.source, self.out, self.frozen = PreparedData(data), test, out, frozen
        self.test = self.validator = None

    def timed(self, job):
        """Its result, and its seconds without the frozen pass."""
        start, before = time.perf_counter(), self.frozen.seconds
        return job(), round(time.perf_counter() - start - (self.frozen.seconds - before), 1)

    def train(self, name, **changes):
        recipe, folder = replace(load_recipe("fast"), **changes), self.out / name
        run, seconds = self.timed(lambda: train(self.data.folder, folder, recipe, overwrite=True))
        return run, seconds, folder

    def mix(self, validated, tested):
        chosen = self.validator.choose(0, validated)
        return {
            "validation": round(chosen.reranked["recall@1"], 2),
            "test": self.test.recall(fuse(chosen.fusion, tested)),
        }

    def default(self, name, **changes):
        run, seconds, folder = self.train(name, **changes)
        model = Reranker.load(folder)
        self.test = self.test or HeldOut(self.source, model.backbone)
        store = KVStore(model.tower, 0, 0)
        self.validator = Validator(self.data, self.data.features, model, store, run.settings, processes.join())
        validated, (tested, scoring) = self.validator.score()[0], self.timed(lambda: self.test.score(model))
        self.scores = validated, tested
        figures = {"train_seconds": seconds, "test_seconds": scoring, "fusion": model.fusion}
        figures["first stage"] = {"validation": run.saved.first_stage, "test": self.test.recall(tested["first_stage"])}
        figures["saved"] = {
            f"top {k}": self.test.recall(model.fuse(self.test.queries, tested), k) for k in (5, 10, run.settings.top_k)
        }
        figures["prompts, unmixed"] = self.test.recall(tested["prompts"])
        return figures | {
            name: self.mix(*(only(kept, scores) for scores in self.scores)) for name, kept in MIXES.items()
        }

    def controls(self, seed, settings):
        """`settings` holds each control's best, which the first seed finds."""
        sides, figures = (self.validator, self.test), {}
        pooled = [(side.queries.embeddings.cpu(), side.gallery[:, 0].cpu(), side.ranking.head) for side in sides]
        split = TrainingSplit(self.data, self.data.features, None, Recipe(seed=seed, learning_rate=1e-3))
        for_texts = Recipe(scores=("adapter",), score_settings={"adapter": {"adapt_images": False}})
        linear = Reranker(self.validator.model.backbone, for_texts).scores.adapter
        linear.fit(split)
        moved = [(linear.cpu().adapt_texts(texts) @ images.T).gather(1, head) for texts, images, head in pooled]
        text_only = [only((), scores) | {"adapter": own} for scores, own in zip(self.scores, moved, strict=True)]
        both = [only(("adapter", "hubness"), scores) for scores in self.scores]
        for name, kind, beside in (("text MLP", controls.TextMLP, text_only), ("pair MLP", controls.PairMLP, both)):
            trials = []
            for trial in [settings[name]] if name in settings else controls.GRID:
                model, seconds = self.timed(lambda kind=kind, trial=trial: controls.fit(kind, split, **trial))
                scores = [own | {"control": model(*side)} for own, side in zip(beside, pooled, strict=True)]
                trials.append((self.mix(*scores) | {"train_seconds": seconds, "settings": trial}, scores))
            figures[name], scores = max(trials, key=lambda trial: trial[0]["validation"])
            settings[name] = figures[name]["settings"]
        without_hubness = (only(("control", "adapter"), own) for own in scores)
        return figures | {"pair MLP without hubness": self.mix(*without_hubness)}

    def changed(self, name):
        """One short epoch of the prompts alone, so that no other part hides the change."""
        run, seconds, _ = self.train(name.replace(" ", "-"), **SHORT | CHANGES[name])
        return {"validation": round(run.saved.reranked["recall@1"], 2), "train_seconds": seconds}


def only(kept, scores):
    return {name: scores[name] for name in ("first_stage", *kept)}


def main(
    data: Path,
    test: Path,
    /,
    out: Path,
    seeds: tuple[int, ...] = (0, 1, 2),
    changes: tuple[str, ...] = tuple(CHANGES),
    with_controls: bool = True,
    with_one_epoch: bool = True,
    frozen: Path = Path("frozen-pass"),
):
    """`frozen` is a folder that keeps the frozen image work."""
    out.mkdir(parents=True, exist_ok=True)
    figures, settings = {}, {}

    def note(name, found):
        figures[name] = found
        print(name, json.dumps(found), flush=True)

    with FrozenPass(frozen).shared() as shared:
        study = Study(data, test, out, shared)
        for seed in seeds:
            note(f"seed {seed}", study.default(f"seed-{seed}", seed=seed))
            if with_controls:
                note(f"controls {seed}", study.controls(seed, settings))
        if with_one_epoch:
            note("one epoch", study.default("one-epoch", epochs=1, num_validations=1))
        for name in changes:
            note(name, study.changed(name))
    report({"frozen_pass": {"seconds": round(shared.seconds)}, **figures}, out / "recall.json")


if __name__ == "__main__":
    tyro.cli(main)
