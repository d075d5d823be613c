"""The commands that turn tables of URLs into shards with img2dataset, and then prepare those shards."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from xxhash import xxh32_hexdigest

from elip.data.collection import ROWS_PER_BATCH
from elip.data.options import ForUrlCopy, SourceOptions
from elip.data.parts import find_parts
from elip.data.prepared import write_batches
from elip.data.sources import Source
from elip.data.sources.cells import captions_in
from elip.data.sources.columns import (
    QUERY_GRADE_NAMES,
    Columns,
    UrlTableError,
    choose_download_directory,
    download_command,
    find_download_columns,
    plain,
)
from elip.data.sources.reader import read_source
from elip.data.sources.reading import Reading
from elip.storage.outputs import whole_file
from elip.text import printable

DELIMITERS = {".csv": ",", ".tsv": "\t"}
RESERVED_NAMES = (
    *("key", "caption", "url", "status", "error_message", "exif", "md5", "sha256", "sha512"),
    *("width", "height", "original_width", "original_height"),
)
"""The fields that img2dataset writes itself, and rejects in --save_additional_columns."""


def plan_download(sources: Source | Sequence[Source], options: SourceOptions, output_directory: Path) -> str | None:
    """Returns a message with an img2dataset command for each table of URLs, or None if there is no such table.

    A table that img2dataset cannot parse is copied to a Parquet file in `output_directory`.
    """
    commands, next_sources, grade_columns = [], [], set()
    for source, source_parts in groupby(find_parts(sources, options, Reading()), lambda part: part.source):
        parts = list(source_parts)
        errors = [_find_url_error(part.path, options) for part in parts]
        tables = {error.table: error.columns for error in errors if error}
        if not tables:
            next_sources.append(source)
            continue
        next_sources += [part.path for part, error in zip(parts, errors, strict=True) if not error]
        grade_columns |= {columns.grade for columns in tables.values()}
        readable = {table for table, columns in tables.items() if _is_readable_by_img2dataset(table, columns)}
        # img2dataset takes a directory of Parquet files as one list, but drops the splits in their names.
        is_one_list = len(set(tables.values())) == 1 and not any(part.split for part in parts)
        if is_one_list and len(readable) > 1 and readable == set(tables) == set(source.glob("*.parquet")):
            tables = {source.resolve(): next(iter(tables.values()))}
            readable = set(tables)
        for table, columns in tables.items():
            shard_directory = choose_download_directory(table)
            url_list = (table, columns) if table in readable else _write_copy(table, columns, options, output_directory)
            commands.append(download_command(*url_list, shard_directory))
            next_sources.append(shard_directory)
    if not commands:
        return None
    prepare_command = ["elip", "prepare", *next_sources, "--out", output_directory]
    prepare_command += _format_options(options, grade_columns)
    return "\n".join(
        [
            "The sources list their images by URL, and elip never downloads images. Download them:",
            *(f"  {command}" for command in commands),
            "Then prepare the shards, adding any options that do not describe the table, such as --backbone:",
            f"  {shlex.join(map(str, prepare_command))}",
        ]
    )


def _find_url_error(path: Path, options: SourceOptions) -> UrlTableError | None:
    """Reads `path` up to its first URL."""
    try:
        for _ in read_source(path, options, Reading()):
            pass
    except UrlTableError as error:
        return error
    return None


def _format_options(options: SourceOptions, grade_columns: set[str | None]) -> list[str]:
    """Returns the options that the shards need in order to be read as the tables would have been."""
    grade_column = options.grade_column
    if len(grade_columns) == 1 and plain(detected := next(iter(grade_columns)) or "") in QUERY_GRADE_NAMES:
        grade_column = detected
    arguments = []
    chosen = {"split": options.split_column, "item": options.item_column, "grade": grade_column}
    for role, name in chosen.items():
        if name is not None:
            arguments += [f"--{role}-column", _rename_reserved(name)]
    if options.min_grade is not None:
        arguments += ["--min-grade", str(options.min_grade)]
    if options.templates:
        arguments += ["--templates", *options.templates]
    return arguments


def _rename_reserved(name: str) -> str:
    return f"{name}_column" if plain(name) in map(plain, RESERVED_NAMES) else name


def _is_readable_by_img2dataset(table: Path, columns: Columns) -> bool:
    """Parses `table` as img2dataset does: with PyArrow's defaults, in the format that its suffix names."""
    caption_column, additional_columns = find_download_columns(columns)
    if any(_rename_reserved(name) != name for name in additional_columns):
        return False
    try:
        if table.suffix == ".parquet":
            return _has_serializable_columns(pq.read_schema(table), columns)
        if (reader := _open_text_table(table)) is None:
            return False
        with reader:
            # It renames these two columns, which fails if the table has another column with the new name.
            new_names = {columns.image: "url", caption_column: "caption"}
            names = [new_names.get(name, name) for name in reader.schema.names]
            if len(set(names)) < len(names) or not _has_serializable_columns(reader.schema, columns):
                return False
            # In a TSV without quoting, a caption that starts with a quote mark would consume the following rows.
            texts = (batch[name] for batch in reader for name in (columns.image, *columns.captions))
            return not any(pc.any(pc.match_substring(text, "\n")).as_py() for text in texts)
    except pa.ArrowException, UnicodeError:
        return False


