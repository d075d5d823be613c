"""Changing an index: encoding images into free slots, and making them count in one transaction."""

import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched, compress, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from elip.backbones import Backbone, ImageInput
from elip.backbones.images import describe_failure
from elip.data.feature_store import FeatureStore
from elip.data.images import Decoded, decode_images, digests_of, open_in_order, stack_pixels
from elip.data.sources import Source
from elip.errors import ElipError, ImageError, first_few
from elip.reranker import checked_image
from elip.runtime.progress import log, progress_bar, read_ahead
from elip.search import source_rows
from elip.search.catalog import Catalog, Entry, Id
from elip.search.erasure import erase_removed, set_record_size
from elip.search.files import Listing, is_out_of_reach, is_unchanged, stamp_of
from elip.search.moving import follow_photos
from elip.search.packing import Packer
from elip.search.records import RecordFile
from elip.search.schema import NEEDS_VACUUM, VECTORS
from elip.storage.paths import is_dir

IMAGES_PER_COMMIT = 256
DISK_LEFT_FREE = 1e9


class Changes(NamedTuple):
    added: int
    refreshed: int
    dropped: int
    moved: int


class Memberships(NamedTuple):
    """The indexed images by their sources before an update. An image may be in several of these sets."""

    in_read_sources: set[Id]
    in_read_directories: set[Id]
    in_other_sources: set[Id]


