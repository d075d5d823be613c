"""REAL-Prompt: calling each concept by the name that captions use most."""

from collections.abc import Iterable, Mapping

from elip.concepts.vocabulary import Concepts, is_counted, load_concepts
from elip.concepts.words import find_words, words_of
from elip.errors import ElipError


def choose_name(name: str, counts: Mapping[str, int]) -> str:
    """The most frequent synonym, if it beats the name and is not just some of the name's words."""
    own = words_of(name)
    top = max(counts, key=counts.__getitem__)
    own_count = max((count for synonym, count in counts.items() if words_of(synonym) == own), default=0)
    return top if counts[top] > own_count and not set(words_of(top)) < set(own) else name


def rewrite(concepts: Concepts, texts: str | Iterable[str]) -> list[str]:
    """`texts` with each concept's name replaced by its most frequent synonym.

    The longest name wins, so a concept "tiger shark" shields its words from a concept "tiger".
    """
    concepts = load_concepts(concepts)
    if not is_counted(concepts):
        raise ElipError("These concepts have no counts. Run `elip concepts count`, and use the file that it writes.")
    # A phrase that is already a chosen name stays, or "kite bird" would become "kite bird bird".
    replacements: dict[tuple[str, ...], str | None] = {words_of(concept.prompt_name): None for concept in concepts}
    for concept in reversed(concepts):
        own = words_of(concept.name)
        replacements[own] = None if words_of(concept.prompt_name) == own else concept.prompt_name
    longest = max(map(len, replacements))
    return [_replace(text, replacements, longest) for text in ([texts] if isinstance(texts, str) else texts)]


def _replace(text: str, replacements: Mapping[tuple[str, ...], str | None], longest: int) -> str:
    found = list(find_words(text))
    words = tuple(word for word, _, _ in found)
    parts, copied, at = [], 0, 0
    while at < len(words):
        lengths = range(min(longest, len(words) - at), 0, -1)
        length = next((n for n in lengths if words[at : at + n] in replacements), 0)
        if length and (name := replacements[words[at : at + length]]):
            start, end = found[at][1], found[at + length - 1][2]
            parts += [text[copied:start], name[0].upper() + name[1:] if text[start].isupper() else name]
            copied = end
        at += length or 1
    return "".join([*parts, text[copied:]])
