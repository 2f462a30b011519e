import subprocess
import sys
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import evolution as ev
from evolution import weights
from evolution.core.errors import DirectoryError, FormatError
from evolution.storage.checkpoint import Checkpoint
from evolution.weights import api, objectives

evolve = partial(weights.evolve, generations=20, seed=0, verbose=False)


def flatten_weights(model):
    return np.concatenate(model.get_weights(), axis=None)


def compute_fitness(network):
    return -abs(network([1, 2, 3, 4])[0] - 0.5)


@pytest.mark.parametrize("on_data", [True, False])
def test_resumed_run_equals_an_uninterrupted_run(model, blobs, tmp_path, on_data):
    task = {"x": blobs[0], "y": blobs[1]} if on_data else {"fitness": compute_fitness}
    uninterrupted = evolve(model, **task)
    evolve(model, **task, generations=9, directory=tmp_path)
    # A script that runs again starts from other random weights.
    resumed = evolve(keras.models.clone_model(model), **task, directory=tmp_path)
    assert np.array_equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model))
    assert np.array_equal(resumed.history["sigma"], uninterrupted.history["sigma"])
    assert resumed.to_frame().loc[20, "best"] == uninterrupted.best.score
    assert resumed.best.score == uninterrupted.best.score == resumed.history["best"][-1]
    assert not np.array_equal(
        flatten_weights(evolve(model, **task, seed=1).model), flatten_weights(uninterrupted.model)
    )


def test_new_process_resumes_with_the_stored_seed(model, blobs, tmp_path):
    first = evolve(model, *blobs, generations=8, seed=7, directory=tmp_path)
    np.savez(tmp_path / "data.npz", *blobs)
    script = f"""
import keras, numpy
from evolution import weights
layers = keras.layers.Dense(8, activation="relu"), keras.layers.Dense(3, activation="softmax")
model = keras.Sequential([keras.Input((4,)), *layers])
data = numpy.load({str(tmp_path / "data.npz")!r}).values()
print(weights.evolve(model, *data, generations=20, directory={str(tmp_path)!r}).best.score)
"""
    score = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert float(score) == evolve(model, *blobs, seed=7).best.score < first.best.score


def test_resume_keeps_better_weights_from_the_previous_stop(tmp_path):
    def compute_peaked_fitness(network, seed):
        """Increase without bound, except on the validation seeds, which peak at ``optimum``."""
        output = network([1.0])[0]
        return output if seed >= 20 else -abs(output - optimum)

    def run_to_output(**options):
        result = evolve(model, fitness=compute_peaked_fitness, episodes=1, size=4, **options)
        return result.best.weights.sum()

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    optimum = 1e3
    optimum = run_to_output(generations=5)
    assert run_to_output(generations=5, directory=tmp_path) == pytest.approx(optimum)
    assert abs(run_to_output(generations=7) - optimum) > 0.01
    assert run_to_output(generations=7, directory=tmp_path) == pytest.approx(optimum)


def test_changed_layer_or_metric_raises_and_preserves_the_best_model(blobs, tmp_path):
    def run_evolution(scale=1.0, shift=0.0):
        body = keras.Sequential([keras.Input((4,)), keras.layers.Rescaling(scale)])
        model = keras.Sequential([keras.Input((4,)), body, keras.layers.Dense(1)])
        x, y = blobs
        evolve(model, x, y, metric=lambda y, o: np.std(y - o.T) + shift, directory=tmp_path)

    run_evolution()
    before = (tmp_path / "best.keras").read_bytes()
    with pytest.raises(DirectoryError, match=r"Rescaling\[0\]\.scale \(1.0 there, 2.0 here"):
        run_evolution(scale=2.0)
    with pytest.raises(DirectoryError, match="another model or metric"):
        run_evolution(shift=1.0)
    assert (tmp_path / "best.keras").read_bytes() == before


def test_changed_fitness_reevaluates_the_best_weights(model, tmp_path):
    evolve(model, fitness=lambda net: 100 + compute_fitness(net), generations=2, directory=tmp_path)
    options = {"generations": 3, "target": 50, "directory": tmp_path}
    result = evolve(model, fitness=lambda net: 0 + compute_fitness(net), **options)
    assert result.best.score <= 0
    assert (result.stop_reason, result.generations) == ("generations", 3)


