"""Classes that a recipe names as `module:Class`."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path

from elip.errors import ElipError, first_line


def find_class(name: str, built_in: Mapping[str, type], role: str) -> type:
    if name in built_in:
        return built_in[name]
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise ElipError(f"Unknown {role} '{name}'. Use {', '.join(built_in)}, or your own as module:Class.")
    # A console script, unlike `python`, leaves the working folder off the path.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise ElipError(
            f"Cannot import the {role} '{name}': {first_line(error)}. "
            "Its module must be installed, or lie below the working folder."
        ) from error
