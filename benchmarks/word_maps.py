"""Whether a word's map in `elip explain` peaks inside that word's object, beside the image's centre.

python -m benchmarks.word_maps MODEL instances.json... --images DIR
"""

import contextlib
import io
from pathlib import Path

import numpy as np
import tyro
from PIL import Image
from pycocotools.coco import COCO

from benchmarks.common import report
from elip import Reranker
from elip.evaluation.explanation import word_maps


def main(model: str, instances: list[Path], /, images: Path, out: Path | None = None):
    """Each category of an image is one case, if its name is one word and the model's view of the image holds it."""
    reranker, files, cases = Reranker.load(model), {path.name: path for path in images.rglob("*.jpg")}, []
    load = reranker.backbone.spec.preprocessing.load
    for path in instances:
        with contextlib.redirect_stdout(io.StringIO()):
            coco = COCO(path)
        for number, objects in coco.imgToAnns.items():
            pixels = load(files[coco.imgs[number]["file_name"]])
            for category in sorted({each["category_id"] for each in objects}):
                mask = np.any([coco.annToMask(each) for each in objects if each["category_id"] == category], 0)
                inside, name = (
                    load(Image.fromarray(255 * mask.astype(np.uint8)))[..., 0] > 127,
                    coco.cats[category]["name"],
                )
                if name.isalpha() and inside.any():
                    weights = word_maps(reranker, f"a {name}", pixels)[1].numpy()
                    peak = (
                        np.add(np.unravel_index(weights.argmax(), weights.shape), 0.5) * len(inside) / len(weights)
                    ).astype(int)
                    cases.append((inside[*peak], inside[len(inside) // 2, len(inside) // 2], inside.mean()))
    percents = dict(zip(("peak", "centre", "random point"), (100 * np.mean(cases, 0)).round(1).tolist(), strict=True))
    report({"backbone": reranker.backbone.spec.name, "cases": len(cases), "inside_percent": percents}, out)


if __name__ == "__main__":
    tyro.cli(main)
