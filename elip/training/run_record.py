"""The content of a run's run.json."""

from dataclasses import dataclass
from typing import Any

from elip.recipes import TrainSettings
from elip.training.cross_fitting import Estimate
from elip.training.validation import Validation


@dataclass(frozen=True, kw_only=True)
class Run:
    data: str
    backbone: str
    recipe: str
    settings: TrainSettings
    typed: list[str]
    """The settings that the command gave. The others were defaults."""
    departures: dict[str, dict[str, Any]]
    """Where the run and its data differ from the built-in recipe."""
    guessed: dict[str, Any]
    """The recipe's values that the paper's sources do not give."""
    init: str | None
    processes: int
    device: str
    steps: int
    seconds: float
    validations: list[Validation]
    saved: Validation | None
    """None if the data has no validation images."""
    engine: str
    """Like `processes` and `device`, it describes the last start of a run that was resumed."""
    step_seconds: float | None = None
    """The mean time of a step."""
    waiting_percent: float | None = None
    """The share of that time which was spent waiting for data."""
    identity: dict[str, Any] | None = None
    held_out: Estimate | None = None
    """Cross-fitted figures. Those of `saved` flatter the model, since the step and the mix were chosen on them."""
    elip_version: str | None = None
    """The release that finished the run. None before 0.4.0."""
