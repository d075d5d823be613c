"""`elip demo`: the real pipeline, with real weights, on scenes that it draws."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from elip.cli.evaluation import show_results
from elip.cli.parsing import WithDevice, parse
from elip.cli.tables import log
from elip.data.options import SourceOptions
from elip.errors import ElipError
from elip.recipes import Precision
from elip.storage.paths import exists
lazy from elip.cli.scenes import write_splits
lazy from elip.data.preparation import prepare
lazy from elip.data.sources import read_rows
lazy from elip.data.sources.reading import Reading
lazy from elip.evaluation.evaluator import evaluate
lazy from elip.reports.before_and_after import draw_before_and_after
lazy from elip.search.index import Index
lazy from elip.storage.written import mark_picture
lazy from elip.training.trainer import train

MIN_SCENES = 16
QUERIES_DRAWN, RESULTS_DRAWN = 2, 4


@dataclass(kw_only=True)
class DemoArguments(WithDevice):
    out: Path | None = None
    """A new folder for the scenes, the model, the results, an index and a picture. Default: nothing is kept."""
    backbone: str = "ViT-B-32:openai"
    """The frozen model that ranks the scenes first."""
    num_scenes: int = 600
    """Scenes to train on. A quarter as many are drawn for the test."""
    precision: Precision = "auto"
    """The number format of the backbone. `auto` is the narrowest that the device multiplies in hardware."""


def run_demo(arguments: list[str]) -> None:
    args = parse("demo", DemoArguments, arguments)
    if args.num_scenes < MIN_SCENES:
        raise ElipError(f"--num-scenes must be at least {MIN_SCENES}.")
    if args.out and exists(args.out) and any(args.out.iterdir()):
        raise ElipError(f"{args.out} is not empty. Choose a new --out.")
    device, precision = args.device, args.precision
    with nullcontext(args.out) if args.out else TemporaryDirectory(prefix="elip-demo-") as name:
        data, run = Path(name, "data"), Path(name, "run")
        log.info("1/4 Drawing synthetic scenes, such as 'two red circles above one blue square'.")
        train_table, test_table = write_splits(Path(name, "scenes"), args.num_scenes, args.num_scenes // 4)
        log.info(f"2/4 Grouping the scenes that {args.backbone} confuses.")
        prepare(train_table, data, backbone=args.backbone, device=device, precision=precision)
        log.info("3/4 Training the re-ranker.")
        train(data, run, epochs=4, min_steps=0, num_validations=2, device=device, precision=precision)
        log.info("4/4 Evaluating.")
        results = evaluate(test_table, Path(name, "results"), model=str(run), device=device, precision=precision)
        if args.out:
            _draw_gains(
                Index.build(test_table, args.out / "index", run, device=device, precision=precision), test_table
            )
    print("\nOn unseen synthetic scenes (this shows that the pipeline learns, not how it does on photos):")
    show_results(results)
    if args.out:
        log.info(f"Try `elip serve {args.out / 'index'}`, or open {args.out / 'results/report.html'}")


def _draw_gains(index: Index, table: Path) -> None:
    """Draws the first test queries whose scene re-ranking lifts to the top, if there are any."""
    rows = list(read_rows(table, SourceOptions(), Reading()))
    depth, queries = index.depth(RESULTS_DRAWN, None), dict[str, Any]()
    for row, hits in zip(rows, index.search_many([row.caption for row in rows], depth), strict=True):
        answer = os.path.abspath(row.image.file)  # noqa: PTH100
        if hits[0]["id"] == answer and 1 < hits[0]["rank_before"] <= RESULTS_DRAWN and len(queries) < QUERIES_DRAWN:
            stages = {"The frozen model": sorted(hits, key=lambda hit: hit["rank_before"]), "Re-ranked": hits}
            queries[row.caption] = {
                stage: [(index.pixels(hit["id"]), hit["id"] == answer) for hit in own[:RESULTS_DRAWN]]
                for stage, own in stages.items()
            }
    if queries:
        draw_before_and_after(queries).save(path := index.catalog.folder.with_name("before_and_after.png"))
        mark_picture(path)
