"""REAL's balanced subset: the same number of images for each concept, whose captions are nearest its names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from elip.backbones import Backbone, load_backbone
from elip.concepts.encoding import embed_names
from elip.concepts.matching import scan
from elip.concepts.options import BalanceOptions, EncoderOptions
from elip.concepts.vocabulary import Concept, Concepts, inherit_match_options, load_concepts
from elip.data.arrays import in_batches, number_values, places_in_runs, sample
from elip.data.collection import Collection
from elip.data.feature_store import embed_texts
from elip.data.options import ForCaptions, SourceOptions
from elip.data.preparation import Request, prepare_on
from elip.data.prepared import ENTRIES, KeptConcept, Manifest
from elip.data.sources import Source, read_rows
from elip.data.sources.captions import CAPTIONS_PER_BATCH, read_captions
from elip.data.sources.columns import Columns, download_command
from elip.data.sources.rows import is_url
from elip.errors import ElipError
from elip.recipes import PrepareSettings
from elip.runtime import processes
from elip.storage.outputs import Output, write_versioned

URL_TABLE, URL_RECORD = "subset.parquet", "subset.json"
CAPTIONS_EMBEDDED_TOGETHER = 65_536


class Subset(NamedTuple):
    table: pa.Table
    """`concept` (its number), `image`, `caption` and `similarity`, by concept and best first."""
    concepts: list[KeptConcept]


@dataclass(frozen=True, kw_only=True)
class UrlSubset:
    urls: int
    concepts: list[KeptConcept]
    command: str
    """Downloads the images."""


def choose_subset(
    concepts: Sequence[Concept],
    batches: Iterable[pa.RecordBatch],
    backbone: Backbone,
    options: BalanceOptions,
    prompts: Sequence[str],
    seed: int,
) -> Subset:
    """`batches` have the columns `caption` and `image`. Only the candidates' captions are embedded."""
    found = scan(concepts, batches, inherit_match_options(options, concepts), options.num_candidates, seed)
    table = found.sample.append_column("similarity", [_similarities(concepts, found.sample, backbone, prompts)])
    table = table.filter(pc.field("similarity") >= 0).sort_by([("concept", "ascending"), ("similarity", "descending")])
    if not len(table):
        raise ElipError("No caption names any of the concepts. Add synonyms, try --plurals, or use another pool.")
    # An image counts once for a concept, by its best caption.
    pairs = table["concept"].to_numpy() * len(table) + number_values(table["image"])[0]
    table = table.take(np.sort(np.unique(pairs, return_index=True)[1]))
    table = table.filter(places_in_runs(table["concept"].to_numpy()) < options.per_concept)
    kept = np.bincount(table["concept"].to_numpy(), minlength=len(concepts))
    counts = zip(concepts, found.concept_counts.tolist(), kept.tolist(), strict=True)
    return Subset(table, [KeptConcept(name=concept.name, matches=total, kept=n) for concept, total, n in counts])


def _similarities(
    concepts: Sequence[Concept], table: pa.Table, backbone: Backbone, prompts: Sequence[str]
) -> np.ndarray:
    """Each caption's mean cosine with its concept's synonyms, which is its product with their mean."""
    if not len(table):
        return np.empty(0, np.float32)
    matched, concept_of_row = np.unique(table["concept"].to_numpy(), return_inverse=True)
    names = [concepts[number].synonyms for number in matched]
    embedded = embed_names(backbone, [name for own in names for name in own], prompts)
    centres = torch.stack([own.mean(0) for own in embedded.split(list(map(len, names)))])
    similarities = []
    for rows in in_batches(np.arange(len(table)), CAPTIONS_EMBEDDED_TOGETHER):
        distinct = table["caption"].take(rows).combine_chunks().dictionary_encode()
        texts = embed_texts(backbone, distinct.dictionary.to_pylist())[distinct.indices.to_numpy().astype(np.int64)]
        similarities.append((texts * centres[concept_of_row[rows]]).sum(1).numpy())
    return np.concatenate(similarities)


def pairs_of(collection: Collection, pool: np.ndarray) -> Iterator[pa.RecordBatch]:
    """The captions of the images marked in `pool`, with their images' numbers."""
    captions, images = collection.relevance.nonzero()
    for rows in in_batches(np.flatnonzero(pool[images]), CAPTIONS_PER_BATCH):
        yield pa.record_batch({"caption": collection.captions.take(captions[rows]), "image": images[rows]})


def prepare_balanced(
    sources: Source | Sequence[Source],
    out: str | os.PathLike[str],
    concepts: Concepts,
    balance: BalanceOptions | None = None,
    settings: PrepareSettings | None = None,
    options: SourceOptions | None = None,
    *,
    num_general: int = 0,
    exclude: Sequence[Source] = (),
    embeddings: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Manifest | UrlSubset | None:
    """`prepare` on the balanced subset and `num_general` other images, or for a pool of URLs, their table."""
    balance, settings, prompts = balance or BalanceOptions(), settings or PrepareSettings(), EncoderOptions().prompts
    if num_general < 0:
        raise ElipError(f"--num-general must be at least 0, not {num_general}.")

    def narrow(collection: Collection, pool: np.ndarray, backbone: Backbone) -> tuple[np.ndarray, list[KeptConcept]]:
        subset = choose_subset(listed, pairs_of(collection, pool), backbone, balance, prompts, settings.seed)
        kept = np.isin(np.arange(len(collection)), subset.table["image"].to_numpy())
        return kept | sample(pool & ~kept, num_general, settings.seed), subset.concepts

    with processes.joined(device) as (accelerator, own_device):
        listed = load_concepts(concepts, options)
        files = (row.image.file for row in read_rows(sources, ForCaptions.like(options)))
        if not is_url(next(filter(None, files), "")):
            request = Request(
                sources=sources, recipe=settings, options=options, exclude=exclude, embeddings=embeddings, narrow=narrow
            )
            return prepare_on(accelerator, own_device, request, Output(Path(out), ENTRIES, overwrite))
        if num_general or exclude or embeddings or (options and options.limit):
            raise ElipError(
                "--num-general, --exclude, --embeddings and --limit need images. Pass them once these are downloaded."
            )
        if not accelerator.is_main_process:
            return None
        output = Output(Path(out), (URL_TABLE, URL_RECORD), overwrite)
        return _write_urls(sources, output, listed, balance, settings, options, prompts, own_device)


def _write_urls(
    sources: Source | Sequence[Source],
    output: Output,
    concepts: list[Concept],
    balance: BalanceOptions,
    settings: PrepareSettings,
    options: SourceOptions | None,
    prompts: Sequence[str],
    device: torch.device,
) -> UrlSubset:
    with output.staged() as staging:
        backbone = load_backbone(settings.backbone, device, settings.precision)
        batches = (
            batch.filter(pc.match_substring(batch["image"], "://"))
            for batch in read_captions(sources, options, to_download=True)
        )
        table, kept = choose_subset(concepts, batches, backbone, balance, prompts, settings.seed)
        table = table.take(number_values(table["image"])[1])  # an image of two concepts is downloaded once
        names = pa.array([concept.name for concept in concepts]).take(table["concept"])
        columns = {"url": pc.utf8_trim_whitespace(table["image"]), "caption": table["caption"], "concept": names}
        pq.write_table(pa.table(columns | {"similarity": table["similarity"]}), staging / URL_TABLE)
        command = download_command(output.folder / URL_TABLE, Columns("url", ("caption",)))
        subset = UrlSubset(urls=len(table), concepts=kept, command=command)
        write_versioned(staging / URL_RECORD, subset)
    return subset
