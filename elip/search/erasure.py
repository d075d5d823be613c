"""Erases removed and replaced images from every file of an index, and returns their disk space.

The transaction that frees a slot also lists it in the table `unerased`. No reader can refer to it after that commit, so
it is overwritten then. If the process is killed first, the next change finds it still listed.
"""

import re

import numpy as np

from elip.runtime.progress import log
from elip.search.catalog import Catalog, Transaction
from elip.search.packing import Packer
from elip.search.records import CHECKSUMS_PREFIX, RecordFile
from elip.search.scan import update_scan
from elip.search.schema import NEEDS_VACUUM, VECTORS

MAX_FREE_FRACTION = 0.25
"""A file with more free slots or pages than this is compacted, which takes constant amortized time for each removal."""
_KV_CACHE_FILE = re.compile(rf"(?:{CHECKSUMS_PREFIX})?(states-from\d+-\d+x\d+)")


def set_record_size(change: Transaction, packer: Packer) -> None:
    """Stores the size of the packer's records, so that a process with another model can erase them."""
    change.set(f"record size of {packer.layout}", packer.record.itemsize)


def erase_removed(catalog: Catalog, packer: Packer | None) -> None:
    """Call inside `Catalog.writing`, after any change. `packer` is the loaded model's."""
    _discard_failed_additions(catalog)
    kv_cache_files = _open_kv_cache_files(catalog, packer)
    has_moved_vectors = _compact(catalog, catalog.vectors)
    _erase_free_slots(catalog, catalog.vectors)
    for records in kv_cache_files:
        _compact(catalog, records)
        _erase_free_slots(catalog, records)
    _delete_unused_kv_cache_files(catalog)
    _vacuum_if_needed(catalog)
    update_scan(catalog, force_rebuild=has_moved_vectors)


def _discard_failed_additions(catalog: Catalog) -> None:
    """Staged files stay, since the next update reuses them. Images that were staged by id are never reused."""
    with catalog.transaction() as view:
        entries = [entry for entry in view.entries(published=False).values() if not entry.file]
    if entries:
        with catalog.write_transaction() as change:
            change.delete(entries)


def _list_kv_cache_files(catalog: Catalog) -> dict[str, str]:
    """Returns the layout of each file of KV caches or of their checksums, by the file's name."""
    matches = (_KV_CACHE_FILE.fullmatch(path.name) for path in catalog.store.iterdir())
    return {match[0]: match[1] for match in matches if match}


def _open_kv_cache_files(catalog: Catalog, packer: Packer | None) -> list[RecordFile]:
    """Returns the files that are in use. One that needs erasing but has an unknown record size is taken out of use."""
    files = []
    for layout in set(_list_kv_cache_files(catalog).values()):
        with catalog.transaction() as view:
            is_used = view.get_end_slot(layout) > 0
            record_size = view.get(f"record size of {layout}")
            needs_erasing = view.execute("SELECT 1 FROM unerased WHERE file = ?", [layout]).fetchone()
        if packer and packer.layout == layout:
            record_size = packer.record.itemsize
        if is_used and record_size:
            files.append(catalog.records(layout, np.dtype((np.uint8, record_size))))
        elif is_used and needs_erasing:  # format version 1 did not store the size
            log.warning(f"Deleting the KV caches in {layout}, which this model cannot edit. Run `elip index` again.")
            with catalog.write_transaction() as change:
                change.execute("UPDATE images SET layout = NULL, state = NULL WHERE layout = ?", [layout])
    return files


def _delete_unused_kv_cache_files(catalog: Catalog) -> None:
    files = _list_kv_cache_files(catalog)
    with catalog.transaction() as view:
        unused_layouts = {layout for layout in files.values() if not view.get_end_slot(layout)}
    for name, layout in files.items():
        if layout in unused_layouts:
            (catalog.store / name).unlink()
    if unused_layouts:
        with catalog.write_transaction() as change:
            for table in ("free", "unerased"):
                change.execute_many(f"DELETE FROM {table} WHERE file = ?", ([layout] for layout in unused_layouts))


