"""`elip prepare --dry-run`: a few real batches, and what they say of the whole job."""

import hashlib
import time

import numpy as np

from elip.backbones import Backbone
from elip.backbones.images import stack
from elip.data.arrays import one_hot
from elip.data.cells import CELL_SIZE, EXACT_LIMIT
from elip.data.collection import Collection
from elip.data.duplicates import near_duplicates
from elip.data.embeddings import GivenEmbeddings
from elip.data.features import Features
from elip.data.grouping import make_groups
from elip.data.images import content_of, decode_chunk, open_in_order
from elip.data.relevance import Relevance
from elip.data.thumbnails import THUMBNAIL_BYTES
from elip.errors import ElipError
from elip.recipes import PrepareSettings
from elip.runtime.forecast import Forecast, overlapped, peak_gpu_gb, peak_host_gb, timed
from elip.runtime.progress import num_threads

BATCHES_TIMED = 4
CAPTIONS_TIMED = 1024
BYTES_PER_PAIR = 200
"""The host memory that the stages after the listing add, as `python -m benchmarks.scale growth` measures it."""
PASSES_FOR_SHARDS = 4
"""Writing a sample and hashing its shard take about as long as reading and hashing its image this many times."""


def forecast(
    collection: Collection,
    wanted: np.ndarray,
    backbone: Backbone,
    given: GivenEmbeddings | None,
    settings: PrepareSettings,
    num_processes: int,
    started: float,
    disk_bytes: int,
) -> Forecast:
    """All times are in seconds for one image or caption, until they are multiplied at the end."""
    setting_up, device, rng = time.monotonic() - started, backbone.device, np.random.default_rng(0)
    images = np.sort(rng.permutation(np.flatnonzero(wanted))[: BATCHES_TIMED * backbone.images_per_batch])
    contents, reading = timed(lambda: list(map(content_of, open_in_order(collection.refs(images)))), device)
    reading += timed(lambda: [hashlib.sha256(content) for content in contents], device)[1]
    job = list(enumerate(contents)), backbone.spec.preprocessing, lambda *_: None, True
    decoded, decoding = timed(lambda: decode_chunk(*job), device)
    if not decoded:
        raise ElipError(f"None of a sample of {len(images):,} images can be decoded. Check the sources.")
    batches = stack([image.pixels for image in decoded]).split(backbone.images_per_batch)
    backbone.encode_images(batches[0])  # warms up
    encoding = timed(lambda: [backbone.encode_images(batch) for batch in batches], device)[1] / len(decoded)
    texts = collection.captions.take(rng.permutation(len(collection.captions))[:CAPTIONS_TIMED]).to_pylist()
    embedding = timed(lambda: backbone.encode_text(texts), device)[1] / len(texts)
    reading, decoding = reading / len(images), (reading + decoding) / len(images)

    count = int(wanted.sum())
    encoded = int((wanted & ~given.has_image).sum()) if given else count
    captions = int((~given.has_caption).sum()) if given else len(collection.captions)
    peaks = peak_host_gb() + BYTES_PER_PAIR * count / 1e9, peak_gpu_gb(device)
    seconds = overlapped(count * decoding, encoded * encoding, device) + captions * embedding
    seconds += count * (_search_seconds(count, backbone, settings) + PASSES_FOR_SHARDS * reading)
    return Forecast(
        work=f"{count:,} images and {len(collection.captions):,} captions",
        total_seconds=setting_up + seconds / num_processes,
        decoded_per_second=num_threads() / decoding,
        computed_per_second=count / max(encoded, 1) / encoding,
        disk_gb=disk_bytes / 1e9,
        peak_gb=peaks[0],
        gpu_gb=peaks[1],
    )


def _search_seconds(count: int, backbone: Backbone, settings: PrepareSettings) -> float:
    """For each image, to find its duplicates and its groups. It is timed on one cell of random features."""
    rng, images = np.random.default_rng(0), np.arange(min(count, CELL_SIZE))
    vectors = rng.standard_normal((len(images), backbone.embedding_size), np.float32)
    thumbnails = rng.integers(256, size=(len(images), THUMBNAIL_BYTES), dtype=np.uint8)
    features, relevance = (
        Features(vectors, vectors[:, None], thumbnails, np.empty(0), {}),
        Relevance(one_hot(images), images),
    )
    start, size = time.monotonic(), settings.group_size
    make_groups(features, relevance, images, grouping=settings.grouping, size=size, max_per_caption=size, rng=rng)
    seconds = (time.monotonic() - start) * settings.num_passes
    seconds += settings.mask_near_duplicates * timed(lambda: near_duplicates(features, images, rng), backbone.device)[1]
    # An image meets all others in a small collection, and about two cells' worth in a large one.
    return seconds / len(images) * (count / len(images) if count <= EXACT_LIMIT else 2)
