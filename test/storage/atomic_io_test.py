import fcntl
import os
import sys
from pathlib import Path

import pytest

from evolution.storage.atomic_io import replace_file


def test_replace_file_leaves_other_files_and_no_temporary_file(tmp_path):
    (tmp_path / "a.partial").write_text("mine")
    replace_file(tmp_path / "a", b"old")
    with pytest.raises(TypeError):
        replace_file(tmp_path / "a", None)
    assert {f.name: f.read_text() for f in tmp_path.iterdir()} == {"a": "old", "a.partial": "mine"}


def test_missing_directory_is_named_in_the_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no directory .*absent"):
        replace_file(tmp_path / "absent" / "a", b"")


def test_move_retries_on_permission_errors_and_syncs_the_directory(tmp_path, monkeypatch):
    errors, synced, replace = [PermissionError()] * 2, [], Path.replace

    def replace_as_on_windows(source, target):
        if errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    replace_file(file := tmp_path / "a", b"new")
    assert synced == [file.stat().st_ino, tmp_path.stat().st_ino]


def test_macos_flushes_the_drive_cache_for_the_file_and_its_directory(tmp_path, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(
            fcntl, "fcntl", lambda file, code: calls.append((os.fstat(file).st_ino, code))
        )
        replace_file(path := tmp_path / "a", b"new")
    assert calls == [(path.stat().st_ino, 51), (tmp_path.stat().st_ino, 51)]
