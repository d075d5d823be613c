"""The files of a folder that are the user's own."""

import os
from itertools import filterfalse
from pathlib import Path

from elip.data.sources.reading import Reading
from elip.data.sources.rows import is_image_name, is_parquet, is_tar
from elip.storage.written import USUAL_FILES, is_marked_picture, outputs_among, record_name, written_files

SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "~snapshot", "__macosx"),
    *("$recycle.bin", "recycler", "system volume information", "network trash folder", "lost+found"),
}
"""The bins, snapshots and thumbnails of file servers and operating systems, in lower case."""
OUTPUTS = "files that elip itself wrote"


def visible_files(folder: Path, reading: Reading | None = None) -> list[str]:
    """Relative names, sorted. Links to folders are followed, each folder once."""
    reading, seen = reading or Reading(), {folder.resolve()}
    files: list[str] = []

    def pass_over(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise error
        reading.skip("folders that cannot be read", f"{error.filename} ({error.strerror})")

    def is_wanted(path: Path) -> bool:
        if path.name.startswith(".") or path.name.lower() in SYSTEM_FOLDERS:
            reading.skip("hidden folders, bins and thumbnails", path)
        elif (real := path.resolve()) in seen:
            reading.skip("links to folders that were already read", path)
        else:
            seen.add(real)
            return True
        return False

    for parent, folders, names in os.walk(folder, onerror=pass_over, followlinks=True):
        folders[:] = [name for name in sorted(folders) if is_wanted(Path(parent, name))]
        prefix = Path(parent).relative_to(folder)
        hidden = {name for name in names if name.startswith(".")}
        reading.skip("hidden files", count=len(hidden))
        for name in filterfalse(hidden.__contains__, names):
            if record_name(name) in hidden and is_marked_picture(Path(parent, name)):
                reading.skip(OUTPUTS, prefix / name)
            else:
                files.append((prefix / name).as_posix())
    return _without_outputs(folder, sorted(files), reading)


def _without_outputs(folder: Path, files: list[str], reading: Reading) -> list[str]:
    outputs = outputs_among(folder, files)
    outputs |= _find_recorded_tables(folder, files, outputs)
    others = [name for name in files if name not in outputs]
    is_named = any("/" not in name for name in outputs)
    if is_named and not any(is_image_name(name) or is_tar(name) or is_parquet(name) for name in others):
        return files  # the source is that output itself
    for name in sorted(outputs):
        reading.skip(OUTPUTS, name)
    return others


def _find_recorded_tables(directory: Path, files: list[str], outputs: set[str]) -> set[str]:
    """Returns the Parquet files that the record of an output lists. An output's tables depend on its source."""
    tables: set[str] = set()
    for output in outputs:
        if (marker := output.rpartition("/")[2]) in USUAL_FILES:
            prefix = output.removesuffix(marker)
            entries = [name.removeprefix(prefix) for name in files if name.startswith(prefix) and is_parquet(name)]
            tables.update(prefix + name for name in written_files(directory / prefix, marker, entries))
    return tables
