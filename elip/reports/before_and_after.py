"""A picture of some queries' first results, before and after re-ranking."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from elip.text import printable

SIDE, GAP, STAGE_GAP, LINE = 104, 6, 28, 24
MATCH = "#1a9850"

type Strip = Sequence[tuple[np.ndarray, bool]]
"""Each result's pixels, and whether it is a match."""


def draw_before_and_after(queries: Mapping[str, Mapping[str, Strip]]) -> Image.Image:
    """A row for each query, with a strip for each stage. Matches get a green frame."""
    stages = next(iter(queries.values()))
    width, height = max(map(len, stages.values())) * (SIDE + GAP) + STAGE_GAP, LINE + SIDE + 2 * GAP
    sheet = Image.new("RGB", (len(stages) * width - STAGE_GAP + GAP, LINE + GAP + len(queries) * height), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for column, stage in enumerate(stages):
        canvas.text((GAP + column * width, 2), stage, "black", ImageFont.load_default(18))
    for row, (query, strips) in enumerate(queries.items()):
        top = 2 * LINE + GAP + row * height
        canvas.text((GAP, top - LINE + 3), f'"{printable(query)}"', "#444", font)
        for column, strip in enumerate(strips.values()):
            for place, (pixels, is_match) in enumerate(strip):
                left = GAP + column * width + place * (SIDE + GAP)
                sheet.paste(Image.fromarray(pixels).resize((SIDE, SIDE)), (left, top))
                frame = (MATCH, 4) if is_match else ("#ccc", 1)
                canvas.rectangle((left, top, left + SIDE - 1, top + SIDE - 1), None, *frame)
    return sheet
