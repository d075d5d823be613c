import os
from itertools import count

import pytest

from elip import ElipError
from elip.storage.outputs import Output, write_versioned

ENTRIES = ("shards", "manifest.json")


def write(output, text, fail=False, **options):
    with output.staged(**options) as staging:
        (staging / "shards").write_text(text)
        if fail:
            raise KeyboardInterrupt
        write_versioned(staging / "manifest.json", {})


def test_only_a_whole_output_replaces_the_old_one_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(Output(tmp_path, ENTRIES), "old")
    again = Output(tmp_path, ENTRIES, overwrite=True)
    with pytest.raises(KeyboardInterrupt):
        write(again, "half", fail=True)
    assert (tmp_path / "shards").read_text() == "old"
    with pytest.raises(KeyboardInterrupt):
        write(again, "half", fail=True, keep_on_failure="shards")
    assert (again.staging / "shards").read_text() == "half"
    write(again, "new", keep_on_failure="shards")
    assert (tmp_path / "shards").read_text() == "new"
    assert {path.name for path in tmp_path.iterdir()} == {*ENTRIES, ".manifest.json.written", "notes.txt"}


@pytest.mark.parametrize("name", ENTRIES)
def test_overwrite_never_replaces_what_elip_did_not_write(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ElipError, match="not a finished output"):
        write(Output(tmp_path, ENTRIES, overwrite=True), "new")
    assert (tmp_path / name).read_text() == "{}"


def test_two_commands_cannot_share_a_folder(tmp_path):
    output = Output(tmp_path, ("manifest.json",))
    with output.staged() as staging:
        write_versioned(staging / "manifest.json", {})
        with pytest.raises(ElipError, match="Another elip command"):
            write(output, "second")
    assert (tmp_path / "manifest.json").exists()


def interrupt_file_operation(monkeypatch, changes):
    """Raises KeyboardInterrupt in place of the rename or unlink that follows `changes` others."""
    done = count()

    def dying(change):
        def call(*arguments, **options):
            if next(done) == changes:
                raise KeyboardInterrupt
            change(*arguments, **options)

        return call

    for name in ("rename", "unlink"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))


@pytest.mark.parametrize("changes", range(8))
def test_a_kill_while_the_output_is_moved_into_place_is_made_good(monkeypatch, tmp_path, changes):
    write(Output(tmp_path, ENTRIES), "old")
    interrupt_file_operation(monkeypatch, changes)
    with pytest.raises(KeyboardInterrupt):
        write(Output(tmp_path, ENTRIES, overwrite=True), "new")
    with pytest.raises(ElipError, match="pass --overwrite"):
        Output(tmp_path, ENTRIES).check()
    assert (tmp_path / "shards").read_text() == "new"
    assert not Output(tmp_path, ENTRIES).staging.exists()


@pytest.mark.parametrize("changes", range(6))
def test_command_killed_during_its_first_write_can_be_repeated(monkeypatch, tmp_path, changes):
    output = Output(tmp_path, ENTRIES)
    interrupt_file_operation(monkeypatch, changes)
    with pytest.raises(KeyboardInterrupt):
        write(output, "killed")
    output.check()
    assert (tmp_path / "shards").read_text() == "killed"
    with output.staged():
        output.check()  # as another rank does, while rank 0 holds the lock
        (output.staging / "shards").write_text("repeated")
        write_versioned(output.staging / "manifest.json", {})
    assert (tmp_path / "shards").read_text() == "repeated"
    assert not output.staging.exists()
    with pytest.raises(ElipError, match="pass --overwrite"):
        output.check()


def test_recover_finalizes_the_output(monkeypatch, tmp_path):
    output = Output(tmp_path, ENTRIES)
    interrupt_file_operation(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        write(output, "killed")
    output.recover()
    assert {path.name for path in tmp_path.iterdir()} == {*ENTRIES, ".manifest.json.written"}
