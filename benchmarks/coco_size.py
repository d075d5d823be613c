"""`elip eval --benchmark coco` at its real size, on stand-in pictures and with nothing cached.

python -m benchmarks.coco_size coco_test.json PICTURES
"""

import json
import os
import sys
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

import tyro
from PIL import Image

from benchmarks.common import report, run_python
from elip import Reranker, cli
from elip.backbones import Preprocessing, load_backbone
from elip.recipes import load_recipe

COCO_SIZE = (640, 480)
CHILD = "from benchmarks.coco_size import count_decodings; count_decodings()"


def count_decodings():
    """Runs a command, and writes how often the most decoded content was."""
    load, decoded = Preprocessing.load, []
    Preprocessing.load = lambda self, content: decoded.append(hash(content)) or load(self, content)
    status = cli.main(sys.argv[2:])
    Path(sys.argv[1]).write_text(str(max(Counter(decoded).values())))
    sys.exit(status)


def main(annotations: Path, pictures: Path, /, backbone: str = "ViT-B-32:openai"):
    """ANNOTATIONS is LAVIS's file of Karpathy's test split. The mapper is untrained, which costs the same."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["ELIP_CACHE"] = str(folder / "cache")
        files = [folder / record["image"] for record in json.loads(annotations.read_bytes())]
        for file, picture in zip(files, cycle(sorted(pictures.iterdir()))):
            file.parent.mkdir(exist_ok=True)
            # The comment keeps a repeated picture's bytes distinct.
            Image.open(picture).convert("RGB").resize(COCO_SIZE).save(file, quality=90, comment=file.name)
        Reranker(load_backbone(backbone), load_recipe("fast")).save(folder / "model")
        command = ["eval", annotations, "--benchmark", "coco", "--images", folder, "--model", folder / "model"]
        cost = run_python("-c", CHILD, folder / "decodings", *command, "--out", folder)
        results = json.loads((folder / "results.json").read_text())
        sizes = {key: results[key] for key in ("queries", "images", "top_k", "partial")}
        report(sizes | cost | {"most_decodings_of_an_image": int((folder / "decodings").read_text())})


if __name__ == "__main__":
    tyro.cli(main)
