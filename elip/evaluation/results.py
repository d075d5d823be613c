"""What an evaluation stores. This module imports no torch, so that `elip compare` starts at once."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from elip.model.fusion import Fusion

RESULTS = "results.json"
RESAMPLES = "resamples.json"
EVAL_SCORES = "eval --scores"
"""A key of `Results.described`."""


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """The gallery's images that the model was trained or validated on."""

    images: int
    same_bytes: int
    """How many of them are identical files. The others share a COCO or Flickr id, or a hash, in their names."""
    examples: list[str]


@dataclass(frozen=True, kw_only=True)
class Published:
    first_stage: dict[str, float]
    elip: dict[str, float]
    """The paper's own model on this backbone."""


@dataclass(frozen=True, kw_only=True)
class ClassResult:
    name: str
    query: str
    positives: int
    first_stage: float
    reranked: float | None


@dataclass(frozen=True, kw_only=True)
class ScoreResult:
    alone: dict[str, float]
    """The candidates in the order of this score only."""
    without: dict[str, float] | None
    """The mix with this score's weight at zero. None if it has no other score."""


@dataclass(frozen=True, kw_only=True)
class Results:
    """Metrics are percentages. The fields from `reranked` on are None when a backbone is scored alone."""

    benchmark: str = "captions"
    partial: bool = False
    """A named benchmark whose counts are not the standard ones."""
    sources: list[str]
    split: str
    direction: str = "text-to-image"
    queries: int
    """From image to text, these are the images that have a caption."""
    images: int
    captions: int | None = None
    """From image to text: the number that each image ranks."""
    skipped_images: list[str]
    fingerprint: str | None = None
    """A hash of the queries, the images' bytes, the answers and any given candidates."""
    candidates: str | None = None
    backbone: str
    precision: str
    resize: str | None = None
    main_metric: str = "recall@1"
    first_stage: dict[str, float]
    published: Published | None = None
    per_class: list[ClassResult] | None = None
    reranked: dict[str, float] | None = None
    gain_intervals: dict[str, tuple[float, float]] | None = None
    model: str | None = None
    setup: str | None = None
    """Equal for runs that differ in their seed alone."""
    fusion: Fusion | None = None
    top_k: int | None = None
    first_stage_recall_at_top_k: float | None = None
    """What a perfect re-ranker would reach."""
    overlap: Overlap | None = None
    scores: dict[str, ScoreResult] | None = None
    calibration_error: dict[str, float] | None = None
    """The expected calibration error of the probabilities, for all the `candidates` and for each `first_result`."""
    distance: float | None = None
    """The median query's distance from the training captions, where 1 is usual."""
    applied_fraction: float | None = None
    """The mean over the queries of the fraction of the trained scores' weight that passed the gates."""
    described: dict[str, Any] | None = None
    """How the model's run was set up, by which `elip compare` names its rows."""
    elip_version: str | None = None
    """The release that computed these results. None before 0.4.0."""
    image_to_text: Results | None = None
    """With both directions, the other fields are from text to image."""

    @property
    def directions(self) -> list[Results]:
        return [self, self.image_to_text] if self.image_to_text else [self]


@dataclass(frozen=True, kw_only=True)
class StoredResamples:
    """Each metric's value on the bootstrap's resamples."""

    first_stage: dict[str, list[float]]
    reranked: dict[str, list[float]] = field(default_factory=dict)


def interval(differences: np.ndarray) -> tuple[float, float]:
    """The 95% interval of a bootstrap's values."""
    low, high = np.percentile(differences, [2.5, 97.5]).tolist()
    return low, high
