"""The tables of an index's catalog, and the migration from format version 1.

A version 1 catalog is read through temporary views that have the current tables' names, so a read-only index needs no
migration. The first write copies those views into tables.
"""

import sqlite3

from elip.search.cells import compute_key
from elip.storage.migrations import Format

FORMAT = Format([lambda header: header])
"""Of index.json, whose version is also the catalog's. Version 2 changed only the catalog."""

VECTORS = "vectors"
SCAN = "scan"
"""In `unerased.file`, the faiss codes."""
NEEDS_VACUUM = "needs vacuum"
"""A setting: the catalog's file may still contain copies of deleted rows."""

PIXEL_PADDING = "zeroblob((SELECT page_size FROM pragma_page_size))"
"""Precedes an image's pixels, so that they lie only in overflow pages. `secure_delete` zeroes those, but misses the
stale copies that rebalancing leaves in a B-tree page, and VACUUM would rewrite every image for each removal."""

_TABLES_OF_VERSION_1 = f"""
CREATE TABLE images (
    id NOT NULL, file BLOB, member TEXT, position INTEGER, size INTEGER, stamp TEXT, digest BLOB,
    slot INTEGER PRIMARY KEY, layout TEXT, state INTEGER, generation INTEGER
);
CREATE UNIQUE INDEX by_id ON images (id, generation IS NULL);
CREATE INDEX by_generation ON images (generation);
CREATE INDEX by_state ON images (layout, state);
CREATE TABLE free (file TEXT, slot INTEGER, PRIMARY KEY (file, slot)) WITHOUT ROWID;
CREATE TRIGGER freeing AFTER DELETE ON images BEGIN
    INSERT INTO free VALUES ('{VECTORS}', old.slot);
    INSERT INTO free SELECT old.layout, old.state WHERE old.layout IS NOT NULL;
END;
CREATE TRIGGER taking AFTER INSERT ON images BEGIN
    DELETE FROM free WHERE file = '{VECTORS}' AND slot = new.slot;
    DELETE FROM free WHERE file = new.layout AND slot = new.state;
END;
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
"""
"""Without `images.source`, `images.pixels` and `metadata`, which version 2 replaced."""

_TABLES_OF_VERSION_2 = f"""
-- The lossless copy of each image that was added by id.
CREATE TABLE main.pixels (slot INTEGER PRIMARY KEY, padding BLOB, content BLOB);
CREATE TRIGGER main.deleting_pixels AFTER DELETE ON images BEGIN
    DELETE FROM pixels WHERE slot = old.slot;
END;

-- Each row of a source that lists an image. A directory has one row for each image, without cells.
CREATE TABLE main.source_rows (row_id INTEGER PRIMARY KEY, source BLOB, id NOT NULL);
CREATE INDEX main.rows_by_id ON source_rows (id, source);
CREATE TABLE main.cells (position INTEGER PRIMARY KEY, row_id INTEGER, name TEXT, value TEXT, key TEXT);
CREATE INDEX main.cells_by_row ON cells (row_id);
CREATE INDEX main.cells_by_key ON cells (name, key, row_id);
-- The names that each source's cells have.
CREATE TABLE main.columns (position INTEGER PRIMARY KEY, source BLOB, name TEXT);
CREATE INDEX main.columns_by_source ON columns (source, name);

-- The slots whose content is still to be overwritten.
CREATE TABLE main.unerased (file TEXT, slot INTEGER, PRIMARY KEY (file, slot)) WITHOUT ROWID;
CREATE TRIGGER main.marking_unerased AFTER INSERT ON free BEGIN
    INSERT OR IGNORE INTO unerased VALUES (new.file, new.slot);
    INSERT OR IGNORE INTO unerased
        SELECT '{SCAN}', new.slot FROM settings WHERE name = 'scanned' AND new.file = '{VECTORS}';
END;
PRAGMA user_version = 2;
"""

