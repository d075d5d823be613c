"""`elip concepts count`: how often captions name each concept."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from elip.concepts.language import ask
from elip.concepts.matching import scan
from elip.concepts.options import CountOptions, LanguageOptions, MatchOptions
from elip.concepts.prompts import choose_name
from elip.concepts.vocabulary import Concept, Concepts, by_frequency, in_tail, load_concepts, save_concepts
from elip.concepts.words import words_of
from elip.data.options import SourceOptions
from elip.data.sources import Source
from elip.data.sources.captions import read_captions
from elip.errors import ElipError
from elip.reports.pages import Axis, line_chart
from elip.runtime.progress import log
from elip.storage.outputs import check_new_files, save_csv, write_text

MAX_CAPTION_CHARACTERS = 600
VERDICT_TOKENS = 3
VERDICTS: dict[tuple[str, ...], float] = {("yes",): 1.0, ("no",): 0.0}
"""What a language model's answer counts as, by its first word."""


class Counts(NamedTuple):
    concepts: list[Concept]
    num_captions: int


def companions(out: Path) -> tuple[Path, Path]:
    """The table and the plot that go with the JSON file `out`."""
    stem = out.stem if out.suffix.lower() == ".json" else out.name
    return out.with_name(f"{stem}.table.csv"), out.with_name(f"{stem}.plot.svg")


def count(
    concepts: Concepts,
    sources: Source | Sequence[Source],
    out: str | os.PathLike[str] | None = None,
    settings: CountOptions | None = None,
    options: SourceOptions | None = None,
    language: LanguageOptions | None = None,
    *,
    overwrite: bool = False,
) -> Counts:
    settings, language = settings or CountOptions(), language or LanguageOptions()
    if out is not None:
        check_new_files(Path(out), overwrite=overwrite)  # first, since a folder has no companions
        check_new_files(*companions(Path(out)), overwrite=overwrite)
    if options and options.limit:
        raise ElipError("Counting reads every caption once. Leave out --limit, and give fewer files to count a part.")
    concepts = load_concepts(concepts, options)
    sample_size = settings.num_judged if language.llm else 0
    found = scan(concepts, read_captions(sources, options), settings, sample_size, settings.seed)
    shares = _judge(concepts, found.sample, language, settings.device) if language.llm else [None] * len(concepts)
    match_options = settings.only(MatchOptions)
    counted = [
        replace(
            old,
            counts=counts,
            matches=int(total),
            relevant_share=share,
            prompt_name=choose_name(old.name, counts),
            match_options=None if match_options == MatchOptions() else match_options,
        )
        for old, counts, total, share in zip(concepts, found.synonym_counts, found.concept_counts, shares, strict=True)
    ]
    if out is not None:
        table, plot = companions(Path(out))
        save_csv(table, frequency_table(counted))
        write_text(plot, _plot(counted))
        save_concepts(counted, out)
    return Counts(counted, found.num_captions)


def _judge(
    concepts: Sequence[Concept], sample: pa.Table, language: LanguageOptions, device: str | None
) -> list[float | None]:
    """Each concept's share of yes among the clear answers."""
    questions = []
    for match in sample.to_pylist():
        concept = concepts[match["concept"]]
        questions.append(
            f"Caption: {' '.join(match['caption'].split())[:MAX_CAPTION_CHARACTERS]}\n"
            f"Would a picture with this caption show a {concept.name}{language.hint(concept.definition)}? "
            "Answer yes or no."
        )
    answers = ask(questions, language, VERDICT_TOKENS, device)
    verdicts = np.array([VERDICTS.get(words_of(answer)[:1], np.nan) for answer in answers])
    clear = ~np.isnan(verdicts)
    if 2 * clear.sum() < len(clear):
        raise ElipError(
            f"'{language.llm}' answered yes or no to only {clear.sum():,} of {len(clear):,} questions. "
            "Use a stronger instruction-tuned model, or leave out --llm."
        )
    if not clear.all():
        log.warning(f"Left out {(~clear).sum():,} of {len(clear):,} answers that were neither yes nor no.")
    judged = sample["concept"].to_numpy()[clear]
    totals, yeses = (np.bincount(judged, weights, len(concepts)) for weights in (None, verdicts[clear]))
    return [float(yes / total) if total else 1.0 for yes, total in zip(yeses, totals, strict=True)]


def frequency_table(concepts: Sequence[Concept]) -> list[Sequence[object]]:
    """A header, then the concepts from the most frequent down."""
    tail = in_tail(concepts)
    rows: list[Sequence[object]] = [("concept", "part", "frequency", "matches", "most_common_name")]
    for number in by_frequency(concepts):
        concept = concepts[number]
        part = "tail" if tail[number] else "head"
        rows.append((concept.name, part, concept.frequency, concept.matches, concept.prompt_name))
    return rows


def _plot(concepts: Sequence[Concept]) -> str:
    order = by_frequency(concepts)
    ranks, tail = np.arange(1, len(order) + 1), in_tail(concepts)[order]
    frequencies = np.array([concepts[number].frequency for number in order])
    lines = {name: (ranks[part], frequencies[part]) for name, part in (("head", ~tail), ("tail", tail))}
    x = Axis(np.unique(np.linspace(0, len(ranks), 6).round().astype(int)).tolist())
    y = Axis([0, *(10**power for power in range(1, len(str(frequencies[0])) + 1))], logarithmic=True)
    return line_chart("Captions per concept", lines, x, y, "Concepts, most frequent first")