def test_interrupt_returns_the_current_best(model):
    calls = iter(range(500))

    def interrupt_late(network):
        if next(calls, None) == 300:
            raise KeyboardInterrupt
        return compute_fitness(network)

    result = evolve(model, fitness=interrupt_late)
    assert result.stop_reason == "interrupted"
    output = result.model(np.array([[1, 2, 3, 4]])).numpy()[0, 0]
    assert result.best.score == pytest.approx(-abs(output - 0.5), abs=1e-6)


def test_directory_contains_the_model_and_tensorboard_events(blobs, tmp_path):
    norm = keras.layers.Normalization()
    norm.adapt(blobs[0])
    model = keras.Sequential([keras.Input((4,)), norm, keras.layers.Dense(3)])
    result = evolve(model, *blobs, directory=tmp_path)
    saved = keras.saving.load_model(tmp_path / "best.keras")
    assert np.array_equal(saved(blobs[0]), result.model(blobs[0]))

    events = EventAccumulator(str(tmp_path / "tensorboard" / "weights")).Reload()
    assert [point.value for point in events.Scalars("mean")] == pytest.approx(
        result.history["mean"]
    )
    assert set(events.Tags()["scalars"]) == {"best", "mean", "sigma", "accuracy"}
    assert events.Histograms("true_probability")[-1].histogram_value.num == len(blobs[1])
    assert b"correct" in events.Tensors("classes")[-1].tensor_proto.string_val[0]


@pytest.mark.parametrize("on_data", [True, False])
def test_load_restores_the_result(model, blobs, tmp_path, on_data):
    task = (
        {"x": blobs[0], "y": blobs[1], "test_data": blobs}
        if on_data
        else {"fitness": compute_fitness}
    )
    result, loaded = evolve(model, **task, generations=3, directory=tmp_path), ev.load(tmp_path)
    np.testing.assert_equal(loaded.best, result.best)
    np.testing.assert_equal(flatten_weights(loaded.model), flatten_weights(result.model))
    for name in "metric", "direction", "test_score", "stop_reason", "evaluations", "directory":
        assert getattr(loaded, name) == getattr(result, name)
    (tmp_path / "best.keras").write_bytes(b"cut short")
    with pytest.raises(FormatError, match=r"best\.keras is damaged"):
        _ = weights.load(tmp_path).model


def test_changed_configuration_raises_with_the_key(model, blobs, tmp_path):
    x, y = blobs
    evolve(model, x, y, generations=1, directory=tmp_path)
    for name, change in {
        "data": {"x": x + 1},
        "model": {"model": keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])},
        "strategy": {"strategy": weights.PBIL()},
        "metric": {"metric": "accuracy"},
        "size": {"size": 8},
        "seed": {"seed": 1},
    }.items():
        with pytest.raises(DirectoryError, match=f"another {name}"):
            evolve(**{"model": model, "x": x, "y": y} | change, directory=tmp_path)


def test_added_layer_or_changed_objective_type_raises(model, blobs, tmp_path):
    evolve(model, fitness=compute_fitness, generations=1, directory=tmp_path)
    with pytest.raises(DirectoryError, match="another objective"):
        evolve(model, *blobs, metric="accuracy", directory=tmp_path)
    model.add(keras.layers.ReLU())
    with pytest.raises(DirectoryError, match=r"another model .*ReLU\[2\] here"):
        evolve(model, fitness=compute_fitness, directory=tmp_path)


def test_resume_uses_the_defaults_that_the_run_began_with(model, blobs, tmp_path, monkeypatch):
    options = {"strategy": weights.PBIL(sigma=0.5), "metric": "accuracy"}
    expected = evolve(model, *blobs, **options, generations=8)
    evolve(model, *blobs, **options, generations=4, directory=tmp_path)
    monkeypatch.setattr(api, "DEFAULT_SIZE", 10)
    monkeypatch.setattr(objectives, "DEFAULT_BATCH_SIZE", 5)
    resumed = evolve(model, *blobs, generations=8, directory=tmp_path)
    assert np.array_equal(resumed.best.weights, expected.best.weights)


def test_newer_checkpoint_schema_raises(model, tmp_path):
    evolve(model, fitness=compute_fitness, generations=1, directory=tmp_path)
    arrays, values = Checkpoint.from_file(path := tmp_path / "checkpoint.npz")
    path.write_bytes(Checkpoint(arrays, values | {"version": 3}).to_bytes())
    with pytest.raises(FormatError, match="version 3"):
        weights.load(tmp_path)
