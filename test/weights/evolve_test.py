import math
from functools import partial

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from keras import layers
from sklearn.metrics import accuracy_score, f1_score, log_loss, mean_absolute_error

import evolution as ev
from evolution import weights
from evolution.core.errors import SearchError
from evolution.data.metrics import BUILT_IN
from examples import evolve_weights

evolve = partial(weights.evolve, generations=60, seed=0, verbose=False)
both_strategies = pytest.mark.parametrize("strategy", [weights.ES(), weights.PBIL()], ids=repr)


def build_model(*model_layers, shape=(4,)):
    return keras.Sequential([keras.Input(shape), *model_layers])


@both_strategies
def test_classifier_learns_and_reported_metrics_match_the_model(model, blobs, strategy):
    x, y = blobs
    result = evolve(model, x[:150], y[:150], validation_data=(x[150:], y[150:]), strategy=strategy)
    probabilities = np.asarray(result.model(x[150:]))
    assert result.best.classes.accuracy == np.mean(probabilities.argmax(axis=1) == y[150:]) > 0.9
    assert result.metric == "log_loss"
    loss = -np.log(probabilities[np.arange(50), y[150:]]).mean()
    assert result.best.score == pytest.approx(loss, abs=1e-5)


@both_strategies
@pytest.mark.parametrize("unit", [1, 10_000])
def test_regression_learns_at_any_target_scale(strategy, unit):
    x = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    y = unit * (x[:, 0] * x[:, 1] + 1)
    model = build_model(layers.Dense(16, activation="relu"), layers.Dense(1), shape=(2,))
    result = evolve(model, x, y, strategy=strategy, generations=400)
    assert (result.metric, result.best.classes) == ("mse", None)
    assert result.best.score < 0.1 * y.var()


@both_strategies
def test_fitness_is_optimized_to_high_precision(strategy):
    def compute_distance(network):
        return np.abs(network([1, 2, 3, 4]) - [1, -1]).max()

    options = {"direction": "minimize", "target": 1e-3, "generations": 400}
    result = evolve(
        build_model(layers.Dense(2)), fitness=compute_distance, strategy=strategy, **options
    )
    assert result.stop_reason == "target"
    assert result.model(np.array([[1, 2, 3, 4]])).numpy()[0] == pytest.approx([1, -1], abs=1e-3)


def test_cartpole_reaches_the_target():
    gymnasium = pytest.importorskip("gymnasium")
    environment = gymnasium.make("CartPole-v1", max_episode_steps=100)

    def compute_reward(network, seed):
        (observation, _), total, done = environment.reset(seed=seed), 0, False
        while not done:
            observation, reward, terminated, truncated, _ = environment.step(
                network(observation).argmax()
            )
            total, done = total + reward, terminated or truncated
        return total

    model = build_model(layers.Dense(8, activation="tanh"), layers.Dense(2))
    assert (
        evolve(model, fitness=compute_reward, episodes=1, retests=5, target=100).stop_reason
        == "target"
    )


def test_elite_of_one_moves_the_mean_to_the_best_member():
    calls = []

    def compute_output(network, seed):
        calls.append((seed, float(network([1, 1, 1, 1])[0])))
        return calls[-1][1]

    strategy = weights.PBIL(elite=1, learning_rate=1)
    options = {"size": 6, "episodes": 1, "generations": 2}
    evolve(build_model(layers.Dense(1)), fitness=compute_output, strategy=strategy, **options)
    generations = [score for seed, score in calls if seed >= 20]  # Validation uses seeds 0 to 19.
    _, *members, next_mean = generations[:8]
    assert next_mean == pytest.approx(max(members), abs=1e-6)


def test_episode_seeds_are_shared_within_a_generation_only(model):
    seeds = []

    def record_seed(network, seed):
        seeds.append(seed)
        return 0

    evolve(model, fitness=record_seed, episodes=2, size=4, generations=2)
    episode_seeds = [seed for seed in seeds if seed >= 20][:20]  # The final retest follows.
    assert episode_seeds == 5 * episode_seeds[:2] + 5 * episode_seeds[-2:]
    assert len(set(episode_seeds)) == 4


