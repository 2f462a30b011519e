import shutil
from dataclasses import replace

import numpy as np
import pytest

import evolution as ev


@pytest.fixture(scope="module")
def uninterrupted(rings, fast_search_options, tmp_path_factory):
    return ev.search(
        *rings, trials=4, directory=tmp_path_factory.mktemp("run"), **fast_search_options
    )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_resume_with_a_larger_budget_equals_an_uninterrupted_run(
    uninterrupted, rings, fast_search_options, tmp_path
):
    first = ev.search(
        *rings, trials=2, directory=tmp_path, constraints=[ev.MaxDepth(99)], **fast_search_options
    )
    second = ev.search(
        *rings, trials=4, directory=tmp_path, **fast_search_options | {"seed": None, "workers": 1}
    )
    assert second.trials == uninterrupted.trials
    assert second.seconds > first.seconds
    assert second.validation_score >= first.validation_score


def test_completed_run_is_loaded_without_training(uninterrupted, rings, fast_search_options):
    before = read_files(uninterrupted.directory)
    again = ev.search(*rings, trials=4, directory=uninterrupted.directory, **fast_search_options)
    assert str(again) == str(uninterrupted)
    assert read_files(uninterrupted.directory) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: {"seed": 1}, r"another seed \(0 there, 1 here\)"),
        (lambda o: {"x": o["x"] + 1}, "data has changed"),
        (lambda o: {"metric": "f1"}, "another metric"),
        (lambda o: {"space": None}, "another space"),
        (lambda o: {"recipe": replace(o["recipe"], batch_size=8)}, "another recipe.batch_size"),
        (lambda o: {"constraints": [ev.MaxParams(500)]}, "looser constraints"),
    ],
)
def test_changed_configuration_raises_with_the_key(
    uninterrupted, rings, fast_search_options, change, message
):
    options = fast_search_options | {
        "x": rings[0],
        "y": rings[1],
        "trials": 9,
        "directory": uninterrupted.directory,
    }
    before = read_files(uninterrupted.directory)
    with pytest.raises(ev.DirectoryError, match=message):
        ev.search(**options | change(options))
    assert read_files(uninterrupted.directory) == before


def test_missing_model_and_corrupt_labels_are_recovered(
    uninterrupted, rings, fast_search_options, tmp_path
):
    copy = shutil.copytree(uninterrupted.directory, tmp_path / "copy")
    (copy / "best.keras").unlink()
    (copy / "best.json").write_text("{")
    with pytest.raises(ev.FormatError, match=r"best\.keras is damaged or missing"):
        ev.load(copy).predict(rings[0])
    again = ev.search(*rings, trials=4, directory=copy, **fast_search_options)
    assert (copy / "best.json").read_text() == (uninterrupted.directory / "best.json").read_text()
    np.testing.assert_array_equal(
        again.predict_proba(rings[0]), uninterrupted.predict_proba(rings[0])
    )


def test_a_users_file_is_never_overwritten(rings, fast_search_options, tmp_path):
    (tmp_path / "best.keras").write_text("mine")
    with pytest.raises(ev.DirectoryError, match="would overwrite"):
        ev.search(*rings, trials=1, directory=tmp_path, **fast_search_options)
    assert (tmp_path / "best.keras").read_text() == "mine"


@pytest.mark.parametrize("pattern", ["best.keras", "weights/*.npz"])
def test_either_copy_of_the_model_recovers_the_other(
    uninterrupted, rings, fast_search_options, tmp_path, pattern
):
    copy = shutil.copytree(uninterrupted.directory, tmp_path / "copy")
    for file in copy.glob(pattern):
        file.write_bytes(file.read_bytes()[:1000])
    with pytest.warns(RuntimeWarning, match="damaged"):
        again = ev.search(*rings, trials=4, directory=copy, **fast_search_options)
    if pattern != "best.keras":  # Only the weights that were just recovered can bring it back.
        (copy / "best.keras").unlink()
        again = ev.search(*rings, trials=4, directory=copy, **fast_search_options)
    np.testing.assert_array_equal(
        again.predict_proba(rings[0]), uninterrupted.predict_proba(rings[0])
    )


def test_unrecoverable_corruption_raises_with_a_remedy(
    uninterrupted, rings, fast_search_options, tmp_path
):
    copy = shutil.copytree(uninterrupted.directory, tmp_path / "copy")
    shutil.rmtree(copy / "weights")
    (copy / "best.keras").write_bytes(b"cut")
    with pytest.raises(ev.FormatError, match="both damaged or missing"):
        ev.search(*rings, trials=4, directory=copy, **fast_search_options)
    (copy / "run.sqlite").write_bytes(b"")
    with pytest.raises(ev.FormatError, match=r"it is empty.*still use best\.json and best\.keras"):
        ev.load(copy)