def _open_text_table(table: Path) -> pa.RecordBatchReader | None:
    if table.suffix in DELIMITERS:
        return pyarrow.csv.open_csv(table, parse_options=pyarrow.csv.ParseOptions(delimiter=DELIMITERS[table.suffix]))
    return pyarrow.json.open_json(table) if table.suffix == ".jsonl" else None


def _has_serializable_columns(schema: pa.Schema, columns: Columns) -> bool:
    """img2dataset writes the cells as JSON, which has no bytes or decimals, and drops the names of numbered classes."""
    if not set(columns.names) <= set(schema.names):
        return False
    for name in columns.names:
        data_type = schema.field(name).type
        is_text = data_type in (pa.string(), pa.large_string())
        is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type)
        if not (is_text or (is_number and name in (columns.item, columns.grade))):
            return False
    return True


def _write_copy(table: Path, columns: Columns, options: SourceOptions, output_directory: Path) -> tuple[Path, Columns]:
    """Writes the used columns of `table` as strings. Returns the path and the columns of the copy."""
    copied_columns = columns._replace(
        split=columns.split and _rename_reserved(columns.split),
        item=columns.item and _rename_reserved(columns.item),
        grade=columns.grade and _rename_reserved(columns.grade),
    )
    schema = pa.schema(dict.fromkeys(copied_columns.names, pa.string()))
    records = (dict(zip(copied_columns.names, cells, strict=True)) for cells in _read_cells(table, columns, options))
    # The name is hidden, so that the copy is skipped if `output_directory` lies inside a source.
    path = output_directory / f".urls-{xxh32_hexdigest(os.fsencode(table.resolve()))}.parquet"
    with whole_file(path) as unfinished:
        batches = (pa.RecordBatch.from_pylist(list(batch), schema) for batch in batched(records, ROWS_PER_BATCH))
        write_batches(unfinished, batches)
    return path, copied_columns


def _read_cells(table: Path, columns: Columns, options: SourceOptions) -> Iterator[list[str | None]]:
    """Yields the cells of `columns.names` for each row."""
    names, reading = columns.names, Reading()
    for row in read_source(table, ForUrlCopy.like(options), reading):
        reading.splits[row.split] += 1
        record = {**(row.metadata or {}), columns.image: row.image.file}
        for name in columns.captions:
            if isinstance(record.get(name), list | dict):
                record[name] = json.dumps(captions_in(record[name], row.origin))
        yield [None if record.get(name) is None else printable(str(record[name])) for name in names]
    reading.report([table])