@pytest.mark.parametrize(
    ("units", "activation", "encode"),
    [
        (3, None, lambda y: y),
        (3, "sigmoid", lambda y: y[:, None]),
        (3, "softmax", lambda y: np.eye(3)[y]),
        (1, None, lambda y: y == 0),
        (1, "sigmoid", lambda y: (y == 0).astype(float)),
    ],
)
def test_common_label_and_output_formats_are_accepted(blobs, units, activation, encode):
    x, y = blobs
    result = evolve(build_model(layers.Dense(units, activation=activation)), x, encode(y))
    assert result.best.classes.accuracy > 0.9
    expected = weights.ClassReport.of(encode(y), result.model(x)).true_probability
    assert np.sort(result.best.classes.true_probability) == pytest.approx(
        np.sort(expected), abs=1e-5
    )


@pytest.mark.parametrize(
    ("task", "name"), [(task, name) for task, names in BUILT_IN.items() for name in names]
)
def test_named_metric_matches_the_layer_search(model, blobs, task, name):
    x, y = blobs[0], blobs[1] if task == "classification" else np.eye(3)[blobs[1]] / 2
    result = evolve(model, x, y, metric=name, size=2, generations=2)
    expected = BUILT_IN[task][name](y, np.asarray(result.model(x)), None)
    assert result.best.score == pytest.approx(expected, abs=1e-4)
    assert result.direction == ("minimize" if name in "log_loss rmse mae" else "maximize")


def test_non_differentiable_metric_is_optimized(model, blobs):
    def count_errors(y, outputs):
        return np.sum(outputs.argmax(axis=1) != y)

    assert evolve(model, *blobs, metric="accuracy").best.score > 0.9
    assert evolve(model, *blobs, metric=count_errors).best.score < 20


@pytest.mark.parametrize(
    ("units", "activation", "metric", "sign"),
    [
        (3, "softmax", keras.losses.SparseCategoricalCrossentropy(), -1),
        (3, None, keras.losses.SparseCategoricalCrossentropy(from_logits=True), -1),
        (3, None, keras.metrics.SparseCategoricalAccuracy(), 1),
        (1, None, lambda y, outputs: np.mean((outputs[:, 0] > 0) == y), 1),
        (1, "sigmoid", lambda y, outputs: np.abs(outputs[:, 0] - y).mean(), -1),
    ],
)
def test_metric_direction_is_inferred(blobs, units, activation, metric, sign):
    x, y = blobs[0], blobs[1] if units > 1 else blobs[1] == 0
    model = build_model(layers.Dense(units, activation=activation))
    result = evolve(model, x, y, metric=metric, size=8, generations=10)
    assert sign * result.best.score > sign * result.history["best"][0]
    if isinstance(metric, keras.metrics.Metric):
        assert result.best.score == pytest.approx(result.best.classes.accuracy)


def test_short_run_validates_at_powers_of_two_and_at_the_end(model, blobs, capsys):
    x, y = np.tile(blobs[0], (25, 1)), np.tile(blobs[1], 25)
    result = evolve(model, x, y, generations=7, verbose=True)
    first, *_, before, last = result.history["best"]
    assert first > before > last == result.best.score
    assert result.history["accuracy"][-1] == result.best.classes.accuracy
    assert f"log_loss {result.best.score:.4g}" in capsys.readouterr().err
    assert evolve(model, x, y, generations=7, target=last).stop_reason == "target"
    assert evolve(model, x, y, generations=100, target=before).generations == 4


def test_held_out_set_is_scored_but_does_not_select_weights(model, blobs):
    x, y = blobs
    result = evolve(model, x, y, test_data=(x, (y + 1) % 3), metric="accuracy")
    assert result.best.score == evolve(model, x, y, metric="accuracy").best.score
    assert result.test_score == np.mean(np.argmax(result.model(x), axis=1) == (y + 1) % 3)


