"""The faiss codes of a large index, by slot: building, reading and erasing them."""

import re
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
lazy import faiss

from elip.data.arrays import in_batches
from elip.errors import IndexStorageError, first_line
from elip.runtime.progress import log, progress_bar, status
from elip.search.catalog import Catalog, Transaction
from elip.search.records import report_storage_errors
from elip.search.schema import SCAN
from elip.storage.outputs import whole_file
from elip.storage.paths import is_file
from elip.storage.written import checksum
lazy from elip.data.cells import ROWS_PER_BATCH
lazy from elip.data.features import rows_of

EXACT_LIMIT = 100_000
"""Vectors. Up to this many, exact search takes about 10 ms."""
MAX_UNSCANNED = 20_000
"""Vectors added since the scan was built, which are searched exactly."""
TRAINING_VECTORS = 4096
_FILE_NAME = re.compile(r"(\.unfinished-\d+-)?scan-\d+")


def read_scan(view: Transaction) -> Any:
    """Returns the faiss index. The setting `scanned`, which is the generation that it covers, must exist."""
    path = _get_path(view)
    try:
        if not _is_valid(view):
            raise RuntimeError("it is not what elip wrote there")
        return faiss.deserialize_index(np.fromfile(path, np.uint8))
    except (OSError, RuntimeError) as error:
        raise IndexStorageError(
            f"{path} is damaged: {first_line(error)}. Run `elip index` again to mend it."
        ) from error


def _get_path(view: Transaction) -> Path:
    """Format version 1 named the file after its generation."""
    return view.catalog.store / (view.get("scan file") or f"scan-{view.get('scanned')}")


def _is_valid(view: Transaction) -> bool:
    """An older scan has no checksum."""
    with report_storage_errors(path := _get_path(view)):
        return is_file(path) and view.get(f"checksum of {path.name}") in (None, checksum(path))


def update_scan(catalog: Catalog, force_rebuild: bool = False) -> None:
    """Call while writing. Afterwards only a large index has a scan, and it has no codes of a removed image."""
    vectors_per_image = catalog.vector.shape[0]
    with catalog.transaction() as view:
        scanned = view.get("scanned")
        is_large = view.count() * vectors_per_image > EXACT_LIMIT
        is_current = bool(scanned and len(view.slots(scanned)) * vectors_per_image <= MAX_UNSCANNED and _is_valid(view))
        removed_slots = [slot for (slot,) in view.execute("SELECT slot FROM unerased WHERE file = ?", [SCAN])]
    needs_rebuild = force_rebuild or not is_current
    if not is_large:
        if scanned:
            _replace_scan(catalog, None, None)
    elif find_spec("faiss") is None:
        log.warning("Install `faiss-cpu` or `faiss-gpu` and run `elip index` again to search this many images faster.")
        if scanned and removed_slots:  # only faiss can erase single codes
            _replace_scan(catalog, None, None)
    elif needs_rebuild:
        _replace_scan(catalog, *_build_scan(catalog))
    elif removed_slots:
        with catalog.transaction() as view:
            scan = read_scan(view)
        _erase_codes(scan, removed_slots, vectors_per_image)
        _replace_scan(catalog, scan, scanned)
    _delete_unused_files(catalog)


def _build_scan(catalog: Catalog) -> tuple[Any, int]:
    """Returns the faiss index of the published images, and their generation."""
    with catalog.transaction() as view:
        slots, generation = view.slots(), view.get("generation")
    status.info("faiss codes and scans this index on the CPU, also if it is faiss-gpu.")
    per_image, size = catalog.vector.shape
    vectors, pairs = catalog.vectors.mapped()[: slots[-1] + 1], -(-size // 2)
    # The rotation evens out the channels, of which a few would otherwise take up the tables' whole range.
    scan = faiss.index_factory(size, f"RR{2 * pairs},PQ{pairs}x4fs", faiss.METRIC_INNER_PRODUCT)
    scan.train(rows_of(vectors, np.random.default_rng(0).choice(slots, TRAINING_VECTORS)).flatten(0, 1).numpy())
    with progress_bar("Coding vectors", len(vectors), " images") as bar:
        for rows in in_batches(np.arange(len(vectors)), max(1, 4 * ROWS_PER_BATCH // per_image)):
            scan.add(rows_of(vectors, rows).flatten(0, 1).numpy())
            bar.update(len(rows))
    # A free slot may still contain a removed image's vector.
    _erase_codes(scan, np.setdiff1d(np.arange(len(vectors)), slots, assume_unique=True).tolist(), per_image)
    return scan, generation


def _erase_codes(scan: Any, slots: Sequence[int], vectors_per_image: int) -> None:
    """Sets the slots' codes to zero. faiss interleaves the codes of each block of `packer.nvec` vectors."""
    quantized: Any = faiss.downcast_index(scan.index)
    packer = quantized.get_CodePacker()
    blocks = faiss.rev_swig_ptr(quantized.codes.get(), quantized.codes.size()).reshape(-1, packer.block_size)
    zeros = np.zeros(packer.code_size, np.uint8)
    for slot in slots:
        for vector in range(slot * vectors_per_image, min((slot + 1) * vectors_per_image, scan.ntotal)):
            block, offset = divmod(vector, packer.nvec)
            packer.pack_1(zeros, offset, blocks[block : block + 1])


def _replace_scan(catalog: Catalog, scan: Any, generation: int | None) -> None:
    """Stores `scan`, or for None makes the index exact. A new file name keeps the old scan valid until the commit."""
    settings: dict[str, object] = {}
    if scan is not None:
        path = catalog.store / f"scan-{time.time_ns()}"
        with report_storage_errors(path), whole_file(path) as unfinished:
            faiss.serialize_index(scan).tofile(unfinished)
        settings = {"scanned": generation, "scan file": path.name, f"checksum of {path.name}": checksum(path)}
    with catalog.write_transaction() as change:
        change.execute("DELETE FROM settings WHERE name IN ('scanned', 'scan file') OR name LIKE 'checksum of scan-%'")
        change.execute("DELETE FROM unerased WHERE file = ?", [SCAN])
        for name, value in settings.items():
            change.set(name, value)


def _delete_unused_files(catalog: Catalog) -> None:
    with catalog.transaction() as view:
        used_path = _get_path(view)
    for path in list(catalog.store.iterdir()):
        if _FILE_NAME.fullmatch(path.name) and path != used_path:
            path.unlink()
