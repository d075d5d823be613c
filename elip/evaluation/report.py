"""An evaluation as one HTML page."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from elip.data.images import content_of, open_in_order
from elip.evaluation import summary
from elip.evaluation.explanation import query_maps
from elip.evaluation.metrics import per_query, recall_at
from elip.evaluation.paper import preprocessing_for
from elip.evaluation.rankings import Ranking
from elip.evaluation.results import Results
from elip.evaluation.scoring import Scored
from elip.reports.heat_maps import draw_heat_maps
from elip.reports.pages import Axis, inline, line_chart, render
from elip.reranker import Reranker

QUERIES_SHOWN = 5
IMAGES_SHOWN = 6
THUMBNAIL_SIDE = 128
CURVE_DEPTHS = (1, 2, 3, 5, 10, 20, 50, 100)


def write_report(path: Path, results: Results, scored: Scored, model: Reranker | None) -> None:
    stages = {summary.first_stage_name(results): scored.main.first_stage}
    stages |= {"re-ranked": scored.main.reranked} if scored.main.reranked else {}
    depths = np.array([depth for depth in CURVE_DEPTHS if depth <= max(results.captions or results.images, 2)])
    lines = {name: (depths, recall_at(ranking, depths)) for name, ranking in stages.items()}
    lowest = min(int(min(recalls[0] for _, recalls in lines.values())) // 10 * 10, 90)
    page = render(
        "report.html",
        results=results,
        heading=summary.heading(results),
        tables={
            summary.heading(own): list(filter(None, (summary.metrics_table(own), summary.scores_table(own))))
            for own in results.directions
        },
        first_stage=summary.first_stage_name(results),
        notes=summary.notes(results),
        warnings=summary.warnings(results),
        curve=line_chart(
            "Recall at k, %", lines, Axis(depths.tolist(), logarithmic=True), Axis(range(lowest, 101, 10)), "k"
        ),
        sections=_changes(scored, stages, model) if model and not results.captions else {},
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _changes(scored: Scored, stages: dict[str, Ranking], model: Reranker) -> dict[str, list[dict[str, Any]]]:
    task = scored.task
    preprocessing = preprocessing_for(task, model.backbone)
    precisions = {name: per_query(ranking.positives)["map"] for name, ranking in stages.items()}
    before, after = precisions.values()

    @cache
    def pixels_of(image: int) -> np.ndarray:
        return preprocessing.load(content_of(next(open_in_order(task.gallery.refs(np.array([image]))))))

    def card(image: int, query: int) -> dict[str, Any]:
        small = np.asarray(Image.fromarray(pixels_of(image)).resize((THUMBNAIL_SIDE,) * 2))
        return {"picture": inline(small), "name": task.gallery.name(image), "positive": task.grades[query, image] > 0}

    def example(query: int) -> dict[str, Any]:
        strips = []
        for name, ranking in stages.items():
            own = ranking.positives.of_queries(slice(query, query + 1))
            figure = f"AP {precisions[name][query]:.1f}" if len(own.ranks) > 1 else f"rank {own.ranks[0] + 1:.0f}"
            cards = [card(image, query) for image in ranking.head[query, :IMAGES_SHOWN].tolist() if image >= 0]
            strips.append({"name": name, "figure": figure, "cards": cards})
        text, best = task.texts[query], int(own.images[0])
        maps = query_maps(model, text, pixels_of(best))
        attention = maps and inline(np.asarray(draw_heat_maps(pixels_of(best), maps.items())))
        return {"text": text, "strips": strips, "attention": attention}

    changes = {"gained": after - before, "lost": before - after}
    return {
        word: [
            example(query) for query in np.argsort(-change, kind="stable")[:QUERIES_SHOWN].tolist() if change[query] > 0
        ]
        for word, change in changes.items()
    }
