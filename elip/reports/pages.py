"""Self-contained HTML pages and SVG charts. Whatever a template is given stays text."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

PLOT_WIDTH, PLOT_HEIGHT = 600, 300

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("elip.reports"), autoescape=True, undefined=jinja2.StrictUndefined
)


class Axis(NamedTuple):
    ticks: Sequence[int]
    """Ascending. The first and the last are the axis's ends."""
    logarithmic: bool = False

    def places(self, values: Sequence[float] | np.ndarray, start: int, end: int) -> list[float]:
        scale = np.log1p if self.logarithmic else np.asarray
        return np.interp(scale(values), scale([self.ticks[0], self.ticks[-1]]), [start, end]).round(1).tolist()

    def labels(self, start: int, end: int) -> list[tuple[float, str]]:
        return list(zip(self.places(self.ticks, start, end), (f"{tick:,}" for tick in self.ticks), strict=True))


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def line_chart(title: str, lines: Mapping[str, tuple[np.ndarray, np.ndarray]], x: Axis, y: Axis, x_label: str) -> str:
    """An SVG image of one or two named lines, each given as its x and y values."""
    points = {
        name: list(zip(x.places(xs, 0, PLOT_WIDTH), y.places(ys, PLOT_HEIGHT, 0), strict=True))
        for name, (xs, ys) in lines.items()
    }
    ticks = {"x_ticks": x.labels(0, PLOT_WIDTH), "y_ticks": y.labels(PLOT_HEIGHT, 0)}
    return Markup(render("chart.svg", title=title, lines=points, x_label=x_label, **ticks))


def inline(pixels: np.ndarray) -> str:
    """An image's `src` that holds the image."""
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