def test_labels_outside_the_sigmoid_range_raise(blobs):
    model, y = build_model(layers.Dense(1, activation="sigmoid")), 1 + (blobs[1] == 0)
    with pytest.raises(ValueError, match="class indices from 0 to 1"):
        evolve(model, blobs[0], y)
    assert evolve(model, blobs[0], y, metric="mse", generations=1).metric == "mse"


@pytest.mark.parametrize("labels", [[1, 0], [[0, 1], [1, 0]]])
@pytest.mark.parametrize(
    "outputs",
    [[[0.2, 0.8], [0.4, 0.6]], np.log([[2, 8], [4, 6]]), [[0.8], [0.6]], np.log([[4], [1.5]])],
)
def test_class_report_accepts_common_label_and_output_formats(labels, outputs):
    labels = [1, 0] if np.shape(outputs)[1] == 1 else labels
    assert weights.ClassReport.of(labels, outputs).true_probability == pytest.approx([0.8, 0.4])
    with pytest.raises(ValueError, match="labels"):
        weights.ClassReport.of(outputs, labels)


def test_members_with_nan_scores_rank_last():
    def compute_output(network):
        value = network([1, 0, 0, 0])[0]
        return value if value < 2 else math.nan

    assert 1.8 < evolve(build_model(layers.Dense(1)), fitness=compute_output).best.score < 2


def test_constant_nan_fitness_raises(model):
    with pytest.raises(SearchError, match="NaN"):
        evolve(model, fitness=lambda network: math.nan)


def test_progress_shows_accuracy_histogram_and_class_counts(model, blobs, capsys):
    result = evolve(model, *blobs, verbose=True)
    text = capsys.readouterr().err
    assert f"{result.best.classes.accuracy:.1%} correct" in text
    assert "█ 1" in text
    assert f"2: {result.best.classes.correct[2]}/{np.sum(blobs[1] == 2)}" in text


