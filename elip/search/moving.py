"""Following photos and models that have moved, so that no image is encoded again.

An index notes where it was last written. If it is opened elsewhere, then a path that leads nowhere is tried again at
the same place relative to the index. A photo that moved on its own is known by its content when it is listed again.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from elip.data.images import digests_of
from elip.errors import ElipError
from elip.runtime.progress import status
from elip.search import source_rows
from elip.search.catalog import Catalog, Entry, Id, Transaction
from elip.search.files import Listing, encode_absolute_path, id_of

FILES_TRIED = 16
"""Of each source, to tell whether it has moved."""
MOVABLE_SETTINGS = ("model", "backbone")


def follow_index(catalog: Catalog) -> None:
    """Rewrites the stored paths that have moved together with the index."""
    home = encode_absolute_path(catalog.folder)
    with catalog.transaction() as view:
        if not any(_moves(view, home)):
            return
    if not os.access(catalog.store, os.W_OK):
        raise ElipError(f"{catalog.folder} has moved and is read-only. Search it once while it can be written.")
    with catalog.writing(), catalog.write_transaction() as change:
        (sources, settings), old_home = _moves(change, home), change.get("home")
        moved_ids = {name for source, name in source_rows.iterate_memberships(change) if source in sources}
        moved = {
            name: entry._replace(file=_rebased(entry.file, old_home, home))
            for name, entry in change.entries().items()
            if name in moved_ids
        }
        _rename(change, moved)
        source_rows.rename_sources(change, {source: _rebased(source, old_home, home) for source in sources})
        for name, path in (settings | {"home": home}).items():
            change.set(name, path)
    status.info(f"{catalog.folder} has moved, and {len(moved):,} images were found at their new places.")


def _rebased(path: bytes, old_home: bytes, home: bytes) -> bytes:
    return os.path.normpath(os.path.join(home, os.path.relpath(path, old_home)))  # noqa: PTH118


def _is_there(path: bytes) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (the name is in bytes, and may be unreachable)


def _moves(view: Transaction, home: bytes) -> tuple[set[bytes], dict[str, bytes]]:
    """The sources that have moved with the index, and the new value of each setting that has."""
    old_home = view.get("home")
    if old_home in (None, home):
        return set(), {}

    def have_moved(paths: list[bytes]) -> bool:
        return not any(map(_is_there, paths)) and any(_is_there(_rebased(path, old_home, home)) for path in paths)

    files_by_source: dict[bytes, list[bytes]] = {}
    query = "SELECT source_rows.source, file FROM source_rows JOIN images USING (id) WHERE length(file) > 0"
    for source, file in view.execute(query):
        if source and len(files := files_by_source.setdefault(source, [])) < FILES_TRIED:
            files.append(file)
    paths = {
        name: path for name in MOVABLE_SETTINGS if (path := view.get(name)) and Path(os.fsdecode(path)).is_absolute()
    }
    return (
        {source for source, files in files_by_source.items() if have_moved(files)},
        {name: _rebased(path, old_home, home) for name, path in paths.items() if have_moved([path])},
    )


def follow_photos(catalog: Catalog, old: Mapping[Id, Entry], listing: Listing) -> int:
    """Call while writing. A new file takes over the entry of a vanished one with its content. Returns their number."""
    listed = listing.entries
    new, vanished = [entry for name, entry in listed.items() if name not in old], dict[bytes, list[Id]]()
    for name, entry in old.items() if new else ():
        if entry.file and name not in listed and not _is_there(entry.file):
            vanished.setdefault(entry.digest, []).append(name)
    if not vanished:
        return 0
    digests = digests_of(entry.ref for entry in new)
    moved = {vanished[digest].pop(): entry for entry, digest in zip(new, digests, strict=True) if vanished.get(digest)}
    with catalog.write_transaction() as change:
        _rename(change, moved)
        source_rows.reassign_moved_images(change, listing, {entry.id for entry in moved.values()})
    return len(moved)


def _rename(change: Transaction, moved: Mapping[Id, Entry]) -> None:
    """`moved` gives, by an image's old id, its new place. One whose new id is taken stays as it is."""
    new_ids = {old: new for old, entry in moved.items() if not change.find(new := id_of(entry.ref))}
    change.execute_many(
        "UPDATE images SET id = ?, file = ?, member = ?, position = ?, size = ?, stamp = ? "
        "WHERE id = ? AND generation IS NOT NULL",
        ((new, *moved[old].place, old) for old, new in new_ids.items()),
    )
    source_rows.rename_images(change, new_ids)
    change.start_generation()
