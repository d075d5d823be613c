"""Splitting many vectors into cells small enough to search exactly."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import faiss  # optional, and on macOS its OpenMP clashes with torch's, so only loaded when needed

from elip.data.arrays import in_batches
from elip.data.work import IN_MEMORY, Arrays, Work
from elip.errors import ElipError
from elip.runtime.progress import status

EXACT_LIMIT = 20_000
"""Up to this many images, exact search takes seconds."""
CELL_SIZE = 4096
SAMPLES_PER_CELL = 64
ROWS_PER_BATCH = 4096
ROWS_PER_JOB = 65_536

Vectors = Callable[[np.ndarray], Tensor]
"""Image numbers -> [images, D] in fp32, so that all vectors are never in memory at once."""


def check_faiss(num_images: int, device: torch.device) -> None:
    """Says where neighbours will be searched, before the hours of embedding that come first."""
    if num_images <= EXACT_LIMIT:
        status.info(f"Up to {EXACT_LIMIT:,} images are grouped by exact search on the CPU, without faiss.")
    elif find_spec("faiss") is None:
        raise ElipError(
            f"Grouping more than {EXACT_LIMIT:,} images needs faiss. "
            "Install either `faiss-cpu` or `faiss-gpu` with pip, never both."
        )
    elif _faiss_uses(device):
        status.info(f"faiss runs on the GPU ({device}).")
    else:
        remedy = " For the GPU, run `./launch.sh setup faiss-gpu`." if device.type == "cuda" else ""
        status.info(f"faiss runs on the CPU.{remedy}")


def _faiss_uses(device: torch.device) -> bool:
    return device.type == "cuda" and faiss.get_num_gpus() > 0


def nearest_cells(
    vectors: Vectors,
    images: np.ndarray,
    count: int,
    rng: np.random.Generator,
    device: torch.device,
    work: Work = IN_MEMORY,
) -> np.ndarray:
    """[images, at most count]: each image's nearest k-means cells. A small set of images is all one cell."""
    if len(images) <= EXACT_LIMIT:
        return np.zeros((len(images), 1), dtype=np.int32)
    num_cells, seed = -(-len(images) // CELL_SIZE), int(rng.integers(2**31))

    def flat_index(size: int) -> Any:
        index = faiss.IndexFlatIP(size)
        # faiss's own `gpu=True` would take every GPU, also those of other jobs.
        return faiss.index_cpu_to_gpus_list(index, gpus=[device.index]) if _faiss_uses(device) else index

    def find_centres(_: None) -> Arrays:
        chosen = np.sort(
            np.random.default_rng(seed).choice(images, min(len(images), num_cells * SAMPLES_PER_CELL), False)
        )
        points = torch.cat([vectors(batch) for batch in in_batches(chosen, ROWS_PER_BATCH)]).numpy()
        kmeans = faiss.Kmeans(
            points.shape[1], num_cells, niter=10, spherical=True, seed=seed, min_points_per_centroid=1
        )
        kmeans.index = flat_index(points.shape[1])
        kmeans.train(points)
        return {"centres": np.asarray(kmeans.centroids)}

    centres = next(work.run("Finding cells", "centres", [None], find_centres))["centres"]
    index = flat_index(centres.shape[1])
    index.add(centres)

    def assign(rows: np.ndarray) -> Arrays:
        found = (
            index.search(vectors(batch).numpy(), min(count, num_cells))[1] for batch in in_batches(rows, ROWS_PER_BATCH)
        )
        return {"cells": np.concatenate(list(found), dtype=np.int32)}

    return np.concatenate(
        [own["cells"] for own in work.run("Sorting into cells", "cells", in_batches(images, ROWS_PER_JOB), assign)]
    )
