"""What `prepare` and one epoch of `train` cost, against one bare pass of the frozen image encoder over the images.

python -m benchmarks.passes [--backbone ViT-B-32:openai] [--count 2000] [--groups-per-step 16]

The photos are generated, with 256 pixels and one caption each, as img2dataset stores them. The default backbone is
a ViT-B/16 with random weights. The bare pass gets its pixels decoded and on the device, and is timed before and after.
"""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro
import webdataset
from PIL import Image

from benchmarks.common import report, seconds
from benchmarks.speed import random_backbone, sentences
from elip import prepare, train
from elip.backbones import load_backbone
from elip.data import feature_store
from elip.data.prepared import PreparedData
from elip.recipes import load_recipe
from elip.runtime.forecast import peak_gpu_gb
from tests.helpers import random_pixels, scalars

SAMPLES_PER_SHARD = 1000


def write_source(folder, count):
    def write_shard(number):
        rng = np.random.default_rng(number)
        with webdataset.TarWriter(str(folder / f"{number:05d}.tar")) as writer:
            for row in range(number * SAMPLES_PER_SHARD, min(count, (number + 1) * SAMPLES_PER_SHARD)):
                coarse = Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8))
                coarse.resize((256, 256), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG", quality=90)
                writer.write({"__key__": f"{row:09d}", "jpg": jpeg.getvalue(), "txt": texts[row]})

    folder.mkdir()
    texts = sentences(count, np.random.default_rng(0))
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_shard, range(-(-count // SAMPLES_PER_SHARD))))
    return folder


def write_embeddings(data, folder):
    """The prepared data's own, as clip-retrieval would have stored them."""
    prepared = PreparedData(data)
    captions, images = prepared.relevance.pairs.nonzero()
    for name, rows in (
        ("img_emb", prepared.features.images[images][:, 0]),
        ("text_emb", prepared.features.texts[captions]),
    ):
        (folder / name).mkdir(parents=True)
        np.save(folder / name / f"{name}_0.npy", rows)
    (folder / "metadata").mkdir()
    table = pa.table({"image_path": [f"{image:09d}" for image in images], "caption": prepared.texts(captions)})
    pq.write_table(table, folder / "metadata/metadata_0.parquet")
    return folder


def bare_rate(backbone):
    """Images a second, at the best of two batch sizes."""
    rates = []
    for size in (backbone.images_per_batch, 3 * backbone.images_per_batch):
        pixels = random_pixels(size, backbone.spec.preprocessing.size).to(backbone.device)
        repeats = 1 if backbone.device.type == "cpu" else 20
        with backbone.checking_later():
            times = [seconds(lambda: [backbone.encode_images(pixels) for _ in range(repeats)]) for _ in range(3)]  # noqa: B023
        rates.append(repeats * size / min(times))
    return max(rates)


def main(
    backbone: str | None = None,
    count: int = 2000,
    groups_per_step: int | None = None,
    paper_steps: int = 0,
    out: Path | None = None,
):
    """`paper_steps` also runs that many steps of `elip_c`, for its GPU memory."""
    # At web scale nothing is copied to the cache, and no validation image is a noticeable share of the data.
    with TemporaryDirectory() as name, mock.patch.object(feature_store, "MAX_COPIED", 0):
        folder = Path(name)
        os.environ["ELIP_CACHE"] = str(folder / "cache")
        source, backbone = write_source(folder / "source", count), backbone or random_backbone(folder / "backbone")
        frozen, settings = load_backbone(backbone), {"backbone": backbone, "validation_share": 0}
        before = bare_rate(frozen)
        times = {"prepare": seconds(lambda: prepare(source, folder / "data", **settings))}
        given = write_embeddings(folder / "data", folder / "embeddings")
        times["prepare with embeddings"] = seconds(
            lambda: prepare(source, folder / "other", embeddings=given, **settings)
        )
        one_epoch = {"epochs": 1, "min_steps": 0, "groups_per_step": groups_per_step}
        times["train"] = seconds(lambda: train(folder / "data", folder / "run", **one_epoch))
        bare, curves = (before + bare_rate(frozen)) / 2, scalars(folder / "run")
        stepping = float(np.median(curves["train/images_per_second"]))
        figures = {
            "precision": frozen.dtype_name,
            "images": count,
            "bare_images_per_second": round(bare, 1),
            "training_images_per_second": round(stepping, 1),
            "training_percent_of_bare": round(100 * stepping / bare),
            "waiting_percent": round(100 * float(np.median(curves["train/waiting_share"]))),
            "seconds": {job: round(own, 1) for job, own in times.items()},
            "passes": round((times["prepare"] + times["train"]) * bare / count, 2),
            "passes with embeddings": round((times["prepare with embeddings"] + times["train"]) * bare / count, 2),
            "peak_gpu_gb": peak_gpu_gb(frozen.device),
        }
        if paper_steps:
            del frozen
            figures["elip_c"] = paper_memory(source, folder, settings, paper_steps)
    report(figures, out)


def paper_memory(source, folder, settings, steps):
    prepare(source / "00000.tar", folder / "paper", load_recipe("elip_c"), **settings)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run = train(folder / "paper", folder / "paper-run", max_steps=steps)
    pace = float(np.median(scalars(folder / "paper-run")["train/pairs_per_second"]))
    return {"steps": run.steps, "pairs_per_second": round(pace), "peak_gpu_gb": peak_gpu_gb(torch.device("cuda"))}


if __name__ == "__main__":
    tyro.cli(main)
