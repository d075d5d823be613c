"""Logs a run's metrics to TensorBoard, and to any other tracker that Accelerate supports."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import filter_trackers, get_available_trackers
from torch.utils.tensorboard import SummaryWriter

from elip.errors import ElipError
from elip.recipes import TrainSettings
from elip.storage.outputs import to_plain
from elip.training.checkpoints import TrainerState


class MetricsLogger:
    """Only rank 0 logs."""

    def __init__(
        self, run_directory: Path, state: TrainerState, settings: TrainSettings, accelerator: Accelerator
    ) -> None:
        self.accelerator = accelerator
        self.writer = None
        if not accelerator.is_main_process:
            return
        accelerator.project_configuration.logging_dir = str(run_directory)
        for name in dict.fromkeys(map(str.lower, settings.trackers)):
            if name != "tensorboard":
                accelerator.log_with += _find_tracker(name, run_directory)
        accelerator.init_trackers("elip", to_plain(settings))
        if state.step:  # TensorBoard reads event files in the order of their names, which hold the time in seconds
            time.sleep(1 - time.time() % 1)
        # `purge_step` hides the events that a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(run_directory / "tensorboard" / state.curves, purge_step=state.step + 1)

    def log_scalars(self, name_format: str, scalars: Mapping[str, float], step: int) -> None:
        """Logs each of `scalars` under `name_format.format(name)`."""
        if not self.writer:
            return
        values = {name_format.format(name): value for name, value in scalars.items()}
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        # Some trackers allow no @ in a name.
        self.accelerator.log({name.replace("@", "_at_"): value for name, value in values.items()}, step)

    def flush(self) -> None:
        if self.writer:
            self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
            for tracker in self.accelerator.trackers:
                tracker.finish()


def _find_tracker(name: str, run_directory: Path) -> list[Any]:
    """Raises ElipError for a tracker that is not installed, which Accelerate would skip."""
    try:
        trackers = [] if name == "all" else filter_trackers([name], run_directory)
    except ValueError:
        trackers = []
    if not trackers:
        installed_names = ", ".join(map(str, get_available_trackers()))
        raise ElipError(f"The tracker '{name}' is unknown or not installed. Installed trackers: {installed_names}.")
    return trackers
