"""What `elip index` does before it encodes images: listing the sources, and creating the index with its settings."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from elip.data.arrays import sample
from elip.data.options import SourceOptions
from elip.data.sources import Source, as_list
from elip.reranker import Reranker
from elip.search.catalog import Catalog, Header, Id, Transaction
from elip.search.erasure import erase_removed
from elip.search.files import Listing, encode_absolute_path, list_images
from elip.search.models import (
    Model,
    ModelRecord,
    build_model_settings,
    load_model,
    load_stored_model,
    read_model_record,
)
from elip.search.options import DEFAULTS, IndexOptions


def list_sources(sources: Source | Sequence[Source], reading: SourceOptions | None) -> tuple[Listing, set[Id]]:
    """Returns the sources' images, and the ids that `--limit` leaves out, which are not gone from their sources."""
    listing = list_images(sources, reading) if as_list(sources) else Listing({}, {})
    is_chosen = sample(np.ones(len(listing.entries), dtype=bool), reading.limit if reading else None, seed=0)
    return listing, set(compress(listing.entries, ~is_chosen))


def read_options(view: Transaction) -> IndexOptions:
    options = IndexOptions(**json.loads(view.get("options") or "{}"))
    # Format version 1 stored no `bits` unless they were given, and chose 2 for large backbones. The layout tells.
    if options.bits is None and any(view.catalog.store.glob("states-*x2")):
        options = replace(options, bits=2)
    return options.over(DEFAULTS)


def build_settings(
    directory: Path, model: Reranker, options: IndexOptions, previous: ModelRecord | None, is_model_named: bool
) -> dict[str, object]:
    """Returns the settings that an update commits."""
    settings: dict[str, object] = {"options": json.dumps(asdict(options)), "home": encode_absolute_path(directory)}
    return settings | build_model_settings(model, previous, is_model_named)


def prepare_first_build(
    directory: Path, model: Model | None, options: IndexOptions | None, **loading: Any
) -> Model | None:
    """Creates the index, or adapts one whose first build failed to these arguments. Returns the model to open it with.

    The settings are stored before any image is encoded, so that a retry without arguments continues with them.
    """
    options = options or IndexOptions()
    if not Catalog.exists(directory):
        loaded = load_model(model, None, **loading)
        settings = build_settings(directory, loaded, options.over(DEFAULTS), None, is_model_named=True)
        Catalog.create(directory, _build_header(loaded), settings)
        return loaded

    catalog = Catalog(directory)
    with catalog.transaction() as view:
        if view.get("generation") is not None:
            return model
        record = read_model_record(view)
    if model is None and not loading.get("backbone"):
        loaded = load_stored_model(catalog, record, **loading)
    else:
        loaded = load_model(model, None, **loading)
    with catalog.writing():
        _restart_first_build(catalog, loaded, options)
    return loaded


def _build_header(model: Reranker) -> Header:
    backbone = model.backbone
    return Header(
        backbone=backbone.spec, vectors_per_image=backbone.vectors_per_image, embedding_size=backbone.embedding_size
    )


def _restart_first_build(catalog: Catalog, model: Reranker, options: IndexOptions) -> None:
    """Replaces the settings. The images that were encoded are kept, unless the backbone differs."""
    with catalog.transaction() as view:
        if view.get("generation") is not None:  # another process has completed the build
            return
        settings = build_settings(catalog.folder, model, options.over(read_options(view)), None, is_model_named=True)
    if any(catalog.header.backbone.differences(model.backbone.spec)):
        with catalog.write_transaction() as change:
            change.delete_unpublished()
        erase_removed(catalog, None)
        catalog.write_header(_build_header(model))
    with catalog.write_transaction() as change:
        change.unset("model")
        for name, value in settings.items():
            change.set(name, value)
