"""COCO's annotation files: captions, and instances as class labels."""

from pathlib import Path
from typing import Any

from elip.data.options import SourceOptions
from elip.data.sources.rows import Row, check_class_names, class_rows, image_at
from elip.errors import ElipError
from elip.storage.paths import is_dir


def is_instances(content: Any) -> bool:
    annotations = content.get("annotations") if isinstance(content, dict) and "categories" in content else None
    return bool(annotations and "category_id" in annotations[0])


def _by_id(records: list[Any], name: str, kind: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for record in records:
        if (first := found.setdefault(str(record["id"]), record))[name] != record[name]:
            raise ElipError(
                f"{kind} {first[name]} and {record[name]} share the id {record['id']}, as when two exports are "
                "joined. Give each its own, or pass the exports as separate sources."
            )
    return found


def annotations_by_image(content: Any, path: Path, options: SourceOptions) -> list[tuple[str, Any, list[Any]]]:
    """Each image's path, its record and its annotations."""
    # As COCO ships, annotations/captions_val2017.json describes val2017/.
    kind, _, name = path.stem.partition("_")
    own = (options.images or path.parent.absolute().parent) / name
    folder = own.absolute() if kind in ("captions", "instances") and name and is_dir(own) else Path()
    by_id = _by_id(content["images"], "file_name", f"{path}: the images")
    images: dict[str, tuple[str, Any, list[Any]]] = {
        own_id: (str(folder / image["file_name"]), image, []) for own_id, image in by_id.items()
    }
    for number, annotation in enumerate(content["annotations"], 1):
        if (image := str(annotation["image_id"])) not in images:
            raise ElipError(
                f"{path}, annotation {number}: no image has the id {image}. Add it or remove the annotation."
            )
        images[image][2].append(annotation)
    return list(images.values())


def caption_records(content: Any, path: Path, options: SourceOptions) -> list[dict[str, Any]]:
    images = annotations_by_image(content, path, options)
    return [{"image": file, "caption": [each["caption"] for each in annotations]} for file, _, annotations in images]


def category_names(content: Any, path: Path) -> dict[str, str]:
    """The names of the categories that have an annotation."""
    used = {str(annotation["category_id"]) for annotation in content["annotations"]}
    categories = _by_id(content["categories"], "name", f"{path}: the categories")
    return {own_id: str(each["name"]).replace("_", " ") for own_id, each in categories.items() if own_id in used}


def instance_rows(content: Any, path: Path, options: SourceOptions) -> list[Row]:
    names, rows = category_names(content, path), []
    if options.reads_text:
        check_class_names(names, path)
    for number, (file, _, annotations) in enumerate(annotations_by_image(content, path, options), 1):
        origin = f"{path}, image {number}"
        categories = dict.fromkeys(str(annotation["category_id"]) for annotation in annotations)
        if unknown := categories.keys() - names.keys():
            raise ElipError(f"{origin}: no category has the id {min(unknown)}. Add it to `categories`.")
        rows += class_rows(image_at(file, path, options, origin), map(names.__getitem__, categories), origin, options)
    return rows
