"""Both errors of the search for near-duplicates: copies missed, and different pictures joined.

python -m benchmarks.duplicates TABLE
"""

import io
from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageEnhance

from benchmarks.common import report
from elip.backbones import load_backbone
from elip.backbones.images import stack
from elip.data.arrays import in_batches
from elip.data.duplicates import join, near_duplicates
from elip.data.features import Features
from elip.data.thumbnails import thumbnails


def saved(image, kind="JPEG", quality=85):
    file = io.BytesIO()
    image.convert("RGB").save(file, kind, quality=quality)
    return file.getvalue()


def scaled(image, factor):
    return image.resize((round(image.width * factor), round(image.height * factor)))


COPIES = {
    "jpeg_40": lambda image: saved(image, quality=40),
    "webp_60": lambda image: saved(image, "WEBP", 60),
    "half_size": lambda image: saved(scaled(image, 0.5), quality=75),
    "larger": lambda image: saved(scaled(image, 1.5)),
    "brighter": lambda image: saved(ImageEnhance.Brightness(image).enhance(1.1)),
    "less_contrast": lambda image: saved(ImageEnhance.Contrast(image).enhance(0.85)),
}


def main(table: Path, /, copies: int = 600, backbone: str = "ViT-B-32:openai", out: Path | None = None):
    """TABLE is a TSV with a header and image paths in its first column. Files with equal bytes count once."""
    names = dict.fromkeys(line.split("\t")[0] for line in table.read_text().splitlines()[1:])
    files = list(dict.fromkeys((table.parent / name).read_bytes() for name in names))
    rng, count = np.random.default_rng(0), len(files)
    originals, kinds = rng.choice(count, copies, replace=copies > count), np.resize(list(COPIES), copies)
    files += [COPIES[kind](Image.open(io.BytesIO(files[n]))) for n, kind in zip(originals, kinds, strict=True)]
    model, vectors, small = load_backbone(backbone), [], []
    for batch in in_batches(np.arange(len(files)), model.images_per_batch):
        pixels = [model.spec.preprocessing.load(files[n]) for n in batch]
        vectors += list(model.encode_images(stack(pixels)).half().cpu().numpy())
        small += list(thumbnails(pixels))
    features = Features(np.empty(0), np.array(vectors), np.array(small), np.empty(0), {})
    families = join(len(files), *near_duplicates(features, np.arange(len(files)), rng))
    missed = families[count:] != families[originals]
    joined = np.bincount(families[:count])[families[:count]] > 1
    report(
        {
            "images": count,
            "joined_to_another": round(joined.mean(), 4),
            "copies_missed": round(missed.mean(), 4),
            **{f"missed_{kind}": round(missed[kinds == kind].mean(), 4) for kind in COPIES},
        },
        out,
    )


if __name__ == "__main__":
    tyro.cli(main)
