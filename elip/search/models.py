"""Which model an index uses: storing that choice, loading the model, and detecting that the choice has changed."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from elip.backbones import BackboneSpec
from elip.errors import ElipError
from elip.model.fusion import FIRST_STAGE
from elip.recipes.settings import DEFAULT_BACKBONE
from elip.reranker import Reranker
from elip.search.catalog import Catalog, Transaction
from elip.storage.paths import exists

Model = Reranker | str | os.PathLike[str]


class ModelRecord(NamedTuple):
    """What the latest `elip index` stored about its model."""

    path: str | None
    backbone: str | None
    is_backbone_alone: bool
    fingerprint: str | None
    commit_time: int | None
    """Changes whenever a model is named, even one with the same fingerprint as before."""


def read_model_record(view: Transaction) -> ModelRecord:
    path, backbone = (os.fsdecode(value) if value else None for value in (view.get("model"), view.get("backbone")))
    # An earlier release stored no settings for a first build that was killed early.
    is_backbone_alone = not path and bool(view.get("backbone alone") or view.get("generation") is None)
    return ModelRecord(path, backbone, is_backbone_alone, view.get("model fingerprint"), view.get("model commit time"))


def build_model_settings(model: Reranker, previous: ModelRecord | None, is_named: bool) -> dict[str, object]:
    """Returns the settings that make `model` the index's own. `is_named` is false if it is the stored choice."""
    fingerprint = compute_fingerprint(model)
    settings: dict[str, object] = {
        "backbone": os.fsencode(model.backbone.spec.name),
        "backbone alone": list(model.scores) == [FIRST_STAGE],
        "model fingerprint": fingerprint,
    }
    if model.origin:
        settings["model"] = os.fsencode(model.origin)
    if is_named or previous is None or previous.fingerprint != fingerprint:
        settings["model commit time"] = time.time_ns()
    return settings


def compute_fingerprint(model: Reranker) -> str:
    """Returns a hash that changes when the model is moved or retrained."""
    digest = xxhash.xxh3_64(ascii((model.origin, model.settings, model.fusion, model.tuned)).encode())
    for tensor in model.scores.state_dict().values():
        digest.update(tensor.cpu().float().numpy().tobytes())
    return digest.hexdigest()


def load_model(model: Model | None, spec: BackboneSpec | None, **loading: Any) -> Reranker:
    """For None, loads a backbone alone. `spec` is that of the index's backbone, if there is an index yet."""
    if model is None:
        loading.pop("trust_code", None)
        return Reranker.first_stage_only(loading.pop("backbone", None) or DEFAULT_BACKBONE, expected=spec, **loading)
    return model if isinstance(model, Reranker) else Reranker.load(model, **loading)


def load_stored_model(catalog: Catalog, record: ModelRecord, **loading: Any) -> Reranker:
    path = record.path
    if not record.is_backbone_alone and (not path or (Path(path).is_absolute() and not exists(path))):
        raise ElipError(f"The model of {catalog.folder} is not at {path or 'any known place'}. Name it with --model.")
    spec = catalog.header.backbone
    loading["backbone"] = loading.get("backbone") or record.backbone or (None if path else spec.name)
    return load_model(path, spec, **loading)
