"""Learning from a click log that is simulated from a catalogue's product names. No person made these clicks.

python -m benchmarks.clicks train.tsv test.tsv --out DIR

A query is a product name's last word with one or two of its others, such as `women black handbag`. A product is
relevant if its name has them all. The first stage shows ten products, and a simulated shopper looks at the higher ones
more often, clicks most relevant ones that they see, and a few others. The test has other products and queries.
"""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import tyro

from benchmarks.common import report
from benchmarks.frozen_pass import FrozenPass
from benchmarks.held_out import HeldOut
from elip import evaluate, prepare, train
from elip.backbones import load_backbone
from elip.data.feature_store import embed_texts
from elip.storage.outputs import save_csv

SHOWN, VISITS = 10, 5
CLICKED_IF_RELEVANT, CLICKED_OTHERWISE = 0.7, 0.01
MIN_USES_OF_A_WORD = 5


class Catalogue:
    def __init__(self, table, backbone):
        self.images = HeldOut(table, backbone)
        captions, images = self.images.relevance.nonzero()
        names = dict(zip(images.tolist(), (self.images.texts[caption].lower() for caption in captions), strict=True))
        self.words = [re.findall(r"[a-z][a-z-]+", names[image]) or ["product"] for image in sorted(names)]

    def queries(self, rng):
        uses, found = Counter(word for own in self.words for word in own), {}
        for *others, kind in self.words:
            if common := [word for word in dict.fromkeys(others) if uses[word] >= MIN_USES_OF_A_WORD]:
                places = np.sort(rng.permutation(len(common))[: rng.integers(1, 3)])
                found[" ".join([*(common[place] for place in places), kind])] = None
        return list(found)

    def relevant(self, query):
        wanted = set(query.split())
        return np.array([wanted <= set(own) for own in self.words])


def simulate(catalogue, queries, backbone, rng):
    """Rows of a query, an image and its clicks."""
    shown = (embed_texts(backbone, queries) @ catalogue.images.gallery[:, 0].cpu().T).topk(SHOWN).indices.numpy()
    for query, images in zip(queries, shown, strict=True):
        chances = np.where(catalogue.relevant(query)[images], CLICKED_IF_RELEVANT, CLICKED_OTHERWISE)
        clicks = rng.binomial(VISITS, chances / np.sqrt(np.arange(1, SHOWN + 1)))
        yield from (
            (query, catalogue.images.files[image], int(count)) for image, count in zip(images, clicks, strict=True)
        )


def main(source: Path, test: Path, /, out: Path, backbone: str = "ViT-B-32:openai", frozen: Path = Path("frozen-pass")):
    rng, loaded, figures = np.random.default_rng(0), load_backbone(backbone), {}
    with FrozenPass(frozen).shared():
        shop, later = Catalogue(source, loaded), Catalogue(test, loaded)
        log = list(simulate(shop, asked := shop.queries(rng), loaded, rng))
        new = sorted(set(later.queries(rng)) - set(asked))
        judged = [(query, later.images.files[n], 1) for query in new for n in np.flatnonzero(later.relevant(query))]
        judged += [(new[0], file, 0) for file in later.images.files]  # so that every product is in the gallery
        save_csv(out / "test.csv", [("query", "image", "grade"), *judged])
        for label, rows in (("Clicks alone", [row for row in log if row[2]]), ("With the images not clicked", log)):
            save_csv(out / "log.csv", [("query", "image", "clicks"), *rows])
            prepare(out / "log.csv", out / "data", backbone=backbone, overwrite=True)
            train(out / "data", out / "run", overwrite=True)
            results = evaluate(out / "test.csv", out / "results", model=str(out / "run"), report=False, overwrite=True)
            figures["First stage"] = {"ndcg@10": results.first_stage["ndcg@10"]}
            figures[label] = {"ndcg@10": results.reranked["ndcg@10"], "interval": results.gain_intervals["ndcg@10"]}
    sizes = {"log_queries": len(asked), "log_rows": len(log), "test_queries": results.queries}
    report({**sizes, "rows": {"First stage": figures.pop("First stage")} | figures}, out / "clicks.json")


if __name__ == "__main__":
    tyro.cli(main)
