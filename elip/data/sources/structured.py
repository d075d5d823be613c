"""JSON and JSON Lines, including the layouts of COCO, Karpathy and LAVIS."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elip.data.options import SourceOptions
from elip.data.sources.coco import caption_records, instance_rows, is_instances
from elip.data.sources.columns import rows_of_records
from elip.data.sources.naming import split_in_name
from elip.data.sources.reading import Reading
from elip.data.sources.rows import Row, is_image_name, open_text, text_lines
from elip.errors import ElipError, first_line

MAX_JSON_BYTES = 2e9
_TWO_LINES_OF_OBJECTS = re.compile(r"\s*\{[^\n]*\}\s*\n\s*\{")


def read_json_lines(path: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    reading.layout("JSON Lines")
    return rows_of_records(lambda: parse_json_lines(path, options), path, options, reading)


def parse_json_lines(path: Path, options: SourceOptions) -> Iterator[tuple[str, Any]]:
    """Yields the origin and the value of each line that is not blank."""
    prefix = f"{path}, line "
    for number, line in enumerate(text_lines(path, options), 1):
        if not line.isspace():
            origin = f"{prefix}{number}"
            yield origin, parse_json(line, origin)


def load_json(path: Path, options: SourceOptions) -> Any:
    return parse_json(whole_text(path, options), str(path))


def whole_text(path: Path, options: SourceOptions) -> str:
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise ElipError(
            f"{path} has {size / 1e9:.1f} GB, and a file that is loaded whole may have {MAX_JSON_BYTES / 1e9:g}. "
            "Split it, or save it as JSON Lines (.jsonl) or Parquet."
        )
    with open_text(path, options) as file:
        return file.read()


def parse_json(text: str | bytes, origin: str, **parsing: Any) -> Any:
    try:
        return json.loads(text, **parsing)
    except (ValueError, RecursionError) as error:
        raise ElipError(f"{origin} is not valid JSON: {first_line(error)}. Mend or remove it.") from error


def read_json(path: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    text = whole_text(path, options)
    if _TWO_LINES_OF_OBJECTS.match(text):
        return read_json_lines(path, options, reading)
    content = parse_json(text, str(path))
    try:
        if is_instances(content):
            reading.layout("COCO instances, whose categories are the classes")
            return iter(instance_rows(content, path, options))
        records = _records(content, text, path, options, reading)
    except (KeyError, TypeError, AttributeError) as error:
        raise ElipError(
            f"{path} is not a list of records, COCO annotations or a Karpathy split ({type(error).__name__}: {error}). "
            "For COCO, use a captions_*.json or instances_*.json file."
        ) from error

    def iterate_records() -> Iterator[tuple[str, Any]]:
        prefix = f"{path}, record "
        return ((f"{prefix}{number}", record) for number, record in enumerate(records, 1))

    return rows_of_records(iterate_records, path, options, reading)


def _records(content: Any, text: str, path: Path, options: SourceOptions, reading: Reading) -> list[Any]:
    if isinstance(content, list):  # LAVIS, or any plain list
        reading.layout("a JSON list")
        return content
    if "annotations" in content and "images" in content:
        reading.layout("COCO captions")
        return caption_records(content, path, options)
    if content and all(map(is_image_name, content)):
        reading.layout("a JSON object from images to their captions")
        # Parsed again, since a dict keeps only the last of the entries that name one image.
        pairs = parse_json(text, str(path), object_pairs_hook=tuple)
        fields = (content[name] if isinstance(value, tuple) else {"caption": value} for name, value in pairs)
        return [own | {"filepath": name} for own, (name, _) in zip(fields, pairs, strict=True)]
    # Karpathy's `images`, another single list beside some metadata, or a list for each split.
    lists = {name: value for name, value in content.items() if isinstance(value, list)}
    names = [name for name in lists if split_in_name(name)] if len(lists) > 1 else list(lists)
    if len(names) > 1:
        reading.layout("a JSON list for each split")
        records = [{"split": name} | record for name in names for record in lists[name]]
    else:
        names = names if len(lists) == 1 else ["images"]
        reading.layout(f"the JSON list '{names[0]}'")
        records = content[names[0]]
    for name in content.keys() - names:
        reading.skip("other JSON fields", name)
    for record in records:
        if "filepath" in record and "filename" in record and "sentences" in record:  # its filepath is a folder
            record["filepath"] += f"/{record.pop('filename')}"
    return records
