"""What to evaluate. Kept apart from the evaluator so that `elip eval --help` need not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from elip.errors import ElipError
from elip.evaluation.benchmarks import BENCHMARKS
from elip.recipes.settings import DEFAULT_CACHE_GB, SharedSettings, Split, bounded, score_names

TEXT_TO_IMAGE, IMAGE_TO_TEXT = "text-to-image", "image-to-text"


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(SharedSettings):
    """The model to score, and the files to write."""

    model: str | None = None
    """A run folder, a model folder or a hub id."""
    backbone: str | None = None
    """Score this backbone alone. With --model: where that model's backbone is now."""
    top_k: int | None = bounded(None, 1)
    """Candidates re-ranked per query. Default: the paper's for a benchmark, 1,000 for classes, or the model's own."""
    scores: tuple[str, ...] | None = None
    """Re-rank with only these of the model's scores, at their usual weights. Default: all."""
    direction: Literal["text-to-image", "image-to-text", "both"] = "text-to-image"
    """What the queries are: the captions, the images, or each in turn."""
    concepts: Path | None = None
    """The output of `elip concepts count`. Each class is then asked for by its most frequent name (REAL-Prompt)."""
    report: bool = True
    """Write report.html."""
    trec: bool = False
    """Write the queries, the qrels and both rankings in TREC's formats."""
    skip_bad_images: bool = False
    """Leave out images that cannot be read. The results name them."""
    trust_code: bool = False
    """Allow importing the module of a model that has its own mapper or score."""
    device: str | None = None
    """cpu, cuda or cuda:N. Default: each process's GPU, or the CPU on a machine without one."""
    cache_gb: float = bounded(DEFAULT_CACHE_GB, 0, 1e6)
    """Host memory for the images' KV caches, in GB. Images that do not fit are encoded a second time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None and self.backbone is None:
            raise ElipError("Give --model to score a re-ranker, or --backbone to score a first stage alone.")
        if self.scores is not None:
            if not (self.model and (names := score_names(self.scores))):
                raise ElipError("--scores needs --model, and the name of at least one of its scores.")
            object.__setattr__(self, "scores", tuple(dict.fromkeys(names)))

    @property
    def directions(self) -> tuple[str, ...]:
        return (TEXT_TO_IMAGE, IMAGE_TO_TEXT) if self.direction == "both" else (self.direction,)


@dataclass(frozen=True, kw_only=True)
class EvalOptions(ScoringOptions):
    """What to evaluate."""

    benchmark: str | None = None
    """coco, flickr, occluded-coco or imagenet-r, from its publishers' files, or `occlusion` to build our own set of
    occluded objects from COCO-format instances. Default: the sources' own captions or classes."""
    split: Split | None = None
    """The split to score, if the source has splits. Default: test, or else validation."""
    queries: Path | None = None
    """A file with a query's id, a tab and its text on each line. It needs --qrels, and the sources are then only the
    gallery."""
    qrels: Path | None = None
    """TREC relevance judgements for --queries."""
    candidates: Path | None = None
    """Another engine's results as a TREC run. They take the first stage's place."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.benchmark not in (None, *BENCHMARKS):
            raise ElipError(f"Unknown benchmark '{self.benchmark}'. Use {', '.join(BENCHMARKS)}.")
        if (self.queries is None) != (self.qrels is None) or (self.qrels and self.benchmark):
            raise ElipError("--queries and --qrels go together, and not with --benchmark.")
        if self.candidates and self.model is None:
            raise ElipError("--candidates are re-ranked, so they need --model.")
