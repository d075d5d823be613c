"""Reading a named benchmark from the files as their publishers ship them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from elip.data.arrays import links
from elip.data.options import SourceOptions
from elip.data.sources import ImageRef, Row, read_rows
from elip.data.sources.listing import visible_files
from elip.data.sources.rows import WORDNET_LINE, is_image_name
from elip.data.sources.structured import load_json
from elip.errors import ElipError, first_few, first_line
from elip.evaluation.benchmarks import ELIP_FILES, Benchmark
from elip.evaluation.provenance import picture_id
from elip.evaluation.tasks import Task, task_of_rows
from elip.storage.paths import exists, is_dir, is_file


def is_partial(task: Task) -> bool:
    queries, images = task.benchmark.queries, task.benchmark.images
    if queries is None or images is None:
        return False
    return len(task.texts) not in queries or len(task.gallery) not in images or task.split not in ("test", "all")


def benchmark_folder(root: Path, benchmark: Benchmark) -> Path:
    """Its folder in a suite, or if there is none, the path that it should have."""
    return next(filter(exists, (root / folder for folder in benchmark.folders)), root / benchmark.name)


class ImageFinder:
    """Annotations name an image by its publisher's path, or another release's name. It is looked for below `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _by_id(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in filter(is_image_name, visible_files(self.root)):
            found.setdefault(picture_id(name) or Path(name).name, []).append(name)
        return found

    def __call__(self, image: ImageRef) -> ImageRef:
        # A publisher's path may lie in a folder that is closed to us here, which is no error.
        if not image.file or Path(image.file).exists():
            return image
        shared = picture_id(image.file)
        names = self._by_id.get(shared or PureWindowsPath(image.file).name, [])
        # ImageNet-R has the same file names in every class, so those are told apart by their folder.
        names = (
            names
            if shared or len(names) == 1
            else [n for n in names if Path(n).parts[-2:] == Path(image.file).parts[-2:]]
        )
        return ImageRef(str(self.root / names[0])) if names else image


def standard_task(benchmark: Benchmark, sources: list[Path], split: str | None, options: SourceOptions) -> Task:
    """`sources` is the benchmark's folder, or its annotation file with, if it lies elsewhere, its companion."""
    name = benchmark.name
    if missing := [path for path in sources if not exists(path)]:
        raise ElipError(f"{missing[0]} does not exist. {benchmark.expected_layout}")
    companions = [path for path in sources if path.stem.endswith(("txtid2imgid", "cat2name"))]
    if len(others := [path for path in sources if path not in companions]) != 1:
        raise ElipError(f"Give one folder or annotation file. {benchmark.expected_layout}")
    path = others[0]
    root = options.images or (path if is_dir(path) else path.parent)
    root = root.parent if root.name == "annotations" else root
    if is_dir(path):
        found = (
            file for pattern in benchmark.files for depth in ("", "*/") for file in sorted(path.glob(depth + pattern))
        )
        path = next(found, path)
    if is_dir(path) and benchmark.has_class_folders:
        return _class_folders(benchmark, path / name if is_dir(path / name) else path, split, options)
    if is_dir(path):
        raise ElipError(f"{path} holds no annotation file. {benchmark.expected_layout}")
    find = ImageFinder(root if options.images else _with_images(benchmark, root))
    if benchmark.kind == "captions":
        rows: Iterable[Row] = read_rows(path, replace(options, item_column=""))
        map_file = path.with_name(f"{path.stem.removesuffix('_new')}_txtid2imgid.json")
        if companions or exists(map_file) or path.match(f"{name}_test*.csv"):
            rows = _mapped(list(rows), _companion(companions, map_file), options)
        return task_of_rows((row._replace(image=find(row.image)) for row in rows), split, name, merge_captions=False)
    try:
        names = benchmark.class_names or load_json(
            _companion(companions, path.with_name(f"{name}-cat2name.json")), options
        )
        return _listed_classes(benchmark, load_json(path, options), names, path, find)
    except ElipError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"{type(error).__name__}: {first_line(error)}"
        remedy = "For a COCO instances file, use --benchmark occlusion"
        raise ElipError(
            f"{path} is not ELIP's annotation file ({problem}). {remedy}. {benchmark.expected_layout}"
        ) from error


def _with_images(benchmark: Benchmark, folder: Path) -> Path:
    beside = folder.absolute().parent / (benchmark.images_beside or "")
    if not (benchmark.images_beside and is_dir(beside)) or beside.samefile(folder):
        return folder
    return folder if any(map(is_image_name, visible_files(folder))) else beside


def _companion(given: list[Path], beside: Path) -> Path:
    if not given and not is_file(beside):
        raise ElipError(f"{beside} is missing. Download it from {ELIP_FILES}")
    return given[0] if given else beside


def _mapped(rows: list[Row], path: Path, options: SourceOptions) -> Iterator[Row]:
    """ELIP's tables list the gallery in their first rows, and the map gives each caption's image among them."""
    try:
        content = load_json(path, options)
        answers = np.array([int(content[str(number)]) for number in range(len(content))])
    except (KeyError, TypeError, ValueError) as error:
        raise ElipError(f"{path} must map each caption's number to its image's ({first_line(error)}).") from error
    gallery = [row.image for row in rows[: answers.max(initial=0) + 1]]
    if len(answers) != len(rows) or answers.min() < 0 or len(set(gallery)) != answers.max() + 1:
        raise ElipError(f"{path} does not belong to the table of {len(rows):,} rows. Download both from {ELIP_FILES}")
    yield from (row._replace(caption="") for row in rows[: len(gallery)])
    yield from (row._replace(image=gallery[answer]) for row, answer in zip(rows, answers.tolist(), strict=True))


def _class_folders(benchmark: Benchmark, folder: Path, split: str | None, options: SourceOptions) -> Task:
    if not any(is_dir(entry) for entry in folder.iterdir()):
        raise ElipError(f"{folder} holds no class folders. {benchmark.expected_layout}")
    task = task_of_rows(read_rows(folder, replace(options, class_folders=True)), split, benchmark.name)
    unnamed = [text for text in task.texts if WORDNET_LINE.fullmatch(f"{text} name")]
    if unnamed or not task.classes:
        listed = first_few(unnamed, len(unnamed))
        raise ElipError(
            f"The README.txt in {folder} must name every class folder.{listed}\n{benchmark.expected_layout}"
        )
    return task


def _listed_classes(
    benchmark: Benchmark, content: Any, names: Mapping[str, str], path: Path, find: ImageFinder
) -> Task:
    """ELIP's layout: each class is ranked over its own positives and negatives."""
    positives, negatives = content["cat_id_2_occ_img"], content["cat_id_2_negative_img"]
    classes = [key for key, images in positives.items() if images and key not in benchmark.skipped_classes]
    pattern = benchmark.numbered_images
    numbers: dict[str, int] = {}

    def marked(lists: dict[str, list[Any]]) -> Any:
        images = [
            numbers.setdefault(pattern.format(int(image)) if pattern else image, len(numbers))
            for key in classes
            for image in lists[key]
        ]
        return np.arange(len(classes)).repeat([len(lists[key]) for key in classes]), np.array(images, np.int64)

    pairs = marked(positives), marked(negatives)
    grades, others = (links(rows, images, (len(classes), len(numbers))) for rows, images in pairs)
    task = task_of_rows(
        (Row(find(ImageRef(str(find.root / file))), "", str(path)) for file in numbers), "all", benchmark.name
    )
    if len(task.gallery) != len(numbers):
        raise ValueError("two ids name one image")
    texts = [names[key].replace("_", " ") for key in classes]
    return replace(task, query_ids=classes, texts=texts, classes=texts, grades=grades, pool=grades + others)
