"""Which of a source's splits is scored, and which images a table leaves in a test folder."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from elip.data.collection import SPLIT_ORDER, Collection
from elip.data.sources.naming import split_folders, split_of
from elip.errors import ElipError
from elip.runtime.progress import log


def with_test_folders(collection: Collection) -> Collection:
    """Rows without a split whose images lie in `test/`, beside others that do not, are test images.

    `val/` says less: COCO's val2014 holds most of Karpathy's training images.
    """
    unstated = np.flatnonzero(collection.in_split(""))
    files = collection.images["file"].take(unstated).combine_chunks()
    used, places = np.unique(files.indices, return_inverse=True)
    parents = pc.replace_substring_regex(files.dictionary.take(used), r"[^/\\]*$", "").dictionary_encode()
    paths = [Path(os.fsdecode(parent)).absolute() for parent in parents.dictionary.to_pylist()]
    if len(paths) < 2:
        return collection
    shared = len(Path(os.path.commonpath(paths)).parts)
    folders = [path.parts[shared:] for path in paths]
    named = split_folders(folders)
    is_test = np.array([split_of(folder, named) == "test" for folder in folders])[parents.indices.to_numpy()[places]]
    if not is_test.any() or is_test.all():
        return collection
    first = collection.name(int(unstated[is_test][0]))
    log.warning(f"Left out {is_test.sum():,} images in test folders, such as {first}. --split-column '' keeps them.")
    splits = collection.images["split"].to_numpy().copy()
    splits[unstated[is_test]] = SPLIT_ORDER.index("test")
    return replace(collection, images=collection.images.drop_columns("split").append_column("split", [splits]))


def choose_split(collection: Collection, wanted: str | None) -> tuple[str, Collection]:
    """The split's name, and its part of the collection. The default is test, or else validation.

    That part is the split's images, or for judgements its queries with all the images.
    """
    in_split = (collection.judgements or collection).in_split
    if wanted is None:
        wanted = next((split for split in ("test", "validation", "train") if in_split(split).any()), "all")
        # Rows without a split were given in order to be scored, so they are kept even if other rows say `train`.
        wanted = "all" if wanted == "train" and in_split("").any() else wanted
    chosen = in_split(*SPLIT_ORDER) if wanted == "all" else in_split(wanted)
    if not chosen.any():
        raise ElipError(f"The source has no {wanted} split. Leave out --split, or pass --split all.")
    if not chosen.all():
        unit = "queries" if collection.judgements else "images"
        log.info(f"Scoring the {wanted} split: {chosen.sum():,} of the source's {len(chosen):,} {unit}.")
    return wanted, collection.with_captions(chosen) if collection.judgements else collection.subset(chosen)
