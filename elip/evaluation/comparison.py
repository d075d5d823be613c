"""`elip compare`: result folders side by side."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from elip.errors import ElipError
from elip.evaluation.differences import differences
from elip.evaluation.results import RESAMPLES, RESULTS, Results, StoredResamples, interval
from elip.evaluation.summary import first_stage_name
from elip.reports.tables import Bold, Table
from elip.storage import migrations
from elip.storage.outputs import read_versioned
from elip.storage.paths import is_file
from elip.text import common_start

PROTOCOL = {
    **{name: name for name in ("benchmark", "split", "direction", "queries", "images", "top_k")},
    "fingerprint": "fingerprint of the queries, images and answers",
}


class Scored(NamedTuple):
    """One stage of one evaluation."""

    folder: Path
    label: str
    metrics: dict[str, float]
    resamples: list[float] | None
    """The main metric on each of the bootstrap's resamples."""
    seen: int = 0
    described: Mapping[str, Any] | None = None


type Row = list[Scored]
"""One setup's seeds."""


def compare(folders: Sequence[str | os.PathLike[str]], baseline: str | os.PathLike[str] | None = None) -> Table:
    """A row for each first stage and for each setup, averaged over its seeds, with the best of each column in bold.

    Gains are over the first stage of the first folder, and over `baseline`'s row, which by default is the first setup.
    """
    by_path: dict[Path, Path] = {}
    for folder in map(_folder_of, [*folders, *([] if baseline is None else [baseline])]):
        by_path.setdefault(folder.resolve(), folder)
    if not (loaded := {folder: _load(folder) for folder in by_path.values()}):
        raise ElipError("Give the folders that `elip eval` wrote.")
    _check_protocols({folder: results for folder, (results, _) in loaded.items()})
    first = next(iter(loaded.values()))[0]
    stages, setups = _rows(loaded, first.main_metric)
    rows, labels = stages + setups, [*(row[0].label for row in stages), *_labels(setups)]
    bases = {0} if len(rows) > 1 else set()
    if baseline is not None:
        folder = by_path[_folder_of(baseline).resolve()]
        bases.add(max((n for n, row in enumerate(rows) if any(each.folder == folder for each in row)), default=0))
    elif len(setups) > 1:
        bases.add(len(stages))
    names = [name for name in rows[0][0].metrics if all(name in each.metrics for row in rows for each in row)]
    names = [name for name in names if first.per_class or name != "map_authors"]
    columns = {name: _with_best_in_bold([[each.metrics[name] for each in row] for row in rows]) for name in names}
    for base in sorted(bases):
        title = f"{first.main_metric} over {labels[base]} (95%)"
        columns[title] = [_gain(row, rows[base], first.main_metric) for row in rows]
    lines = zip(labels, (str(len(row)) for row in rows), *columns.values(), strict=True)
    return [["", "seeds", *columns], *map(list, lines)]


def _rows(loaded: Mapping[Path, tuple[Results, StoredResamples]], metric: str) -> tuple[list[Row], list[Row]]:
    """Those of the first stages, and those of the setups."""
    stages: dict[object, Row] = {}
    setups: dict[object, Row] = {}
    for folder, (results, drawn) in loaded.items():
        label = f"{first_stage_name(results)} ({results.candidates or results.backbone})"
        if (key := (label, results.resize)) not in stages or not results.reranked:
            stages[key] = [Scored(folder, label, _metrics(results, "first_stage"), drawn.first_stage.get(metric))]
        if results.reranked:
            seen, loading = results.overlap.images if results.overlap else 0, ("backbone", "precision")
            described = results.described and results.described | {name: getattr(results, name) for name in loading}
            figures = _metrics(results, "reranked"), drawn.reranked.get(metric)
            row = setups.setdefault((results.setup or folder, results.precision), [])
            row.append(Scored(folder, str(folder), *figures, seen, described))
    return list(stages.values()), list(setups.values())


def _metrics(results: Results, stage: str) -> dict[str, float]:
    reverse = getattr(results.image_to_text, stage, {})
    return getattr(results, stage) | {f"image-to-text {name}": reverse[name] for name in reverse if "recall" in name}


def _folder_of(name: str | os.PathLike[str]) -> Path:
    return Path(name).parent if Path(name).name == RESULTS else Path(name)


def _load(folder: Path) -> tuple[Results, StoredResamples]:
    if not is_file(folder / RESULTS):
        raise ElipError(f"{folder} has no {RESULTS}. Give the folders that `elip eval` wrote.")
    drawn = StoredResamples(first_stage={})
    if is_file(folder / RESAMPLES):
        drawn = read_versioned(folder / RESAMPLES, StoredResamples)
    return read_versioned(folder / RESULTS, Results, migrations.RESULTS), drawn


def _check_protocols(loaded: dict[Path, Results]) -> None:
    for field, meaning in PROTOCOL.items():
        stated = [
            (folder, value) for folder, results in loaded.items() if (value := getattr(results, field)) is not None
        ]
        for folder, value in stated[1:]:
            if value != stated[0][1]:
                raise ElipError(
                    f"The protocols differ. {meaning}: {stated[0][1]} in {stated[0][0]}, and {value} in {folder}. "
                    "Evaluate both on the same data with the same options."
                )


def _labels(groups: list[Row]) -> list[str]:
    """By what differs between the runs. If that does not tell them all apart, by their folders."""
    labels = differences([group[0].described or {} for group in groups])
    if len(set(labels) - {""}) < len(groups):
        labels = [_folders_label([each.label for each in group]) for group in groups]
    seen = (max(each.seen for each in group) for group in groups)
    return [
        f"{label} (saw {count:,} of the images)" if count else label for label, count in zip(labels, seen, strict=True)
    ]


def _folders_label(folders: list[str]) -> str:
    label = folders[0] if len(folders) == 1 else f"{common_start(folders)}*"
    return ", ".join(folders) if label == "*" else label


def _with_best_in_bold(column: list[list[float]]) -> list[str]:
    """Each cell is the mean of some seeds' values, with their standard deviation."""
    means = [round(float(np.mean(values)), 2) for values in column]
    spreads = (f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else "" for values in column)
    return [
        (Bold if mean == max(means) else str)(f"{mean:.2f}{spread}")
        for mean, spread in zip(means, spreads, strict=True)
    ]


def _gain(group: Row, base: Row, metric: str) -> str:
    if group is base:
        return ""
    gain = np.mean([each.metrics[metric] for each in group]) - np.mean([each.metrics[metric] for each in base])
    if not all(each.resamples for each in group + base):
        return f"{gain:+.2f}"
    ours, theirs = (np.array([each.resamples for each in side]).mean(0) for side in (group, base))
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(float(gain), *interval(ours - theirs))
