"""`elip inspect`: verify the shards, and draw sample groups."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from elip.data.prepared import REMEDY, Manifest, PreparedData
from elip.data.shards import file_digest
from elip.errors import ElipError
from elip.reports.pages import inline, render
from elip.runtime.progress import progress_bar, read_ahead
from elip.storage.outputs import check_new_files, write_text

SHEET = "groups.html"
THUMBNAIL_SIDE = 160
MAX_IMAGES_SHOWN = 64
MAX_CAPTIONS_SHOWN = 5


def inspect(
    data: str | os.PathLike[str], out: Path | None = None, num_groups: int = 8, *, overwrite: bool = False
) -> tuple[Manifest, Path]:
    """The verified data's manifest, and the path of its contact sheet."""
    if num_groups < 1:
        raise ElipError(f"--num-groups must be at least 1, not {num_groups}.")
    if out:
        check_new_files(out, overwrite=overwrite)
    prepared = PreparedData(Path(data))
    manifest, paths = prepared.manifest, prepared.images.paths
    with progress_bar("Verifying", len(paths), " shards") as bar:
        for shard, path, digest in zip(manifest.shards, paths, read_ahead(file_digest, paths, 4), strict=True):
            if digest != shard.sha256:
                raise ElipError(f"{path} does not match the manifest's checksum. {REMEDY}")
            bar.update()
    groups = prepared.passes[0]
    shown = sorted(np.random.default_rng(0).permutation(len(groups))[:num_groups])
    page = render(
        "contact_sheet.html",
        name=os.fspath(data),
        manifest=manifest,
        groups=[
            {
                "number": n,
                "size": len(groups[n]),
                "cards": [_card(prepared, image) for image in groups[n][:MAX_IMAGES_SHOWN]],
            }
            for n in shown
        ],
    )
    sheet = out or prepared.folder / SHEET
    write_text(sheet, page)
    return manifest, sheet


def _card(data: PreparedData, image: int) -> dict[str, Any]:
    """The picture is cropped or squashed as the model sees it."""
    pixels = replace(data.manifest.backbone.preprocessing, size=THUMBNAIL_SIDE).load(data.images.read(image))
    captions = data.relevance.captions_of(image)
    return {
        "picture": inline(pixels),
        "source": data.sources[image].as_py(),
        "captions": data.texts(captions[:MAX_CAPTIONS_SHOWN]),
        "more": max(0, len(captions) - MAX_CAPTIONS_SHOWN),
    }
