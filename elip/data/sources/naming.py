"""What the name of a file, a folder or a cell says of a split."""

import re
from collections.abc import Iterable
from functools import lru_cache

SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
FILLERS = ("set", "split", "data", "images", "image", "imgs", "img", "photos", "files", "public", "private")
"""Words that add nothing to a split's name, as in `test_images`."""

type Folder = tuple[str, ...]


def split_words(name: str) -> list[str]:
    """Returns the lowercase words of a name in snake case, camel case or plain text."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@lru_cache(4096)
def _parse(name: str) -> tuple[str, tuple[str, ...]]:
    """The one split that `name` states, if any, and its other words."""
    bare = [re.sub(f"({'|'.join(FILLERS)})$", "", word) for word in split_words(name)]
    found = {SPLITS[word] for word in bare if word in SPLITS}
    return found.pop() if len(found) == 1 else "", tuple(word for word in bare if word and word not in SPLITS)


def split_in_name(name: str) -> str:
    """The split that a name such as `train-00000-of-00002` or `Flickr_8k.devImages` states, if it states one."""
    return _parse(name)[0]


def split_folders(folders: Iterable[Folder]) -> dict[Folder, str]:
    """Which of these folders, and of those above them, are splits. Its neighbours tell a split from a class.

    `test2017/` is a split anywhere, and `cars_test/` beside `cars_train/`. `train/` beside `bus/` is a vehicle, unless
    it has folders of its own. `test_tube/` is never a split.
    """
    children: dict[Folder, set[str]] = {}
    for folder in folders:
        for depth, name in enumerate(folder):
            children.setdefault(folder[:depth], set()).add(name)
    found = {}
    for parent, names in children.items():
        stated = {name: parsed for name in names if (parsed := _parse(name))[0]}
        for name, (split, rest) in stated.items():
            has_twin = any(other != split and their_rest == rest for other, their_rest in stated.values())
            is_vehicle = name.lower() == "train" and len(stated) < len(names) and (*parent, name) not in children
            if has_twin or not (rest or is_vehicle):
                found[*parent, name] = split
    return found


def split_of(folder: Folder, splits: dict[Folder, str]) -> str:
    """The split that the outermost split folder above a file names."""
    return next((splits[folder[:depth]] for depth in range(1, len(folder) + 1) if folder[:depth] in splits), "")