def _compact(catalog: Catalog, records: RecordFile) -> bool:
    """Moves the last records into the first free slots if many are free. Returns whether it moved any."""
    file = records.path.name
    with catalog.transaction() as view:
        moves = _plan_moves(view, file)
    if not moves:
        return False
    with catalog.write_transaction() as change:  # after a kill, the copies must be erased too
        change.execute_many("INSERT OR IGNORE INTO unerased VALUES (?, ?)", ((file, new) for new in moves.values()))
    records.copy(list(moves), list(moves.values()))
    with catalog.write_transaction() as change:
        if file == VECTORS:
            # A new generation takes the moved images out of the scan. max() keeps the NULL of an unpublished one.
            generation = change.start_generation() if change.get("generation") else None
            change.execute_many(
                "UPDATE images SET slot = ?, generation = max(generation, ?) WHERE slot = ?",
                ((new, generation, old) for old, new in moves.items()),
            )
            change.execute_many("UPDATE pixels SET slot = ? WHERE slot = ?", ((new, old) for old, new in moves.items()))
        else:
            change.execute_many(
                "UPDATE images SET state = ? WHERE layout = ? AND state = ?",
                ((new, file, old) for old, new in moves.items()),
            )
        change.execute_many("DELETE FROM free WHERE file = ? AND slot = ?", ((file, new) for new in moves.values()))
        change.execute_many("INSERT INTO free VALUES (?, ?)", ((file, old) for old in moves))
    return True


def _plan_moves(view: Transaction, file: str) -> dict[int, int]:
    """Returns the new slot of each record to move, by its old slot."""
    end_slot = view.get_end_slot(file)
    condition = "FROM free WHERE file = ? AND slot < ?"
    if view.execute(f"SELECT count(*) {condition}", [file, end_slot]).fetchone()[0] <= MAX_FREE_FRACTION * end_slot:
        return {}
    free_slots = view.execute(f"SELECT slot {condition} ORDER BY slot", [file, end_slot])
    if file == VECTORS:
        used_slots = view.execute("SELECT slot FROM images ORDER BY slot DESC")
    else:
        used_slots = view.execute("SELECT state FROM images WHERE layout = ? ORDER BY state DESC", [file])
    return {old: new for (old,), (new,) in zip(used_slots, free_slots, strict=False) if new < old}


def _erase_free_slots(catalog: Catalog, records: RecordFile) -> None:
    """Overwrites the unerased free slots, and truncates the file after its last slot in use."""
    file = records.path.name
    with catalog.transaction() as view:
        end_slot = view.get_end_slot(file)
        has_unerased = view.execute("SELECT 1 FROM unerased WHERE file = ?", [file]).fetchone()
        # An unerased slot that is no longer free has been overwritten by another image.
        query = "SELECT slot FROM unerased JOIN free USING (file, slot) WHERE file = ? AND slot < ?"
        slots = [slot for (slot,) in view.execute(query, [file, end_slot])]
    if not (has_unerased or records.is_longer_than(end_slot)):
        return
    if slots:
        records.erase(slots)
    with catalog.write_transaction() as change:  # no reader may be mapping the file while it shrinks
        records.truncate(end_slot)
        change.execute("DELETE FROM free WHERE file = ? AND slot >= ?", [file, end_slot])
        change.execute("DELETE FROM unerased WHERE file = ?", [file])


def _vacuum_if_needed(catalog: Catalog) -> None:
    with catalog.transaction() as view:
        (free_page_count,) = view.execute("PRAGMA freelist_count").fetchone()
        (page_count,) = view.execute("PRAGMA page_count").fetchone()
        needs_vacuum = view.get(NEEDS_VACUUM)
    if needs_vacuum or free_page_count > MAX_FREE_FRACTION * page_count:
        catalog.vacuum()
