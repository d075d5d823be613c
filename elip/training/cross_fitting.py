"""A validation figure that the choice of the step and the mix did not see.

The queries are dealt into folds by their image. Each fold is scored with the step and the mix that the other folds
would have chosen.
"""

from dataclasses import dataclass

import numpy as np

from elip.evaluation.bootstrap import resample_means
from elip.evaluation.results import interval

NUM_FOLDS = 4
MIN_IMAGES = 2 * NUM_FOLDS
"""With fewer, a bootstrap's interval means nothing."""

type Merit = tuple[bool, float, float]


@dataclass(frozen=True, kw_only=True)
class Fold:
    merit: Merit
    """How good the chosen step and mix are on the other folds."""
    values: dict[str, list[float]]
    """Each metric, for each of this fold's queries under that choice."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    first_stage: dict[str, float]
    reranked: dict[str, float]
    gain_intervals: dict[str, tuple[float, float]]


def deal_folds(image_of_query: np.ndarray) -> list[np.ndarray]:
    """Each fold as a mask over the queries. Those of one image stay together, since they are not independent."""
    images, numbers = np.unique(image_of_query, return_inverse=True)
    return [numbers % NUM_FOLDS == fold for fold in range(NUM_FOLDS)] if len(images) >= MIN_IMAGES else []


def estimate(folds: list[Fold], first_stage: dict[str, np.ndarray], image_of_query: np.ndarray) -> Estimate:
    """`first_stage` has each metric for each query."""
    reranked = {name: np.empty(len(image_of_query)) for name in first_stage}
    for fold, inside in zip(folds, deal_folds(image_of_query), strict=True):
        for name, values in reranked.items():
            values[inside] = fold.values[name]
    gains = resample_means({name: reranked[name] - first_stage[name] for name in reranked}, image_of_query)
    return Estimate(
        first_stage={name: float(values.mean()) for name, values in first_stage.items()},
        reranked={name: float(values.mean()) for name, values in reranked.items()},
        gain_intervals={name: interval(np.array(values)) for name, values in gains.items()},
    )
