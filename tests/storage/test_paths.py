"""What may not be read is named as such, and never as missing."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elip import Index
from elip.storage.paths import exists
from elip.text import common_start


def without_privileges(job):
    """Root reads every file, so the job runs on a thread that has given up Linux's capabilities."""

    def run():
        if os.geteuid() == 0:
            version_3_and_this_thread, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(version_3_and_this_thread, no_capabilities) == 0
        return job()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@pytest.fixture(scope="module")
def stored(tmp_path_factory, data, run, scenes):
    folder = tmp_path_factory.mktemp("stored")
    for name, source in (("data", data), ("run", run), ("scenes", scenes[1].parent)):
        shutil.copytree(source, folder / name)
    Index.build(folder / "scenes/test", folder / "index", folder / "run")
    return folder


@pytest.mark.parametrize(
    ("closed", "command"),
    [
        ("index", "search index red"),
        ("index", "index scenes/test --out index"),
        ("index/store", "search index red"),
        ("index/store/catalog.sqlite", "search index red"),
        ("index/store/vectors", "search index red"),
        ("run", "search index red"),
        ("run/model", "eval scenes/test.csv --model run --out results"),
        ("run/model/mapper.safetensors", "eval scenes/test.csv --model run --out results"),
        ("run", "compare run"),
        ("data", "train --data data --out again"),
        ("data/shards", "inspect data"),
        ("data", "train --data data --config data/mine.yaml --out again"),
        ("scenes", "prepare scenes/test.csv --out prepared"),
        ("scenes", "download scenes/backbone"),
    ],
)
def test_a_closed_file_or_folder_is_not_reported_as_missing(monkeypatch, elip, stored, closed, command):
    monkeypatch.chdir(stored)
    mode = (stored / closed).stat().st_mode
    (stored / closed).chmod(0)
    try:
        printed = without_privileges(lambda: elip(*command.split(), fails=True))
    finally:
        (stored / closed).chmod(mode)
    assert closed in printed
    assert "Permission denied. Check that you have access" in printed


@pytest.mark.parametrize("name", ["", "gone", "pyproject.toml/below", "a\0b", "x" * 5000])
def test_what_cannot_be_there_is_simply_absent(name):
    assert not exists(name)


@given(st.lists(st.text("ab/", max_size=4), min_size=1, max_size=4))
def test_the_common_start_is_the_longest(texts):
    starts = (texts[0][:length] for length in range(5))
    assert common_start(texts) == max((start for start in starts if all(t.startswith(start) for t in texts)), key=len)
