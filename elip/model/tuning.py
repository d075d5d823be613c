"""What validation fits for a model, beside the fusion's weights."""

from dataclasses import dataclass, field

from elip.model.calibration import Calibration
from elip.model.fusion import Fusion
from elip.model.gating import Gate


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """A model that had no validation images, or that an earlier release trained, has none of these."""

    gates: dict[str, Gate] = field(default_factory=dict)
    """By the name of each score that is gated far from the training captions."""
    calibration: Calibration | None = None
    fusion_for_captions: Fusion | None = None
    """The weights for ranking captions, with an image as the query."""
