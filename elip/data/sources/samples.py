"""An image with its sidecars: the members of a shard that share its key, or the files that share its name."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from elip.data.options import SourceOptions
from elip.data.sources.columns import Columns, find_columns, plain, rows_of_record
from elip.data.sources.reading import Reading
from elip.data.sources.rows import ImageRef, Row, is_image_name
from elip.errors import ElipError, first_line

MAX_SIDECAR_BYTES = 1 << 20
MAX_CACHED_RECORDS = 20_000
"""Records kept in memory between the two passes. A shard of the usual size is parsed only once."""
TEXT_SUFFIXES = ("txt", "text", "caption", "captions")


class Sidecar(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]


class _BadSidecarError(Exception):
    """It costs one image its captions, and does not stop the reading."""


def suffix_of(part: str) -> str:
    return part.rpartition(".")[2]


def is_sidecar(part: str) -> bool:
    return suffix_of(part) in (*TEXT_SUFFIXES, "json")


type Sample = tuple[ImageRef, Mapping[str, Sidecar]]
"""An image and its sidecars, named by what follows its key, in lower case: `txt`, `json`, `outputs.txt`."""


class SampleReader:
    """Reads the samples of one shard or directory as one table, whose columns are chosen once."""

    def __init__(self, source: Path, options: SourceOptions, reading: Reading) -> None:
        self.source, self.options, self.reading = source, options, reading
        self.chosen = (options.caption_column or "").lower().lstrip(".")
        self._chosen_parts: set[str] = set()
        """The sidecars that --caption-column names. If there are none, it names a JSON field."""
        self._caption_sources: dict[str, None] = {}
        """The sidecars and JSON fields that were read into the field `caption`."""

    def read(self, iterate_samples: Callable[[], Iterable[Sample]]) -> Iterator[Iterable[Row]]:
        """Yields the rows of each sample. `iterate_samples` is called once for each pass over the samples."""
        if self.chosen:
            parts = {part for _, sidecars in iterate_samples() for part in sidecars}
            self._chosen_parts = {part for part in parts if self.chosen in (part, part.rpartition(".")[0])}
        fields: dict[str, Any] = {}
        cached_records: list[tuple[ImageRef, dict[str, Any]]] = []
        for image, sidecars in iterate_samples():
            record = self._read_record(image, sidecars, self.reading)
            fields |= record
            if len(cached_records) < MAX_CACHED_RECORDS:
                cached_records.append((image, record))
        columns = self._find_columns(list(fields))
        # The first pass has already counted the unused and unreadable sidecars.
        discarded = Reading()
        is_cache_full = len(cached_records) == MAX_CACHED_RECORDS
        other_samples = islice(iterate_samples(), MAX_CACHED_RECORDS, None) if is_cache_full else ()
        other_records = ((image, self._read_record(image, sidecars, discarded)) for image, sidecars in other_samples)
        for image, record in chain(cached_records, other_records):
            if columns and record:
                yield rows_of_record(record, columns, self.source, self.options, str(image), image)
            else:
                yield [Row(image, "", str(image))]

    def _read_record(self, image: ImageRef, sidecars: Mapping[str, Sidecar], reading: Reading) -> dict[str, Any]:
        """Returns the fields of the JSON sidecar, with the lines of the text sidecar as `caption`."""
        text = self._find_text_part(sidecars, image) if self.options.reads_text else None
        json_parts = [part for part in sidecars if suffix_of(part) == "json"]
        metadata = next(filter(self._chosen_parts.__contains__, json_parts), None) or next(iter(json_parts), None)
        reading.skip_files((each.name for part, each in sidecars.items() if part not in (text, metadata)), "sidecars")
        try:
            record = self._fields(sidecars[metadata]) if metadata else {}
            if "captions" in record and not self.chosen and (text or "caption" not in record):
                # Only the metadata can list several captions as such. The text of a prepared shard repeats the first.
                record["caption"] = record.pop("captions")
                self._caption_sources["captions"] = None
            elif text:
                record["caption"] = self._captions(sidecars[text], record.get("caption"))
                self._caption_sources[f".{text}"] = None
            elif self._is_text_chosen:
                record.pop("caption", None)
        except _BadSidecarError as error:
            reading.skip("sidecars that cannot be read", error)
            return {}
        return record

    @property
    def _is_text_chosen(self) -> bool:
        return any(suffix_of(part) != "json" for part in self._chosen_parts)

    def _find_text_part(self, sidecars: Mapping[str, Sidecar], image: ImageRef) -> str | None:
        if self.chosen:
            return next((part for part in sidecars if part in self._chosen_parts and suffix_of(part) != "json"), None)
        texts = [part for part in sidecars if suffix_of(part) in TEXT_SUFFIXES]
        if len(texts) > 1 and not ("txt" in texts and all("." in part for part in texts if part != "txt")):
            raise ElipError(f"{image} has the texts {', '.join(texts)}. Name the captions' with --caption-column.")
        return "txt" if "txt" in texts else next(iter(texts), None)

    def _decoded[Content](self, sidecar: Sidecar, decode: Callable[[bytes], Content]) -> Content:
        if sidecar.size > MAX_SIDECAR_BYTES:
            raise ElipError(
                f"{sidecar.name} has {sidecar.size:,} bytes, and an image's captions or metadata may have "
                f"{MAX_SIDECAR_BYTES:,}. Shorten or remove it."
            )
        try:
            return decode(sidecar.read())
        except (OSError, ValueError, RecursionError) as error:
            remedy = "; see --encoding" if isinstance(error, UnicodeError) else ""
            raise _BadSidecarError(f"{sidecar.name} ({first_line(error)}{remedy})") from error

    def _fields(self, sidecar: Sidecar) -> dict[str, Any]:
        content = self._decoded(sidecar, json.loads)
        fields = content if isinstance(content, dict) else {"captions": content}
        # Photo services export the file's name as its title.
        return {name: value for name, value in fields.items() if not (name == "title" and is_image_name(str(value)))}

    def _captions(self, sidecar: Sidecar, in_metadata: object) -> list[str]:
        """A caption for each line, unless the metadata shows that the lines together are one caption."""
        text = self._decoded(sidecar, lambda content: content.decode(self.options.encoding))
        if text == in_metadata:
            return [text]
        if "\0" in text or (len(text.split()) > 4 and not any(map(str.isalpha, text))):
            raise _BadSidecarError(f"{sidecar.name} (it holds boxes or binary data, and no words)")
        return text.replace("\r", "\n").split("\n")

    def _find_columns(self, fields: list[str]) -> Columns | None:
        if not fields:
            return None
        has_text = bool(self._caption_sources)
        names = [name for name in fields if plain(name) != "filepath" and not (has_text and plain(name) == "caption")]
        caption_column = self.options.caption_column
        if self._is_text_chosen:
            caption_column = "caption"
        elif self._chosen_parts and plain(self.chosen) not in map(plain, names):
            caption_column = None  # It names the JSON sidecar, in which the caption is found by name.
        options = replace(self.options, image_column=None, caption_column=caption_column)
        columns = find_columns(["filepath", *names, *["caption"] * has_text], options, str(self.source))
        shown = (columns or Columns("", ()))._replace(image="")
        if has_text and shown.captions[:1] == ("caption",):
            shown = shown._replace(captions=(*self._caption_sources, *shown.captions[1:]))
        shown.note(names, self.reading)
        return columns
