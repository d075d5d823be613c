"""Recipes: the built-in YAML files in this folder, and users' own."""

import difflib
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

lazy import yaml
lazy from pydantic import TypeAdapter, ValidationError  # slow to import, and `elip --help` loads this module

from elip.errors import ElipError
from elip.recipes.settings import (
    ModelSettings,
    Precision,
    PrepareSettings,
    Recipe,
    Settings,
    TrainSettings,
)
from elip.storage.paths import is_file
lazy from elip.storage.outputs import describe_invalid

__all__ = [
    "BUILT_IN",
    "OPERATIONAL",
    "ModelSettings",
    "Precision",
    "PrepareSettings",
    "Recipe",
    "TrainSettings",
    "departures",
    "for_training",
    "guessed_values",
    "load_recipe",
    "read_score_settings",
    "recipe_of_data",
    "refuse_code",
    "with_changes",
]

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
GUESSED = "guessed"
"""A section of a paper's recipe: settings like any other, whose values the paper's sources do not give."""
OPERATIONAL = {"chunk_size", "cache_gb", "checkpoint_minutes", "keep_checkpoints", "trackers"}
"""These do not change what is learned, so a run may continue with others."""
NOT_PART_OF_THE_METHOD = OPERATIONAL | {"seed", "num_validations", "max_bad_share", "base"}


def load_recipe(name: str | os.PathLike[str]) -> Recipe:
    """A built-in recipe, or a YAML file that changes some fields of the built-in one that its `base` names."""
    path = BUILT_IN.get(os.fspath(name), Path(name))
    if not is_file(path):
        raise ElipError(f"Unknown recipe '{name}'. Use {', '.join(BUILT_IN)}, or the path of a YAML file.")
    return _on_its_base({"base": path.stem} if any(map(path.samefile, BUILT_IN.values())) else _read(path), path)


def _on_its_base(values: dict[str, Any], path: Path) -> Recipe:
    base = values["base"] = str(values.get("base", "fast")).lower()
    if base not in BUILT_IN:
        raise ElipError(f"{path}: base is '{base}'. Use one of {', '.join(BUILT_IN)}.")
    return with_changes(TypeAdapter(Recipe).validate_python(_read(BUILT_IN[base])), values, path)


def for_training(recipe: Recipe) -> dict[str, Any]:
    """What prepared data keeps of its recipe, for `train` to follow."""
    names = recipe.stated & {setting.name for setting in fields(TrainSettings)}
    return {"base": recipe.base} | {name: getattr(recipe, name) for name in sorted(names)}


def recipe_of_data(data: Path, trust_code: bool) -> Recipe:
    """`fast` for data that names none. Whether it is data at all is checked when it is opened."""
    path = data / "manifest.json"
    try:
        values = dict(json.loads(path.read_bytes())["recipe"])
    except OSError, ValueError, KeyError, TypeError:
        return load_recipe("fast")
    if not trust_code:
        refuse_code(values, path)
    return _on_its_base(values, path)


def refuse_code(settings: Mapping[str, Any], path: Path) -> None:
    """For settings that come from a stored file, which may be a stranger's."""
    for name in (settings.get("mapper"), settings.get("loss"), *(settings.get("scores") or ())):
        if ":" in str(name):
            raise ElipError(
                f"{path} names the class '{name}', and using it would run that module. "
                "If you trust it, pass --trust-code (in Python, trust_code=True)."
            )


def with_changes(start: Any, changes: Mapping[str, Any], owner: object = "Settings") -> Any:
    """Settings with checked changes. `start` is a dataclass or an instance of one, and an error names the `owner`."""
    kind: Any = start if isinstance(start, type) else type(start)
    values = {} if isinstance(start, type) else vars(start)
    known = [setting.name for setting in fields(kind) if setting.name != "stated"]
    for name in changes.keys() - known:
        close = difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean '{close[0]}'?" if close else f"The settings are: {', '.join(known) or 'none'}."
        raise ElipError(f"{owner}: unknown setting '{name}'. {remedy}")
    values = values | {name: os.fspath(new) if isinstance(new, os.PathLike) else new for name, new in changes.items()}
    if kind is Recipe:
        values["stated"] = {*values.get("stated", ()), *changes} - {"base"}
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise ElipError(f"{owner}: {describe_invalid(error)}") from error


def _sections(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ElipError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    guessed = content.pop(GUESSED, {}) if isinstance(content, dict) else None
    if not isinstance(guessed, dict):
        raise ElipError(f"{path} must hold lines such as `learning_rate: 0.001`.")
    return content, guessed


def _read(path: Path) -> dict[str, Any]:
    stated, guessed = _sections(path)
    values = {str(key).strip().lower().replace("-", "_"): value for key, value in (guessed | stated).items()}
    # The command line spells null as None, so people do here too.
    return {key: None if value == "None" else value for key, value in values.items()}


def read_score_settings(text: str) -> dict[str, dict[str, Any]]:
    try:
        return with_changes(ModelSettings, {"score_settings": yaml.safe_load(text)}).score_settings
    except (yaml.YAMLError, ElipError) as error:
        raise ElipError("Write the settings of each score under its name: '{hubness: {max_clusters: 1024}}'") from error


def guessed_values(base: str) -> dict[str, Any]:
    return _sections(BUILT_IN[base])[1]


def departures(base: str, *used: Settings) -> dict[str, dict[str, Any]]:
    """Where the settings `used` differ from the built-in recipe. A later one overrides an earlier."""
    recipe = load_recipe(base)
    values = {setting.name: getattr(part, setting.name) for part in used for setting in fields(part)}
    return {
        name: {"recipe": getattr(recipe, name), "used": value}
        for name, value in values.items()
        if name not in NOT_PART_OF_THE_METHOD and value != getattr(recipe, name)
    }
