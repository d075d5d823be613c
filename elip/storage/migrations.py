"""All that elip knows of older formats: how each stored record and its weights reach the current version.

Models, run records and checkpoints are at version 4, and results at version 2. Indexes are migrated in
`elip.search.schema`. A list of upgrades starts from version 1, and each of its functions takes a record to the next
version.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from elip.errors import ElipError

type Record = dict[str, Any]


@dataclass(frozen=True)
class Format:
    upgrades: Sequence[Callable[[Record], Record]] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.upgrades)

    def upgraded(self, record: Record, found: int, path: Path) -> Record:
        if found not in range(1, self.version + 1):
            raise ElipError(
                f"{path} has format version {found}, and this elip reads up to {self.version}. Upgrade elip."
            )
        try:
            for upgrade in self.upgrades[int(found) - 1 :]:
                record = upgrade(record)
        except (KeyError, TypeError, AttributeError) as error:
            raise ElipError(f"{path} is damaged ({type(error).__name__}: {error}). Copy it again.") from error
        return record


_SCORE_NAMES = {"prompted": "prompts", "words": "late_interaction", "corrected": "adapter", "rarity": "hubness"}
_SWITCHES = ("match_words", "correct_text", "correct_images")
_WEIGHT_NAMES = {
    "mapper": "prompts.mapper",
    "match_head": "prompts.match_head",
    "words.parts": "late_interaction.to_parts",
    "words.mean_word": "late_interaction.mean_token",
    "words.centre": "late_interaction.mean_value",
    "words.spread": "late_interaction.value_spread",
    "correction": "adapter.for_texts",
    "image_correction": "adapter.for_images",
    "cluster_centres": "hubness.centres",
    "cluster_sizes": "hubness.sizes",
}
_CHECKPOINT_NAMES = {f"prompter.{old}": f"scores.{new}" for old, new in _WEIGHT_NAMES.items()}
_CHECKPOINT_NAMES |= _WEIGHT_NAMES | {"loss": "losses.prompts", "word_loss": "losses.late_interaction"}


def _changing(change: Callable[[Record], Record], *keys: str) -> Callable[[Record], Record]:
    return lambda record: record | {key: change(record[key]) for key in keys if record.get(key)}


def _settings_to_2(settings: Record) -> Record:
    return {"match_words": False, "correct_images": False, "max_prompted_captions": None} | settings


def _settings_to_3(settings: Record) -> Record:
    """Three switches became the list of scores, and the constants of those scores became their settings."""
    # With a fixed fusion, a run held the other scores but neither trained nor used them.
    words, texts, images = (settings[name] and settings.get("fusion", "tuned") == "tuned" for name in _SWITCHES)
    scores: Record = {"first_stage": {}, "prompts": {}}
    if words and settings["attention"] != "full":
        scores["late_interaction"] = {
            "logit_scale": 45.0,
            "importance_scale": 20.0,
            "dropout": 0.2,
            "num_negatives": 31,
        }
    if texts or images:
        scores["adapter"] = {"adapt_texts": texts, "adapt_images": images}
    if images:
        scores["hubness"] = {"max_clusters": 4096, "logit_scale": 70.0}
    kept = {name: value for name, value in settings.items() if name not in _SWITCHES}
    # Prompts were always tokens, and no model fell back to the first stage.
    kept |= {"prompt_entry": "tokens"} | ({"fallback": False} if settings.get("fusion") == "tuned" else {})
    return kept | {"scores": list(scores), "score_settings": scores}


def _fusion_by_score(fusion: Record) -> Record:
    return {_SCORE_NAMES.get(name, name): weight for name, weight in fusion.items() if weight}


def _fusion_of(scores: Sequence[str], record: Record) -> Record:
    """A score that the model lacked could have a weight. It was then zero, or for the adapter the first stage again."""
    fusion = _fusion_by_score(record["fusion"])
    if "adapter" in fusion and "adapter" not in scores:
        fusion["first_stage"] = fusion.get("first_stage", 0) + fusion["adapter"]
    return record | {"fusion": {name: weight for name, weight in fusion.items() if name in scores}}


def _model_to_3(config: Record) -> Record:
    settings = _settings_to_3(config["settings"])
    return _fusion_of(settings["scores"], config | {"settings": settings})


def _progress_to_3(record: Record) -> Record:
    """For a checkpoint, and for the same fields of a run record."""
    record = _changing(_settings_to_3, "settings", "identity")(record)
    validation = partial(_fusion_of, (record.get("identity") or record["settings"])["scores"])
    return _changing(validation, "saved")(record) | {"validations": list(map(validation, record["validations"]))}


def _run_to_2(run: Record) -> Record:
    return {"engine": "ddp"} | _changing(_settings_to_2, "settings", "identity")(run)


def _run_to_3(run: Record) -> Record:
    """Nothing says which settings were typed, so those that departed from the recipe count as typed."""
    run = _progress_to_3(run)
    # Only the identity knows what `auto` attention came to, and so whether late interaction was among the scores.
    scores = {name: (run.get("identity") or run["settings"])[name] for name in ("scores", "score_settings")}
    typed = [name for name in run["settings"] if name in run["departures"]] + ["seed"] * bool(run["settings"]["seed"])
    return run | {"settings": run["settings"] | scores, "typed": typed}


def _tuned_to_4(tuned: Record) -> Record:
    """`fades` became `gates`. They all started at the median distance, which is 1."""
    gates = {name: gate | {"onset": 1.0} for name, gate in tuned.get("fades", {}).items()}
    return {name: value for name, value in tuned.items() if name != "fades"} | {"gates": gates}


def _progress_to_4(record: Record) -> Record:
    upgrade_validation = _changing(_tuned_to_4, "tuned")
    validations = list(map(upgrade_validation, record["validations"]))
    return _changing(upgrade_validation, "saved")(record) | {"validations": validations}


FIRST_VERSION = Format()
"""Of everything that has never changed: prepared data, classifiers and the rest."""
MODEL = Format([_changing(_settings_to_2, "settings"), _model_to_3, _changing(_tuned_to_4, "tuned")])
RUN = Format([_run_to_2, _run_to_3, _progress_to_4])
CHECKPOINT = Format([_changing(_settings_to_2, "identity"), _progress_to_3, _progress_to_4])
RESULTS = Format([_changing(_fusion_by_score, "fusion")])


def model_weights[Tensor](tensors: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    return {_renamed(name, _WEIGHT_NAMES) if version < 3 else name: tensor for name, tensor in tensors.items()}


def checkpoint_tensors[Tensor](tensors: Mapping[str, Tensor], version: int, scores: Sequence[str]) -> dict[str, Tensor]:
    """`scores` are those of the upgraded run. The untrained weights of any others are left out."""
    if version >= 3:
        return dict(tensors)
    renamed = {}
    for name, tensor in tensors.items():
        kind, _, name = name.partition("/")
        name = _renamed(name, _CHECKPOINT_NAMES)
        if re.sub(r"^(scores|losses)\.", "", name).partition(".")[0] in scores:
            renamed[f"{kind}/{name}"] = tensor
    return renamed


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    old = next((prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")), "")
    return prefixes.get(old, "") + name.removeprefix(old)
