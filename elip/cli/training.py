"""`elip train`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from elip.cli.parsing import Flat, WithRecipe, parse, parse_recipe, typed_names
from elip.cli.tables import log, show_forecast, show_table
from elip.model.fusion import FIRST_STAGE, describe_fusion
from elip.recipes import TrainSettings
from elip.reports.tables import before_and_after, with_intervals
lazy from elip.training.run_record import Run
lazy from elip.training.trainer import dry_run, train

MORE = "More data, or more steps, may help."


@dataclass(kw_only=True)
class TrainArguments(WithRecipe):
    data: Path
    """The output of `elip prepare`."""
    backbone: str | None = None
    """The frozen model to train on. Default: that of --init, or else the one that prepared the data."""
    init: str | None = None
    """A run or model to start from. The scores that it shares with this run take its weights."""
    trust_code: bool = False
    """Allow importing a module:Class that is named by the --init model, the data's recipe or a checkpoint."""
    dry_run: bool = False
    """Time a few steps, print the expected time, disk and memory, and write nothing."""
    settings: Annotated[TrainSettings, Flat]


def run_train(arguments: list[str]) -> None:
    recipe = parse_recipe(arguments)
    args = parse("train", TrainArguments, arguments, settings=recipe.only(TrainSettings))
    typed = typed_names(arguments, TrainSettings) | ({"base"} if args.config else set())
    recipe = replace(recipe, **asdict(args.settings), stated=recipe.stated | typed)
    start: dict[str, Any] = {name: getattr(args, name) for name in ("backbone", "init", "trust_code", "device")}
    if args.dry_run:
        show_forecast(dry_run(args.data, recipe, **start))
    else:
        show_run(train(args.data, args.out, recipe, overwrite=args.overwrite, **start), args.out)


def show_run(run: Run, folder: Path) -> None:
    waiting = "" if run.waiting_percent is None else f", waiting for data {run.waiting_percent:.1f}% of the time"
    log.info(f"Trained {run.steps:,} steps in {run.seconds:.0f} s{waiting}. The model is in {folder}.")
    if run.saved is None:
        log.warning("The data has no validation images, so the last step was saved, and nothing shows that it helps.")
        return
    fusion, estimate = run.saved.fusion, run.held_out
    log.info(f"Saved step {run.saved.step:,}, scoring {describe_fusion(fusion)}.")
    if fusion.keys() == {FIRST_STAGE}:
        log.warning(f"Re-ranking did not beat the first stage on the validation images, so that alone ranks. {MORE}")
    elif estimate is None:
        log.warning("No validation query was left out of that choice, so nothing shows that it helps.")
    else:
        log.info("On validation, with each query scored by a step and a mix that were chosen without it:")
        show_table(with_intervals(before_and_after(estimate.first_stage, estimate.reranked), estimate.gain_intervals))
        if estimate.gain_intervals[run.saved.metric][0] <= 0:
            log.warning(f"The interval of {run.saved.metric} reaches zero or below, so no gain is shown. {MORE}")
