import math

import keras
import numpy as np
import pytest

import evolution as ev
from evolution import layers as L
from evolution.data.dataset import Dataset
from evolution.data.inputs import Modality
from evolution.evolve.trial import TrainingBudget
from evolution.layer_search.spaces import build_default_space
from evolution.train import schedule
from evolution.train.augmentation import (
    SAMPLERS,
    sample_augmentations,
    sample_delay,
    sample_flip,
    sample_shift,
)
from evolution.train.initialization import DataDependentInitializer
from evolution.train.messages import TrainRequest
from evolution.train.recipe import HYPERPARAMETERS, choose_batch_size, choose_weight_decay
from evolution.train.serialization import from_bytes
from evolution.train.service import TrainerService
from evolution.train.training_model import build_training_network

RNG = np.random.default_rng(0)


def lower_for_task(task, genome):
    return ev.lower(genome, task.contract.input_shape, stem=task.stem, head=task.head)


def make_request(task, genome, steps, recipe, **options):
    hyperparameters = {name: getattr(recipe, name) for name in HYPERPARAMETERS}
    hyperparameters["batch_size"] = recipe.batch_size or choose_batch_size(task)
    if recipe.weight_decay is None:
        hyperparameters["weight_decay"] = choose_weight_decay(task)
    plan, budget = lower_for_task(task, genome), TrainingBudget(steps)
    return TrainRequest(plan=plan, budget=budget, hyperparameters=hyperparameters, **options)


def train_genome(task, genome, steps, **options):
    """Train in this process. The search's tests cover a worker's start-up."""
    recipe = ev.Recipe(**options)
    return get_result(TrainerService(task, recipe)(make_request(task, genome, steps, recipe)))


def get_result(messages):
    try:
        while True:
            next(messages)
    except StopIteration as stop:
        return stop.value


def make_stripes(slope, labels):
    """Grey images of stripes, at any phase, whose direction is ``slope[label]``."""
    down, right = np.mgrid[:12, :12]
    direction = np.array(slope)[labels][..., None, None]
    phase = RNG.uniform(0, 7, (len(labels), 1, 1))
    return np.sin(direction[:, 0] * down + direction[:, 1] * right + phase)


@pytest.mark.parametrize(
    ("slopes", "chosen"),
    [([(1, 0), (0, 1)], ("flip", "shift", "vertical flip")), ([(1, 1), (1, -1)], ("shift",))],
)
def test_validation_selects_only_label_preserving_augmentations(slopes, chosen):
    labels = np.arange(300) % 2
    x = make_stripes(slopes, labels)
    result = train_genome(
        Dataset(x, labels).create_task(0), ev.FixedEdge.chain(L.Conv(8), L.Conv(8)), 60
    )
    assert result.augmentations == chosen
    assert from_bytes(result.saved_model, {}).input_shape == (None, 12, 12)


def test_probabilities_are_calibrated_in_spite_of_label_smoothing():
    x = RNG.normal(size=(4000, 1))
    chance = 1 / (1 + np.exp(-6 * x[:, 0]))
    task = Dataset(x, RNG.random(4000) < chance).create_task(0)
    model = from_bytes(train_genome(task, L.Identity(), 600).saved_model, {})
    assert np.abs(model.predict_on_batch(x)[:, 1] - chance).mean() < 0.025


def test_a_rare_class_is_not_ignored():
    rare = np.arange(3000) < 150
    x = RNG.normal(size=(3000, 1)) + 1.5 * rare[:, None]
    model = from_bytes(
        train_genome(Dataset(x, rare).create_task(0), L.Identity(), 300).saved_model, {}
    )
    assert model.predict_on_batch(x[rare]).argmax(axis=1).mean() > 0.6


def test_whitening_gives_uncorrelated_channels_of_variance_one():
    x = RNG.normal(size=(200, 10, 10, 2)).cumsum(axis=1).cumsum(axis=2)
    task = Dataset(x, np.arange(200) % 2).create_task(0)
    statistics = DataDependentInitializer(task)
    kernel = statistics.compute_weights(lower_for_task(task, L.Whiten(8)))[":whitening|0|kernel"]
    scaled = (x[task.train.rows] - task.scales.mean) / task.scales.deviation
    patches = np.lib.stride_tricks.sliding_window_view(scaled, (1, 3, 3, 2)).reshape(-1, 18)
    outputs = patches @ kernel.reshape(18, 8)[:, ::2]
    np.testing.assert_allclose(outputs.T @ outputs / len(outputs), np.eye(4), atol=0.05)


