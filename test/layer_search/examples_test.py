import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import evolution as ev
from examples import cifar10


def run_example(*arguments):
    root = Path(__file__).parents[2]
    process = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], cwd=root, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


def test_digits_example_learns_without_extra_output(tmp_path):
    process = run_example("examples.digits", "--time", "14s", "--trials", "1", "-o", tmp_path)
    assert ev.load(tmp_path).test_score > 0.5
    assert "Predicted" in process.stdout
    assert not any(word in process.stderr.lower() for word in ("tensorflow", "warning", "cuda"))


def test_cifar10_example_runs_on_an_npz_file(tmp_path):
    x, y = (
        np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype="uint8"),
        np.arange(60)[:, None] % 10,
    )
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x[:10], y_test=y[:10])
    run_example(
        "examples.cifar10", "-o", tmp_path / "logs", "--data", tmp_path / "data.npz", "--time", "1s"
    )
    assert ev.load(tmp_path / "logs").predict(x).shape == (60,)


def test_cifar10_names_the_data_option_when_offline(monkeypatch, tmp_path):
    def raise_offline_error():
        raise Exception("URL fetch failure")

    monkeypatch.setattr("keras.datasets.cifar10.load_data", raise_offline_error)
    monkeypatch.setattr(sys, "argv", ["cifar10", "-o", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"--data FILE\.npz"):
        cifar10.main()
