"""Tables of figures, and their text as Markdown, CSV or LaTeX."""

import io
import re
from collections.abc import Mapping
from typing import Literal

lazy from elip.storage.outputs import write_csv

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}

Table = list[list[str]]


class Bold(str):
    """A cell that Markdown and LaTeX set in bold."""

    __slots__ = ()


def before_and_after(
    before: Mapping[str, float], after: Mapping[str, float] | None, first: str = "first stage"
) -> Table:
    if after is None:
        return [["", first], *([name, f"{value:.1f}"] for name, value in before.items())]
    rows = (
        [name, f"{value:.1f}", f"{after[name]:.1f}", f"{after[name] - value:+.1f}"] for name, value in before.items()
    )
    return [["", first, "re-ranked", "change"], *rows]


def with_intervals(table: Table, intervals: Mapping[str, tuple[float, float]]) -> Table:
    return with_column(table, "95% interval", {n: f"{low:+.1f} to {high:+.1f}" for n, (low, high) in intervals.items()})


def with_column(table: Table, title: str, cells: Mapping[str, str]) -> Table:
    """`cells` are by the name of their row."""
    header, *rows = table
    return [[*header, title], *([*row, cells.get(row[0], "")] for row in rows)] if cells else table


def format_table(table: Table, style: Literal["markdown", "csv", "latex"]) -> str:
    if style == "csv":
        write_csv(text := io.StringIO(), _as_numbers(table))
        return text.getvalue()
    if style == "latex":
        header, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in table)
        begin = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
    header, *rows = (" | ".join(map(_in_markdown, row)) for row in table)
    return "".join(f"| {line} |\n" for line in [header, " | ".join(["---"] + ["---:"] * (len(table[0]) - 1)), *rows])


def _in_latex(cell: str) -> str:
    text = cell.translate(str.maketrans(_LATEX))
    return rf"\textbf{{{text}}}" if isinstance(cell, Bold) else text


def _in_markdown(cell: str) -> str:
    text = re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(cell.split()))
    return f"**{text}**" if isinstance(cell, Bold) else text


def _as_numbers(table: Table) -> list[list[object]]:
    """A spreadsheet wants one number in a cell, so spreads and the ends of intervals get their own columns."""
    (_, _, *titles), *rows = table
    parts = [("", " low", " high") if "(95%)" in title else ("", " sd") for title in titles]
    split: list[list[object]] = [
        ["result", "seeds", *(t + p for t, own in zip(titles, parts, strict=True) for p in own)]
    ]
    for label, seeds, *cells in rows:
        numbers = (
            [*map(float, re.findall(r"-?[\d.]+", cell)), "", "", ""][: len(own)]
            for cell, own in zip(cells, parts, strict=True)
        )
        split.append([label, int(seeds), *(number for found in numbers for number in found)])
    return split
