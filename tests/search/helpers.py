import csv
from pathlib import Path

from tests.helpers import picture


def write_images(directory, count, first_seed=0):
    """Returns the paths of distinct images, each named after its seed."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{seed}.png" for seed in range(first_seed, first_seed + count)]
    for path in paths:
        picture(int(path.stem), (16, 16)).save(path)
    return paths


def write_table(path, columns, rows):
    """Each row has an image's path, and then a value for each of `columns`."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["image", *columns], *rows])
    return path


def find_seeds(index, where=None):
    """Returns the seeds of all the images that pass the filter."""
    return {int(Path(str(hit["id"])).stem) for hit in index.search("red", 1000, where=where, rerank=False)}


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file())
