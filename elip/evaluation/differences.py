"""Names for runs, from the settings in which they differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from elip.evaluation.results import EVAL_SCORES

MAX_SETTINGS_SHOWN = 3
HASHES = {
    "backbone": ("the backbone's hash", "the backbone's weights", "the backbone's tokenizer"),
    "the data's": ("the data's hash",),
}
"""By a word that the readable settings of the same thing have in their names."""


def differences(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each of `Results.described`, a name such as `hidden_size=64, epochs=1`. It is empty if nothing is known."""
    flat = list(map(_flattened, runs))
    names = [name for name in {**run for run in flat} if len({repr(run[name]) for run in flat if name in run}) > 1]
    # A hash says only that something differs, so it is left out when a readable setting says what.
    for word, hashes in HASHES.items():
        if any(word in name and name not in hashes for name in names):
            names = [name for name in names if name not in hashes]
    shown = names if len(names) <= MAX_SETTINGS_SHOWN else _enough_to_tell_apart(flat, names)
    rest = ["..."] * (shown != names)
    return [
        ", ".join([*(_setting(name, run[name]) for name in shown if name in run), *rest]) if run else "" for run in flat
    ]


def _enough_to_tell_apart(runs: Sequence[Mapping[str, Any]], names: list[str]) -> list[str]:
    """Two recipes differ in dozens of settings, and the first, which is the recipe's name, says enough."""

    def count_kinds(some: list[str]) -> int:
        return len({repr([run.get(name) for name in some]) for run in runs})

    kept: list[str] = []
    for name in names:
        if count_kinds([*kept, name]) > count_kinds(kept):
            kept.append(name)
    return kept


def _flattened(run: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {EVAL_SCORES: "all", **run} if run else {}
    for score, settings in flat.pop("score_settings", {}).items():
        flat |= {f"{score}.{name}": value for name, value in settings.items()}
    return flat


def _setting(name: str, value: Any) -> str:
    name = name if name.endswith("hash") else name.removeprefix("the data's ")
    return f"{name}={'+'.join(map(str, value)) if isinstance(value, list) else value}"
