"""Synthetic scenes that turn on what CLIP is weak at: which colour goes with which shape, counts, and position."""

import csv
import itertools
import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

SIDE = 224
SUPERSAMPLING = 2
COLOURS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (240, 200, 30)}
CORNERS = {"circle": 48, "square": 4, "triangle": 3}
COUNTS = {1: "one", 2: "two", 3: "three"}


class Row(NamedTuple):
    number: int
    colour: str
    shape: str

    def __str__(self) -> str:
        return f"{COUNTS[self.number]} {self.colour} {self.shape}{'s' * (self.number > 1)}"


Scene = tuple[Row, Row]
"""The upper row of shapes, and the lower."""


def all_scenes() -> list[Scene]:
    rows = itertools.starmap(Row, itertools.product(COUNTS, COLOURS, CORNERS))
    return [(upper, lower) for upper, lower in itertools.permutations(rows, 2) if upper.colour != lower.colour]


def captions(scene: Scene) -> list[str]:
    upper, lower = scene
    return [f"{upper} above {lower}", f"{upper} at the top and {lower} at the bottom"]


def draw(scene: Scene, rng: random.Random) -> Image.Image:
    side = SIDE * SUPERSAMPLING
    image = Image.new("RGB", (side, side), (rng.randint(225, 255),) * 3)
    canvas = ImageDraw.Draw(image)
    for height, row in zip((0.27, 0.73), scene, strict=True):
        for place in rng.sample((0.18, 0.5, 0.82), row.number):
            x, y = place + rng.uniform(-0.03, 0.03), height + rng.uniform(-0.07, 0.07)
            canvas.regular_polygon(
                (x * side, y * side, rng.uniform(0.1, 0.135) * side), CORNERS[row.shape], fill=COLOURS[row.colour]
            )
    return image.reduce(SUPERSAMPLING)


def write_table(path: Path, scenes: list[Scene], rng: random.Random) -> None:
    """Draw the scenes into a folder beside `path`, and list them there with their captions."""
    (path.parent / path.stem).mkdir(parents=True)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["filepath", "title"])
        for number, scene in enumerate(scenes):
            name = f"{path.stem}/{number:05d}.png"
            draw(scene, rng).save(path.parent / name, compress_level=1)
            table.writerows([name, caption] for caption in captions(scene))


def write_splits(folder: Path, num_train: int, num_test: int) -> tuple[Path, Path]:
    """No test scene's combination of counts, colours and shapes occurs in training."""
    rng = random.Random(0)
    scenes = all_scenes()
    rng.shuffle(scenes)
    num_test = min(num_test, len(scenes) // 4)
    train, test = folder / "train.csv", folder / "test.csv"
    write_table(test, scenes[:num_test], rng)
    write_table(train, list(itertools.islice(itertools.cycle(scenes[num_test:]), num_train)), rng)
    return train, test
