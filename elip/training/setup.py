"""What a run starts from: its model, its features, and the identity that a resumed run must share."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from elip.backbones import Backbone, BackboneSpec, check_same_backbone, load_backbone
from elip.data.features import Features, embed
from elip.data.prepared import PreparedData
from elip.data.shards import file_digest
from elip.errors import ElipError
from elip.model.folders import WEIGHTS, read_config
from elip.model.fusion import fixed_fusion
from elip.model.scores import needs_kv_cache, with_defaults_written_out
from elip.recipes import (
    OPERATIONAL,
    ModelSettings,
    PrepareSettings,
    Recipe,
    TrainSettings,
    departures,
    guessed_values,
    load_recipe,
    recipe_of_data,
    with_changes,
)
from elip.reranker import Reranker
from elip.runtime.progress import log, status
from elip.storage.card import Training
from elip.storage.outputs import to_plain
from elip.training.checkpoints import FEATURES_PREFIX
from elip.training.sampler import BatchSampler, sized_to

FREE_AFTER_INIT = {"mapper_init", "match_score", "top_k", "score_settings"}
"""These may differ from the starting model's."""
ENCODER_SETTINGS = {"attention", "prompt_entry", "prompt_layer", "prompt_scale", "num_prompts"}
"""These may differ too, if no score of the starting model reads the prompted encoder's KV cache."""
SOURCES_NAMED = 10


def note_departures(recipe: Recipe, data: PreparedData, backbone: Backbone) -> dict[str, dict[str, Any]]:
    """Where the run differs from its built-in recipe. For a paper's recipe it warns, as for settings with no effect."""
    of_data = replace(data.manifest.settings, backbone=backbone.spec.name)
    changed = departures(recipe.base, of_data, recipe.only(TrainSettings))
    if guessed_values(recipe.base):
        for name, values in changed.items():
            log.warning(f"Departs from {recipe.base}: {name} is {values['used']}, not {values['recipe']}.")
    stated = recipe.stated & asdict(of_data).keys() | departures(recipe.base, recipe.only(PrepareSettings)).keys()
    for name in sorted(stated - {"backbone", "precision", "seed"}):
        if (wanted := getattr(recipe, name)) != (used := getattr(of_data, name)):
            log.warning(f"The recipe's {name} of {wanted} has no effect: the data was prepared with {used}.")
    return changed


@dataclass(frozen=True)
class Setup:
    """Everything that a run starts from."""

    data: PreparedData
    recipe: Recipe
    settings: TrainSettings
    """The recipe's, with the values that follow from the size of the data."""
    model: Reranker
    identity: dict[str, Any]
    """What must be the same for one run to continue another."""
    is_fine_tuning: bool

    def sampler(self, features: Features) -> BatchSampler:
        objectives = self.model.scores.objectives(self.settings)
        return BatchSampler(self.data, features, self.model.backbone.logit_scale, objectives, self.settings)


def choose_recipe(given: Recipe | None, changes: dict[str, Any], data: PreparedData, trust_code: bool) -> Recipe:
    """By default the one that prepared the data. It says which."""
    recipe, of_data = given or recipe_of_data(data.folder, trust_code), (data.manifest.recipe or {}).get("base")
    difference = "" if of_data in (None, recipe.base) else f", though the data was prepared with {of_data}"
    status.info(f"Training with the recipe {recipe.base}{difference}.")
    return with_changes(recipe, changes)


def set_up(
    data: PreparedData, recipe: Recipe, backbone: str | None, init: Path | None, trust_code: bool, device: torch.device
) -> Setup:
    """`init` holds the model to start from, if any."""
    start = None if init is None else read_config(init, trust_code)
    if recipe.scores is None and recipe.fusion != "tuned":  # the paper's rules are for the paper's two scores
        recipe = replace(recipe, scores=load_recipe("elip_c").scores)
    if start and recipe.base == "fast":
        # What the user did not choose follows the starting model, which other defaults may have made.
        theirs = _get_binding_settings(start.settings)
        # These settings decide where the prompts enter, and `_start_from` names any mismatch.
        if recipe.chosen & {"attention", "prompt_layer", "num_prompts"}:
            theirs = theirs | {"prompt_entry": recipe.prompt_entry}
        recipe = replace(recipe, **{name: theirs[name] for name in theirs.keys() - recipe.chosen})
    if "backbone" in recipe.stated or recipe.backbone != load_recipe(recipe.base).backbone:
        backbone = backbone or recipe.backbone
    stored_spec = (start or data.manifest).backbone
    backbone = backbone or stored_spec.name
    frozen = load_backbone(backbone, device, recipe.precision, stored_spec if backbone == stored_spec.name else None)
    if start and init:
        check_same_backbone(start.backbone, frozen.spec, init)
        scores = with_defaults_written_out(replace(recipe, score_settings={}), frozen).score_settings
        inherited = {name: own for name, own in start.settings.score_settings.items() if name in scores}
        recipe = replace(recipe, score_settings=inherited | recipe.score_settings)
    torch.manual_seed(recipe.seed)
    model = Reranker(frozen, recipe)
    if recipe.fusion != "tuned" and not (fusion := fixed_fusion(recipe.fusion, model.scores)):
        raise ElipError("--fusion replace leaves out the first stage, so --scores must name another score.")
    model.fusion = model.fusion if recipe.fusion == "tuned" else fusion
    if start and init:
        _start_from(init, start.settings, model)
    settings = sized_to(recipe.only(TrainSettings), sum(map(len, data.passes[0])), data.manifest.settings.group_size)
    return Setup(
        data=data,
        recipe=recipe,
        settings=settings,
        model=model,
        identity={"base": recipe.base} | identity_of(data, model, settings, init),
        is_fine_tuning=init is not None,
    )


