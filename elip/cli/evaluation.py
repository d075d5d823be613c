"""`elip eval`, `suite`, `compare` and `explain`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional

from elip.cli.parsing import Flat, WithLoading, WithOutput, parse
from elip.cli.tables import log, show_table
from elip.data.options import SourceOptions
from elip.errors import ElipError
from elip.evaluation import summary
from elip.evaluation.benchmarks import SUITE
from elip.evaluation.options import EvalOptions, ScoringOptions
lazy from elip.evaluation.comparison import compare
lazy from elip.evaluation.evaluator import REPORT, RESULTS, evaluate, evaluate_suite
lazy from elip.evaluation.explanation import explain, shares_table
lazy from elip.evaluation.results import Results
lazy from elip.reports.tables import format_table
lazy from elip.reranker import Reranker
lazy from elip.storage.outputs import check_new_files, check_picture_name


@dataclass(kw_only=True)
class EvalArguments(WithOutput):
    sources: Positional[list[str]]
    """Anything that `elip prepare` reads. With --benchmark: its folder, or its annotation file."""
    settings: Annotated[EvalOptions, Flat]
    reading: Annotated[SourceOptions, Flat]


@dataclass(kw_only=True)
class SuiteArguments(WithOutput):
    root: Positional[Path]
    """The folder that holds coco/, flickr/, occluded-coco/ (or occ_coco/) and imagenet-r/ (or imagenet_r/)."""
    images: Path | None = None
    """A folder with the benchmarks' images anywhere below it. Default: each benchmark's own folder."""
    benchmarks: tuple[str, ...] = SUITE
    """The benchmarks to score."""
    settings: Annotated[ScoringOptions, Flat]


@dataclass(kw_only=True)
class CompareArguments:
    folders: Positional[list[Path]]
    """Outputs of `elip eval`. Runs that differ in their seed alone share a row."""
    format: Literal["markdown", "csv", "latex"] = "markdown"
    """The format in which the table is printed."""
    baseline: Path | None = None
    """One of the folders. Each row's gain over its row gets a paired interval. Default: the first with a model."""


@dataclass(kw_only=True)
class ExplainArguments(WithLoading):
    query: Positional[str]
    """The text to look for."""
    images: Positional[list[Path]]
    """The image file to explain, or two to set side by side."""
    model: str
    """A run folder, a model folder or a hub id."""
    out: Path | None = None
    """The picture to write the heat maps to. Default: only the scores are printed."""
    overwrite: bool = False
    """Replace --out if it exists."""


def run_eval(arguments: list[str]) -> None:
    args = parse("eval", EvalArguments, arguments)
    show_results(evaluate(args.sources, args.out, args.settings, args.reading, overwrite=args.overwrite))
    log.info(f"Wrote {args.out / RESULTS}" + (f" and {args.out / REPORT}" if args.settings.report else ""))


def run_suite(arguments: list[str]) -> None:
    args = parse("suite", SuiteArguments, arguments)
    suite = evaluate_suite(
        args.root, args.out, args.settings, args.benchmarks, images=args.images, overwrite=args.overwrite
    )
    for results in suite:
        log.info(summary.heading(results))
        for warning in summary.warnings(results):
            log.warning(warning)
    show_table(summary.paper_table(suite))
    log.info(f"Each benchmark's results are in its folder in {args.out}")


def run_compare(arguments: list[str]) -> None:
    args = parse("compare", CompareArguments, arguments)
    print(format_table(compare(args.folders, args.baseline), args.format), end="")


def run_explain(arguments: list[str]) -> None:
    args = parse("explain", ExplainArguments, arguments)
    if len(args.images) not in (1, 2):
        raise ElipError('Give a query and one or two images, as in: elip explain "a dog" a.jpg b.jpg --model RUN')
    if args.out:
        check_picture_name(args.out)
        check_new_files(args.out, overwrite=args.overwrite)
    model = Reranker.load(args.model, **args.loading)
    show_table(shares_table(model, args.query, args.images))
    if args.out:
        explain(model, args.query, args.images, args.out)
        log.info(f"Wrote {args.out}")


def show_results(results: Results) -> None:
    for own in results.directions:
        log.info(summary.heading(own))
        for table in filter(None, (summary.metrics_table(own), summary.scores_table(own))):
            show_table(table)
    for note in summary.notes(results):
        log.info(note)
    for warning in summary.warnings(results):
        log.warning(warning)
