"""Decides whether a command continues the run that its output directory holds."""

from collections.abc import Set
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from elip.data.prepared import PreparedData
from elip.evaluation.provenance import RUN_RECORD
from elip.recipes import Recipe, refuse_code, with_changes
from elip.runtime.progress import log
from elip.storage import migrations
from elip.storage.outputs import Output, read_versioned
from elip.storage.paths import is_file
from elip.training.checkpoints import Checkpoints, identity_changes
from elip.training.run_record import Run
from elip.training.setup import Setup, set_up


def read_finished_run(output: Output) -> Run | None:
    """Returns the record of the finished run in `output`, or None after checking that `output` may be written."""
    output.recover()
    if output.overwrite or not is_file(output.folder / RUN_RECORD):
        output.check()
        return None
    return read_versioned(output.folder / RUN_RECORD, Run, migrations.RUN)


def check_same_run(finished_run: Run, setup: Setup, output: Output) -> None:
    """Raises ElipError unless `setup` describes `finished_run`."""
    if finished_run.identity is None or identity_changes(finished_run.identity, setup.identity):
        output.check()
    log.info(f"{output.folder} already holds this run, finished. Pass --overwrite to train it again.")


def set_up_or_resume(
    *,
    data: PreparedData,
    recipe: Recipe,
    backbone: str | None,
    init: Path | None,
    trust_code: bool,
    device: torch.device,
    checkpoints: Checkpoints,
    finished_run: Run | None,
    accelerator: Accelerator,
) -> Setup:
    """Like `set_up`, but a run that is resumed keeps its own value of each setting that is not given explicitly."""
    build_setup = partial(set_up, data, backbone=backbone, init=init, trust_code=trust_code, device=device)
    setup = build_setup(recipe)
    previous_run = finished_run or (checkpoints.latest() if accelerator.is_main_process else None)
    (previous_run,) = broadcast_object_list([previous_run])
    if previous_run is None:
        return setup
    # If the run is finished or may be overwritten, a command that omits one of its options asks for another run.
    omits_an_option = not recipe.chosen >= set(previous_run.typed)
    if omits_an_option and (finished_run or checkpoints.output.overwrite):
        return setup
    inherited_settings = _find_inherited_settings(previous_run.identity or {}, setup.identity, recipe.chosen)
    if not inherited_settings:
        return setup
    run_directory = checkpoints.output.folder
    if not trust_code:
        refuse_code(inherited_settings, run_directory)
    log.warning(f"Taking these settings from the run in {run_directory}: {inherited_settings}")
    del setup  # its backbone would take memory beside the new one
    return build_setup(with_changes(recipe, inherited_settings))


def _find_inherited_settings(
    previous_identity: dict[str, Any], identity: dict[str, Any], explicit_fields: Set[str]
) -> dict[str, Any]:
    """Returns the previous values of the settings that differ, or nothing if anything else differs too."""
    changed_names = identity_changes(previous_identity, identity).keys()
    default_fields = {setting.name for setting in fields(Recipe)} - explicit_fields
    return {name: previous_identity[name] for name in changed_names} if changed_names <= default_fields else {}
