import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from elip.evaluation.comparison import compare
from elip.evaluation.differences import differences
from elip.evaluation.evaluator import evaluate
from elip.evaluation.options import EvalOptions
from elip.reports.tables import Bold, format_table
from elip.training.trainer import train
from tests.helpers import read_json

NAMES = ["seed-1", "seed-2", "=wide|_%"]


@pytest.fixture(scope="module")
def scored(tmp_path_factory, data, recipe, scenes):
    folder = tmp_path_factory.mktemp("compared")
    for name, change in zip(NAMES, [{"seed": 1}, {"seed": 2}, {"hidden_size": 6}], strict=True):
        train(data, folder / "runs" / name, replace(recipe, fusion="replace", **change))
        evaluate(scenes[1], folder / name, EvalOptions(model=str(folder / "runs" / name), report=False))
    return folder


def test_seeds_share_a_row_and_intervals_are_paired(monkeypatch, elip, scored):
    monkeypatch.chdir(scored)
    first_stage, seeds, wide = csv.DictReader(io.StringIO(elip("compare", *NAMES, "--format", "csv")))
    results = [read_json(scored / name / "results.json") for name in NAMES]
    values = [each["reranked"]["mrr"] for each in results[:2]]
    assert (seeds["result"], seeds["seeds"], wide["result"]) == ("hidden_size=32", "2", "hidden_size=6")
    assert [float(seeds["mrr"]), float(seeds["mrr sd"])] == pytest.approx(
        [np.mean(values), np.std(values, ddof=1)], abs=0.01
    )
    gain = f"recall@1 over {first_stage['result']} (95%)"
    assert [float(wide[f"{gain} {end}"]) for end in ("low", "high")] == pytest.approx(
        results[2]["gain_intervals"]["recall@1"], abs=0.01
    )


@pytest.mark.parametrize(("style", "escaped"), [("markdown", r"=wide\|\_%"), ("latex", r"=wide\textbar{}\_\%")])
def test_runs_that_nothing_tells_apart_go_by_their_folders_which_stay_text(
    monkeypatch, elip, scored, tmp_path, style, escaped
):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        results = shutil.copytree(scored / name, tmp_path / name) / "results.json"
        results.write_text(json.dumps(read_json(results) | {"described": None}))
    assert escaped in elip("compare", *NAMES, "--format", style)
    assert "\nseed-*,2," in (printed := elip("compare", *NAMES, "--format", "csv"))
    assert "\n'=wide|_%,1," in printed


def test_the_best_is_bold_and_the_baseline_can_be_chosen(elip, scored):
    table = compare([scored / name for name in NAMES], baseline=scored / NAMES[2])
    assert table[0][-1] == "recall@1 over hidden_size=6 (95%)"
    assert [bool(row[-1]) for row in table[1:]] == [True, True, False]
    column = [row[table[0].index("mrr")] for row in table[1:]]
    best = max(column, key=lambda cell: float(cell.split()[0]))
    assert [cell for cell in column if isinstance(cell, Bold)] == [
        cell for cell in column if cell.split()[0] == best.split()[0]
    ]
    assert f"**{best}**" in format_table(table, "markdown")
    assert rf"\textbf{{{best.split()[0]}" in format_table(table, "latex")


def test_rows_are_named_by_what_differs():
    run = {
        "epochs": 3,
        "the data's grouping": "hard",
        "the data's hash": "a",
        "score_settings": {"hubness": {"size": 1}},
    }
    other_data, regrouped = (
        run | {"the data's hash": "b"},
        run | {"the data's hash": "b", "the data's grouping": "file"},
    )
    assert differences([run, other_data]) == ["the data's hash=a", "the data's hash=b"]
    recipes = [dict.fromkeys(("base", "a", "b", "c"), base) | {"epochs": epochs} for base, epochs in ("x1", "y1", "y2")]
    assert differences(recipes)[2] == "base=y, epochs=2, ..."
    assert differences([run, regrouped]) == ["grouping=hard", "grouping=file"]
    assert differences([run, run | {"score_settings": {"hubness": {"size": 2}}}])[1] == "hubness.size=2"
    assert differences([run, run | {"eval --scores": ["a", "b"]}]) == ["eval --scores=all", "eval --scores=a+b"]


def test_another_protocol_is_refused(elip, scored, scenes, run, tmp_path):
    elip("eval", scenes[1], "--model", run, "--top-k", 3, "--out", tmp_path / "shallow")
    assert "top_k: 16 in" in elip("compare", scored / NAMES[0], tmp_path / "shallow", fails=True)
    (tmp_path / "reworded.csv").write_text(scenes[1].read_text().replace(" above ", " over "))
    elip("eval", tmp_path / "reworded.csv", "--images", scenes[1].parent, "--model", run, "--out", tmp_path)
    assert "fingerprint" in elip("compare", scored / NAMES[0], tmp_path, fails=True)