def test_shift_is_equal_across_channels_and_bounded():
    images = np.zeros((200, 32, 32, 2), np.float32)
    images[:, 16, 16] = 1, 2
    moved = sample_augmentations([sample_shift], images.shape, RNG).transform_batch(images)
    np.testing.assert_array_equal(2 * moved[..., 0], moved[..., 1])
    assert set(np.argwhere(moved[..., 0])[:, 1:].flat) == {14, 15, 16, 17, 18}


def test_a_flip_mirrors_half_of_the_images():
    images = np.tile(np.arange(6.0).reshape(2, 3), (200, 1, 1))
    moved = sample_augmentations([sample_flip], images.shape, RNG).transform_batch(images)
    kinds, counts = np.unique(moved, axis=0, return_counts=True)
    np.testing.assert_array_equal(kinds, [images[0], images[0, :, ::-1]])
    assert counts.min() > 70


@pytest.mark.parametrize(
    ("steps", "deadline", "expected"), [(50, math.inf, 50), (9999, 43, 40), (9999, 3, 36)]
)
def test_training_completes_the_schedule_by_steps_or_deadline(
    monkeypatch, steps, deadline, expected
):
    now = [0]
    monkeypatch.setattr(schedule.time, "monotonic", lambda: now[0])
    training, progress = schedule.TrainingProgress(steps, deadline, min_seconds=35), []
    while training.fraction < 1:
        now[0] += 1 if training.steps else 4  # The first step traces.
        training.record_step()
        progress.append(training.fraction)
    np.testing.assert_allclose(progress, np.arange(1, expected + 1) / expected, atol=0.03)


@pytest.mark.parametrize(
    "shape", [(1,), (3, 2), (140, 1), (28, 28), (2, 2, 1), (5, 300, 3), (224, 224, 3), (9, 9, 9, 1)]
)
def test_the_default_space_fits_any_input_and_shrinks_under_a_limit(shape):
    task = Dataset(np.zeros((20, *shape), "uint8"), np.arange(20) % 2).create_task(0)
    study = ev.Study(
        build_default_space(task),
        ev.AgingEvolution(),
        input_shape=shape,
        constraints=[ev.MaxParams(20_000)],
        stem=task.stem,
        head=task.head,
    )
    assert study.ask().param_count <= 20_000


@pytest.mark.parametrize(
    ("side", "sides"),
    [
        (8, [8, 8, 8, 4]),
        (32, [32, 16, 16, 8, 8, 4]),
        (64, [32, 16, 16, 8, 8, 4]),
        (224, [56, 28, 28, 14, 14, 7, 7, 4]),
    ],
)
def test_the_default_space_widens_an_image_before_it_pools(side, sides):
    task = Dataset(np.zeros((20, side, side, 3), "uint8"), np.arange(20) % 2).create_task(0)
    plan = ev.lower(build_default_space(task), (side, side, 3), stem=task.stem, head=task.head)
    assert [
        step.shape[0] for step in plan.steps if step.primitive == "Conv" and step.flops
    ] == sides


def fit_linear_model(x, y, steps=200, loss=None, **options):
    """Train a linear model, and return its outputs for ``x``."""
    result = train_genome(
        Dataset(x, y, **options).create_task(0), L.Identity(), steps, weight_decay=0, loss=loss
    )
    return from_bytes(result.saved_model, {}).predict_on_batch(x)


def test_skewed_and_symmetric_targets_are_predicted_without_bias():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(4000, 1))
    mean = 1e4 * np.exp(x[:, 0])
    y = np.column_stack([mean * rng.exponential(size=4000), 50 - x[:, 0]])
    skewed, plain = fit_linear_model(x, y, 600).T
    assert np.median(np.abs(skewed / mean - 1)) < 0.1
    np.testing.assert_allclose(plain, y[:, 1], atol=0.05)


def test_a_row_may_have_several_labels_or_none():
    x = RNG.normal(size=(1000, 3))
    assert np.mean((fit_linear_model(x, x > 0) > 0.5) == (x > 0)) > 0.95


@pytest.mark.parametrize("option", ["sample_weight", "class_weight"])
def test_sample_weights_shift_the_probabilities(option):
    x, y = RNG.normal(size=(2000, 1)), np.arange(2000) % 2
    weights = 1 + 3 * y if option == "sample_weight" else {1: 4}
    assert fit_linear_model(x, y, **{option: weights})[:, 1].mean() == pytest.approx(0.8, abs=0.03)


def test_weight_decay_keeps_a_small_table_from_overfitting():
    x, y = np.split(np.random.default_rng(2).normal(size=(300, 21)), [20], axis=1)
    task, wide = Dataset(x, x[:, 0] + y[:, 0]).create_task(0), L.Dense(128)
    decayed, free = (train_genome(task, wide, 200, weight_decay=decay) for decay in (None, 0))
    assert decayed.loss < 0.9 * free.loss


