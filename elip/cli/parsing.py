"""What the commands' arguments have in common."""

import argparse
import json
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import tyro

from elip.cli import COMMANDS
from elip.recipes import BUILT_IN, Precision, Recipe, load_recipe, read_score_settings, recipe_of_data
from elip.recipes.settings import ScoreSettings

RECIPES = f"{', '.join(BUILT_IN)}, or a YAML file. Default: fast, or in `train` the one that prepared the data."
_IN_YAML = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="YAML",
    instance_from_str=lambda words: read_score_settings(words[0]),
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda value: [json.dumps(value)],
)
Flat = tyro.conf.arg(name="")


@dataclass(kw_only=True)
class WithOutput:
    out: Path
    """The folder to write."""
    overwrite: bool = False
    """Replace a finished output, once the new one is complete."""


@dataclass(kw_only=True)
class WithOutputFile:
    out: Path
    """The file to write."""
    overwrite: bool = False
    """Replace --out if it exists."""


@dataclass(kw_only=True)
class WithDevice:
    device: str | None = None
    """cpu, cuda or cuda:N. Default: a GPU, or the CPU on a machine without one."""


@dataclass(kw_only=True)
class WithRecipe(WithDevice, WithOutput):
    config: Annotated[str | None, tyro.conf.arg(metavar="RECIPE", help=RECIPES)] = None


@dataclass(kw_only=True)
class WithLoading(WithDevice):
    backbone: str | None = None
    """Where the model's backbone is now, if its folder has moved."""
    precision: Precision = "auto"
    """The number format of the backbone. `auto` is the narrowest that the device multiplies in hardware."""
    trust_code: bool = False
    """Allow importing the module of a model that has its own mapper or score."""

    @property
    def loading(self) -> dict[str, Any]:
        """These options as keyword arguments for `Reranker.load`."""
        return {field.name: getattr(self, field.name) for field in fields(WithLoading)}


def parse[Arguments](command: str, kind: type[Arguments], arguments: list[str], /, **defaults: Any) -> Arguments:
    default = None
    if defaults:
        required = {field.name: tyro.MISSING_NONPROP for field in fields(kind) if field.default is MISSING}  # type: ignore[arg-type]
        default = kind(**required | defaults)
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: _IN_YAML if field.type == ScoreSettings else None)
    return tyro.cli(
        kind,
        prog=f"elip {command}",
        description=f"{COMMANDS[command].summary}.",
        args=arguments,
        registry=registry,
        default=default or tyro.MISSING_NONPROP,
    )


def parse_recipe(arguments: list[str]) -> Recipe:
    """Finds the recipe before the other options are parsed, because its values are their defaults."""
    parser = argparse.ArgumentParser(prog="elip", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--trust-code", "--trust_code", action="store_true")
    known = parser.parse_known_args(arguments)[0]
    if known.config is None and known.data:
        return recipe_of_data(known.data, known.trust_code)
    return load_recipe(known.config or "fast")


def typed_names(arguments: list[str], kind: type) -> frozenset[str]:
    """The fields of `kind` whose options were typed. A parsed value that equals the default does not show that."""
    options = {word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}
    return frozenset(field.name for field in fields(kind) if options & {field.name, f"no_{field.name}"})
