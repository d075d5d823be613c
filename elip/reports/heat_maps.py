"""An image beside copies of it that are lit where a map over its patches is high."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from elip.text import printable

PANEL, MARGIN, TITLE_HEIGHT = 224, 6, 24
COLUMNS = 6
TOP_QUANTILE = 0.95
"""A ViT parks attention on a few background patches, which would leave the rest of the map dark."""


def draw_heat_maps(pixels: np.ndarray, maps: Iterable[tuple[str, torch.Tensor]]) -> Image.Image:
    """`maps` are titles, each with its values [rows, columns] of the patches."""
    image = Image.fromarray(pixels).resize((PANEL, PANEL), Image.Resampling.BICUBIC)
    panels = [("Image", image), *((title, _lit(image, weights)) for title, weights in maps)]
    width, height = PANEL + MARGIN, TITLE_HEIGHT + PANEL + MARGIN
    sheet = Image.new("RGB", (min(len(panels), COLUMNS) * width + MARGIN, -(-len(panels) // COLUMNS) * height), "white")
    for number, (title, panel) in enumerate(panels):
        left, top = MARGIN + number % COLUMNS * width, number // COLUMNS * height
        sheet.paste(panel, (left, top + TITLE_HEIGHT))
        ImageDraw.Draw(sheet).text((left, top + 4), printable(title)[:28], "black", ImageFont.load_default(14))
    return sheet


def stacked(sheets: Sequence[Image.Image]) -> Image.Image:
    """Sheets of one width, each below the last."""
    return Image.fromarray(np.concatenate(list(map(np.asarray, sheets))))


def _lit(image: Image.Image, weights: torch.Tensor) -> Image.Image:
    """The image, dark where the weights are low."""
    light = ((weights - weights.min()) / (weights.quantile(TOP_QUANTILE) - weights.min()).clamp(1e-12)).clamp(0, 1)
    mask = Image.fromarray((25 + 230 * light).byte().numpy()).resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(image, Image.new("RGB", image.size, (10, 10, 50)), mask)
