"""`elip prepare` and `elip inspect`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional

from elip.cli.parsing import Flat, WithRecipe, parse, parse_recipe, typed_names
from elip.cli.tables import log, show_forecast, show_table
from elip.concepts.options import BalanceOptions
from elip.data.options import SourceOptions
from elip.errors import ElipError, first_few
from elip.recipes import PrepareSettings
lazy from elip.concepts.balance import UrlSubset, prepare_balanced
lazy from elip.data.inspection import inspect
lazy from elip.data.preparation import Request, dry_run, prepare
lazy from elip.data.prepared import KeptConcept, Manifest
lazy from elip.data.sources.preview import preview
lazy from elip.storage.written import is_marker

_COUNTS = {
    "images_with_relatives": "images have a near-duplicate or another photo of their item, and are not its negative",
    "hard_negatives": "pairs of a query and an image that was shown and is no match are hard negatives",
    "shown_for_no_usable_query": "images were shown only for test queries, or for queries without a match",
    "identical_copies": "identical files were merged with their first copy",
    "test_images": "test images were left out",
    "like_a_test_image": "images were left out as copies of a test image, or photos of its item",
    "skipped": "images were skipped, and are listed in skipped.jsonl",
}
_HARDNESS = {
    "hardest_negative": ("Hardest negative's score", ".3f"),
    "outranked_percent": ("Outranked by a negative, %", ".1f"),
    "usable_negatives": ("Usable negatives", ".1f"),
    "removed_as_positives": ("Not negatives: same caption", ".2f"),
    "removed_as_duplicates": ("Not negatives: near-duplicate", ".2f"),
    "without_negatives_percent": ("Without any negative, %", ".1f"),
}


@dataclass(kw_only=True)
class PrepareArguments(WithRecipe):
    sources: Positional[list[str]]
    """Tables, JSON, Parquet, tar shards or folders; globs and brace patterns too."""
    exclude: tuple[str, ...] = ()
    """Sources of test images. Their copies and near-duplicates are left out."""
    embeddings: Path | None = None
    """A folder of embeddings that the backbone has already made, in the layout of clip-retrieval or DataComp."""
    dry_run: bool = False
    """List the sources, time a few batches, print the expected time, disk and memory, and write nothing."""
    concepts: Path | None = None
    """Keep a subset that is balanced over these concepts. From a pool of URLs, write its table for img2dataset."""
    num_general: int = 0
    """With --concepts, the number of other images to add to the balanced subset. They are drawn at random."""
    reading: Annotated[SourceOptions, Flat]
    balance: Annotated[BalanceOptions, Flat]
    settings: Annotated[PrepareSettings, Flat]


@dataclass(kw_only=True)
class InspectArguments:
    sources: Positional[list[str]]
    """Anything that `elip prepare` reads, or the folder that it wrote."""
    out: Path | None = None
    """For prepared data, the HTML file for its contact sheet. Default: DATA/groups.html, which is redrawn each time."""
    num_groups: int = 8
    """For prepared data, the number of groups on the contact sheet."""
    overwrite: bool = False
    """Replace an existing --out."""
    reading: Annotated[SourceOptions, Flat]


def run_prepare(arguments: list[str]) -> None:
    recipe = parse_recipe(arguments)
    settings = recipe.only(PrepareSettings)
    args = parse(
        "prepare", PrepareArguments, arguments, settings=settings, reading=SourceOptions(), balance=BalanceOptions()
    )
    if args.concepts is None and (args.num_general or typed_names(arguments, BalanceOptions)):
        raise ElipError("The options of a balanced subset need --concepts FILE.")
    recipe = replace(recipe, **asdict(args.settings))
    job: dict[str, Any] = {"exclude": args.exclude, "embeddings": args.embeddings}
    if args.dry_run and args.concepts:
        raise ElipError(
            "--dry-run cannot tell a balanced subset's size. Give --limit that size in place of --concepts."
        )
    if args.dry_run:
        return show_forecast(
            dry_run(Request(sources=args.sources, recipe=recipe, options=args.reading, **job), args.device)
        )
    job |= {"overwrite": args.overwrite, "device": args.device}
    made: Manifest | UrlSubset | None
    if args.concepts is None:
        made = prepare(args.sources, args.out, recipe, args.reading, **job)
    else:
        made = prepare_balanced(
            *(args.sources, args.out, args.concepts, args.balance, recipe, args.reading),
            num_general=args.num_general,
            **job,
        )
    if made and made.concepts:
        show_subset(made.concepts, args.balance.per_concept)
    if isinstance(made, UrlSubset):
        log.info(
            f"Download these {made.urls:,} images, then run `elip prepare` on the --output_folder:\n  {made.command}"
        )
    elif made:
        show_data(made, args.out)


def run_inspect(arguments: list[str]) -> None:
    args = parse("inspect", InspectArguments, arguments)
    if len(args.sources) != 1 or not is_marker(Path(args.sources[0], "manifest.json")):
        if args.out:
            raise ElipError("--out is for the contact sheet of prepared data, and these sources are not that.")
        print(preview(args.sources, args.reading))
        return
    manifest, sheet = inspect(args.sources[0], args.out, args.num_groups, overwrite=args.overwrite)
    show_data(manifest, Path(args.sources[0]))
    log.info(f"All {len(manifest.shards)} shards match the manifest. Sample groups: {sheet}")


def show_subset(concepts: Sequence[KeptConcept], per_concept: int) -> None:
    short = sorted((concept for concept in concepts if concept.kept < per_concept), key=lambda concept: concept.kept)
    log.info(f"{len(concepts) - len(short):,} of {len(concepts):,} concepts have {per_concept:,} images.")
    if short:
        listed = first_few((f"{concept.name}: {concept.kept:,}" for concept in short), len(short), limit=10)
        log.warning(f"{len(short):,} fall short. The output's JSON file lists them all:{listed}")


def show_data(manifest: Manifest, folder: Path) -> None:
    counts = manifest.counts
    log.info(f"{folder}, embedded with {manifest.backbone.name}:")
    sizes = f"{counts['train_images']:,} training images with {counts['train_captions']:,} captions"
    log.info(f"  {sizes}, in {counts['groups']:,} groups")
    log.info(f"  {counts['validation_images']:,} validation images with {counts['validation_captions']:,} captions")
    if manifest.judged:
        log.info("  These captions are queries. Those of validation are new, and its images may be training images.")
    for name, meaning in _COUNTS.items():
        if counts.get(name):
            log.info(f"  {counts[name]:,} {meaning}")
    log.info(f"  {manifest.truncated_captions_percent:.1f}% of the captions are cut short by the tokenizer")
    both = manifest.hardness, manifest.random_hardness
    rows = [
        (label, *(format(getattr(groups, name), style) for groups in both))
        for name, (label, style) in _HARDNESS.items()
    ]
    show_table([("Per caption", "these groups", "random"), *rows])
