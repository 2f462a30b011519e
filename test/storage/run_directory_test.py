import errno
import fcntl
import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from evolution.core.errors import DirectoryError, FormatError
from evolution.storage.run_directory import DATABASE_FILE_NAME, RunDirectory

PROBLEM = {"mode": "test", "recipe": {"rate": 0.1, "shape": (2, 3)}}


@pytest.fixture
def run_path(tmp_path):
    with RunDirectory.open_for_writing(tmp_path, PROBLEM) as run:
        run.commit({1: "second", 0: "first"}, elapsed=3.5)
        run.save_arrays("weights/a.npz", {"1/2:kernel": np.arange(3)})
    return tmp_path


def test_stored_values_are_available_on_resume(run_path):
    with RunDirectory.open_for_writing(run_path, PROBLEM) as run:
        assert run.read_records() == ["first", "second"]
        assert run.get_value("elapsed") == 3.5
        assert run.load_arrays("weights/a.npz")["1/2:kernel"].tolist() == [0, 1, 2]


def test_changed_configuration_raises_and_modifies_nothing(run_path):
    before = (run_path / DATABASE_FILE_NAME).read_bytes()
    with pytest.raises(DirectoryError, match=r"recipe\.rate \(0.1 there, 0.2 here\)"):
        RunDirectory.open_for_writing(
            run_path, PROBLEM | {"recipe": {"rate": 0.2, "shape": (2, 3)}}
        )
    assert (run_path / DATABASE_FILE_NAME).read_bytes() == before
    RunDirectory.open_for_writing(run_path, PROBLEM).__exit__(None, None, None)


def test_lock_rejects_a_second_writer_but_allows_readers(run_path):
    with RunDirectory.open_for_writing(run_path, PROBLEM):
        with pytest.raises(DirectoryError, match="in use"):
            RunDirectory.open_for_writing(run_path, PROBLEM)
        with RunDirectory.open_for_reading(run_path) as run:
            assert run.get_value("elapsed") == 3.5


def test_existing_user_file_is_not_overwritten(tmp_path):
    (tmp_path / "best.keras").write_text("mine")
    with pytest.raises(DirectoryError, match=r"best\.keras"):
        RunDirectory.open_for_writing(tmp_path, PROBLEM, owns=["best.keras"])
    assert [path.name for path in tmp_path.iterdir()] == ["best.keras"]


def test_newer_format_version_raises(run_path):
    with closing(sqlite3.connect(run_path / DATABASE_FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(FormatError, match="version 99"):
        RunDirectory.open_for_reading(run_path)


def test_full_disk_error_names_the_directory_and_preserves_data(run_path):
    def exceed_page_limit():
        with RunDirectory.open_for_writing(run_path, PROBLEM) as run:
            run._database.execute("PRAGMA max_page_count = 1")
            run.commit({2: "x" * 100_000}, elapsed=9)

    with pytest.raises(OSError, match="A disk is full") as caught:
        exceed_page_limit()
    assert str(run_path) in str(caught.value)
    with RunDirectory.open_for_writing(run_path, PROBLEM) as run:
        assert (run.read_records(), run.get_value("elapsed")) == (["first", "second"], 3.5)


def test_checksum_detects_a_modified_value(run_path):
    (run_path / DATABASE_FILE_NAME).write_bytes(
        (run_path / DATABASE_FILE_NAME).read_bytes().replace(b"3.5", b"3.6")
    )
    with (
        pytest.raises(FormatError, match=DATABASE_FILE_NAME),
        RunDirectory.open_for_reading(run_path) as run,
    ):
        run.get_value("elapsed")


@pytest.mark.parametrize("name", [DATABASE_FILE_NAME, "weights/a.npz"])
@pytest.mark.parametrize("length", [0, 50])
def test_truncated_file_is_named_in_the_error(run_path, name, length):
    (run_path / name).write_bytes((run_path / name).read_bytes()[:length])
    with (
        pytest.raises(FormatError, match=name),
        RunDirectory.open_for_writing(run_path, PROBLEM) as run,
    ):
        run.load_arrays("weights/a.npz")


def test_keys_that_only_one_side_has_are_skipped(run_path):
    problem = {"mode": "test", "added": 1, "recipe": {"rate": 0.1, "added": 2}}
    with RunDirectory.open_for_writing(run_path, problem) as run:
        with pytest.raises(DirectoryError, match=r"recipe\.added \(None there, 2 here\)"):
            run.check_config(problem, exact=["recipe.added"])
        with pytest.raises(DirectoryError, match="another recipe "):
            run.check_config(problem, exact=["recipe"])


@pytest.mark.parametrize(
    "write",
    [lambda run: run.commit(a=1), lambda run: run.write_file("a", b""), RunDirectory.clear_records],
)
def test_version_1_opens_and_becomes_version_2_at_the_first_write(run_path, write):
    with closing(sqlite3.connect(run_path / DATABASE_FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 1")
        with RunDirectory.open_for_writing(run_path, PROBLEM) as run:
            assert run.read_records() == ["first", "second"]
            assert database.execute("PRAGMA user_version").fetchone() == (1,)
            write(run)
        assert database.execute("PRAGMA user_version").fetchone() == (2,)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_locks_raises_before_a_run_is_created(tmp_path, monkeypatch, code):
    def reject_lock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", reject_lock)
    with pytest.raises(DirectoryError, match=r"does not support file locks.*local disk"):
        RunDirectory.open_for_writing(tmp_path, PROBLEM)
    assert not (tmp_path / DATABASE_FILE_NAME).exists()


def test_database_commits_use_full_fsync(run_path):
    with RunDirectory.open_for_writing(run_path, PROBLEM) as run:
        assert run._database.execute("PRAGMA fullfsync").fetchone() == (1,)
