"""One pass over captions that counts every synonym, and draws a sample of each concept's matches."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import inflect  # takes a second or two

from elip.concepts.options import MatchOptions
from elip.concepts.vocabulary import Concept
from elip.concepts.words import Lexicon, words_of
from elip.data.arrays import links, places_in_runs
from elip.errors import ElipError
from elip.runtime.progress import MAX_THREADS, progress_bar, read_ahead


class Hits(NamedTuple):
    num_captions: int
    """The number of captions that hold at least one word."""
    synonym_counts: np.ndarray
    rows: np.ndarray
    """For each match of a caption and a concept, the caption's row. The next field has the concept."""
    concepts: np.ndarray


class Scan(NamedTuple):
    num_captions: int
    synonym_counts: list[dict[str, int]]
    concept_counts: np.ndarray
    sample: pa.Table
    """The batches' columns with `concept`, by concept."""


class PhraseTrie:
    """A trie of words, walked from every place of a batch at once. A node's number is 1 more than its edge's."""

    def __init__(self, phrases: Sequence[Sequence[str]]) -> None:
        self.lexicon = Lexicon(word for phrase in phrases for word in phrase)
        self.num_words = self.lexicon.unknown + 1
        self.first_nodes = np.zeros(self.num_words, np.int64)
        edges: dict[int, int] = {}
        self.final_nodes = []
        for phrase in phrases:
            node = 0
            for word in map(self.lexicon.numbers.__getitem__, phrase):
                parent, node = node, edges.setdefault(node * self.num_words + word, len(edges) + 1)
                if not parent:
                    self.first_nodes[word] = node
            self.final_nodes.append(node)
        self.edges = pa.array(edges, pa.int64())
        self.is_final = np.isin(np.arange(len(edges) + 1), self.final_nodes)

    def find(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last place and the final node of every occurrence, nested and overlapping ones too."""
        places = np.flatnonzero((self.first_nodes > 0).take(words))
        nodes = self.first_nodes[words[places]]
        found = [(places[:0], nodes[:0])]
        while len(places):  # no phrase holds the word that ends a caption, so every walk stops there
            final = np.flatnonzero(self.is_final[nodes])
            found.append((places[final], nodes[final]))
            edges = pc.index_in(nodes * self.num_words + words[places + 1], self.edges).fill_null(-1).to_numpy()
            going = np.flatnonzero(edges >= 0)
            places, nodes = places[going] + 1, edges[going].astype(np.int64) + 1
        places, nodes = map(np.concatenate, zip(*found, strict=True))
        return places, nodes


class Matcher:
    """Synonyms are numbered through all the concepts, in order."""

    def __init__(self, concepts: Sequence[Concept], options: MatchOptions) -> None:
        self.synonyms = [synonym for concept in concepts for synonym in concept.synonyms]
        self.concept_of = np.repeat(np.arange(len(concepts)), [len(concept.synonyms) for concept in concepts])
        forms = list(enumerate(" ".join(words_of(synonym)) for synonym in self.synonyms))
        if options.plurals:
            engine = inflect.engine()
            # Its rules are classical for some words and modern for others, so the regular form is always added.
            forms += [(n, plural) for n, form in forms if form for plural in (engine.plural_noun(form), f"{form}s")]
        self.context = options.context is not None
        if options.context is not None:
            if not words_of(options.context):
                raise ElipError("--context needs a word.")
            forms.append((len(self.synonyms), " ".join(words_of(options.context))))
        self.trie = PhraseTrie([form.split(" ") for _, form in forms])
        # [nodes, synonyms + 1]; the last column is the context.
        shape = (len(self.trie.is_final), len(self.synonyms) + 1)
        self.owners = links(np.array(self.trie.final_nodes), np.array([number for number, _ in forms]), shape)

    def find(self, captions: pa.Array) -> Hits:
        words = self.trie.lexicon.read(captions)
        ends = np.flatnonzero(words == Lexicon.END)
        places, nodes = self.trie.find(words)
        held = links(ends.searchsorted(places), nodes, (len(ends), self.owners.shape[0]))
        rows, synonyms = (held @ self.owners).sorted_indices().nonzero()
        if self.context:
            is_context = synonyms == len(self.synonyms)
            counted = np.isin(rows, rows[is_context]) & ~is_context
            rows, synonyms = rows[counted], synonyms[counted]
        concepts = self.concept_of[synonyms]
        first = (np.diff(rows, prepend=-1) != 0) | (np.diff(concepts, prepend=-1) != 0)
        counts = np.bincount(synonyms, minlength=len(self.synonyms))
        return Hits(int((np.diff(ends, prepend=-1) > 1).sum()), counts, rows[first], concepts[first])


class Reservoir:
    """For each concept, the matches that drew the smallest random keys: a uniform sample in bounded memory."""

    def __init__(self, num_concepts: int, size: int, seed: int) -> None:
        self.size = size
        self.rng = np.random.default_rng(seed)
        self.worst_kept = np.ones(num_concepts)
        self.tables: list[pa.Table] = []
        self.num_kept = self.num_added = 0

    def add(self, batch: pa.RecordBatch, hits: Hits) -> None:
        keys = self.rng.random(len(hits.rows))
        wanted = keys < self.worst_kept[hits.concepts]
        table = pa.table(batch.take(hits.rows[wanted]))
        table = table.append_column("concept", [hits.concepts[wanted]]).append_column("key", [keys[wanted]])
        self.tables.append(table)
        self.num_added += len(table)
        if self.num_added > max(self.num_kept, 100_000):
            self.sample()

    def sample(self) -> pa.Table:
        table = pa.concat_tables(self.tables).sort_by([("concept", "ascending"), ("key", "ascending")])
        concepts = table["concept"].to_numpy()
        places = places_in_runs(concepts)
        self.worst_kept[concepts[places == self.size - 1]] = table["key"].to_numpy()[places == self.size - 1]
        self.tables = [table.filter(places < self.size)]
        self.num_kept, self.num_added = len(self.tables[0]), 0
        return self.tables[0]


def scan(
    concepts: Sequence[Concept], batches: Iterable[pa.RecordBatch], options: MatchOptions, sample_size: int, seed: int
) -> Scan:
    """`batches` have a `caption` column. They are matched on threads, and the result does not depend on their sizes."""
    matcher, reservoir = Matcher(concepts, options), Reservoir(len(concepts), sample_size, seed)
    num_captions = 0
    synonym_counts, concept_counts = np.zeros(len(matcher.synonyms), np.int64), np.zeros(len(concepts), np.int64)
    matched = read_ahead(lambda batch: (batch, matcher.find(batch["caption"])), filter(len, batches), MAX_THREADS)
    with progress_bar("Matching", None, " captions") as bar:
        for batch, hits in matched:
            num_captions += hits.num_captions
            synonym_counts += hits.synonym_counts
            concept_counts += np.bincount(hits.concepts, minlength=len(concepts))
            if sample_size:
                reservoir.add(batch, hits)
            bar.update(len(batch))
    if not num_captions:
        raise ElipError("The sources have no captions. Check them, or name the column with --caption-column.")
    counts = iter(synonym_counts.tolist())
    sample = reservoir.sample().drop_columns("key") if sample_size else pa.table({})
    return Scan(num_captions, [{name: next(counts) for name in c.synonyms} for c in concepts], concept_counts, sample)
