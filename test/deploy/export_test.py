import json
import logging
import random
import runpy
import sys

import keras
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

import evolution as ev
from evolution import layers as L
from evolution.deploy import ExportError, onnx_export

CODE_LIKE_LABEL = '"""\'\nraise SystemExit  # ç\\'
MAX_FILE_SIZE = 7_000


@pytest.fixture(scope="module")
def bar_images():
    """Noisy grayscale images with a bright row, a bright column or neither."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 150, (400, 8, 8), np.uint8), np.arange(400) % 3
    x[y == 0, 3] += 100
    x[y == 1, :, 3] += 100
    return x, np.array([CODE_LIKE_LABEL, "column", "none"])[y]


@pytest.fixture(scope="module")
def result(bar_images, tmp_path_factory):
    conv = L.Conv(ev.IntRange(2, 32, start=32), name=CODE_LIKE_LABEL)
    return ev.search(
        *bar_images,
        space=ev.FixedEdge.chain(conv, ev.FixedEdge.parallel(L.Identity(), L.Conv()), L.Flatten()),
        constraints=[ev.MaxFileSize(MAX_FILE_SIZE, int8=True)],
        recipe=ev.Recipe(trial_steps=60, finish=False, augment=[]),
        trials=1,
        seed=0,
        directory=tmp_path_factory.mktemp("run"),
        verbose=False,
    )


def run_exported_file(file, x):
    """Return the outputs of ``file`` for ``x``, computed without importing Evolution."""
    x = np.asarray(x, np.float32)
    if file.suffix == ".onnx":
        return onnxruntime.InferenceSession(file).run(["output"], {"input": x})[0]
    if file.suffix == ".tflite":
        run = Interpreter(str(file)).get_signature_runner()
        return np.concatenate([run(input=row)["output"] for row in x[:, None]])
    if file.suffix == ".py":
        return runpy.run_path(str(file))["load_model"]().predict_on_batch(x)
    return keras.saving.load_model(file).predict_on_batch(x)


@pytest.mark.parametrize("suffix", [".keras", ".onnx", ".tflite", ".py"])
def test_export_matches_model_without_side_effects(result, bar_images, suffix, tmp_path, capfd):
    def get_global_state():
        log = logging.root
        return (
            random.getstate(),
            keras.config.dtype_policy().name,
            log.handlers[:],
            log.level,
        )

    before, layers = get_global_state(), keras.backend.get_uid("conv2d")
    report = ev.export(result.directory, tmp_path / "new" / f"model{suffix}")
    assert capfd.readouterr() == ("", "")
    assert (get_global_state(), keras.backend.get_uid("conv2d")) == (before, layers + 1)
    assert set(report.file.parent.iterdir()) == {report.file, *report.companions}
    assert json.loads(json.dumps(report.to_dict()))["size"] == report.file.stat().st_size
    x = bar_images[0][:9]
    assert run_exported_file(report.file, x) == pytest.approx(result.predict_proba(x), abs=1e-4)


def test_int8_export_meets_size_limit_and_is_scored_on_test_set(result, bar_images, tmp_path):
    report = ev.export(result, tmp_path / "model.tflite", int8=True, data=bar_images)
    assert 0.8 * MAX_FILE_SIZE < report.file.stat().st_size <= MAX_FILE_SIZE
    assert report.scores.rows == "test rows of the search"
    assert report.scores.original == result.test_score
    assert report.scores.exported > 0.9
    assert report.difference > 0


def test_new_data_is_split_into_calibration_and_scoring_samples(
    result, bar_images, tmp_path, monkeypatch
):
    from evolution.deploy import exporting, tflite_export

    x, y = bar_images[0][:100], bar_images[1][:100]
    calibration_batches, convert = [], tflite_export.convert_model
    # Calibration on constant images degrades the file, so its score differs from the model's.
    monkeypatch.setattr(
        tflite_export,
        "convert_model",
        lambda model, x: calibration_batches.append(x) or convert(model, 0 * x + 80),
    )
    np.savez(tmp_path / "data.npz", x=x, y=y)
    report = exporting.export(result, tmp_path / "m.tflite", int8=True, data=tmp_path / "data.npz")
    is_scored = ~(x[:, None] == calibration_batches[0]).all(axis=(2, 3)).any(axis=1)
    predicted = np.array(result.classes)[
        run_exported_file(report.file, x[is_scored]).argmax(axis=1)
    ]
    assert report.scores.size == is_scored.sum() == 50
    assert report.scores.exported == np.mean(predicted == y[is_scored]) != report.scores.original
    assert "bias the score" in str(report)


def test_python_export_escapes_labels(result, tmp_path):
    file = ev.export(result, tmp_path / "model.py").file
    assert runpy.run_path(str(file))["CLASSES"] == result.classes
    assert "import evolution" not in file.read_text()


def test_export_with_mismatched_outputs_is_not_written(result, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "convert_model", lambda model: b"")
    monkeypatch.setattr(onnx_export, "load_model", lambda content: lambda x: np.zeros((len(x), 3)))
    (file := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ExportError, match="outputs differ"):
        ev.export(result, file)
    assert file.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.h5", {}, "suffix must be one of"),
        ("model.onnx", {"int8": True}, "int8 requires the tflite"),
        ("model.tflite", {"int8": True}, "Pass data="),
        ("model.tflite", {"data": np.zeros((5, 3))}, "must have shape"),
        ("mine.py", {}, "mine.py exists"),
        ("other.py", {}, "other.weights.h5 exists"),
        ("mine.keras", {}, "mine.keras exists"),
    ],
)
def test_invalid_export_raises_and_preserves_existing_files(
    result, tmp_path, name, options, message
):
    for existing_name in ("mine.py", "mine.keras", "other.weights.h5"):
        (tmp_path / existing_name).write_text("mine")
    with pytest.raises(ValueError, match=message):
        ev.export(result, tmp_path / name, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"] * 3


def test_export_replaces_its_own_unmodified_file(result, tmp_path):
    file = ev.export(result, tmp_path / "model.tflite").file
    float_content = file.read_bytes()
    ev.export(result, file, int8=True, data=np.arange(128).reshape(2, 8, 8))
    assert file.read_bytes() != float_content


@pytest.mark.parametrize("suffix", [".keras", ".onnx", ".tflite", ".py"])
def test_export_ignores_global_keras_config(
    result, bar_images, suffix, tmp_path, custom_keras_config
):
    file = ev.export(result.directory, tmp_path / f"model{suffix}").file
    x = bar_images[0][:9]
    assert run_exported_file(file, x) == pytest.approx(result.predict_proba(x), abs=1e-4)
    assert keras.config.image_data_format() == "channels_first"
    assert (keras.config.floatx(), keras.config.dtype_policy().name) == (
        "float16",
        "mixed_bfloat16",
    )


def test_missing_package_raises_with_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(ImportError, match="pip install ai-edge-litert"):
        ev.export(tmp_path, tmp_path / "model.tflite")
    with pytest.raises(ImportError, match="pip install ai-edge-litert"):
        ev.MaxFileSize(1000)
