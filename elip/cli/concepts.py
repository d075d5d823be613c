"""`elip concepts ...` and `elip classify`."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional

from elip.cli.data import show_subset
from elip.cli.parsing import Flat, WithOutput, WithOutputFile, parse
from elip.cli.tables import log, show_table
from elip.concepts.options import FILTER_PROMPTS, BalanceOptions, CountOptions, EncoderOptions, LanguageOptions, Method
from elip.data.options import SourceOptions
from elip.errors import first_few
from elip.recipes.settings import Split
lazy from elip.concepts.classification import PREDICTIONS, classify
lazy from elip.concepts.counting import companions, count, frequency_table
lazy from elip.concepts.linear import fit
lazy from elip.concepts.prompts import rewrite
lazy from elip.concepts.synonyms import find_synonyms

ROWS_AT_EACH_END = 10


@dataclass(kw_only=True)
class WithConcepts:
    concepts: Positional[Path]
    """A text file with a name on each line, JSON with synonyms and definitions, or REAL's metrics file."""


@dataclass(kw_only=True)
class SynonymsArguments(WithConcepts, WithOutputFile):
    language: Annotated[LanguageOptions, Flat]
    encoder: Annotated[EncoderOptions, Flat]


@dataclass(kw_only=True)
class CountArguments(WithConcepts, WithOutputFile):
    sources: Positional[list[str]]
    """Anything that `elip prepare` reads, a table of URLs or of captions alone, or a .txt file of captions."""
    settings: Annotated[CountOptions, Flat]
    language: Annotated[LanguageOptions, Flat]
    reading: Annotated[SourceOptions, Flat]


@dataclass(kw_only=True)
class RewriteArguments(WithConcepts):
    texts: Positional[tuple[str, ...]] = ()
    """The texts to rewrite. Default: the lines of standard input."""


@dataclass(kw_only=True)
class FitArguments(WithConcepts, WithOutput):
    sources: Positional[list[str]]
    """The pool of images and captions: anything that `elip prepare` reads."""
    balance: Annotated[BalanceOptions, Flat]
    encoder: Annotated[EncoderOptions, Flat]
    reading: Annotated[SourceOptions, Flat]


@dataclass(kw_only=True)
class ClassifyArguments:
    sources: Positional[list[str]]
    """A folder of images or of class folders, or a table of paths with or without labels."""
    concepts: Path | None = None
    """A file of concepts to use as the classes. Default: the labels that the images have."""
    classifier: Path | None = None
    """The output of `elip concepts fit`, which names its own classes and backbone."""
    method: Method | None = None
    """How to classify. Default: real-linear with --classifier, real-prompt for counted concepts, or else zero-shot."""
    split: Split | None = None
    """The split to score, if the source has splits. Default: test, or else validation."""
    out: Path | None = None
    """A folder for the predictions and the accuracy. Without it, unlabelled images' predictions are printed."""
    overwrite: bool = False
    """Replace a finished output."""
    encoder: Annotated[EncoderOptions, Flat]
    reading: Annotated[SourceOptions, Flat]


def run_concepts_synonyms(arguments: list[str]) -> None:
    defaults = {"encoder": EncoderOptions(prompts=FILTER_PROMPTS), "language": LanguageOptions()}
    args = parse("concepts synonyms", SynonymsArguments, arguments, **defaults)
    concepts, dropped = find_synonyms(args.concepts, args.out, args.encoder, args.language, overwrite=args.overwrite)
    if dropped:
        lines = (f"{each.synonym} (for {each.concept}) is nearer to {each.nearest}" for each in dropped)
        log.info(f"Dropped {len(dropped):,} synonyms:{first_few(lines, len(dropped), limit=20)}")
    others = sum(len(concept.synonyms) - 1 for concept in concepts)
    log.info(f"Wrote {len(concepts):,} concepts with {others:,} other names to {args.out}")


def run_concepts_count(arguments: list[str]) -> None:
    args = parse("concepts count", CountArguments, arguments)
    concepts, num_captions = count(
        args.concepts, args.sources, args.out, args.settings, args.reading, args.language, overwrite=args.overwrite
    )
    header, *rows = frequency_table(concepts)
    if len(rows) > 2 * ROWS_AT_EACH_END + 1:
        rows[ROWS_AT_EACH_END:-ROWS_AT_EACH_END] = [["..."] + [""] * (len(header) - 1)]
    show_table([header, *rows])
    unseen = sum(not concept.matches for concept in concepts)
    renamed = sum(concept.prompt_name != concept.name for concept in concepts)
    log.info(f"{num_captions:,} captions, {len(concepts):,} concepts: {unseen:,} never named, {renamed:,} renamed.")
    log.info("Wrote {}, {} and {}".format(args.out, *companions(args.out)))


def run_concepts_rewrite(arguments: list[str]) -> None:
    args = parse("concepts rewrite", RewriteArguments, arguments)
    for text in rewrite(args.concepts, args.texts or (line.rstrip("\r\n") for line in sys.stdin)):
        print(text)


def run_concepts_fit(arguments: list[str]) -> None:
    args = parse("concepts fit", FitArguments, arguments)
    fitted = fit(
        args.concepts, args.sources, args.out, args.balance, args.encoder, args.reading, overwrite=args.overwrite
    )
    show_subset(fitted.concepts, fitted.per_concept)
    log.info(f"Fitted {fitted.steps:,} steps on {fitted.images:,} images. The classifier is in {args.out}.")


def run_classify(arguments: list[str]) -> None:
    args = parse("classify", ClassifyArguments, arguments)
    summary, predictions = classify(
        *(args.sources, args.concepts, args.out, args.encoder, args.reading),
        classifier=args.classifier,
        method=args.method,
        split=args.split,
        overwrite=args.overwrite,
    )
    if not (args.out or summary.labelled):
        for prediction in predictions:
            print(f"{prediction.image}\t{prediction.concepts[0]}\t{prediction.probabilities[0]:.3f}")
        return
    log.info(f"{summary.images:,} images, {summary.labelled:,} with labels: {summary.method} on {summary.backbone}")
    if summary.accuracy:
        show_table((name, f"{value:.1f}") for name, value in summary.accuracy.items())
    log.info(f"Wrote {args.out / PREDICTIONS}" if args.out else "Pass --out DIR to keep the predictions.")
