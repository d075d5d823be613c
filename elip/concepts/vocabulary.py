"""Concepts, and the files that list them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, ValidationError

from elip.concepts.options import MatchOptions
from elip.concepts.words import words_of
from elip.data.options import SourceOptions
from elip.data.sources.rows import WORDNET_LINE
from elip.data.sources.structured import parse_json, whole_text
from elip.errors import ElipError
from elip.storage.outputs import describe_invalid, write_text
from elip.storage.paths import is_file
from elip.storage.written import VERSION_KEY
from elip.text import printable

FORMAT_VERSION = 1
TAIL_SHARE = 0.2
MAX_NAME_LENGTH = 300
LIST_MARK = re.compile(r"^\s*(?:\d+[.)]|[-*•])\s+")


@dataclass(frozen=True)
class Concept:
    name: str
    synonyms: tuple[str, ...] = ()
    """All its names. The concept's own is added, unless they were counted without it, as REAL does with `fly`."""
    definition: str = ""
    id: str = ""
    """Another name that its class folder may have, such as a WordNet id."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """Captions that hold each synonym. Empty until they are counted."""
    matches: int | None = None
    """The number of captions that hold any of its synonyms."""
    relevant_share: float | None = None
    """Of the matches that a language model judged, the share that do mean the concept."""
    prompt_name: str = ""
    """REAL-Prompt's name for it. Default: its own."""
    match_options: MatchOptions | None = None
    """The options with which it was counted, unless they were the defaults."""

    def __post_init__(self) -> None:
        own = () if self.counts or words_of(self.name) in map(words_of, self.synonyms) else (self.name,)
        object.__setattr__(self, "synonyms", tuple(dict.fromkeys((*own, *self.synonyms))))
        object.__setattr__(self, "prompt_name", self.prompt_name or self.name)

    @property
    def frequency(self) -> int:
        """The estimated number of captions that mean it."""
        return int((self.matches or 0) * (1 if self.relevant_share is None else self.relevant_share) + 1e-6)


Concepts = str | os.PathLike[str] | Sequence[Concept]


def is_counted(concepts: Sequence[Concept]) -> bool:
    return all(concept.matches is not None for concept in concepts)


def inherit_match_options[Options: MatchOptions](options: Options, concepts: Sequence[Concept]) -> Options:
    """Adds the options with which `concepts` were counted to `options`, so that the counted captions match again."""
    stored_options = {concept.match_options for concept in concepts if concept.match_options}
    if not stored_options:
        return options
    if len(stored_options) > 1:
        raise ElipError("The concepts were counted with different --plurals or --context. Count them again together.")
    (stored,) = stored_options
    context = stored.context if options.context is None else options.context
    return replace(options, plurals=options.plurals or stored.plurals, context=context)


def by_frequency(concepts: Sequence[Concept]) -> np.ndarray:
    """The concepts' numbers, most frequent first."""
    return np.argsort([-concept.frequency for concept in concepts], kind="stable")


def in_tail(concepts: Sequence[Concept]) -> np.ndarray:
    """Marks the rarest fifth."""
    return by_frequency(concepts).argsort() >= len(concepts) - max(1, int(TAIL_SHARE * len(concepts)))


def number_by_label(concepts: Sequence[Concept]) -> dict[tuple[str, ...], int]:
    """The concept that a label's words mean. An id comes first, then a name, then a synonym of one concept only."""
    owners: dict[tuple[str, ...], set[int]] = {}
    for number, concept in enumerate(concepts):
        for synonym in concept.synonyms:
            owners.setdefault(words_of(synonym), set()).add(number)
    numbers = {words: min(found) for words, found in owners.items() if len(found) == 1}
    numbers |= {words_of(concept.name): number for number, concept in reversed(list(enumerate(concepts)))}
    return numbers | {words_of(concept.id): number for number, concept in enumerate(concepts) if concept.id}


class _Entry(BaseModel, coerce_numbers_to_str=True):
    """A concept in JSON, under our field names or REAL's."""

    name: str = Field(validation_alias=AliasChoices("name", "concept", "class", "label"))
    synonyms: dict[str, NonNegativeInt] | list[str] | str | None = Field(
        None, validation_alias=AliasChoices("synonyms", "alternates", "aliases")
    )
    definition: str | None = Field(None, validation_alias=AliasChoices("definition", "description"))
    id: str | None = None
    most_common_name: str | None = None
    actual_freq: NonNegativeInt | None = None
    llama_relevance_ratio: float | None = Field(None, ge=0, le=1)
    match_options: MatchOptions | None = None
    format_version: int = FORMAT_VERSION


