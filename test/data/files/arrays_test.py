import gc
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from evolution import FormatError
from evolution.data.files import read

X, Y = np.arange(24.0).reshape(4, 3, 2), np.array(["a", "b", "a", "b"])


def test_npz_provides_its_test_set_and_deletes_temporary_files(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", X_train=X, y_train=Y, X_test=X[:1], y_test=Y[:1])
    loaded = read(tmp_path / "d.npz")
    np.testing.assert_equal(loaded[:4], (X, Y, None, (X[:1], Y[:1])))
    temporary_file, view = Path(loaded.x.filename), np.asarray(loaded.x)[1:]
    del loaded
    gc.collect()
    assert temporary_file.exists()
    del view
    assert not temporary_file.exists()


def test_npy_is_memory_mapped_in_place(tmp_path):
    np.save(tmp_path / "x.npy", X)
    loaded = read(tmp_path / "x.npy")
    assert (Path(loaded.x.filename).name, loaded.y) == ("x.npy", None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "y contains Python objects"),
        ({"a": X, "b": Y}, "'a', 'b'"),
    ],
)
def test_pickles_and_unknown_array_names_raise(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(FormatError, match=message):
        read(tmp_path / "d.npz")


def test_npz_larger_than_free_disk_space_raises(tmp_path, monkeypatch):
    np.savez(tmp_path / "d.npz", x=X)
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(FormatError, match="TMPDIR"):
        read(tmp_path / "d.npz")


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="Lists memory maps.")
def test_temporary_file_is_unmapped_before_deletion(tmp_path, monkeypatch):
    unlink = Path.unlink

    def unlink_as_on_windows(path, **options):
        if str(path) in {mapping.path for mapping in psutil.Process().memory_maps()}:
            raise PermissionError(path)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_as_on_windows)
    np.savez(tmp_path / "d.npz", x=X)
    x = read(tmp_path / "d.npz").x
    path, views = Path(x.filename), [x[1:][1:], np.asarray(x[1:])[1:], x.reshape(-1).view()]
    del x
    while views:
        assert views.pop().max() == X.max()
    assert not path.exists()
