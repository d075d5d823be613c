"""`elip concepts count` against REAL's way, on real captions repeated up to a large corpus.

python -m benchmarks.counting CONCEPTS SOURCE...
"""

import json
import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import tyro

from benchmarks.common import report, run_python, seconds
from benchmarks.full_text import count_with_fts5
from elip.concepts.counting import count
from elip.concepts.vocabulary import load_concepts
from elip.data.sources.captions import read_captions

NUM_SHARDS = 10


def count_shard(synonyms, path):
    batches = pq.ParquetFile(path).iter_batches()
    return count_with_fts5(synonyms, (caption for batch in batches for caption in batch[0].to_pylist()))


def main(concepts: Path, sources: list[str], /, num_captions: int = 5_000_000, out: Path | None = None):
    """The baseline is timed shard after shard, and on all cores at once."""
    real = pa.concat_arrays([batch["caption"] for batch in read_captions(sources)])
    synonyms, rng = [concept.synonyms for concept in load_concepts(concepts)], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shards = [folder / f"{number}.parquet" for number in range(NUM_SHARDS)]
        for path in shards:
            table = pa.table({"TEXT": real.take(rng.integers(len(real), size=num_captions // NUM_SHARDS))})
            pq.write_table(table, path, use_dictionary=False)  # a dictionary would exploit the repetition
        pyarrow.csv.write_csv(table, folder / "tenth.csv")
        theirs = []
        baselines = {"in_turn": seconds(lambda: theirs.extend(map(partial(count_shard, synonyms), shards)))}
        # Forked workers start at once. Python's default would slow this baseline by importing torch in each.
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            baselines["all_cores"] = seconds(lambda: list(pool.map(partial(count_shard, synonyms), shards)))
        command = ["-m", "elip", "concepts", "count", concepts, "--overwrite", "--out", folder / "counts.json"]
        runs = {"tenth_csv": [folder / "tenth.csv"], "tenth": shards[:1], "three_tenths": shards[:3], "all": shards}
        commands = {run: run_python(*command, *files) for run, files in runs.items()}
        in_python = seconds(lambda: count(concepts, shards))
        ours = json.loads((folder / "counts.json").read_text()).values()
    equal = all(
        Counter(entry["alternates"]) == sum((Counter(counts) for counts, _ in parts), Counter())
        and entry["actual_freq"] == sum(total for _, total in parts)
        for entry, *parts in zip(ours, *theirs, strict=True)
    )
    report(
        {
            "captions": num_captions,
            "synonyms": sum(map(len, synonyms)),
            "counts_equal": equal,
            "fts5_seconds": {name: round(value, 1) for name, value in baselines.items()},
            "runs": commands,
            "python_seconds": round(in_python, 2),
            "ratios": {
                name: {"command": round(value / commands["all"]["seconds"], 1), "python": round(value / in_python, 1)}
                for name, value in baselines.items()
            },
        },
        out,
    )


if __name__ == "__main__":
    tyro.cli(main)
