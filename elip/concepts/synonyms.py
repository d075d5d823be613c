"""`elip concepts synonyms`: each concept's other names, less those that the text encoder takes for another concept."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from elip.backbones import Backbone, load_backbone
from elip.concepts.encoding import embed_names
from elip.concepts.language import ask
from elip.concepts.options import FILTER_PROMPTS, EncoderOptions, LanguageOptions
from elip.concepts.replies import remove_reasoning
from elip.concepts.vocabulary import LIST_MARK, Concept, Concepts, load_concepts, save_concepts
from elip.concepts.words import words_of
from elip.errors import ElipError, first_few
from elip.recipes.settings import DEFAULT_BACKBONE
from elip.runtime.progress import log
from elip.storage.outputs import check_new_files

ANSWER_TOKENS = 96
MAX_WORDS = 6
"""A longer item of an answer is a sentence, not a name."""
MAX_SYNONYMS = 20
SENTENCE_WORDS = {"i", "we", "you", "there", "this", "that", "is", "are", "has", "no", "not", "none", "cannot", "sorry"}
"""Outside a numbered list, a line with one of these is prose, whose clauses must not be taken for names."""


class Dropped(NamedTuple):
    concept: str
    synonym: str
    nearest: str


class Synonyms(NamedTuple):
    concepts: list[Concept]
    dropped: list[Dropped]


def find_synonyms(
    concepts: Concepts,
    out: str | os.PathLike[str] | None = None,
    encoder: EncoderOptions | None = None,
    language: LanguageOptions | None = None,
    *,
    overwrite: bool = False,
) -> Synonyms:
    """Without a language model, only the concepts' own synonyms are filtered."""
    encoder, language = encoder or EncoderOptions(prompts=FILTER_PROMPTS), language or LanguageOptions()
    if out is not None:
        check_new_files(Path(out), overwrite=overwrite)
    concepts = load_concepts(concepts)
    if not language.llm and all(len(concept.synonyms) == 1 for concept in concepts):
        raise ElipError(
            "There are no synonyms to filter. Name an instruction-tuned language model with --llm, or list your own "
            'in JSON: {"tiger": ["panthera tigris"]}.'
        )
    backbone = load_backbone(encoder.backbone or DEFAULT_BACKBONE, encoder.device, encoder.precision)
    suggested = _suggest(concepts, language, encoder.device) if language.llm else [[] for _ in concepts]
    found = _filter(concepts, suggested, backbone, encoder.prompts)
    if out is not None:
        save_concepts(found.concepts, out)
    return found


def _suggest(concepts: Sequence[Concept], language: LanguageOptions, device: str | None) -> list[list[str]]:
    questions = [
        f'What other names do people commonly use for "{concept.name}"{language.hint(concept.definition)}? '
        "Answer in English with a numbered list of short names, and nothing else."
        for concept in concepts
    ]
    answers = ask(questions, language, ANSWER_TOKENS, device)
    if not any(answers):
        raise ElipError(f"'{language.llm}' gave only empty or truncated replies, or refusals. Use another model.")
    if silent := [concept.name for concept, answer in zip(concepts, answers, strict=True) if not answer]:
        log.warning(f"No answer came for these. Run the command again to ask anew:{first_few(silent, len(silent))}")
    return [names_in(answer) for answer in answers]


def names_in(answer: str) -> list[str]:
    """The names in a model's answer, cleaned as REAL cleans them."""
    lines = remove_reasoning(answer).splitlines()
    listed = [LIST_MARK.sub("", line) for line in lines if LIST_MARK.match(line)]
    names = []
    unlisted = [line.rpartition(":")[2] for line in lines]
    for item in listed or [line for line in unlisted if SENTENCE_WORDS.isdisjoint(words_of(line))]:
        # Brackets, and whatever follows a colon or a spaced dash, explain the name.
        item = re.split(r":|\s[-\u2013\u2014]\s", re.sub(r"\(.*?(\)|$)|\[.*?(]|$)", " ", item))[0]
        for part in re.split(r"[,;/]|\s\d+[.)]\s", item):
            words = (
                re.sub(r"[-_]", " ", re.sub(r"['\"*`\u2018\u2019\u201c\u201d]", "", part)).strip(" .!").lower().split()
            )
            if len(words) <= MAX_WORDS and any(map(str.isalpha, part)):
                names.append(" ".join(words))
    return list(dict.fromkeys(names))[:MAX_SYNONYMS]


def _filter(
    concepts: Sequence[Concept], suggested: list[list[str]], backbone: Backbone, prompts: Sequence[str]
) -> Synonyms:
    candidates = []
    for concept, more in zip(concepts, suggested, strict=True):
        distinct = {words_of(concept.name): concept.name}
        for name in (*concept.synonyms, *more):
            distinct.setdefault(words_of(name), name)
        candidates.append(list(distinct.values()))
    sizes = list(map(len, candidates))
    embedded = embed_names(backbone, [name for names in candidates for name in names], prompts).split(sizes)
    own = torch.stack([vectors[0] for vectors in embedded])
    kept, dropped = [], []
    for concept, names, vectors in zip(concepts, candidates, embedded, strict=True):
        nearest = [concepts[number].name for number in (vectors @ own.T).argmax(1).tolist()]
        # By name, since two classes may share one.
        theirs = {name: other for name, other in zip(names[1:], nearest[1:], strict=True) if other != concept.name}
        dropped += [Dropped(concept.name, name, other) for name, other in theirs.items()]
        kept.append(Concept(concept.name, tuple(n for n in names if n not in theirs), concept.definition, concept.id))
    return Synonyms(kept, dropped)