def test_delay_is_equal_across_channels_and_bounded():
    signals = np.zeros((100, 64, 2), np.float32)
    signals[:, 30] = 1, 2
    moved = sample_augmentations([sample_delay], signals.shape, RNG).transform_batch(signals)
    np.testing.assert_array_equal(2 * moved[..., 0], moved[..., 1])
    assert set(moved[..., 0].argmax(axis=1)) == {28, 29, 30, 31, 32}


def test_classes_are_balanced_with_a_custom_loss():
    rare = np.arange(3000) < 300
    x = RNG.normal(size=(3000, 1)) + 2 * rare[:, None]
    focal = keras.losses.CategoricalFocalCrossentropy(from_logits=True)
    guess = fit_linear_model(x, rare, loss=focal).argmax(axis=1)
    assert min(guess[rare].mean(), 1 - guess[~rare].mean()) > 0.75


def test_learning_rate_cools_down_before_intermediate_validations():
    training, factors = schedule.TrainingProgress(300, math.inf), []
    while training.fraction < 1:
        factors.append(training.compute_cooldown_factor(3))
        assert training.compute_cooldown_factor(1) == 1
        training.record_step()
    assert [step for step, factor in enumerate(factors) if factor < 0.1] == [99, 199]
    assert sum(factor < 1 for factor in factors) == 20


def test_flips_and_transposition_give_all_eight_symmetries_of_a_square():
    images = np.tile(np.arange(4.0).reshape(2, 2, 1), (400, 1, 1, 1))
    samplers = [
        SAMPLERS[Modality.IMAGE][name] for name in ("flip", "vertical flip", "transposition")
    ]
    augmented = sample_augmentations(samplers, images.shape, RNG).transform_batch(images)
    rotations = [np.rot90(image, k) for image in (images[0], images[0, ::-1]) for k in range(4)]
    np.testing.assert_array_equal(np.unique(augmented, axis=0), np.unique(rotations, axis=0))


def test_a_cached_network_continues_exactly_as_a_new_one_does():
    task, recipe = (
        Dataset(RNG.normal(size=(200, 3)), np.arange(200) % 2).create_task(0),
        ev.Recipe(),
    )
    genome = ev.FixedEdge.chain(L.Dense(8, normalize=True), L.Dropout(0.3))
    service = TrainerService(task, recipe)
    parent = get_result(service(make_request(task, genome, 10, recipe))).trained
    request = make_request(task, genome, 10, recipe, parent=parent, seed=1)
    (compiled,) = service._trainer._compiled.values()
    cached, new = (
        get_result(handle(request)) for handle in (service, TrainerService(task, recipe))
    )
    assert list(service._trainer._compiled.values()) == [compiled]
    np.testing.assert_equal(cached.trained.weights, new.trained.weights)


def test_final_training_stops_once_validation_has_stopped_improving():
    x = RNG.normal(size=(200, 1)) + 20 * (np.arange(200) % 2)[:, None]
    task, recipe = Dataset(x, np.arange(200) % 2).create_task(0), ev.Recipe()
    request = make_request(task, L.Identity(), 1200, recipe, is_final=True, stops_early=True)
    result = get_result(TrainerService(task, recipe)(request))
    assert result.score == 1
    assert result.trained.steps <= 800


def test_an_embedding_trains_on_token_ids():
    tokens = RNG.integers(20, size=(600, 4))
    task = Dataset(tokens, tokens[:, 0] % 2).create_task(0)
    genome = ev.FixedEdge.chain(L.Embedding(20, 4), L.Flatten())
    assert train_genome(task, genome, 150, weight_decay=0).score == 1


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 4), {"kernel_size": (5, 2)}),
        ((2, 4), {"strides": 2, "kernel_size": 4}),
        ((2, 4), {"dilation_rate": 2}),
        ((5, 6, 7), {"strides": 2}),
    ],
)
def test_a_pre_padded_convolution_computes_what_stock_keras_does(shape, options):
    x = RNG.normal(size=(40, *shape, 3)).astype("float32")
    task = Dataset(x, np.arange(40) % 2).create_task(0)
    genome = ev.FixedEdge.chain(L.Conv(4, normalize=False, **options), L.Flatten())
    network = build_training_network(lower_for_task(task, genome), {}, False)
    stock_class = getattr(keras.layers, f"Conv{len(shape)}D")
    (fast,) = (layer for layer in network.model.layers if isinstance(layer, stock_class))
    stock = stock_class.from_config(fast.get_config())
    stock.build(x.shape)
    stock.set_weights(fast.get_weights())
    assert type(fast) is not stock_class
    np.testing.assert_allclose(fast(x), stock(x), atol=1e-5)