def test_class_report_shows_the_classes_with_lowest_recall():
    labels = np.arange(50)
    text = str(weights.ClassReport.of(labels, np.eye(50)[np.minimum(labels, 48)]))
    assert "49: 0/1" in text
    assert text.count("/") == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"y": None}, "both x and y"),
        (lambda x, y: {"x": pd.DataFrame(x), "y": pd.Series(y)[::-1]}, "in another order"),
        (lambda x, y: {"y": y[1:]}, "same number of samples"),
        (lambda x, y: {"x": x[:, :3]}, r"samples of shape \(4,\)"),
        (lambda x, y: {"x": np.where(x > 5, np.nan, x)}, "x holds NaN"),
        (lambda x, y: {"x": x.astype(str)}, "x contains strings"),
        (lambda x, y: {"y": y + 1}, "class indices from 0 to 2"),
        (lambda x, y: {"y": np.array(["a", "b", "c"])[y]}, "class indices from 0 to 2"),
        (lambda x, y: {"validation_data": (x, y + 1)}, "validation y must"),
        (lambda x, y: {"validation_data": x}, "a pair"),
        (lambda x, y: {"metric": "acuracy"}, "Did you mean 'accuracy'"),
        (lambda x, y: {"metric": "accuracy", "direction": "minimize"}, "has direction"),
        (lambda x, y: {"metric": lambda y, outputs: outputs}, "one number"),
        (lambda x, y: {"metric": lambda y, outputs: 1.0}, "direction="),
        (lambda x, y: {"metric": ev.Metric(f1_score, balanced=True)}, "omit balanced"),
        (lambda x, y: {"test_data": (x, y + 1)}, "test y must"),
        (lambda x, y: {"population": 10}, "Did you mean 'size'"),
        (lambda x, y: {"sigma": 0.1}, r"strategy=ES\(sigma="),
        (lambda x, y: {"size": 7}, "size must be even"),
        (lambda x, y: {"size": 8, "strategy": weights.PBIL(elite=8)}, "elite must be between"),
        (lambda x, y: {"episodes": 2}, "for a fitness function"),
        (lambda x, y: {"x": None, "y": None, "fitness": lambda net, seed: 0}, "give episodes"),
        (lambda x, y: {"x": len, "y": None}, "fitness=function"),
        (lambda x, y: {"fitness": len}, "cannot be combined"),
        (lambda x, y: {"x": None, "y": None, "fitness": lambda net: net([1])}, "samples of shape"),
        (lambda x, y: {"strategy": "pbil"}, "must be a Strategy"),
        (lambda x, y: {"batch_size": 0}, "batch_size"),
        (lambda x, y: {"model": "mlp"}, "keras.Model"),
        (lambda x, y: {"model": keras.Sequential([layers.Dense(3)])}, "not built"),
        (lambda x, y: {"model": build_model(layers.Dense(3, trainable=False))}, "no trainable"),
    ],
)
def test_invalid_argument_raises_before_any_file_is_written(
    model, blobs, tmp_path, change, message
):
    arguments = {"model": model, "x": blobs[0], "y": blobs[1]} | change(*blobs)
    with pytest.raises((ValueError, TypeError), match=message):
        evolve(**arguments, directory=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_example_learns_digits(capsys):
    evolve_weights.main(["--generations", "300", "--time", "1h"])
    assert float(capsys.readouterr().out.split()[2].rstrip("%")) > 90


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        (ev.Metric(accuracy_score), "accuracy"),
        (ev.Metric(partial(log_loss, labels=range(3)), probabilities=True), "log_loss"),
        (ev.Metric(mean_absolute_error), "mae"),
    ],
)
def test_metric_object_gets_predictions_as_in_the_layer_search(model, blobs, metric, name):
    x, y = blobs
    if name == "mae":
        model, y = build_model(layers.Dense(1)), x[:, 0]
    result, expected = (
        evolve(model, x, y, metric=m, size=4, generations=3) for m in (metric, name)
    )
    assert result.direction == expected.direction
    assert result.best.score == pytest.approx(expected.best.score, rel=1e-4)


def test_callback_stops_the_run(model, blobs):
    class StopAtThree(ev.Callback):
        def on_generation_end(self, generation, metrics):
            return generation == 3

    result = evolve(model, *blobs, callbacks=[StopAtThree()])
    assert (result.stop_reason, result.generations) == ("callback", 3)


def test_best_weights_improve_when_scores_are_relative_to_a_moving_opponent():
    outputs = []

    def compute_margin(network):
        outputs.append(network([1, 0, 0, 0])[0])
        return outputs[-1] - max(outputs)

    result = evolve(build_model(layers.Dense(1)), fitness=compute_margin, size=8, generations=30)
    assert result.model(np.eye(1, 4)).numpy().item() > 0.8 * max(outputs) > 2


@pytest.mark.parametrize("episodes", [1, None])
def test_noisy_target_is_confirmed_and_the_reported_score_is_unbiased(episodes):
    rng = np.random.default_rng(0)

    def sample_noise(network, seed=None):
        """Return a score with expected value 0, and noise that depends on the weights."""
        if seed is None:
            return rng.normal()
        return np.random.default_rng([seed, hash(float(network([1, 1, 1, 1])[0])) % 2**32]).normal()

    options = {"episodes": episodes, "size": 2, "generations": 64, "target": 0.4}
    result = evolve(build_model(layers.Dense(1)), fitness=sample_noise, **options)
    assert result.stop_reason == "generations"
    assert abs(result.best.score) < 0.6


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_validation_columns_are_matched_by_name(model, blobs, frame_class):
    x, y = frame_class(dict(zip("abcd", blobs[0].T, strict=True))), blobs[1]
    run = partial(evolve, model, x, y, generations=2)
    expected = run(validation_data=(x, y)).best.score
    assert run(validation_data=(x[list("dcba")], y)).best.score == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"validation x lacks .*'d'"):
        run(validation_data=(x[list("abc")], y))
