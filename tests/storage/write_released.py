"""Writes COMMIT.tar.xz: one of everything that a released elip stores, on a tiny random backbone.

Run it in a checkout of the release, with that checkout first on the path:
PYTHONPATH=. python THIS_FILE OUTPUT_DIRECTORY/COMMIT.tar.xz

Commit f101152 needs `timeout=` added to the `sqlite3.connect` of search/catalog.py to run on Python 3.15.
"""

import json
import os
import shutil
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
lazy from elip.model.fallback import Fade

from elip import Index, Reranker
from elip.cli import main
from elip.training.checkpoints import Checkpoints
from tests import tiny_models
from tests.helpers import picture
lazy from elip.model.calibration import Calibration
lazy from tests.helpers import randomize_fitted_scores

FOLDER = Path("/released")
"""Stored files name their backbone and photos by absolute paths. The tests replace this one with their own."""
SMALL = "--hidden-size 8 --max-steps 4 --num-validations 2"
F101152_RUNS = {
    "fast": SMALL,
    "partial": f"{SMALL} --no-match-words --no-correct-images --learning-rate 0.01",
    "added": f"{SMALL} --fusion add",
    "paper": f"{SMALL} --config elip_c --num-prompts 2",
}
QUERIES = ["one red circle", "two blue squares above three green triangles"]


def elip(command):
    assert main([*command.split(), "--precision", "fp32"]) == 0


def write_sources():
    for folder in ("backbone", "photos"):
        Path(folder).mkdir()
    tiny_models.build("clip", Path("backbone"))
    words, rows = tiny_models.WORDS, ["filepath\ttitle"]
    for number in range(40):
        picture(number, (16, 16)).save(f"photos/{number}.png")
        rows.append(f"photos/{number}.png\t{('red', 'blue')[number % 2]} {words[number % 13]} {words[number // 3]}")
    Path("photos.tsv").write_text("\n".join(rows))
    Path("concepts.txt").write_text("red\nblue\n")


def write_run(name, options):
    """A finished run, and the same run as a kill would have left it at its first checkpoint."""
    with mock.patch.object(Checkpoints, "remove"):
        elip(f"train --data data --out {name} {options}")
    shutil.rmtree(f"{name}/tensorboard")
    Path(f"{name}-unfinished").mkdir()
    max(Path(name, "checkpoints").iterdir()).unlink()
    Path(name, "checkpoints").rename(f"{name}-unfinished/checkpoints")


def compute_scores(name):
    return Reranker.load(name, precision="fp32").score(QUERIES, [f"photos/{n}.png" for n in range(3)])


def write_f101152():
    """Writes the runs and the index. Returns the expected values."""
    for name, options in F101152_RUNS.items():
        write_run(name, options)
    # A random backbone earns some scores no weight, and those would go unchecked.
    config = json.loads(Path("fast/model/config.json").read_text())
    config["fusion"] = dict(zip(config["fusion"], (0.1, 0.3, 0.25, 0.2, 0.15), strict=True))
    Path("fast/model/config.json").write_text(json.dumps(config))
    elip("index photos --model fast --out index")
    index = Index.open("index", precision="fp32")
    index.add([7], [picture(99)])
    return {
        "options": F101152_RUNS,
        "scores": {name: compute_scores(name).tolist() for name in F101152_RUNS},
        "hits": index.search(QUERIES[0], limit=41),
    }


def write_tuned_model():
    """Writes `fast`: the run `default`'s model, with every score, gate and calibration affecting its output."""
    torch.manual_seed(0)
    model = randomize_fitted_scores(Reranker.load("default", precision="fp32"))
    model.fusion = dict(zip(model.scores, (0.1, 0.3, 0.25, 0.2, 0.15), strict=True))
    # Half-weight distances near the queries' own leave each gate partly open.
    excess_distance = model.distances(model.queries(QUERIES)).max().item() - 1
    assert excess_distance > 0
    fades = {
        name: Fade(reach=round(excess_distance * (0.6 + 0.2 * number), 4), offset=0.01 * number)
        for number, name in enumerate(list(model.scores)[1:], 1)
    }
    model.tuned = replace(model.tuned, fades=fades, calibration=Calibration(slope=5.0, midpoint=0.1))
    model.save("fast")
    return model


def write_catalog_table():
    """Six products with two images each. The first product has a row for each of two sizes."""
    Path("shop").mkdir()
    rows = ["image,sku,colour,size,price"]
    for number in range(12):
        picture(100 + number, (16, 16)).save(f"shop/{number}.png")
        product = number // 2
        for size in (41, 42) if product == 0 else (41 + product % 2,):
            rows.append(f"{number}.png,p{product},{('red', 'blue', 'Green')[product % 3]},{size}.0,{20 + product}.50")
    Path("shop/catalog.csv").write_text("\n".join(rows))


def write_90a0015():
    """Writes the run, the tuned model and the index. Returns the expected values."""
    write_run("default", SMALL)
    model = write_tuned_model()
    write_catalog_table()
    elip("index shop/catalog.csv photos --model fast --out index")
    index = Index.open("index", precision="fp32")
    index.add([7, "removed"], [picture(99), picture(98)])
    index.remove(["removed"])
    return {
        "options": {"default": SMALL},
        "scores": {name: compute_scores(name).tolist() for name in ("default", "fast")},
        "probabilities": model.probabilities(compute_scores("fast")).tolist(),
        "hits": index.search(QUERIES[0], limit=47, top_k=47),
        "filtered_hits": index.search(QUERIES[0], where={"colour": ["red", "green"], "size": 42}),
    }


def write_everything(commit):
    write_sources()
    elip("prepare photos.tsv --backbone backbone --group-size 8 --validation-share 0.25 --out data")
    expected = {"queries": QUERIES} | {"f101152": write_f101152, "90a0015": write_90a0015}[commit]()
    elip("eval photos.tsv --model fast --out results --no-report")
    assert main(["concepts", "count", "concepts.txt", "photos.tsv", "--out", "counted.json"]) == 0
    elip("concepts fit counted.json photos.tsv --backbone backbone --per-concept 4 --out classifier")
    elip("classify photos --classifier classifier --out classified")
    Path("expected.json").write_text(json.dumps(expected))
    for snapshot in Path("cache").glob("backbone-*"):  # valid only for the library versions that wrote it
        snapshot.unlink()


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    FOLDER.mkdir()
    os.chdir(FOLDER)
    os.environ["ELIP_CACHE"] = str(FOLDER / "cache")
    try:
        write_everything(out.name.removesuffix(".tar.xz"))
        with tarfile.open(out, "w:xz") as archive:
            archive.add(FOLDER, ".")
    finally:
        shutil.rmtree(FOLDER)
