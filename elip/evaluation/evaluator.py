"""`elip eval` and `elip suite`: retrieval before and after re-ranking, and the folder that it leaves."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from elip.backbones import Backbone, load_backbone
from elip.data.options import SourceOptions
from elip.data.sources import Source, as_list
from elip.errors import ElipError
from elip.evaluation import paper, trec
from elip.evaluation.benchmarks import BENCHMARKS, SUITE
from elip.evaluation.bootstrap import Resamples, resample_captions, resample_gallery, resample_means
from elip.evaluation.loading import load_task
from elip.evaluation.metrics import NDCG_DEPTH, RECALLS, measure, per_query, recall_at
from elip.evaluation.options import IMAGE_TO_TEXT, TEXT_TO_IMAGE, EvalOptions, ScoringOptions
from elip.evaluation.provenance import describe_run, find_overlap, setup_hash
from elip.evaluation.rankings import Ranking, rerank, whole_lists
from elip.evaluation.report import write_report
from elip.evaluation.results import (
    EVAL_SCORES,
    RESAMPLES,
    RESULTS,
    ClassResult,
    Results,
    ScoreResult,
    StoredResamples,
    interval,
)
from elip.evaluation.scoring import Mix, Scored, Stages, score_task
from elip.evaluation.standard import benchmark_folder, is_partial
from elip.evaluation.tasks import Task
from elip.model.calibration import compute_calibration_error
from elip.recipes import with_changes
from elip.reranker import Reranker
from elip.runtime import processes
from elip.storage import migrations
from elip.storage.outputs import Output, write_versioned
from elip.text import printable
from elip.version import __version__

REPORT, TREC, CLIP_BENCHMARK = "report.html", "trec", "clip_benchmark.json"


class Job(NamedTuple):
    sources: list[Source]
    settings: EvalOptions
    output: Output
    task: Task
    problems: dict[int, str]


def evaluate(
    sources: Source | Sequence[Source],
    out: str | os.PathLike[str],
    settings: EvalOptions | None = None,
    options: SourceOptions | None = None,
    *,
    overwrite: bool = False,
    **changes: Any,
) -> Results:
    """Score a model or a backbone on `sources`, and write the results to `out`.

    Any field of `EvalOptions` may be given by name, as in `evaluate("test.tsv", "results", model="runs/mine")`.
    Under `accelerate launch`, every process returns the results and the first writes them.
    """
    settings = with_changes(settings or EvalOptions, changes)
    with processes.joined(settings.device) as team:
        return _run([_job(as_list(sources), Path(out), settings, options or SourceOptions(), overwrite)], *team)[0]


def evaluate_suite(
    root: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: ScoringOptions,
    benchmarks: Sequence[str] = SUITE,
    *,
    images: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> list[Results]:
    """Each benchmark has its folder in `root`, and gets one in `out`. All are checked before any is run.

    `images` is a folder with all their images somewhere below it, if these are not with the annotations.
    """
    jobs, failures, options = [], [], SourceOptions(images=None if images is None else Path(images))
    with processes.joined(settings.device) as team:
        for name in dict.fromkeys(benchmarks):
            own = EvalOptions(**asdict(settings), benchmark=name)
            try:
                jobs.append(
                    _job([benchmark_folder(Path(root), BENCHMARKS[name])], Path(out, name), own, options, overwrite)
                )
            except ElipError as error:
                failures.append(str(error))
        if failures or not jobs:
            raise ElipError("\n\n".join([*failures, "Name the benchmarks to score with --benchmarks."]))
        return _run(jobs, *team)


def _job(sources: list[Source], out: Path, settings: EvalOptions, options: SourceOptions, overwrite: bool) -> Job:
    output = Output(out, (REPORT, TREC, CLIP_BENCHMARK, RESAMPLES, RESULTS), overwrite)
    output.check()
    return Job(sources, settings, output, *load_task(sources, settings, options))


def _run(jobs: list[Job], accelerator: Accelerator, device: torch.device) -> list[Results]:
    model, backbone = _load(jobs[0].settings, device)
    suite = []
    for job in jobs:
        with job.output.staged() if accelerator.is_main_process else nullcontext() as staging:
            scored = score_task(job.task, job.problems, backbone, model, job.settings, accelerator)
            (results, drawn), *others = (_results(job, scored, way, backbone, model) for way in scored.directions)
            suite.append(replace(results, image_to_text=others[0][0]) if others else results)
            if staging:
                _write(staging, suite[-1], drawn, scored, job.settings, model)
    return suite


def _load(settings: ScoringOptions, device: torch.device) -> tuple[Reranker | None, Backbone]:
    if settings.model is None:
        return None, load_backbone(str(settings.backbone), device, settings.precision)
    model = Reranker.load(
        settings.model,
        device=device,
        precision=settings.precision,
        backbone=settings.backbone,
        trust_code=settings.trust_code,
    )
    return model, model.backbone


def _resample(scored: Scored, direction: str, ranking: Ranking | None) -> Resamples:
    if ranking is None:
        return {}
    if direction == IMAGE_TO_TEXT:
        return resample_means(per_query(ranking.positives), np.arange(len(ranking.head)))
    if not scored.task.classes:
        return resample_captions(ranking.positives)
    lists = whole_lists(scored.directions[direction].scores, ranking, 1)
    return resample_gallery(ranking.positives, lists, len(scored.task.gallery))


def _results(
    job: Job, scored: Scored, direction: str, backbone: Backbone, model: Reranker | None
) -> tuple[Results, StoredResamples]:
    task, settings, is_usual = scored.task, job.settings, direction == TEXT_TO_IMAGE
    _, first, reranked, mix = stages = scored.directions[direction]
    drawn = StoredResamples(
        first_stage=_resample(scored, direction, first), reranked=_resample(scored, direction, reranked)
    )
    results = Results(
        elip_version=__version__,
        benchmark=task.name,
        partial=is_partial(task),
        sources=[printable(os.fspath(source)) for source in job.sources],
        split=task.split,
        direction=direction,
        queries=len(first.head),
        images=len(task.gallery),
        captions=None if is_usual else len(task.texts),
        skipped_images=scored.skipped,
        fingerprint=task.fingerprint(scored.digests),
        candidates=printable(os.fspath(settings.candidates)) if settings.candidates else None,
        backbone=backbone.spec.name,
        precision=backbone.dtype_name,
        resize=paper.preprocessing_for(task, backbone).resize,
        main_metric=task.main_metric if is_usual else "recall@1",
        first_stage=measure(first),
        published=paper.published(task, backbone) if is_usual else None,
        per_class=_per_class(task, stages) if is_usual else None,
    )
    applied_fractions = scored.applied_fractions
    if model is None or reranked is None or mix is None or applied_fractions is None:
        return results, drawn
    top_k, described = first.head.shape[1], describe_run(settings.model)
    described = described and described | ({EVAL_SCORES: sorted(settings.scores)} if settings.scores else {})
    results = replace(
        results,
        reranked=measure(reranked),
        gain_intervals={
            name: interval(np.subtract(after, drawn.first_stage[name])) for name, after in drawn.reranked.items()
        },
        model=str(settings.model),
        setup=setup_hash(described) if described else None,
        described=described,
        fusion=mix.fusion,
        top_k=top_k,
        first_stage_recall_at_top_k=float(recall_at(first, np.array(top_k))),
        overlap=find_overlap(settings.model, list(task.gallery.names()), scored.digests),
        scores={name: _score_result(first, mix, name) for name in mix.raw},
        calibration_error=compute_calibration_errors(first, mix, model, applied_fractions) if is_usual else None,
        distance=scored.distance and round(scored.distance, 2),
        applied_fraction=round(applied_fractions.mean().item(), 2) if mix.fusion == model.fusion else None,
    )
    return results, drawn


def _score_result(first: Ranking, mix: Mix, name: str) -> ScoreResult:
    others = mix.without(name)
    without = None if others is None else measure(rerank(first, others))
    return ScoreResult(alone=measure(rerank(first, mix.raw[name])), without=without)


def compute_calibration_errors(
    first: Ranking, mix: Mix, model: Reranker, applied_fractions: Tensor
) -> dict[str, float] | None:
    """Returns the ECE of the probabilities that a search gives, or None if `mix` is not the calibrated fusion."""
    if model.calibration is None or mix.fusion != model.fusion:
        return None
    scores = mix.final().masked_fill(first.head < 0, -np.inf)
    probabilities = model.calibration.compute_listwise(scores, applied_fractions).numpy()
    is_match = first.grades > 0
    is_candidate = (first.head >= 0).numpy()
    rows = np.flatnonzero(is_candidate.any(1))
    first_results = rows, scores.argmax(1).numpy()[rows]
    return {
        "candidates": round(compute_calibration_error(probabilities[is_candidate], is_match[is_candidate]), 2),
        "first_result": round(compute_calibration_error(probabilities[first_results], is_match[first_results]), 2),
    }


def _per_class(task: Task, stages: Stages) -> list[ClassResult] | None:
    if not task.classes:
        return None
    before = per_query(stages.first_stage.positives)["map"].tolist()
    after = per_query(stages.reranked.positives)["map"].tolist() if stages.reranked else [None] * len(before)
    rows = zip(task.classes, task.texts, np.diff(task.grades.indptr).tolist(), before, after, strict=True)
    return [ClassResult(name=n, query=q, positives=p, first_stage=b, reranked=a) for n, q, p, b, a in rows]


def _write(
    folder: Path,
    results: Results,
    drawn: StoredResamples,
    scored: Scored,
    settings: ScoringOptions,
    model: Reranker | None,
) -> None:
    if settings.report:
        write_report(folder / REPORT, results, scored, model)
    if settings.trec:
        rankings = {"first_stage": scored.main.first_stage, "reranked": scored.main.reranked}
        runs = {
            tag: whole_lists(scored.main.scores, ranking, NDCG_DEPTH) for tag, ranking in rankings.items() if ranking
        }
        trec.export(folder / TREC, scored.task, runs)
    architecture, _, tag = results.backbone.partition(":")
    retrieved = {TEXT_TO_IMAGE: "image", IMAGE_TO_TEXT: "text"}
    dataset = scored.task.benchmark.clip_benchmark_name or results.benchmark
    summary = {
        "dataset": f"{results.benchmark} (partial)" if results.partial else dataset,
        "model": architecture,
        "pretrained": results.model or tag,
        "task": "zeroshot_retrieval",
        "metrics": {
            f"{retrieved[own.direction]}_retrieval_{name}": (own.reranked or own.first_stage)[name] / 100
            for own in results.directions
            for name in RECALLS
        },
        "language": "en",
    }
    (folder / CLIP_BENCHMARK).write_text(json.dumps(summary) + "\n")
    write_versioned(folder / RESAMPLES, drawn)
    write_versioned(folder / RESULTS, results, migrations.RESULTS)