def load_concepts(concepts: Concepts, options: SourceOptions | None = None) -> list[Concept]:
    """From a text file with a name on each line, from JSON, or as they are."""
    if not isinstance(concepts, str | os.PathLike):
        if not concepts:
            raise ElipError("Give at least one concept.")
        return list(concepts)
    path = Path(concepts)
    if not is_file(path):
        raise ElipError(f"{path} is not a file. Give the concepts as text, with a name on each line, or as JSON.")
    text = whole_text(path, options or SourceOptions())
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
    entries = _json_entries(parse_json(text, str(path)), path) if is_json else _text_entries(text, path)
    if not (found := [_concept(entry, origin) for origin, entry in entries]):
        raise ElipError(f"{path} lists no concept. Write a name on each line.")
    return found


def _text_entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    lines = {f"{path}, line {number}": line for number, line in enumerate(text.splitlines(), 1)}
    if listed := {origin: match for origin, line in lines.items() if (match := WORDNET_LINE.fullmatch(line))}:
        for origin, match in listed.items():
            name, *others = match[2].replace("_", " ").split(",")
            yield origin, {"id": match[1], "name": name, "synonyms": others}
        return
    seen = set()
    for origin, line in lines.items():
        name = LIST_MARK.sub("", line).strip(' \t,;"')
        if "\t" in name:
            raise ElipError(f"{origin} has several columns. Keep one name on each line, or give synonyms as JSON.")
        if (words := words_of(name)) and words not in seen and not name.startswith(("#", "```")):
            seen.add(words)
            yield origin, {"name": name}


def _json_entries(content: Any, path: Path) -> Iterator[tuple[str, Any]]:
    content = content.get("concepts", content) if isinstance(content, dict) else content
    if isinstance(content, list):
        for number, entry in enumerate(content, 1):
            yield f"{path}, concept {number}", entry if isinstance(entry, dict) else {"name": entry}
    elif not isinstance(content, dict):
        raise ElipError(f'{path} must hold concepts, such as {{"tiger": ["panthera tigris"]}}.')
    elif all(key.isdecimal() and isinstance(entry, dict | str) for key, entry in content.items()):
        for key in sorted(content, key=int):  # REAL's files are keyed by class index, out of order
            yield f"{path}, concept {key}", content[key] if isinstance(content[key], dict) else {"name": content[key]}
    else:
        for key, entry in content.items():
            yield (
                f"{path}, concept '{key}'",
                {"name": key} | (entry if isinstance(entry, dict) else {"synonyms": entry}),
            )


def _concept(fields: dict[str, Any], origin: str) -> Concept:
    try:
        entry = _Entry.model_validate({key.strip().lower(): value for key, value in fields.items()})
    except ValidationError as error:
        raise ElipError(
            f'{origin}: {describe_invalid(error)}. A concept is {{"name": "...", "synonyms": ["..."]}}.'
        ) from error
    if entry.format_version != FORMAT_VERSION:
        raise ElipError(f"{origin} has format version {entry.format_version}. Upgrade elip.")
    name, synonyms = _tidy(entry.name), entry.synonyms or []
    names = [_tidy(synonym) for synonym in (re.split("[,;]", synonyms) if isinstance(synonyms, str) else synonyms)]
    if not words_of(name) or max(map(len, [name, *names])) > MAX_NAME_LENGTH:
        raise ElipError(f"{origin}: a name needs a letter or digit, and at most {MAX_NAME_LENGTH} characters.")
    return Concept(
        name,
        tuple(filter(words_of, names)),
        definition=_tidy(entry.definition or ""),
        id=entry.id or "",
        counts=dict(zip(names, synonyms.values(), strict=True)) if isinstance(synonyms, dict) else {},
        matches=entry.actual_freq,
        relevant_share=entry.llama_relevance_ratio,
        prompt_name=_tidy(entry.most_common_name or ""),
        match_options=entry.match_options,
    )


def _tidy(text: str) -> str:
    return printable(" ".join(text.split()))


def save_concepts(concepts: Sequence[Concept], path: str | os.PathLike[str]) -> None:
    """In REAL's layout, which has no place for a version but within each entry."""
    entries = {}
    for number, concept in enumerate(concepts):
        entry: dict[str, Any] = {"name": concept.name, "synonyms": concept.synonyms}
        if concept.matches is not None:
            entry = {"name": concept.name, "alternates": concept.counts, "most_common_name": concept.prompt_name}
            entry |= {"freq": sum(concept.counts.values()), "actual_freq": concept.matches}
            if concept.relevant_share is not None:
                entry |= {"llama_relevance_ratio": concept.relevant_share, "relevant_total": concept.frequency}
            if concept.match_options is not None:
                entry["match_options"] = asdict(concept.match_options)
        extras = {"definition": concept.definition, "id": concept.id, VERSION_KEY: FORMAT_VERSION}
        entries[str(number)] = entry | {key: value for key, value in extras.items() if value}
    write_text(Path(path), json.dumps(entries, indent=1, ensure_ascii=False) + "\n")