class Writer:
    """Changes an index, and erases what leaves it. Use it inside `Catalog.writing`."""

    def __init__(self, catalog: Catalog, backbone: Backbone, packer: Packer | None, budget_gb: float) -> None:
        self.catalog, self.backbone, self.packer = catalog, backbone, packer
        self.layout, self.capacity = packer.layout if packer else "", 0
        self.skipped: dict[Id, str] = {}
        self.undecodable: set[Id] = set()
        """The skipped images whose files could be read, and hold no image."""
        if packer:
            path = catalog.store / packer.layout
            held = path.stat().st_size if path.exists() else 0
            room = held + max(0, shutil.disk_usage(catalog.store).free - DISK_LEFT_FREE)
            self.capacity = int(min(budget_gb * 1e9, room) // packer.record.itemsize)

    def add(self, ids: Sequence[Id], images: Iterable[ImageInput]) -> None:
        """The catalog keeps the model's view of each image, so the index does not depend on where it came from."""

        def to_png(pair: tuple[Id, ImageInput]) -> tuple[Entry, bytes]:
            try:
                pixels = self.backbone.spec.preprocessing.load(pair[1])
            except ImageError as error:
                raise ImageError(f"The image with the id {pair[0]!r}: {error}. Nothing was added.") from error
            Image.fromarray(pixels).save(stored := io.BytesIO(), "PNG", compress_level=1)
            return Entry(pair[0]), stored.getvalue()

        def pairs() -> Iterator[tuple[Id, ImageInput]]:
            remaining = iter(ids)
            for image in images:
                if (name := next(remaining, None)) is None:
                    raise ElipError(f"There are more images than the {len(ids):,} ids. Nothing was added.")
                yield name, checked_image(image)
            if next(remaining, None) is not None:
                raise ElipError(f"There are fewer images than the {len(ids):,} ids. Nothing was added.")

        with self._erase_afterwards():
            with self.catalog.write_transaction() as change:
                change.delete_unpublished(ids)
            staged = self._stage(read_ahead(to_png, pairs(), 2 * self.backbone.images_per_batch), len(ids))
            with self.catalog.write_transaction() as change:
                change.publish(staged, ())
                source_rows.delete_rows_of_images(change, ids)

    def remove(self, ids: Iterable[Id]) -> int:
        """Returns how many of the distinct `ids` were in the index."""
        distinct_ids = set(ids)
        with self._erase_afterwards(), self.catalog.write_transaction() as change:
            present_ids = [name for name in distinct_ids if change.find(name)]
            change.delete_unpublished(distinct_ids)
            if present_ids:
                change.publish([], present_ids)
                source_rows.delete_rows_of_images(change, present_ids)
        return len(present_ids)

    def drop(self, paths: Iterable[Source]) -> int:
        """Returns the number of images that left the index with these sources, directories or files."""
        with self.catalog.transaction() as view:
            dropped_ids, row_changes = source_rows.plan_drop(view, paths)
        with self._erase_afterwards(), self.catalog.write_transaction() as change:
            change.delete_unpublished()  # an interrupted update does not record which source listed them
            change.publish([], dropped_ids)
            source_rows.apply_changes(change, row_changes)
            change.set(NEEDS_VACUUM, True)
        return len(dropped_ids)

    def mirror(self, listing: Listing, left_out: set[Id], settings: dict[str, object]) -> Changes:
        """Bring the index in line with the listed files, but for `left_out`. `settings` are stored with the change."""
        with self._erase_afterwards():
            changes = self._apply_listing(listing, left_out, settings)
        if self.skipped:
            log.warning(f"Skipped {len(self.skipped):,} images:{self._problems()}")
        return changes

    @contextmanager
    def _erase_afterwards(self) -> Iterator[None]:
        """Also erases after an error, so that a failed `add` keeps none of its images."""
        try:
            yield
        except Exception:
            # The original error is the one to report, and the next change erases what remains.
            with suppress(ElipError, OSError):
                erase_removed(self.catalog, self.packer)
            raise
        erase_removed(self.catalog, self.packer)

    def _apply_listing(self, listing: Listing, left_out: set[Id], settings: dict[str, object]) -> Changes:
        listed, old = listing.entries, self._entries()
        if num_moved := follow_photos(self.catalog, old, listing):
            old = self._entries()
        memberships = self._read_memberships(listing)
        reachable = self._wanted(old, listed, memberships)
        wanted = {name: entry for name, entry in reachable.items() if name not in left_out}
        same = self._unchanged(old, wanted)
        if damaged := self._damaged([old[name] for name in same]):
            log.warning(f"The stored features of {len(damaged):,} images were damaged, and are made again.")
            same = {name: None for name in same if name not in damaged}
        reused = self._left_by_a_killed_run(wanted)
        with self.catalog.transaction() as view:
            room = len(view.free_slots(self.layout, len(wanted), self.capacity))
        new = [name for name in wanted if name not in same and name not in reused]
        uncached = [name for name in same if name not in reused and not (old[name].layout and self._fits(old[name]))]
        chosen = {*new, *uncached[: max(0, room - len(new))]}
        todo = [entry for name, entry in wanted.items() if name in chosen]
        staged = [*reused.values(), *self._stage(self._open(todo), len(todo))]
        if listed and listed.keys() - left_out <= self.skipped.keys():
            raise ElipError(f"No image could be read, so the index is as it was. Check --images:{self._problems()}")
        dropped, unreachable = self._classify_missing(old, listed, left_out, reachable, memberships)
        indexed_ids = (old.keys() | {entry.id for entry in staged}) - set(dropped)
        with self.catalog.transaction() as view:
            row_changes = source_rows.plan_update(view, listing, indexed_ids, set(unreachable))
        with self.catalog.write_transaction() as change:
            moved = (entry for name in same if (entry := wanted[name]).place != old[name].place)
            change.execute_many(
                "UPDATE images SET file = ?, member = ?, position = ?, size = ?, stamp = ? WHERE slot = ?",
                ((*entry.place, old[entry.id].slot) for entry in moved),
            )
            change.publish(staged, dropped)
            source_rows.apply_changes(change, row_changes)
            for name, value in settings.items():
                change.set(name, value)
            if dropped:
                change.set(NEEDS_VACUUM, True)
            kept = [self.layout, self.capacity]
            change.execute("UPDATE images SET layout = NULL, state = NULL WHERE layout != ? OR state >= ?", kept)
            change.execute(f"DELETE FROM free WHERE file != '{VECTORS}' AND (file != ? OR slot >= ?)", kept)
        fresh = [entry.id for entry in staged if entry.id not in same]
        added = sum(name not in old for name in fresh)
        return Changes(added, len(fresh) - added, len(dropped), num_moved)

    def _entries(self) -> dict[Id, Entry]:
        with self.catalog.transaction() as view:
            return view.entries()

    def _problems(self) -> str:
        return first_few((f"{name}: {reason}" for name, reason in self.skipped.items()), len(self.skipped))

    def _damaged(self, entries: list[Entry]) -> set[Id]:
        found = set(compress(entries, self.catalog.vectors.damaged([entry.slot for entry in entries])))
        if self.packer:
            entries = [entry for entry in entries if entry.layout == self.layout]
            found.update(
                compress(entries, self._kv_caches(self.packer).damaged([entry.state or 0 for entry in entries]))
            )
        return {entry.id for entry in found}

    def _kv_caches(self, packer: Packer) -> RecordFile:
        return self.catalog.records(packer.layout, packer.record)

    def _read_memberships(self, listing: Listing) -> Memberships:
        directories = {source for source in listing.rows if is_dir(os.fsdecode(source))}
        memberships = Memberships(set(), set(), set())
        with self.catalog.transaction() as view:
            for source, name in source_rows.iterate_memberships(view):
                (memberships.in_read_sources if source in listing.rows else memberships.in_other_sources).add(name)
                if source in directories:
                    memberships.in_read_directories.add(name)
        return memberships

    def _classify_missing(
        self,
        old: dict[Id, Entry],
        listed: dict[Id, Entry],
        left_out: set[Id],
        reachable: dict[Id, Entry],
        memberships: Memberships,
    ) -> tuple[list[Id], list[Id]]:
        """Returns the ids to drop, and those that stay only because their files cannot be reached.

        An image is dropped only when one of its sources was read, and then no source lists it, or its file is gone or
        is no longer an image.
        """
        gone: list[Id] = []
        kept: list[Id] = []
        for name, entry in old.items():
            if name in listed:
                if name in self.skipped and name not in left_out:
                    is_unreachable = name not in self.undecodable and is_out_of_reach(entry.file, is_listed=True)
                    (kept if is_unreachable else gone).append(name)
            elif name in memberships.in_read_sources and name not in reachable:
                is_in_directory = name in memberships.in_read_directories
                may_stay = is_in_directory or name in memberships.in_other_sources
                if not (may_stay and is_out_of_reach(entry.file, is_listed=False)):
                    gone.append(name)
                elif is_in_directory:
                    kept.append(name)
        if kept:
            log.warning(
                f"Kept {len(kept):,} images that cannot be reached, or whose folder is empty like an unmounted share. "
                f"If they are gone for good, remove them with --drop:{first_few(map(str, kept), len(kept))}"
            )
        return gone, kept

    def _fits(self, entry: Entry) -> bool:
        return entry.state is None or (entry.layout == self.layout and entry.state < self.capacity)

    def _left_by_a_killed_run(self, wanted: dict[Id, Entry]) -> dict[Id, Entry]:
        """The unpublished entries that need not be encoded again. The others are deleted."""
        with self.catalog.write_transaction() as change:
            unfinished = change.entries(published=False)
            reused = {
                name: entry
                for name, entry in unfinished.items()
                if entry.file and name in wanted and entry.place == wanted[name].place and self._fits(entry)
            }
            change.delete(entry for name, entry in unfinished.items() if name not in reused)
        return reused

    def _wanted(self, old: dict[Id, Entry], listed: dict[Id, Entry], memberships: Memberships) -> dict[Id, Entry]:
        """The listed images, and the old ones of other sources that can be reached, with today's stamps."""
        wanted = {}
        others = {
            name: entry
            for name, entry in old.items()
            if name in memberships.in_other_sources or name not in memberships.in_read_sources
        }
        for name, entry in (others | listed).items():
            try:
                stamp = stamp_of(entry) if entry.file else ""
            except (OSError, ValueError) as error:
                if name in listed:
                    self.skipped[name] = describe_failure(error)
                continue
            # Only its own source knows where an image lies in an archive that has changed.
            if name in listed or entry.position < 0 or stamp == entry.stamp or is_unchanged(entry):
                wanted[name] = entry._replace(stamp=stamp)
        return wanted

    def _unchanged(self, old: dict[Id, Entry], wanted: dict[Id, Entry]) -> dict[Id, None]:
        """A file that was only touched or copied is read, but not encoded again."""
        known = [name for name in wanted if name in old and bool(old[name].file) == bool(wanted[name].file)]
        touched = [name for name in known if old[name].stamp != wanted[name].stamp]
        digests = digests_of(wanted[name].ref for name in touched)
        changed = {name for name, digest in zip(touched, digests, strict=True) if digest != old[name].digest}
        return dict.fromkeys(name for name in known if name not in changed)

    def _open(self, entries: list[Entry]) -> Iterator[tuple[Entry, bytes | Path]]:
        files = [entry for entry in entries if entry.file]
        yield from zip(files, open_in_order(entry.ref for entry in files), strict=True)
        for entry in (entry for entry in entries if not entry.file):
            with self.catalog.transaction() as view:
                content = view.pixels(entry)
            yield entry, content

    def _skip(self, key: tuple[Entry, object], error: Exception) -> None:
        self.skipped[key[0].id] = describe_failure(error)
        if isinstance(error, ImageError):
            self.undecodable.add(key[0].id)

    def _stage(self, opened: Iterable[tuple[Entry, bytes | Path]], total: int) -> list[Entry]:
        """Encodes the images into free slots. They do not count until they are published."""
        size, staged = self.backbone.images_per_batch, []
        # An image that was added by id has no file, so its key carries its content on to the catalog.
        keyed = (((entry, None if entry.file else content), content) for entry, content in opened)
        batches = decode_images(keyed, self.backbone.spec.preprocessing, size, self._skip)
        with FeatureStore(self.backbone, num_copied=total) as store, progress_bar("Indexing", total, " images") as bar:
            for group in batched(batches, max(1, IMAGES_PER_COMMIT // size)):
                staged += self._stage_together(group, store, bar.update)
        return staged

    def _stage_together(
        self, batches: Sequence[Sequence[Decoded]], store: FeatureStore, advance: Callable[[int], object]
    ) -> list[Entry]:
        images, records = [*batch for batch in batches], []
        with self.catalog.transaction() as view:
            slots = view.free_slots(VECTORS, len(images))
            cache_slots = view.free_slots(self.layout, len(images), self.capacity)

        def pack(batch: Sequence[Decoded]) -> Tensor:
            assert self.packer
            packed, features = self.packer.pack(stack_pixels(batch))
            records.append(packed)
            return features

        vectors = []
        for batch in batches:
            vectors.append(store.embed_batch(batch, pack if sum(map(len, records)) < len(cache_slots) else None))
            advance(len(batch))
        self.catalog.vectors.write(slots, torch.cat(vectors).half().numpy())
        if self.packer and records:
            self._kv_caches(self.packer).write(cache_slots, np.concatenate(records, dtype=records[0].dtype))
        entries = [
            image.key[0]._replace(
                digest=image.digest, slot=slot, layout=None if own is None else self.layout, state=own
            )
            for image, slot, own in zip_longest(images, slots, cache_slots)
        ]
        with self.catalog.write_transaction() as change:
            change.stage(zip(entries, (image.key[1] for image in images), strict=True))
            if self.packer:
                set_record_size(change, self.packer)
        return entries
