"""The final score of a pair is a weighted sum of the model's scores."""

from collections.abc import Iterable, Mapping

lazy from torch import Tensor

type Fusion = dict[str, float]
"""The weight of each score, by its name. A score that is left out has no weight, and is not computed."""

FIRST_STAGE = "first_stage"


def fuse(fusion: Fusion, scores: Mapping[str, Tensor]) -> Tensor:
    first, *others = (weight * scores[name] for name, weight in fusion.items())
    return sum(others, first)


def fixed_fusion(rule: str, names: Iterable[str]) -> Fusion:
    """The paper's rules: `add` sums all the scores, and `replace` sums all but the first stage."""
    return {name: 1.0 for name in names if rule == "add" or name != FIRST_STAGE}


def describe_fusion(fusion: Fusion) -> str:
    return " + ".join(f"{weight} x {name}" for name, weight in fusion.items())
