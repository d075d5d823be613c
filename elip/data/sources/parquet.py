"""Parquet tables of paths or of image bytes, as Hugging Face, img2dataset and databases write them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from elip.data.options import SourceOptions
from elip.data.sources.columns import IMAGE_BYTES_NAMES, Columns, find_columns, no_columns, plain, rows_of_record
from elip.data.sources.parquet_files import PARQUET_BATCH, holds_bytes, image_bytes, open_parquet, parquet_errors
from elip.data.sources.reading import Reading
from elip.data.sources.rows import ImageRef, Row, check_class_names, is_image_name, is_url
from elip.errors import ElipError

DOWNLOAD_STATUS = "status"
"""img2dataset keeps a failed download as a row with a null image, and `failed_to_download` or the like here."""
MAX_PATH_BYTES = 4096


def read_parquet(path: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    with parquet_errors(path):
        file = open_parquet(path)
        schema = file.schema_arrow
        columns, classes = parquet_columns(file, path, options, reading)
        has_images = bool(columns.image) and _holds_images(file, columns.image)
        names = list(columns.names)
        if options.reads_metadata:
            names += [field.name for field in schema if not _is_binary(field.type) or _holds_text(file, field.name)]
        if has_images and DOWNLOAD_STATUS in schema.names:
            names.append(DOWNLOAD_STATUS)
        names = list(dict.fromkeys(names))
        text_names = {columns.image, *columns.captions}
        file_name, row_count = str(path), 0
        for batch in file.iter_batches(PARQUET_BATCH, columns=names):
            sizes = [None] * len(batch)
            if has_images:
                pixels = batch[columns.image]
                sizes = pc.binary_length(image_bytes(pixels)).to_pylist()
                has_path = pa.types.is_struct(pixels.type) and pixels.type.get_field_index("path") >= 0
                paths = pc.struct_field(pixels, "path") if has_path else pa.nulls(len(batch))
                batch = batch.drop_columns(columns.image).append_column(columns.image, paths)
            binary_names = [name for name in names if _is_binary(batch.schema.field(name).type)]
            for record, size in zip(batch.to_pylist(), sizes, strict=True):
                image = None if size is None else ImageRef(file_name, columns.image, row_count, size)
                row_count += 1
                origin = f"{file_name}, row {row_count}"
                for name in binary_names:
                    # An ID may be any bytes, such as a UUID. It only has to stay distinct.
                    errors = "strict" if name in text_names else "backslashreplace"
                    record[name] = _decode_cell(record[name], options.encoding, errors, origin)
                if has_images and not size and str(record.get(DOWNLOAD_STATUS)).startswith("failed"):
                    reading.skip("rows of failed downloads", origin)
                    continue
                for name, labels in classes.items():
                    record[name] = _class_name(record[name], labels, origin)
                yield from rows_of_record(record, columns, path, options, origin, image)


def parquet_columns(
    file: pq.ParquetFile, path: Path, options: SourceOptions, reading: Reading
) -> tuple[Columns, dict[str, list[str]]]:
    """The file's columns by role, and the class names of any column that Hugging Face stores as numbers."""
    schema = file.schema_arrow
    classes, columns = _class_labels(schema), find_columns(schema.names, options, str(path))
    if len(classes) == 1 and options.reads_text and not (options.caption_column or (columns and columns.captions)):
        columns = find_columns(schema.names, replace(options, caption_column=next(iter(classes))), str(path))
    if columns is None:
        raise no_columns(str(path), schema.names)
    if not options.image_column:
        # Image bytes take precedence over a path, which on the hub is usually only their original file name.
        candidates = (name for known in IMAGE_BYTES_NAMES for name in schema.names if plain(name) == known)
        columns = columns._replace(
            image=next((name for name in candidates if _holds_images(file, name)), columns.image)
        )
    for name in classes.keys() & columns.captions:
        check_class_names({str(number): label for number, label in enumerate(classes[name])}, path)
        columns = columns._replace(is_class=True)
    reading.layout("Parquet")
    columns.note(schema.names, reading)
    read = schema.names if options.reads_metadata else columns.names
    return columns, {name: classes[name] for name in read if name in classes and name != columns.grade}


def _is_binary(data_type: pa.DataType) -> bool:
    """Returns whether `data_type` is a binary type, or has one at any depth."""
    if pa.types.is_dictionary(data_type):
        return _is_binary(data_type.value_type)
    if data_type.num_fields:
        return any(_is_binary(data_type.field(index).type) for index in range(data_type.num_fields))
    return "binary" in str(data_type)


def _read_first_value(file: pq.ParquetFile, name: str) -> Any:
    """Returns the first value of the column `name` that is not null or empty, or None."""
    batches = file.iter_batches(1, columns=[name])
    return next(filter(None, (batch[0][0].as_py() for batch in batches)), None)


def _holds_images(file: pq.ParquetFile, name: str) -> bool:
    """Some writers store strings as `binary`, so the type alone does not distinguish image bytes from paths."""
    data_type = file.schema_arrow.field(name).type
    if not holds_bytes(data_type) or pa.types.is_struct(data_type):
        return holds_bytes(data_type)
    value = _read_first_value(file, name) or b""
    text = value.decode(errors="replace").strip() if len(value) <= MAX_PATH_BYTES else ""
    return not (is_image_name(text) or is_url(text))


def _holds_text(file: pq.ParquetFile, name: str) -> bool:
    """Returns whether a binary column holds strings, as opposed to masks, embeddings or other blobs."""
    value = _read_first_value(file, name)
    value = value[0] if isinstance(value, list) else value
    return isinstance(value, bytes) and "".join(value.decode(errors="surrogateescape").split()).isprintable()


def _decode_cell(value: Any, encoding: str, errors: str, origin: str) -> Any:
    if isinstance(value, list):
        return [_decode_cell(element, encoding, errors, origin) for element in value]
    if isinstance(value, dict):
        return {key: _decode_cell(element, encoding, errors, origin) for key, element in value.items()}
    try:
        return value.decode(encoding, errors) if isinstance(value, bytes) else value
    except UnicodeError as error:
        raise ElipError(
            f"{origin}: the path or caption {value[:40]!r} is not {encoding.removesuffix('-sig')} text. "
            "Pass its --encoding, or name another column with --image-column or --caption-column."
        ) from error


def _class_labels(schema: pa.Schema) -> dict[str, list[str]]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    found = {}
    for name, feature in described.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # a list of labels
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[name] = [str(label).replace("_", " ") for label in feature["names"]]
    return found


def _class_name(number: Any, names: list[str], origin: str) -> Any:
    """-1 is Hugging Face's mark for no label."""
    if isinstance(number, list):
        return [_class_name(each, names, origin) for each in number]
    if isinstance(number, int) and number >= len(names):
        raise ElipError(f"{origin} has the class {number}, and the file names only {len(names)}. Write it again.")
    return (names[number] if number >= 0 else None) if isinstance(number, int) else number
