"""Where a model came from: the images that its run saw, and which of them a benchmark holds."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from elip.data.prepared import PreparedData, write_batches
from elip.errors import ElipError, first_line
from elip.evaluation.results import Overlap
from elip.model.folders import MODEL_IN_RUN, local_model
from elip.recipes import OPERATIONAL
from elip.storage.paths import is_file
from elip.storage.written import VERSION_KEY, verify

FORMAT_VERSION = 1
RUN_RECORD = "run.json"
SEEN_IMAGES = "training_images.parquet"
NUM_EXAMPLES = 20
_SCHEMA = pa.schema({"name": pa.large_string(), "sha256": pa.binary(32)}, {VERSION_KEY: str(FORMAT_VERSION)})
_SHARED_IDS = (
    re.compile(r"(?:coco_[a-z]+\d{4}_)?(0\d{11})"),  # COCO 2014 and 2017
    re.compile(r"([1-9]\d{5,10})(?:_[0-9a-f]{10}(?:_[a-z])?)?"),  # Flickr30k and Flickr8k
    re.compile(r"((?=.*\d)(?=.*[a-f])[0-9a-f-]{20,})"),  # hashes and UUIDs
)


def picture_id(name: str) -> str | None:
    """What a file's name says of its picture in any data set. A name such as `001.jpg` says nothing."""
    stem = re.split(r"[/\\#]", name)[-1].rpartition(".")[0].lower()
    return next((match[1] for pattern in _SHARED_IDS if (match := pattern.fullmatch(stem))), None)


def _in_run(model: str | os.PathLike[str] | None, entry: str) -> Path | None:
    folder = None if model is None else local_model(model)
    path = folder.resolve().parent / entry if folder and folder.resolve().name == MODEL_IN_RUN else None
    return path if path and is_file(path) else None


def _seen_by(model: str | os.PathLike[str] | None) -> pa.Table | None:
    if not (path := _in_run(model, SEEN_IMAGES)):
        return None
    verify(path.parent, RUN_RECORD, "Restore or remove it.")
    try:
        return pq.read_table(path, schema=_SCHEMA)
    except pa.ArrowException as error:
        raise ElipError(f"{path} is damaged: {first_line(error)} Restore or remove it.") from error


def _as_binary(digests: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(32), len(digests), [None, pa.py_buffer(digests.tobytes())])


def record_images(path: Path, data: PreparedData, init: str | os.PathLike[str] | None) -> None:
    """Writes the list of the training and validation images, and of those that the starting model saw."""

    def batches() -> Iterator[pa.RecordBatch]:
        earlier, start = _seen_by(init), 0
        yield from () if earlier is None else earlier.replace_schema_metadata(_SCHEMA.metadata).to_batches()
        for names in data.source_batches():
            used = np.flatnonzero(data.images.places[start : start + len(names), 0] >= 0)
            yield pa.record_batch([names.take(used), _as_binary(data.features.digests[start + used])], schema=_SCHEMA)
            start += len(names)

    write_batches(path, batches())


def find_overlap(model: str | None, names: Sequence[str], digests: np.ndarray) -> Overlap | None:
    """None if the model is not in a run's folder, which has the record."""
    if (seen := _seen_by(model)) is None:
        return None
    same_bytes = pc.is_in(_as_binary(digests), seen["sha256"].combine_chunks()).to_numpy(zero_copy_only=False)
    ids = list(map(picture_id, names))
    wanted = set(ids) - {None}
    batches = seen["name"].chunks if wanted else []
    shared = {found for batch in batches for name in batch.to_pylist() if (found := picture_id(name)) in wanted}
    images = np.flatnonzero(same_bytes | np.array([each in shared for each in ids]))
    examples = [names[image] for image in images[:NUM_EXAMPLES].tolist()]
    return Overlap(images=len(images), same_bytes=int(same_bytes.sum()), examples=examples)


def describe_run(model: str | None) -> dict[str, Any] | None:
    """All that sets a model's run apart from others, but its seed."""
    if not (path := _in_run(model, RUN_RECORD)):
        return None
    try:
        run = json.loads(path.read_bytes())
        settings = {name: value for name, value in run["settings"].items() if name not in {"seed", *OPERATIONAL}}
        # A run's identity names its data, backbone and starting model by their content.
        identity = {name: value for name, value in (run.get("identity") or {}).items() if name != "seed"}
        described = identity or {name: run[name] for name in ("data", "backbone", "init")} | settings
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ElipError(f"{path} is damaged ({first_line(error)}). Restore or remove it.") from error
    return described


def setup_hash(described: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]
