"""Parses backbone names: a local directory, or a hub name with an optional `@REVISION`."""

from pathlib import Path

from elip.errors import ElipError
from elip.storage.paths import exists, is_dir

NAME_FORMS = (
    "A name is ARCHITECTURE:TAG or hf-hub:ID for open_clip (ViT-B-32:openai), "
    "a transformers id (google/siglip2-base-patch16-224), or a directory that either library saved. "
    "All but a directory may end in @REVISION."
)


def resolve_name(name: str) -> str:
    """Makes a directory's path absolute, so that the stored name does not depend on the working directory."""
    return str(Path(name).resolve()) if is_dir(name) else name


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits `NAME@REVISION`. A hub id cannot contain "@", and a directory's name may."""
    base_name, separator, revision = name.partition("@")
    if not separator or is_dir(name):
        return name, None
    if is_dir(base_name):
        raise ElipError(f"Unknown backbone '{name}': {base_name} is a local directory, which has no revisions.")
    if not revision:
        raise ElipError(f"Unknown backbone '{name}': expected a branch, tag or commit hash after the @.")
    return base_name, revision


def is_open_clip_name(name: str) -> bool:
    """Returns False for a transformers model, and raises ElipError if `name` has none of the `NAME_FORMS`."""
    base_name, _ = split_revision(name)
    if is_dir(base_name):
        return exists(Path(base_name, "open_clip_config.json"))
    if ":" not in base_name and (base_name.count("/") != 1 or base_name.startswith((".", "/"))):
        raise ElipError(f"Unknown backbone '{name}'. {NAME_FORMS}")
    return ":" in base_name
