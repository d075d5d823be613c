"""Results in words and rows, for the terminal and the report alike."""

from collections.abc import Sequence

from elip.errors import first_few
from elip.evaluation.benchmarks import BENCHMARKS
from elip.reports.tables import Table, before_and_after, with_column, with_intervals
lazy from elip.evaluation.results import Results
lazy from elip.model.gating import MAX_NOTED_FRACTION


def first_stage_name(results: Results) -> str:
    return "candidates" if results.candidates else "first stage"


def metrics_table(results: Results) -> Table:
    shown = {name: value for name, value in results.first_stage.items() if results.per_class or name != "map_authors"}
    table = before_and_after(shown, results.reranked, first_stage_name(results))
    table = with_intervals(table, results.gain_intervals or {})
    if published := results.published:
        for title, figures in (("published first stage", published.first_stage), ("published ELIP", published.elip)):
            table = with_column(table, title, {name: f"{value:.1f}" for name, value in figures.items()})
    return table


def scores_table(results: Results) -> Table | None:
    """What each score is worth, by the main metric."""
    if not (results.scores and results.reranked and results.fusion) or len(results.scores) < 2:
        return None
    metric, table = results.main_metric, []
    for name, own in results.scores.items():
        without = own.without[metric] if own.without else None
        cells = ["", ""] if without is None else [f"{without:.1f}", f"{results.reranked[metric] - without:+.1f}"]
        table.append([name, f"{results.fusion.get(name, 0):g}", f"{own.alone[metric]:.1f}", *cells])
    return [["score", "weight", f"{metric} alone", "the mix without it", "it adds"], *table]


def heading(results: Results) -> str:
    title = BENCHMARKS[results.benchmark].title if results.benchmark in BENCHMARKS else ""
    name = title and f"{title}{' (partial)' * results.partial}: "
    split = "" if results.split == "all" else f" ({results.split} split)"
    depth = f", top {results.top_k:,} re-ranked" if results.top_k else ""
    if results.captions:
        return f"{name}{results.queries:,} images as queries, {results.captions:,} captions{split}{depth}"
    return f"{name}{results.queries:,} queries, {results.images:,} images{split}{depth}"


def notes(results: Results) -> list[str]:
    lines = []
    if (ceiling := results.first_stage_recall_at_top_k) is not None:
        lines.append(
            f"{ceiling:.1f}% of the queries have a positive in their top {results.top_k:,}, which caps recall@1."
        )
    if results.distance and results.applied_fraction is not None and results.applied_fraction < MAX_NOTED_FRACTION:
        lines.append(
            f"These queries are {results.distance:.1f} times as far from the training captions as the validation "
            f"queries, and {results.applied_fraction:.0%} of the trained model applies to them on average."
        )
    if errors := results.calibration_error:
        lines.append(
            f"The expected calibration error (ECE) of a search's probabilities is {errors['candidates']:.1f}% for all "
            f"candidates, and {errors['first_result']:.1f}% for first results."
        )
    if results.per_class:
        lines.append("map_authors is the inflated AP of the authors' code. map is the standard one.")
    if results.model and not (results.overlap and results.overlap.images):
        unknown = "The model is not in a run folder with its list of images, so overlap with training was not checked."
        none = "No image here has the bytes or the id of a training image. Re-encoded, renamed copies would not show."
        lines.append(none if results.overlap else unknown)
    return lines


def warnings(results: Results) -> list[str]:
    lines = []
    if results.partial:
        lines.append("These are not the benchmark's standard split and counts, so published figures do not compare.")
    if (overlap := results.overlap) and overlap.images:
        lines.append(
            f"Overlap: the model saw {overlap.images:,} of these {results.images:,} images in training "
            f"({overlap.same_bytes:,} with the same bytes, the others by name), which flatters it:"
            + first_few(overlap.examples, overlap.images, limit=3)
        )
    return lines


def paper_table(suite: Sequence[Results]) -> Table:
    """A column for each benchmark's recalls or mAP, and a row for each stage."""
    columns = [
        (results, name)
        for both in suite
        for results in both.directions
        for name in (("map", "map_authors") if results.per_class else ("recall@1", "recall@5", "recall@10"))
    ]
    titles = [
        f"{r.benchmark}{' (partial)' * r.partial}{', to text' * bool(r.captions)}" * (name == r.main_metric)
        for r, name in columns
    ]
    table = [["", *titles], ["", *(name.replace("recall", "R") for _, name in columns)]]
    stages = {
        "first stage": lambda r: r.first_stage,
        "re-ranked": lambda r: r.reranked,
        "published first stage": lambda r: r.published and r.published.first_stage,
        "published ELIP": lambda r: r.published and r.published.elip,
    }
    for stage, figures in stages.items():
        cells = [(figures(results) or {}).get(name) for results, name in columns]
        if any(cell is not None for cell in cells):
            table.append([stage, *("" if cell is None else f"{cell:.2f}" for cell in cells)])
    if any(results.overlap and results.overlap.images for results in suite):
        seen = (f"{r.overlap.images:,}" if r.overlap and name == r.main_metric else "" for r, name in columns)
        table.append(["images seen in training", *seen])
    return table
