"""Frozen vision-language models, by name."""

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from elip.backbones.base import NO_TOKEN, SCORES_PER_BATCH, Backbone, BackboneSpec, Queries, first_stage_scores
from elip.backbones.identity import hash_tokenizer, hash_weights
from elip.backbones.images import ImageInput, Preprocessing
from elip.backbones.names import NAME_FORMS, is_open_clip_name, resolve_name, split_revision
from elip.backbones.snapshots import forget_snapshot, read_snapshot, snapshot_version, write_snapshot
from elip.backbones.tokenizer_checks import check_tokenizer
from elip.errors import ElipError, first_line
from elip.runtime.devices import describe_device, pick_device, pick_dtype
from elip.runtime.progress import status
from elip.storage.hub import cache_first, forget_download, offline_remedy, record_download, resolve_commit_hash
from elip.storage.paths import is_dir
lazy from elip.backbones import from_open_clip, from_transformers

__all__ = [
    "NO_TOKEN",
    "SCORES_PER_BATCH",
    "Backbone",
    "BackboneSpec",
    "ImageInput",
    "Preprocessing",
    "Queries",
    "check_same_backbone",
    "download_backbone",
    "first_stage_scores",
    "load_backbone",
    "load_with_library_model",
]

LIBRARY_VARIABLES = {"TOKENIZERS_PARALLELISM", "TORCHINDUCTOR_CACHE_DIR"}


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """When imported, the model libraries set variables and warning filters, and a new model draws random numbers."""
    variables, was_collecting = set(os.environ), gc.isenabled()
    gc.disable()  # it would spend a quarter of the time on searching the libraries' classes, again and again
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for name in LIBRARY_VARIABLES - variables:
            os.environ.pop(name, None)
        if was_collecting:
            gc.enable()


@_leaving_no_trace()
def load_with_library_model(name: str) -> tuple[Backbone, Any]:
    """The backbone in fp32 on the CPU, and the library's own model, which shares most of its weights."""
    return _load_from_library(resolve_name(name))[:2]


def _load_from_library(name: str, token: str | None = None) -> tuple[Backbone, Any, Any]:
    """Returns the backbone, and the library's model and tokenizer. `name` may end in `@REVISION`."""
    base_name, revision = split_revision(name)
    # Each library takes seconds to import, so only the one needed is.
    adapter = from_open_clip if is_open_clip_name(name) else from_transformers

    def load_and_validate() -> tuple[Backbone, Any, Any]:
        # The revision is resolved once, so that all files come from one commit.
        commit_hash = None if is_dir(name) else resolve_commit_hash(adapter.get_repo_id(base_name), revision, token)
        model, tokenizer, *other_parts = adapter.load_library_model(base_name, commit_hash, token)
        backbone = adapter.adapt(base_name, model, tokenizer, *other_parts).eval().requires_grad_(False)
        check_tokenizer(backbone, tokenizer)
        backbone.spec = replace(
            backbone.spec,
            weights=hash_weights(model),
            tokenizer=hash_tokenizer(tokenizer, backbone.tokenize),
            revision=commit_hash,
        )
        return backbone, model, tokenizer

    try:
        backbone, model, tokenizer = cache_first(name, load_and_validate)
    except ElipError:
        raise
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise ElipError(
            f"Cannot load the backbone '{name}': {first_line(error)}\nCheck the name. {NAME_FORMS}\n"
            f"{offline_remedy(name)}"
        ) from error
    if backbone.spec.revision:
        record_download(backbone.spec.pinned_name)
    return backbone, model, tokenizer


def _load_by_name(name: str, expected: BackboneSpec | None, token: str | None) -> Backbone:
    version = snapshot_version(name)
    snapshot = read_snapshot(name, version)
    if snapshot is not None and not (expected and expected.differences(snapshot.spec)):
        return snapshot
    backbone, _, tokenizer = _load_from_library(name, token)
    if snapshot is not None and snapshot.spec != backbone.spec:  # another program has downloaded newer weights
        forget_snapshot(name)
    write_snapshot(name, backbone, tokenizer, version)
    return backbone


def _load_stored_revision(expected: BackboneSpec, token: str | None) -> Backbone:
    """Loads `expected.revision`, or an identical backbone of another revision if that saves or replaces a download."""
    for name in (expected.pinned_name, expected.name):
        snapshot = read_snapshot(name, snapshot_version(name))
        if snapshot is not None and not expected.differences(snapshot.spec):
            return snapshot
    try:
        return _load_by_name(expected.pinned_name, expected, token)
    except ElipError:
        # The machine may be offline with another commit cached, or the repository's history may have been squashed.
        with suppress(ElipError):
            latest = _load_by_name(expected.name, expected, token)
            if not expected.differences(latest.spec):
                return latest
        raise


def load_backbone(
    name: str,
    device: str | torch.device | None = None,
    precision: str = "auto",
    expected: BackboneSpec | None = None,
    token: str | None = None,
) -> Backbone:
    """Loads a backbone from its snapshot in the cache, or else through its library.

    Args:
        name: One of the `NAME_FORMS`.
        expected: The spec that was stored with a model, an index or data. If `name` is its name, its hub revision is
            loaded. A snapshot that differs from it is not used.
        token: The hub access token for a private backbone.
    """
    name, device = resolve_name(name), pick_device(device)
    dtype = pick_dtype(precision, device)
    with _leaving_no_trace():
        if expected and expected.revision and expected.name == name:
            backbone = _load_stored_revision(expected, token)
        else:
            backbone = _load_by_name(name, expected, token)
    backbone.move(device, dtype)
    status.info(f"Running {name} on {describe_device(device, dtype)}.")
    return backbone


@_leaving_no_trace()
def download_backbone(name: str) -> None:
    """Downloads the revision in `name`, by default the latest, and writes its snapshot."""
    name = resolve_name(name)
    forget_download(name)
    version = snapshot_version(name)
    backbone, _, tokenizer = _load_from_library(name)
    forget_snapshot(name)
    write_snapshot(name, backbone, tokenizer, version)


def check_same_backbone(stored: BackboneSpec, loaded: BackboneSpec, owner: Path) -> None:
    for field in stored.differences(loaded):
        remedy = f"Use --backbone {stored.pinned_name}." if stored.revision else "Use the original backbone."
        raise ElipError(
            f"{owner} was made with another '{stored.name}' than '{loaded.pinned_name}' is here, as its {field} shows: "
            f"{getattr(stored, field)} then, and {getattr(loaded, field)} now. {remedy}"
        )
