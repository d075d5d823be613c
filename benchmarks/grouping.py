"""Grouping at scale, on generated features, and its quality beside exact search, on real ones.

python -m benchmarks.grouping scale --count 1000000
python -m benchmarks.grouping quality --data DATA
"""

import resource
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
import tyro
from torch.nn import functional as F

from benchmarks.common import report, seconds
from elip.data import cells, grouping
from elip.data.arrays import one_hot
from elip.data.duplicates import near_duplicates
from elip.data.features import Features
from elip.data.prepared import PreparedData
from elip.data.relevance import Relevance
from elip.data.thumbnails import THUMBNAIL_BYTES

SIZE = 512
BLOCK = 10_000


def group(features, relevance, images, kind, seed=0):
    rng = np.random.default_rng(seed)
    return grouping.make_groups(features, relevance, images, grouping=kind, size=32, max_per_caption=8, rng=rng)


def hardness(features, relevance, groups):
    return grouping.measure_hardness(features, relevance, groups, np.random.default_rng(0)).hardest_negative


def generate(folder, count, placeholders):
    """Memory-mapped, as `prepare` holds them: clusters of very uneven size, and a caption near each image."""
    torch.manual_seed(0)
    centres = torch.randn(count // 200, SIZE)
    popularity = 1 / torch.arange(10.0, len(centres) + 10)
    layouts = {
        "texts": (np.float16, (SIZE,)),
        "images": (np.float16, (1, SIZE)),
        "looks": (np.uint8, (THUMBNAIL_BYTES,)),
    }
    texts, images, looks = (
        np.memmap(folder / name, kind, "w+", shape=(count, *shape)) for name, (kind, shape) in layouts.items()
    )
    for start in range(0, count, BLOCK):
        rows, size = slice(start, start + BLOCK), min(BLOCK, count - start)
        points = centres[torch.multinomial(popularity, size, replacement=True)] + torch.randn(size, SIZE)
        images[rows, 0], texts[rows] = F.normalize(points), F.normalize(points + torch.randn(size, SIZE))
        looks[rows] = torch.randint(256, (size, looks.shape[1]), dtype=torch.uint8)
    images[:placeholders] = images[0]
    looks[:placeholders] = looks[0] ^ (looks[:placeholders] & 1)
    return Features(texts, images, looks, np.empty(0), {})


def scale(count: int = 1_000_000, placeholders: int = 0):
    """One pass of hard groups, and the search for near-duplicates that precedes it.

    The first `placeholders` images are slightly different copies of one picture.
    """
    images, groups = np.arange(count), []
    with TemporaryDirectory() as folder:
        features, relevance = generate(Path(folder), count, placeholders), Relevance(one_hot(images), images)
        figures = {
            "grouping_seconds": seconds(lambda: groups.extend(group(features, relevance, images, "hard"))),
            "near_duplicate_seconds": seconds(lambda: near_duplicates(features, images, np.random.default_rng(0))),
            "hardest_negative": hardness(features, relevance, groups),
            "hardest_negative_random": hardness(features, relevance, group(features, relevance, images, "random")),
            "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        }
    report({"pairs": count, **{name: round(value, 3) for name, value in figures.items()}})


def quality(data: Path, cell_size: int = 1024):
    """Forces small data through cells, smaller than the real ones and so at a disadvantage. Means of 3 seeds."""
    prepared = PreparedData(data)
    both, images = (prepared.features, prepared.relevance), np.sort(np.concatenate(prepared.passes[0]))

    def measure(kind, exact_limit):
        with (
            patch.multiple(cells, EXACT_LIMIT=exact_limit, CELL_SIZE=cell_size),
            patch.multiple(grouping, EXACT_LIMIT=exact_limit),
        ):
            return np.mean([hardness(*both, group(*both, images, kind, seed)) for seed in range(3)])

    random, exact, in_cells = (
        measure("random", len(images)),
        measure("hard", len(images)),
        measure("hard", 2 * cell_size),
    )
    figures = {
        "random": random,
        "exact": exact,
        "cells": in_cells,
        "share_of_gain": (in_cells - random) / (exact - random),
    }
    report({"images": len(images), **{name: round(value, 4) for name, value in figures.items()}})


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"scale": scale, "quality": quality})
