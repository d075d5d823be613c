"""`elip explain`: each score's share of a pair, and maps of where the model looks for the query and its words."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from elip.backbones import ImageInput
from elip.errors import ElipError
from elip.reports.heat_maps import draw_heat_maps, stacked
from elip.reports.tables import Table
from elip.reranker import Reranker, as_images
from elip.storage.outputs import check_picture_name, whole_file
from elip.storage.written import mark_picture

MAX_WORDS = 24
"""Only a query's first words get a map."""


def shares(model: Reranker, query: str, images: Sequence[ImageInput]) -> dict[str, Tensor]:
    """What each score adds to the final score of each image [images]. They sum to `model.score`."""
    queries = model.queries([query])
    batches = list(model.score_batches(queries, images))
    scores = {name: torch.cat([batch[name] for batch in batches], 1) for name in model.fusion}
    gated = model.apply_gates(scores, model.distances(queries)[:, None])
    return {name: weight * gated[name][0] for name, weight in model.fusion.items()}


def shares_table(model: Reranker, query: str, images: Sequence[Path]) -> Table:
    """For two images, the last column shows which scores put one ahead of the other."""
    parts = shares(model, query, images)
    table = [["score", *(image.name for image in images), *["first minus second"] * (len(images) == 2)]]
    for name, values in (parts | {"final score": torch.stack(list(parts.values())).sum(0)}).items():
        lead = [f"{values[0] - values[1]:+.4f}"] if len(images) == 2 else []
        table.append([name, *(f"{value:.4f}" for value in values), *lead])
    return table


def explain(
    model: Reranker, query: str, image: ImageInput | Sequence[ImageInput], out: str | os.PathLike[str] | None = None
) -> Image.Image:
    """The maps of one image, or of several, one below the other."""
    if out is not None:
        check_picture_name(Path(out))
    sheets, words = [], query.split()[:MAX_WORDS]
    for each in as_images(image):
        pixels = model.backbone.spec.preprocessing.load(each)
        by_word = zip(words, word_maps(model, query, pixels), strict=False)
        maps = [*query_maps(model, query, pixels).items(), *((f'"{word}"', own) for word, own in by_word)]
        if not maps:
            raise ElipError("This model has no prompts, so there is no map to draw. Leave out --out.")
        sheets.append(draw_heat_maps(pixels, maps))
    picture = stacked(sheets)
    if out is not None:
        with whole_file(Path(out)) as unfinished:
            picture.save(unfinished)
        mark_picture(Path(out))
    return picture


@torch.no_grad()
def query_maps(model: Reranker, query: str, pixels: np.ndarray) -> dict[str, Tensor]:
    """Maps [rows, columns] of the patches, by their titles."""
    queries, image = model.queries([query]), torch.tensor(pixels)
    return {**score.query_maps(queries, image) for score in model.scores.by_name.values()}


@torch.no_grad()
def word_maps(model: Reranker, query: str, pixels: np.ndarray) -> list[Tensor]:
    """A map for each of the query's first words, from the last score that can draw them."""
    words, image = query.split()[:MAX_WORDS], torch.tensor(pixels)
    return next(filter(None, (score.word_maps(words, image) for score in reversed(model.scores.by_name.values()))), [])
