"""A model's folder: its files and its config, and finding it by a path or a hub id."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import huggingface_hub

from elip.backbones import BackboneSpec
from elip.errors import ElipError, first_line
from elip.model.fusion import Fusion
from elip.model.tuning import Tuned
from elip.recipes import ModelSettings, refuse_code
from elip.storage import migrations
from elip.storage.card import Training
from elip.storage.hub import offline_remedy
from elip.storage.outputs import read_versioned
from elip.storage.paths import exists, is_file

CONFIG = "config.json"
WEIGHTS = "mapper.safetensors"
MODEL_IN_RUN = "model"
DOMAIN = "training-domain"
"""The start of those weights' names. No score can be called that."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    backbone: BackboneSpec
    settings: ModelSettings
    fusion: Fusion
    tuned: Tuned = field(default_factory=Tuned)
    training: Training | None = None


def local_model(name: str | os.PathLike[str]) -> Path | None:
    return next((folder for folder in (Path(name), Path(name, MODEL_IN_RUN)) if is_file(folder / WEIGHTS)), None)


def find_model(name: str | os.PathLike[str], **hub: Any) -> Path:
    if folder := local_model(name):
        return folder
    path = Path(name)
    missing = f"'{name}' is not a finished run or a model folder: it has no {WEIGHTS}."
    # A mistyped `runs/flickr` must not turn into a download of a stranger's model.
    if exists(path) or len(path.parts) != 2 or exists(path.parent):
        raise ElipError(f"{missing} Check the path.")
    try:
        folder = local_model(
            huggingface_hub.snapshot_download(path.as_posix(), allow_patterns=[CONFIG, WEIGHTS], **hub)
        )
    except (OSError, ValueError) as error:
        raise ElipError(
            f"{missing} Nor can it be fetched from the hub: {first_line(error)}\n{offline_remedy(f'--model {name}')}"
        ) from error
    if folder is None:
        raise ElipError(missing)
    return folder


def read_config(folder: Path, trust_code: bool) -> ModelConfig:
    config = read_versioned(folder / CONFIG, ModelConfig, migrations.MODEL)
    if not trust_code:
        refuse_code(vars(config.settings), folder)
    return config