# Version 1 kept one source for each image, and merged its rows. That is one row, whose id is the image's slot.
_VIEWS_OF_VERSION_1 = """
CREATE TEMP VIEW pixels AS SELECT slot, pixels AS content FROM images WHERE pixels IS NOT NULL;
CREATE TEMP VIEW source_rows AS
    SELECT slot AS row_id, source, id FROM images WHERE generation IS NOT NULL;
CREATE TEMP VIEW cells AS
    SELECT metadata.rowid AS position, slot AS row_id, name, value, compute_key(value) AS key
    FROM metadata JOIN images USING (id) WHERE generation IS NOT NULL;
CREATE TEMP VIEW columns AS
    SELECT key AS position, NULL AS source, value AS name
    FROM json_each((SELECT value FROM settings WHERE name = 'columns'));
"""

_FILL_COLUMNS = """
INSERT INTO main.columns (source, name)
    SELECT source, name FROM main.cells JOIN main.source_rows USING (row_id)
    GROUP BY source, name ORDER BY min(position)
"""

_MIGRATION = f"""
INSERT INTO main.pixels SELECT slot, {PIXEL_PADDING}, content FROM temp.pixels;
INSERT INTO main.cells SELECT * FROM temp.cells;
INSERT INTO main.source_rows
    SELECT * FROM temp.source_rows WHERE source IS NOT NULL OR row_id IN (SELECT row_id FROM main.cells);

-- If the image's last source is its own file or a directory above it, its cells may come from an earlier table. They
-- get the source NULL, and stay until a table lists the image again.
CREATE TEMP TABLE unattributed AS
    SELECT slot, source, id FROM images
    WHERE slot IN (SELECT row_id FROM main.cells)
        AND (file = source OR substr(file, 1, length(source) + 1) = CAST(source || '/' AS BLOB));
INSERT INTO main.source_rows (source, id) SELECT source, id FROM unattributed;
UPDATE main.source_rows SET source = NULL WHERE row_id IN (SELECT slot FROM unattributed);
{_FILL_COLUMNS};

-- Version 1 erased nothing.
INSERT INTO unerased SELECT * FROM free;
INSERT INTO unerased
    SELECT '{SCAN}', slot FROM free, settings WHERE file = '{VECTORS}' AND name = 'scanned'
    UNION SELECT '{SCAN}', slot FROM images, settings WHERE name = 'scanned' AND ifnull(generation > value, TRUE);
REPLACE INTO settings VALUES ('{NEEDS_VACUUM}', TRUE);

DROP VIEW temp.pixels;
DROP VIEW temp.source_rows;
DROP VIEW temp.cells;
DROP VIEW temp.columns;
DROP TABLE metadata;
DELETE FROM settings WHERE name = 'columns';
ALTER TABLE images DROP COLUMN pixels;
ALTER TABLE images DROP COLUMN source;
"""


def create_tables(database: sqlite3.Connection) -> None:
    database.executescript(_TABLES_OF_VERSION_1 + _TABLES_OF_VERSION_2)


def is_current(database: sqlite3.Connection) -> bool:
    """Version 1 left `user_version` at 0."""
    return database.execute("PRAGMA user_version").fetchone()[0] >= FORMAT.version


def create_version_1_views(database: sqlite3.Connection) -> None:
    database.create_function("compute_key", 1, compute_key, deterministic=True)
    # Version 1 created this table only for the first source that had columns.
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'metadata'").fetchone():
        database.execute("CREATE TEMP TABLE metadata (id, name, value)")
    database.executescript(_VIEWS_OF_VERSION_1)


def migrate_version_1(database: sqlite3.Connection) -> None:
    """Call inside a write transaction, after `create_version_1_views`."""
    database.executescript(_TABLES_OF_VERSION_2 + _MIGRATION)


def refresh_columns(database: sqlite3.Connection) -> None:
    """Derives the table `columns` from the cells."""
    database.execute("DELETE FROM columns")
    database.execute(_FILL_COLUMNS)
