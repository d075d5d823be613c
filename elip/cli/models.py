"""`elip download` and `elip import`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from elip.cli.parsing import WithOutput, parse
from elip.cli.tables import log
from elip.recipes import BUILT_IN, load_recipe
from elip.recipes.settings import DEFAULT_BACKBONE
lazy from elip.backbones import download_backbone
lazy from elip.cli.importer import import_checkpoint
lazy from elip.concepts.language import load_language_model
lazy from elip.model.folders import find_model, read_config
lazy from elip.storage.hub import forget_download


@dataclass(kw_only=True)
class DownloadArguments:
    backbones: Positional[tuple[str, ...]] = ()
    """Backbones, or the recipes that name them. With no argument at all: the default backbone."""
    model: str | None = None
    """A re-ranker's hub id. Its backbone is fetched too."""
    llm: str | None = None
    """A language model for `elip concepts`."""


@dataclass(kw_only=True)
class ImportArguments(WithOutput):
    checkpoint: Positional[Path]
    """A released ELIP-C, ELIP-S, ELIP-S-2 or ELIP-B file."""
    backbone: str | None = None
    """Where the paper's backbone is, if not on the hub."""


def run_download(arguments: list[str]) -> None:
    args = parse("download", DownloadArguments, arguments)
    names = [load_recipe(name).backbone if name in BUILT_IN else name for name in args.backbones]
    if args.model:
        names.append(read_config(find_model(args.model), trust_code=True).backbone.pinned_name)  # no code is imported
    for name in dict.fromkeys(names if names or args.llm else [DEFAULT_BACKBONE]):
        download_backbone(name)
        log.info(f"{name} is ready for use offline.")
    if args.llm:
        forget_download(args.llm)
        load_language_model(args.llm)
        log.info(f"{args.llm} is ready for use offline.")


def run_import(arguments: list[str]) -> None:
    args = parse("import", ImportArguments, arguments)
    variant = import_checkpoint(args.checkpoint, args.out, backbone=args.backbone, overwrite=args.overwrite)
    print(f"Imported an {variant} model to {args.out}")
