"""A collection's first-stage features as files, computed in blocks that processes share and a later run reuses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from elip.backbones import Backbone
from elip.data.arrays import ArrayFile, Rows
from elip.data.collection import Collection
from elip.data.embeddings import GivenEmbeddings
from elip.data.feature_store import FeatureStore
from elip.data.images import decode_collection
from elip.data.thumbnails import THUMBNAIL_BYTES
from elip.data.work import Arrays, Work, load_arrays, save_arrays
from elip.errors import ElipError
from elip.runtime.progress import log, progress_bar
from elip.storage.written import USUAL_FILES, files_below, remove_written, verify, write_record

IMAGES_PER_BLOCK = 1024
CAPTIONS_PER_BLOCK = 2048
MARKER = "problems.npz"
"""This file is written last, and so marks the features as complete."""


class Features(NamedTuple):
    """Rows follow the collection. An image that was not embedded has zeros."""

    texts: Rows
    """[captions, D], fp16"""
    images: Rows
    """[images, vectors, D], fp16"""
    thumbnails: Rows
    """[images, THUMBNAIL_BYTES], uint8"""
    digests: np.ndarray
    """[images, 32], the SHA-256 of each file"""
    problems: dict[int, str]
    """Why an image could not be decoded."""


def open_features(folder: Path) -> Features:
    verify(folder, MARKER, f"Copy it again, or delete {folder} and run the command that made it.")
    texts, images, thumbnails = (ArrayFile(folder / f"{name}.npy") for name in Features._fields[:3])
    return Features(texts, images, thumbnails, np.load(folder / "digests.npy"), _problems(load_arrays(folder / MARKER)))


def rows_of(array: Rows, rows: np.ndarray) -> Tensor:
    """Some rows of stored features, in fp32."""
    found = torch.from_numpy(array[rows]).float()
    if not np.isfinite(found.numpy().sum()):
        raise ElipError(
            f"{getattr(array, 'path', 'A file')} holds features that are not finite. "
            "Make it again in a new --out, with --precision bf16 or fp32."
        )
    return found


def image_vectors(features: Rows, images: np.ndarray) -> Tensor:
    """One unit vector per image, also for a backbone that has several."""
    return torch.nn.functional.normalize(rows_of(features, images).mean(1), dim=-1)


def is_embedded(folder: Path) -> bool:
    return (folder / MARKER).exists()


def embed(
    collection: Collection,
    wanted: np.ndarray,
    backbone: Backbone,
    folder: Path,
    accelerator: Accelerator,
    given: GivenEmbeddings | None = None,
) -> Features:
    """Every process calls this. `folder` must be named after everything that the features depend on."""
    accelerator.wait_for_everyone()  # the first process may still be clearing an unfinished output
    if is_embedded(folder):
        log.info("Reusing the features of an earlier run.")
    else:
        blocks = embed_blocks(collection, wanted, backbone, Work.shared(folder / "blocks", accelerator), given)
        if accelerator.is_main_process:  # several processes writing one file is unsafe on a network disk
            _merge(blocks, collection, backbone, folder)
        accelerator.wait_for_everyone()
    return open_features(folder)


def embed_blocks(
    collection: Collection, wanted: np.ndarray, backbone: Backbone, work: Work, given: GivenEmbeddings | None
) -> Iterable[Arrays]:
    """A block holds some rows of some of the arrays: `images`, say, with their numbers in `images_rows`."""
    if work.folder and any(work.folder.glob("*.npz")):
        log.info("Continuing from the features of an unfinished run.")
    store = FeatureStore(backbone, num_copied=len(collection) + len(collection.captions))

    def block_of_images(advance: Callable[[int], object], start: int) -> Arrays:
        rows, problems = start + np.flatnonzero(wanted[start : start + IMAGES_PER_BLOCK]), dict[int, str]()
        parts: dict[str, list] = {"images": [], "images_rows": [], "thumbnails": [], "digests": [], "rows": []}
        for batch in decode_collection(
            collection, rows, store.preprocessing, backbone.images_per_batch, problems, True
        ):
            if new := [image for image in batch if given is None or not given.has_image[image.key]]:
                parts["images"] += list(store.embed_batch(new).half().numpy())
                parts["images_rows"] += [image.key for image in new]
            parts["thumbnails"] += [image.thumbnail for image in batch]
            parts["digests"] += [np.frombuffer(image.digest, np.uint8) for image in batch]
            parts["rows"] += [image.key for image in batch]
            advance(len(batch))
        parts["thumbnails_rows"] = parts["digests_rows"] = parts.pop("rows")
        return {name: np.array(values) for name, values in parts.items()} | _problem_arrays(problems)

    def block_of_texts(advance: Callable[[int], object], start: int) -> Arrays:
        rows = start + np.flatnonzero(new_texts[start : start + CAPTIONS_PER_BLOCK])
        return {
            "texts": store.embed_texts(collection.captions.take(rows).to_pylist(), advance).half().numpy(),
            "texts_rows": rows,
        }

    def run(kind: str, counted: np.ndarray, size: int, compute: Callable[..., Arrays]) -> Iterator[Arrays]:
        """The progress bar counts the marked rows, since a small collection is only one block."""
        name, starts = f"{kind}-{size}", range(0, len(counted), size)
        total = sum(int(counted[starts[number] :][:size].sum()) for number in work.to_do(name, len(starts)))
        with store, progress_bar(f"Embedding {kind}", total, f" {kind}") as bar:
            return work.run(None, name, starts, partial(compute, bar.update))

    new_texts = ~given.has_caption if given else np.ones(len(collection.captions), dtype=bool)
    images = run("images", wanted, IMAGES_PER_BLOCK, block_of_images)
    texts = run("texts", new_texts, CAPTIONS_PER_BLOCK, block_of_texts)
    # The backbone's own embeddings come last, and replace the given ones that failed verification.
    return chain(given.blocks() if given else (), images, texts)


def _merge(blocks: Iterable[Arrays], collection: Collection, backbone: Backbone, folder: Path) -> None:
    layouts = {
        "texts": ((len(collection.captions), backbone.embedding_size), np.float16),
        "images": ((len(collection), backbone.vectors_per_image, backbone.embedding_size), np.float16),
        "thumbnails": ((len(collection), THUMBNAIL_BYTES), np.uint8),
        "digests": ((len(collection), 32), np.uint8),
    }
    files = {name: ArrayFile.create(folder / f"{name}.npy", *layout) for name, layout in layouts.items()}
    problems: dict[int, str] = {}
    for block in blocks:
        for name in files.keys() & block.keys():
            files[name].write(block[f"{name}_rows"], block[name])
        problems |= _problems(block) if "failed" in block else {}
    save_arrays(folder / MARKER, _problem_arrays(problems))
    write_record(folder, MARKER, [*(f"{name}.npy" for name in files), MARKER])
    _remove_blocks(folder)


def _remove_blocks(folder: Path) -> None:
    for name in filter(USUAL_FILES[MARKER].fullmatch, files_below(folder, ["blocks"])):
        (folder / name).unlink()
    with suppress(OSError):
        (folder / "blocks").rmdir()


def remove_features(folder: Path) -> None:
    """Removes finished or unfinished features. Files that elip did not write stay."""
    with suppress(OSError):
        _remove_blocks(folder)
        remove_written(folder, MARKER, [path.name for path in folder.iterdir()])
        folder.rmdir()


def _problem_arrays(problems: dict[int, str]) -> dict[str, np.ndarray]:
    failed = sorted(problems)
    return {"failed": np.array(failed, dtype=np.int64), "reasons": np.array([problems[n] for n in failed], dtype=str)}


def _problems(arrays: Arrays) -> dict[int, str]:
    return dict(zip(arrays["failed"].tolist(), arrays["reasons"].tolist(), strict=True))
