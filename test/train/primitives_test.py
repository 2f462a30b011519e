"""The primitives that fold, transpose or attend over axes, as Keras models."""

import json
from random import Random

import keras
import numpy as np
import pytest
from networks import (
    assert_same_outputs,
    build_child_network,
    build_random_network,
    compute_outputs,
    generate_inputs,
    lower_with_head,
)

import evolution as ev
from evolution import layers as L
from evolution.encoding.mutations import widen
from evolution.layers.stem_head import Head, Stem
from evolution.train.serialization import from_bytes, to_bytes
from evolution.train.training_model import build_training_network

chain, parallel = ev.FixedEdge.chain, ev.FixedEdge.parallel
WIDTH = ev.IntRange(4, 8, step=4)
CONV = L.Conv(WIDTH)
IMAGE, SERIES = (6, 5, 2), (7, 3)
CASES = {
    "map": (
        chain(
            L.Map(L.Map(CONV, "tiles", reduce="concatenate"), "channels"),
            L.Map(chain(CONV, L.GlobalMaxPool()), "steps", reduce="stack"),
            L.Map(L.Dense(WIDTH), "steps", reduce="max"),
        ),
        IMAGE,
    ),
    "grid": (
        chain(
            CONV,
            L.PositionFeatures(),
            L.MultiHeadAttention(2, 3),
            L.PositionFeatures("coordinates"),
            L.Conv(4, (1, "full")),
            L.Conv(6, groups=2, dilation_rate=2),
            L.Transpose((1, 0, 2)),
            L.UpSampling(interpolation="bilinear"),
            CONV,
            L.AsSequence(1),
            L.Dense(WIDTH),
        ),
        IMAGE,
    ),
    "series": (
        chain(
            L.AsSequence(1),
            L.Conv(WIDTH, padding="causal", dilation_rate=2),
            L.GRU(WIDTH, return_sequences=True),
            L.LSTM(WIDTH),
        ),
        SERIES,
    ),
}
each_case = pytest.mark.parametrize(("genome", "shape"), CASES.values(), ids=CASES)


def predict_outputs(genome, x):
    return keras.ops.convert_to_numpy(ev.build(ev.lower(genome, x.shape[1:]))(x))


@pytest.mark.parametrize(
    ("over", "split_parts"),
    [
        ("channels", lambda x: np.split(x, 2, axis=3)),
        ("steps", lambda x: list(x.swapaxes(0, 1))),
        ("tiles", lambda x: [tile for row in np.split(x, 2, 1) for tile in np.split(row, 3, 2)]),
    ],
)
def test_map_reduces_the_parts_of_each_sample(over, split_parts):
    x = generate_inputs((4, 6, 2))
    parts = split_parts(x)
    expected = {
        "sum": np.sum(parts, 0),
        "mean": np.mean(parts, 0),
        "max": np.max(parts, 0),
        "concatenate": np.concatenate(parts, -1),
        "stack": np.stack(parts, 1),
    }
    for reduce, values in expected.items():
        genome = L.Map(L.Identity(), over, tiles=(2, 3), reduce=reduce)
        np.testing.assert_allclose(predict_outputs(genome, x), values, atol=1e-6)


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_as_sequence_moves_the_axis_to_the_front(axis):
    x = generate_inputs(IMAGE)
    expected = np.moveaxis(x, axis % 3 + 1, 1).reshape(len(x), IMAGE[axis], -1)
    np.testing.assert_array_equal(predict_outputs(L.AsSequence(axis), x), expected)


def test_transpose_permutes_the_axes_and_later_layers_inherit():
    transpose, x = L.Transpose((1, 2, 0)), generate_inputs(IMAGE)
    np.testing.assert_array_equal(predict_outputs(transpose, x), x.transpose(0, 2, 3, 1))
    parent = build_random_network(lower_with_head(chain(transpose, CONV), IMAGE))
    child_plan = lower_with_head(chain(transpose, CONV.with_values(filters=8)), IMAGE)
    assert_same_outputs(build_child_network(child_plan, parent), parent)


def test_coordinates_run_from_minus_one_to_one_along_each_axis():
    outputs = predict_outputs(L.PositionFeatures("coordinates"), generate_inputs((3, 2, 1)))
    assert outputs[0, :, 0, 1].tolist() == [-1, 0, 1]
    assert outputs[0, 0, :, 2].tolist() == [-1, 1]


@each_case
def test_widening_any_layer_keeps_the_outputs(genome, shape):
    parent, child = build_random_network(lower_with_head(genome, shape)), genome
    while mutated := ev.mutate(child, Random(0), {widen: 1}):
        child = mutated[0]
    assert all(edge.values == edge.with_values(**dict.fromkeys(edge.genes, 8)).values
               for _, edge in child.walk_edges() if getattr(edge, "genes", None))  # fmt: skip
    assert_same_outputs(build_child_network(lower_with_head(child, shape), parent), parent)


@each_case
def test_a_stored_plan_and_its_saved_model_give_the_same_outputs(genome, shape):
    plan = lower_with_head(ev.from_json(ev.to_json(genome)), shape)
    stored = ev.Plan.from_list(json.loads(json.dumps(plan.to_list())))
    assert stored.fingerprint == lower_with_head(genome, shape).fingerprint
    model = build_random_network(stored).model
    assert model.count_params() == plan.param_count
    np.testing.assert_allclose(
        from_bytes(to_bytes(model), {})(generate_inputs(shape)), model(generate_inputs(shape))
    )


@each_case
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_the_training_network_matches_and_trains_every_weight(genome, shape, mixed_precision):
    plan = lower_with_head(genome, shape)
    stock, fast = (
        build_random_network(ev.Plan(plan.steps[:-1])),
        build_training_network(plan, {}, mixed_precision),
    )
    fast.set_weights(stock.get_weights())
    x = generate_inputs(shape)
    tolerance = 0.1 if mixed_precision else 1e-4
    np.testing.assert_allclose(compute_outputs(fast), compute_outputs(stock), atol=tolerance)
    kernels = [weight for weight in fast.model.trainable_weights if "bias" not in weight.name]
    before = [weight.numpy() for weight in kernels]
    fast.model.compile(keras.optimizers.SGD(1.0), "mse", run_eagerly=True)
    fast.model.train_on_batch(x, generate_inputs((3,)))
    assert all((weight.numpy() != old).any() for weight, old in zip(kernels, before, strict=True))


def test_a_longer_causal_kernel_keeps_the_outputs():
    conv = L.Conv(4, ev.Choice(2, 5), padding="causal")
    parent = build_random_network(lower_with_head(conv, SERIES))
    assert_same_outputs(
        build_child_network(lower_with_head(conv.with_values(kernel_size=5), SERIES), parent),
        parent,
    )


@pytest.mark.parametrize(
    "embedding",
    [
        L.Embedding(9, 4),
        chain(L.Flatten(), L.Embedding(9, 4)),
        L.Keras(keras.layers.Embedding, input_dim=9, output_dim=4),
        L.Keras(keras.Sequential([keras.layers.Embedding(9, 4), keras.layers.Dense(4)])),
    ],
)
def test_token_ids_are_not_standardized(embedding):
    genome = chain(embedding, L.GRU(2))
    plan = ev.lower(genome, (5,), stem=Stem(add_channel=True), head=Head(2, classify=True))
    assert plan.reads_token_ids
    assert "Normalization" not in [step.kind for step in plan.steps]
    assert ev.build(plan)(np.arange(5.0)[None]).shape == (1, 2)