def _get_binding_settings(settings: ModelSettings) -> dict[str, Any]:
    """Returns the settings of a starting model that give its weights their meaning."""
    free = FREE_AFTER_INIT if needs_kv_cache(settings.scores or ()) else FREE_AFTER_INIT | ENCODER_SETTINGS
    return {name: value for name, value in vars(settings).items() if name not in free}


def _start_from(folder: Path, theirs: ModelSettings, model: Reranker) -> None:
    """Loads the scores that both models have. Any others start untrained."""
    ours = model.settings
    shared = [name for name in model.scores if name in theirs.score_settings]
    compared = {name: (value, getattr(ours, name)) for name, value in _get_binding_settings(theirs).items()}
    compared |= {f"{name} settings": (theirs.score_settings[name], ours.score_settings[name]) for name in shared}
    for name, (before, now) in compared.items():
        if name != "scores" and before != now:
            raise ElipError(
                f"{folder} has {name} {before}, and this run has {now}. Use the recipe and the options that trained it."
            )
    model.load_weights(folder, shared)


def features_for(data: PreparedData, backbone: Backbone, checkpoints: Path, accelerator: Accelerator) -> Features:
    """The data's own features, or another backbone's for the length of the run."""
    if not data.manifest.backbone.differences(backbone.spec):
        return data.features
    log.info(f"The data was prepared with {data.manifest.backbone.name}, so it is embedded again; its groups are kept.")
    folder = checkpoints / f"{FEATURES_PREFIX}{data.digest}-{backbone.spec.weights}-{backbone.dtype_name}"
    features = embed(data.as_collection(), data.images.places[:, 0] >= 0, backbone, folder, accelerator)
    if features.problems:
        raise ElipError(
            f"{data.folder} is damaged. Prepare it again:{data.as_collection().describe(features.problems)}"
        )
    return features


def describe_training(setup: Setup, step_count: int) -> Training:
    counts = setup.data.manifest.counts
    source_names = dict.fromkeys(Path(source).name or "a folder" for source in setup.data.manifest.sources)
    return Training(
        recipe=setup.recipe.base,
        sources=list(source_names)[:SOURCES_NAMED],
        images=counts["train_images"],
        captions=counts["train_captions"],
        validation_images=counts["validation_images"],
        steps=step_count,
        fine_tuned=setup.is_fine_tuning,
    )


def identity_of(data: PreparedData, model: Reranker, training: TrainSettings, init: Path | None) -> dict[str, Any]:
    """The data, the backbone and the starting model are known by their content, so that they may move."""
    settings = to_plain(training) | to_plain(model.settings)
    counts, prepared_with = data.manifest.counts, to_plain(data.manifest.settings)
    return {
        **{name: value for name, value in settings.items() if name not in OPERATIONAL},
        **{f"the data's {name}": counts[name] for name in ("train_images", "train_captions", "validation_images")},
        **{f"the data's {name}": prepared_with[name] for name in ("grouping", "group_size", "num_passes", "seed")},
        "the data's hash": data.digest,
        "the backbone's hash": _short_hash(_unnamed(model.backbone)),
        "the backbone's weights": model.backbone.spec.weights,
        "the backbone's tokenizer": model.backbone.spec.tokenizer,
        "the hash of --init": None if init is None else file_digest(init / WEIGHTS)[:16],
    }


def _unnamed(backbone: Backbone) -> BackboneSpec:
    return replace(backbone.spec, name="")


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
