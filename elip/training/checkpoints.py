"""A run's checkpoints: one file each, which any engine and any number of processes can continue from."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from elip.data.features import remove_features
from elip.errors import ElipError, first_few, first_line
from elip.runtime.progress import log
from elip.storage import migrations
from elip.storage.outputs import Output, to_plain, whole_file
from elip.storage.paths import is_file
from elip.storage.written import VERSION_KEY
from elip.training.cross_fitting import Fold
from elip.training.validation import Validation

FOLDER = "checkpoints"
FEATURES_PREFIX = "elip-features-"

Tensors = dict[str, Tensor]


@dataclass(kw_only=True)
class TrainerState:
    """All of a run's state but its tensors. The step is the cursor, since batches depend on nothing else."""

    identity: dict[str, Any]
    """What must stay the same for the run to continue."""
    curves: str
    """Its folder of TensorBoard events."""
    typed: list[str] = field(default_factory=list)
    """The settings that the command which began the run gave."""
    step: int = 0
    seconds: float = 0.0
    step_seconds: float = 0.0
    """The time spent in steps, without setting up, validating and writing checkpoints."""
    waiting_seconds: float = 0.0
    """The part of that time in which a process, on average, waited for data."""
    validations: list[Validation] = field(default_factory=list)
    saved: Validation | None = None
    folds: list[Fold] = field(default_factory=list)
    """For each fold of the validation queries, the best choice so far that was made without it."""
    cached: list[list[list[int]]] = field(default_factory=list)
    """For each process, the batches of images that filled its store."""


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}


class Checkpoints:
    """Only the first process writes, while it holds the output's lock."""

    def __init__(self, output: Output, keep: int) -> None:
        self.output = output
        self.folder = output.folder / FOLDER
        self.keep = keep

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob(f"step-{'[0-9]' * 9}.safetensors"), reverse=True)

    def resume(self, fresh: TrainerState, accelerator: Accelerator) -> tuple[TrainerState, Tensors]:
        """The newest whole checkpoint, or else `fresh` and no tensors. Every process calls this."""
        chosen = self._choose(fresh) if accelerator.is_main_process else None
        path, progress = broadcast_object_list([chosen])[0]
        if path is None:
            return progress, {}
        if not is_file(self.folder / path.name):
            raise ElipError(f"This node cannot see {path}. Put --out on a folder that all nodes share.")
        log.info(f"Continuing from step {progress.step:,}.")
        with safe_open(self.folder / path.name, "pt") as file:
            version = int(file.metadata()[VERSION_KEY])
        scores = progress.identity["scores"]
        return progress, migrations.checkpoint_tensors(load_file(self.folder / path.name), version, scores)

    def latest(self) -> TrainerState | None:
        """What the newest checkpoint says of its run. Its weights are not read."""
        for path in self._newest_first():
            with suppress(SafetensorError, ValueError, KeyError, TypeError):  # `resume` reports the damage
                return _read_progress(path, check_weights=False)
        return None

    def _choose(self, fresh: TrainerState) -> tuple[Path | None, TrainerState]:
        paths, refusal = self._newest_first(), None
        for number, path in enumerate(paths):
            try:
                progress = _read_progress(path)
            except ElipError:
                raise
            except (SafetensorError, ValueError, KeyError, TypeError) as error:
                log.warning(f"{path} is damaged ({first_line(error)}), and is passed over.")
                refusal = f"No checkpoint in {self.folder} is whole."
                continue
            if not (changes := identity_changes(progress.identity, fresh.identity)):
                for damaged in paths[:number]:
                    damaged.unlink()
                return path, progress
            listed = first_few(changes.values(), len(changes), 20)
            refusal = f"{self.output.folder} holds an unfinished run that differs:{listed}"
            break
        if refusal and not self.output.overwrite:
            raise ElipError(f"{refusal}\nRepeat its command, choose another --out, or pass --overwrite to discard it.")
        for path in paths:
            path.unlink()
        return None, fresh

    def save(self, progress: TrainerState, tensors: Tensors) -> None:
        path = self.folder / f"step-{progress.step:09d}.safetensors"
        metadata = {VERSION_KEY: str(migrations.CHECKPOINT.version), "progress": json.dumps(to_plain(progress))}
        metadata["checksum"] = _checksum(tensors)
        try:
            # What a kill leaves in the staging folder is cleared by the next start.
            with whole_file(path, scratch=self.output.staging) as unfinished:
                save_file(tensors, unfinished, metadata)
        except (OSError, SafetensorError) as error:
            size = sum(tensor.nbytes for tensor in tensors.values()) / 1e6
            raise ElipError(
                f"Cannot write the checkpoint {path} ({size:,.1f} MB): {first_line(error)}. "
                "Earlier ones are whole. Free some space, and run the same command to continue."
            ) from error
        for old in self._newest_first()[self.keep :]:
            old.unlink()

    def remove(self) -> None:
        """Files that elip did not write stay."""
        for path in self._newest_first():
            path.unlink()
        for features in self.folder.glob(f"{FEATURES_PREFIX}*"):
            remove_features(features)
        with suppress(OSError):
            self.folder.rmdir()


def _checksum(tensors: Tensors) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def identity_changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Each difference in words, by its name. What an earlier run did not record cannot differ."""
    return {name: f"{name}: was {was}, is {now[name]}" for name, was in before.items() if was != now.get(name, was)}


def _read_progress(path: Path, check_weights: bool = True) -> TrainerState:
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    if check_weights and "checksum" in metadata and metadata["checksum"] != _checksum(load_file(path)):
        raise ValueError("its weights are not those that were written")
    content, found = json.loads(metadata["progress"]), int(metadata[VERSION_KEY])
    return TypeAdapter(TrainerState).validate_python(migrations.CHECKPOINT.upgraded(content, found, path))
