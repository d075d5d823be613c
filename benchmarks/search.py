"""An index's size and recall, and the first stage over a million vectors.

python -m benchmarks.search formats MODEL TABLE...
python -m benchmarks.search million DATA
"""

import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import tyro

from benchmarks.common import report, seconds
from benchmarks.frozen_pass import FrozenPass
from benchmarks.held_out import HeldOut
from elip import Reranker
from elip.data.arrays import in_batches
from elip.data.features import rows_of
from elip.data.prepared import PreparedData
from elip.search.catalog import Catalog, Entry, Header
from elip.search.packing import Packer
from elip.search.scan import update_scan
from elip.search.schema import VECTORS
from elip.search.vectors import FirstStage

TOP_K = 100


def formats(
    model: str,
    tables: list[Path],
    /,
    options: tuple[str, ...] = ("8:1", "4:0.95", "2:0.95", "4:0.48"),
    frozen: Path = Path("frozen-pass"),
    out: Path | None = None,
):
    """Each option is BITS:KEEP_PATCHES. Each table is its own gallery, and the figures are over all their queries."""
    reranker, firsts, rows = Reranker.load(model), {}, {}
    packers = {option: Packer(reranker.tower, int(option[0]), float(option[2:])) for option in options}
    with FrozenPass(frozen).shared():
        for table in tables:
            own = HeldOut(table, reranker.backbone)
            for option, packer in ({"uncompressed": None} | packers).items():
                ranking = own.reranked(reranker.fuse(own.queries, own.score(reranker, packer)))
                firsts.setdefault(option, []).append(np.stack([ranking.head[:, 0], ranking.grades[:, 0] > 0]))
    exact, vector_bytes = np.concatenate(firsts["uncompressed"], 1), 2 * reranker.backbone.embedding_size
    for option, parts in firsts.items():
        images, hits = np.concatenate(parts, 1)
        rows[option] = {"recall@1": 100 * hits.mean(), "same_first_percent": 100 * (images == exact[0]).mean()}
        rows[option] |= {"kb": (packers[option].record.itemsize + vector_bytes) / 1e3} if option in packers else {}
    report({"backbone": reranker.backbone.spec.name, "queries": exact.shape[1], "rows": rows}, out)


def million(data: Path, /, count: int = 1_000_000, num_queries: int = 50, out: Path | None = None):
    """Real captions against DATA's image vectors, each scattered many times with the spread of all of them."""
    prepared, rng = PreparedData(data), np.random.default_rng(0)
    real = rows_of(prepared.features.images, np.flatnonzero(prepared.images.places[:, 0] >= 0))[:, 0]
    spread = torch.linalg.cholesky(real.T.cov() + 1e-8 * torch.eye(real.shape[1]))
    texts = rows_of(prepared.features.texts, rng.choice(len(prepared.captions), num_queries))
    torch.manual_seed(0)
    with TemporaryDirectory() as name:
        header = Header(backbone=prepared.manifest.backbone, vectors_per_image=1, embedding_size=real.shape[1])
        Catalog.create(Path(name), header)
        catalog, scores = Catalog(Path(name)), []
        with (catalog.store / VECTORS).open("wb") as file:
            for rows in in_batches(rng.integers(len(real), size=count), 50_000):
                made = torch.nn.functional.normalize(real[rows] + 0.7 * torch.randn_like(real[rows]) @ spread.T).half()
                file.write(made.numpy())
                scores.append(texts @ made.float().T)
        with catalog.write_transaction() as change:
            entries = [Entry(slot, slot=slot) for slot in range(count)]
            change.stage((entry, None) for entry in entries)
            change.publish(entries, ())
        building, opened = seconds(partial(update_scan, catalog)), []
        with catalog.transaction() as view:
            opening = seconds(lambda: opened.append(FirstStage(view, torch.device("cpu"))))
        found = []
        times = [seconds(lambda text=text: found.append(opened[0].search(text[None], TOP_K)[0])) for text in texts]
    found = [[match.slot for match in matches] for matches in found]
    exact = torch.cat(scores, 1).topk(TOP_K).indices
    report(
        {
            "vectors": count,
            "median_ms": round(1e3 * statistics.median(times), 1),
            "kept_percent": round(100 * np.mean([np.isin(*pair).mean() for pair in zip(found, exact, strict=True)]), 1),
            "building_seconds": round(building, 1),
            "opening_seconds": round(opening, 1),
        },
        out,
    )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"formats": formats, "million": million})
