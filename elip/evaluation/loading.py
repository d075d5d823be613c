"""From what the user names to a task whose images are all there. No model is needed yet."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from elip.concepts.vocabulary import is_counted, load_concepts
from elip.data.arrays import sample
from elip.data.images import survey_files
from elip.data.options import DEFAULT_TEMPLATES, ForPixels, SourceOptions
from elip.data.sources import Source, read_rows
from elip.errors import ElipError
from elip.evaluation.benchmarks import BENCHMARKS
from elip.evaluation.occlusion import occlusion_task
from elip.evaluation.options import IMAGE_TO_TEXT, TEXT_TO_IMAGE, EvalOptions, ScoringOptions
from elip.evaluation.standard import standard_task
from elip.evaluation.tasks import Task, task_of_rows
from elip.evaluation.trec import with_candidates, with_qrels
from elip.runtime.progress import log

BARE_NAME = ("{}",)


def load_task(sources: Sequence[Source], settings: EvalOptions, options: SourceOptions) -> tuple[Task, dict[int, str]]:
    """The task, and the images that are missing if `settings` allow that."""
    task = _read(sources, settings, replace(options, templates=BARE_NAME))
    if task.classes:
        concepts = load_concepts(settings.concepts) if settings.concepts else []
        if not is_counted(concepts):
            raise ElipError(f"{settings.concepts} has no counts. Use the file that `elip concepts count` writes.")
        task = task.worded(options.templates or (BARE_NAME if settings.benchmark else DEFAULT_TEMPLATES), concepts)
    elif settings.concepts and not settings.benchmark:
        raise ElipError(
            "--concepts renames classes, and this source has none. For queries, use `elip concepts rewrite`."
        )
    if settings.direction != TEXT_TO_IMAGE and (settings.candidates or task.pool is not None):
        raise ElipError(
            "Here each query has its own candidates, which go only from text to image. Leave out --direction."
        )
    if settings.direction == IMAGE_TO_TEXT and settings.trec:
        raise ElipError("--trec writes the rankings from text to image. Leave it out, or pass --direction both.")
    if settings.candidates:
        task = with_candidates(task, settings.candidates, options)
    task = task.subset(sample(np.ones(len(task.gallery), dtype=bool), options.limit, settings.seed))
    if not task.texts:
        raise ElipError(f"{', '.join(map(str, sources))} has no captions to use as queries. Add some.")
    problems = survey_files(task.gallery).problems
    check_problems(task, problems, settings)
    if task.name == "captions" and (uncaptioned := np.flatnonzero(~task.gallery.has_caption()).tolist()):
        listed = task.gallery.describe(dict.fromkeys(uncaptioned, "no caption"))
        log.warning(f"{len(uncaptioned):,} images are in the gallery but are no query's answer:{listed}")
    return task, problems


def _read(sources: Sequence[Source], settings: EvalOptions, options: SourceOptions) -> Task:
    if settings.queries and settings.qrels:
        gallery = task_of_rows(read_rows(sources, ForPixels.like(options)), settings.split or "all")
        return with_qrels(gallery, settings.queries, settings.qrels, options)
    if settings.benchmark is None:
        return task_of_rows(read_rows(sources, options), settings.split)
    if (benchmark := BENCHMARKS[settings.benchmark]).kind != "instances":
        return standard_task(benchmark, list(map(Path, sources)), settings.split, options)
    if len(sources) != 1:
        raise ElipError(f"--benchmark {benchmark.name} takes one COCO-format instances file.")
    return occlusion_task(Path(sources[0]), options)


def check_problems(task: Task, problems: dict[int, str], settings: ScoringOptions) -> None:
    if problems and not settings.skip_bad_images:
        raise ElipError(
            "Some images cannot be read, and a smaller gallery would inflate recall. "
            f"Check --images, or pass --skip-bad-images:{task.gallery.describe(dict(problems))}"
            + f"\n{task.benchmark.expected_layout}".rstrip()
        )
