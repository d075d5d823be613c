"""Outputs that are never half-written, never replaced by accident, and carry a format version."""

import csv
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from elip.errors import ElipError, first_line
from elip.storage.migrations import FIRST_VERSION, Format
from elip.storage.paths import exists, is_dir, is_file
from elip.storage.written import VERSION_KEY, files_below, record_name, remove_written, write_record, written_files

_WHOLE, _CLEARED = ".whole", ".cleared"
"""Two marker files in the staging folder. The first says that the new entries are complete, and the second that the old
ones have been removed."""
_FIRST_WRITE = ".first-write"
"""A marker file of a command that ran without --overwrite and reached the final move. If it is killed there, the same
command must succeed when it is run again, so the recovered output may be replaced."""
_LOCK_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Output:
    """The entries that a command writes into `folder`. Nothing else there is touched."""

    folder: Path
    entries: tuple[str, ...]
    """Files and folders, of which only the last is required. It is written last, and so marks the output as
    finished."""
    overwrite: bool = False

    @property
    def staging(self) -> Path:
        return self.folder / ".elip-unfinished"

    def recover(self) -> None:
        """Completes the final move of a command that was killed during it, and removes its staging directory."""
        self._complete_move(keep_first_write=False)

    def _is_move_pending(self) -> bool:
        return any((self.staging / mark).exists() for mark in (_WHOLE, _CLEARED))

    def _complete_move(self, *, keep_first_write: bool) -> None:
        # Another rank may complete the move and then hold the lock until it ends, so this must not wait for the lock.
        while self._is_move_pending():
            with suppress(Timeout), FileLock(self.staging / "lock", timeout=_LOCK_POLL_SECONDS):
                if self._is_move_pending():
                    self._move_into_place()
                    if not (keep_first_write and (self.staging / _FIRST_WRITE).exists()):
                        shutil.rmtree(self.staging, ignore_errors=True)

    @property
    def marker(self) -> str:
        return self.entries[-1]

    def _move_into_place(self) -> None:
        """File by file, so that what the user keeps among them stays. After a kill, it can simply be run again."""
        staging = self.staging
        if (staging / _WHOLE).exists():
            remove_written(self.folder, self.marker, self.entries)
            (staging / _WHOLE).rename(staging / _CLEARED)
        if (staging / _CLEARED).exists():
            for name in sorted(files_below(staging, (record_name(self.marker), *self.entries)), key=self.marker.__eq__):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staging / name, self.folder / name)
            for name in self.entries:
                shutil.rmtree(staging / name, ignore_errors=True)  # only empty folders are left
            (staging / _CLEARED).unlink()

    def _refuse_to_replace(self, names: Iterable[str]) -> None:
        present = {name for name in names if is_file(self.folder / name)}
        if theirs := present.difference(written_files(self.folder, self.marker, self.entries)):
            raise ElipError(f"{self.folder / min(theirs)} was not written by elip. Move it, or choose another --out.")

    def check(self) -> None:
        if exists(self.folder) and not is_dir(self.folder):
            raise ElipError(f"{self.folder} is a file. Give --out a folder.")
        self._complete_move(keep_first_write=True)
        taken = [self.folder / name for name in self.entries if exists(self.folder / name)]
        marker = self.folder / self.marker
        if taken and not (is_file(marker) and VERSION_KEY.encode() in marker.read_bytes()):
            raise ElipError(f"{taken[0]} already exists and is not a finished output of elip. Choose another --out.")
        if taken and not (self.overwrite or (self.staging / _FIRST_WRITE).exists()):
            raise ElipError(f"{marker} already exists. Choose another --out, or pass --overwrite to replace it.")
        self._refuse_to_replace(self.entries)

    @contextmanager
    def staged(self, keep_on_failure: str | None = None) -> Iterator[Path]:
        """A folder to write the entries into. They replace the old ones only if the block writes the last.

        Otherwise it is removed, unless it holds the entry `keep_on_failure`.
        """
        staging = self.staging
        staging.mkdir(parents=True, exist_ok=True)
        lock = FileLock(staging / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise ElipError(f"Another elip command is writing to {self.folder}. Choose another --out.") from error
        try:
            self._move_into_place()
            self.check()
            for leftover in set(staging.iterdir()) - {staging / "lock", staging / _FIRST_WRITE}:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield staging
            if (staging / self.marker).exists():
                names = files_below(staging, self.entries)
                self._refuse_to_replace(names)
                write_record(staging, self.marker, names)
                for name in (*names, record_name(self.marker)):
                    _flush_to_disk(staging / name)
                if not self.overwrite:
                    (staging / _FIRST_WRITE).touch()
                (staging / _WHOLE).touch()
                self._move_into_place()
        finally:
            if not any((staging / name).exists() for name in (keep_on_failure, _WHOLE, _CLEARED) if name):
                shutil.rmtree(staging, ignore_errors=True)
            lock.release()


def check_new_files(*paths: Path, overwrite: bool) -> None:
    for path in paths:
        if is_dir(path):
            raise ElipError(f"{path} is a folder. Give --out a file name.")
        if exists(path) and not overwrite:
            raise ElipError(f"{path} already exists. Choose another --out, or pass --overwrite to replace it.")


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise ElipError(f"{path} is to be a picture. End its name in .png, .jpg or .webp.")


@contextmanager
def whole_file(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """A file to write, beside `path` or in `scratch`. It takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = (scratch or path.parent) / f".unfinished-{os.getpid()}-{path.name}"
    try:
        yield unfinished
        _flush_to_disk(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8", errors="replace", newline="")


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets the leading apostrophe that marks it as text."""
    csv.writer(file).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell for cell in row]
        for row in rows
    )


def save_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with whole_file(path) as unfinished, unfinished.open("w", encoding="utf-8", errors="replace", newline="") as file:
        write_csv(file, rows)


def to_plain(value: Any) -> Any:
    """Dataclasses, tuples and paths as the lists, dicts and strings that JSON holds."""
    return TypeAdapter(type(value)).dump_python(value, mode="json")


def write_versioned(path: Path, content: Any, format: Format = FIRST_VERSION) -> None:
    text = json.dumps({VERSION_KEY: format.version, **to_plain(content)}, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def read_stored(path: Path) -> tuple[dict[str, Any], int]:
    """The content as it was written, and its format's version."""
    try:
        content = json.loads(path.read_bytes())
        return content, content.pop(VERSION_KEY)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ElipError(f"{path} is damaged or was not written by elip ({first_line(error)}).") from error


def read_versioned[Stored](path: Path, kind: type[Stored], format: Format = FIRST_VERSION) -> Stored:
    try:
        return TypeAdapter(kind).validate_python(format.upgraded(*read_stored(path), path))
    except ValidationError as error:
        raise ElipError(f"{path} is damaged: {describe_invalid(error)}. Make it again.") from error


def describe_invalid(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
