"""Long stages as many small jobs, which processes share and a killed command does not repeat."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
lazy from accelerate import Accelerator

from elip.runtime.progress import progress_bar, read_ahead

type Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Work:
    """Each job's result is a file in `folder`. Without a folder, the jobs simply run here."""

    folder: Path | None = None
    process: int = 0
    num_processes: int = 1
    wait_for_all: Callable[[], object] = int

    @classmethod
    def shared(cls, folder: Path, accelerator: Accelerator) -> Work:
        return cls(folder, accelerator.process_index, accelerator.num_processes, accelerator.wait_for_everyone)

    def given(self, *inputs: object) -> Work:
        """For jobs that also depend on `inputs`. Their results are kept apart from those for any other inputs."""
        return replace(
            self, folder=self.folder and self.folder / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        )

    def to_do(self, name: str, count: int) -> list[int]:
        """The numbers of this process's jobs, which are every nth, that are not done."""
        mine = range(self.process, count, self.num_processes)
        return [number for number in mine if not (self.folder and self._path(name, number).exists())]

    def _path(self, name: str, number: int) -> Path:
        return Path(self.folder or "", f"{name}-{number:07d}.npz")

    def run[Job](
        self, title: str | None, name: str, jobs: Sequence[Job], compute: Callable[[Job], Arrays], threads: int = 1
    ) -> Iterator[Arrays]:
        """Every process calls this with the same jobs, and can then read all results. A `title` shows a bar."""
        if self.folder is None:
            return map(compute, jobs)
        self.folder.mkdir(parents=True, exist_ok=True)
        to_do = self.to_do(name, len(jobs))

        def finish(number: int) -> None:
            save_arrays(self._path(name, number), compute(jobs[number]))

        with progress_bar(title, len(to_do), " parts") as bar:
            for _ in read_ahead(finish, to_do, 2 * threads, threads) if threads > 1 else map(finish, to_do):
                bar.update()
        self.wait_for_all()
        return (load_arrays(self._path(name, number)) for number in range(len(jobs)))


IN_MEMORY = Work()


def get_file_version(status: os.stat_result) -> tuple[int, ...]:
    """Returns values that change whenever the file's content does. `cp -p` and `rsync` restore mtime, but not ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def save_arrays(path: Path, arrays: Arrays) -> None:
    """The file is whole or absent, also after a power cut."""
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def load_arrays(path: Path) -> Arrays:
    with np.load(path) as file:
        return dict(file)
