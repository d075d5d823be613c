"""The baseline and the oracle for counting: REAL's way, an SQLite FTS5 index and a phrase query per synonym."""

import sqlite3
from contextlib import closing


def normalise(text):
    return text.replace("'", "").replace('"', "").replace("-", " ").replace("_", " ")


def count_with_fts5(concepts, captions, context=None):
    """For each list of synonyms: the rows that hold each synonym, and the number that hold any.

    The index is in memory and stores no copy of the text, which is faster than REAL's files.
    """
    also = f' AND "{normalise(context)}"' if context else ""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE captions USING fts5(text, content='', columnsize=0)")
        with database:
            database.executemany("INSERT INTO captions(rowid, text) VALUES (?, ?)", enumerate(map(normalise, captions)))

        def count(*synonyms):
            query = " OR ".join(f'"{normalise(synonym)}"' for synonym in synonyms)
            return database.execute("SELECT count(*) FROM captions(?)", [f"({query}){also}"]).fetchone()[0]

        return [({synonym: count(synonym) for synonym in synonyms}, count(*synonyms)) for synonyms in concepts]
