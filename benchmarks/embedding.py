"""Images plus captions embedded per second, and recall, beside the usual open_clip loop.

python -m benchmarks.embedding captions_val2017.json --images val2017
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import open_clip
import torch
import tyro
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from benchmarks.common import best_seconds, report
from elip.backbones import from_open_clip, load_backbone
from elip.data.collection import collect
from elip.data.features import embed, rows_of
from elip.data.options import SourceOptions
from elip.data.sources import read_rows
from elip.evaluation.metrics import RECALLS, measure
from elip.evaluation.rankings import rank
from elip.evaluation.stages import dense_scores
from elip.runtime import processes


class Mapped(Dataset):
    def __init__(self, function, items):
        self.function, self.items = function, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


class UsualLoop:
    """DataLoader, autocast, and captions padded to the whole context."""

    def __init__(self, name, device, dtype):
        model, self.tokenizer = from_open_clip.load_library_model(name)
        self.model, self.device, self.dtype = model.to(device), device, dtype
        config = open_clip.transform.PreprocessCfg(**model.visual.preprocess_cfg)
        self.transform = open_clip.transform.image_transform_v2(config, is_train=False)

    def load(self, path):
        return self.transform(Image.open(path))

    def texts(self, texts):
        return self._run(self.model.encode_text, lambda text: self.tokenizer(text)[0], texts)

    def images(self, paths):
        return self._run(self.model.encode_image, self.load, paths)[:, None]

    @torch.no_grad()
    def _run(self, encode, load, items):
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            # Forked workers start at once. Python's default would slow this baseline by importing torch in each.
            workers = {"num_workers": min(8, os.process_cpu_count()), "multiprocessing_context": "fork"}
            batches = DataLoader(Mapped(load, items), batch_size=32, **workers)
            return F.normalize(torch.cat([encode(batch.to(self.device)).float().cpu() for batch in batches]))


def main(
    sources: tyro.conf.Positional[list[Path]],
    images: Path | None = None,
    backbone: str = "ViT-B-32:openai",
    rounds: int = 3,
    out: Path | None = None,
):
    collection = collect(read_rows(sources, SourceOptions(images=images)))
    frozen, features = load_backbone(backbone), {}
    usual = UsualLoop(backbone, frozen.device, frozen.dtype)

    def ours():
        with TemporaryDirectory() as folder, mock.patch.dict(os.environ, ELIP_CACHE=f"{folder}/cache"):
            found = embed(collection, np.ones(len(collection), dtype=bool), frozen, Path(folder), processes.join())
            features["elip"] = [rows_of(own, np.arange(len(own))) for own in (found.texts, found.images)]

    def theirs():
        features["open_clip"] = (
            usual.texts(collection.captions.to_pylist()),
            usual.images([ref.file for ref in collection.refs()]),
        )

    times = best_seconds({"elip": ours, "open_clip": theirs}, rounds)
    count = len(collection) + len(collection.captions)
    figures = {
        name: {
            "per_second": round(count / time, 1),
            **measure(rank(dense_scores(*features[name]), collection.relevance, 1), RECALLS),
        }
        for name, time in times.items()
    }
    sizes = {"images": len(collection), "captions": len(collection.captions)}
    report({**sizes, **figures, "ratio": round(times["open_clip"] / times["elip"], 2)}, out)


if __name__ == "__main__":
    tyro.cli(main)
