"""Single files of open_clip. An ordinary import would first load the whole package, which takes seconds."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any


@cache
def open_clip_file(name: str) -> Any:
    """The module `open_clip.NAME`, which must import nothing else of that package."""
    package = importlib.util.find_spec("open_clip")
    assert package and package.origin
    spec = importlib.util.spec_from_file_location(f"open_clip_{name}", Path(package.origin).with_name(f"{name}.py"))
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
