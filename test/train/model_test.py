from dataclasses import dataclass
from random import Random

import keras
import numpy as np
import pytest
from genomes import FUNCTION_PRESERVING, WIDTH, apply_mutations, create_hierarchy, is_lowerable
from hypothesis import given, settings
from hypothesis import strategies as st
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
from evolution.encoding.mutations import add_branch, add_edge, widen
from evolution.encoding.serialization import collect_custom_classes
from evolution.layers.stem_head import Head, Stem
from evolution.train.keras_loader import set_keras_config
from evolution.train.model import build_stock_network
from evolution.train.serialization import from_bytes, to_bytes
from evolution.train.training_model import build_training_network

SHAPES = st.sampled_from([(9, 7, 3), (12, 12, 1), (21, 2)])
SEEDS = st.integers(0, 10_000)
ANY_LAYER = [
    *FUNCTION_PRESERVING,
    L.LayerNormalization(),
    L.GlobalAveragePool(),
    L.Map(
        ev.MutableEdge([L.Conv(WIDTH), L.Dense(WIDTH), L.GlobalMaxPool()], max_vertices=3),
        ev.Choice("channels", "tiles", "steps"),
        reduce=ev.Choice("sum", "max", "concatenate", "stack"),
    ),
    L.AsSequence(ev.Choice(0, 1)),
    L.Conv(WIDTH, ev.Choice(3, "full"), dilation_rate=ev.Choice(1, 2)),
    L.PositionFeatures(ev.Choice("learned", "coordinates")),
    L.MultiHeadAttention(ev.Choice(1, 2), ev.Choice(2, 3)),
    L.GRU(WIDTH, return_sequences=ev.Choice(True, False)),
    L.Keras("GaussianNoise", stddev=ev.FloatRange(0.1, 0.2)),
    L.Keras(keras.layers.PReLU()),
    L.Keras(keras.layers.Conv2DTranspose, filters=ev.Choice(2, 3), kernel_size=2, strides=2),
]


@settings(max_examples=20)
@given(SEEDS, SHAPES)
def test_built_model_has_the_shapes_and_param_count_of_its_plan(seed, shape):
    plan = lower_with_head(apply_mutations(create_hierarchy(ANY_LAYER), seed, 60, shape), shape)
    network = build_stock_network(plan, {})
    assert network.model.count_params() == plan.param_count
    steps = [step for step in plan.steps if step.key in network.layers]
    layers = [network.layers[step.key] for step in steps]
    values = keras.Model(network.model.input, [layer.output for layer in layers])(
        generate_inputs(shape)
    )
    expected_shapes = [(4 * step.batch_factor, *step.shape) for step in steps]
    assert [tuple(value.shape) for value in values] == expected_shapes


@settings(max_examples=20)
@given(SEEDS, SHAPES)
def test_growth_mutations_preserve_the_outputs(seed, shape):
    genome, rng = apply_mutations(create_hierarchy(), seed, 30, shape), Random(seed)
    parent = build_random_network(lower_with_head(genome, shape))
    for growth in (widen, add_edge, add_branch):
        if (grown := ev.mutate(genome, rng, {growth: 1})) and is_lowerable(grown[0], shape):
            assert_same_outputs(
                build_child_network(lower_with_head(grown[0], shape), parent), parent
            )


@settings(max_examples=8)
@given(SEEDS, SHAPES)
def test_inheritance_gives_finite_outputs_after_any_mutations(seed, shape):
    genome = apply_mutations(create_hierarchy(ANY_LAYER), seed, 20, shape)
    child = lower_with_head(apply_mutations(genome, seed + 1, 20, shape), shape)
    assert np.isfinite(
        compute_outputs(
            build_child_network(child, build_random_network(lower_with_head(genome, shape)))
        )
    ).all()


def test_a_larger_kernel_keeps_the_outputs():
    conv = L.Conv(4, ev.Choice(2, 5))
    parent = build_random_network(lower_with_head(conv, (6, 6, 2)))
    assert_same_outputs(
        build_child_network(lower_with_head(conv.with_values(kernel_size=5), (6, 6, 2)), parent),
        parent,
    )


def test_a_gated_branch_receives_gradients():
    genome = ev.MutableEdge([L.Dense(4)])
    plan = lower_with_head(genome.add_edge("input", "output", L.Dense(4), gated=True), (3,))
    child = build_child_network(plan, build_random_network(lower_with_head(genome, (3,))))
    before = child.get_weights()
    child.model.compile("sgd", "mse")
    for _ in range(2):
        child.model.train_on_batch(generate_inputs((3,)), generate_inputs((3,)))
    assert (child.get_weights()["/1:kernel|0|kernel"] != before["/1:kernel|0|kernel"]).any()


@pytest.mark.parametrize("training", [False, True])
def test_the_training_network_matches_the_stock_network(training):
    cell = ev.MutableEdge([L.Conv(4)]).add_edge("input", "output", L.Conv(4), gated=True)
    plan = lower_with_head(cell, (16, 16, 3))
    stock, fast = (
        build_random_network(ev.Plan(plan.steps[:-1])),
        build_training_network(plan, {}, False),
    )
    fast.set_weights(stock.get_weights())
    x = generate_inputs(plan.input_shape)
    expected = stock.model(x, training=training)
    np.testing.assert_allclose(fast.model(x, training=training), expected, atol=1e-4)
    for name, value in stock.get_weights().items():
        np.testing.assert_allclose(fast.get_weights()[name], value, atol=1e-3)


def test_a_keras_layer_that_cannot_take_its_input_is_rejected():
    with pytest.raises(ev.ShapeError, match="LSTM cannot take"):
        ev.lower(L.Keras("LSTM", units=2), (4, 4, 3))


def test_a_misspelled_keras_layer_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'LSTM'"):
        ev.lower(L.Keras("LTSM", units=2), (4, 3))


@pytest.mark.parametrize(
    "layer",
    [
        L.Keras("Rescaling", scale=2.0),
        L.Keras("Dense", units=3, kernel_initializer="zeros"),
        L.Keras(keras.layers.Bidirectional(keras.layers.GRU(2, kernel_regularizer="l2"))),
    ],
    ids=lambda layer: layer.label,
)
def test_a_keras_layer_builds_from_its_arguments_or_an_instance_after_storage(layer):
    plan = ev.lower(ev.from_json(ev.to_json(layer)), (4, 3))
    assert ev.build(plan)(generate_inputs((4, 3))).shape[1:] == plan.output_shape


@pytest.mark.parametrize("kind", ["Lambda", "TFSMLayer", "deserialize"])
def test_stored_plan_cannot_reference_executable_code(kind):
    first, second = ev.lower(L.Activation(), (4,)).steps
    with pytest.raises(ValueError, match="not a Keras layer that a network may hold"):
        ev.build(ev.Plan((first, second._replace(kind=kind))))


def test_a_sequential_model_serves_as_one_layer():
    block = keras.Sequential([keras.layers.Dense(5), keras.layers.Dense(2)])
    plan = ev.lower(ev.from_json(ev.to_json(L.Keras(block))), (4, 3))
    assert (plan.output_shape, plan.flops) == ((4, 2), 2 * 4 * (3 * 5 + 5 * 2))
    assert ev.build(plan).count_params() == plan.param_count


def test_a_layer_without_kwargs_raises_type_error():
    class Strict(keras.Layer):
        def __init__(self):
            super().__init__()

    with pytest.raises(TypeError, match=r"Strict.__init__ must take \*\*kwargs"):
        ev.lower(L.Keras(Strict()), (4,))


def test_a_plan_references_only_its_own_custom_classes():
    class Nested(keras.layers.Identity): ...

    class Unrelated(keras.layers.Identity): ...

    L.Keras(Unrelated)
    plan = ev.lower(L.Keras(keras.Sequential([keras.Sequential([Nested()])])), (4,))
    assert plan.custom_classes == {"Nested": Nested}


@pytest.mark.parametrize("size", [{"shape": (5,), "params": 0}, {"params": 20}])
def test_a_primitive_with_a_wrong_declared_size_raises_value_error(size):
    class Misstated(ev.Primitive):
        def lower(self, net, x):
            return net.add("own", "Dense", x, arguments={"units": 5}, **size)

    with pytest.raises(ValueError, match=r"own'.*\(5,\) and 20 parameters.*Misstated\.lower"):
        ev.build(ev.lower(Misstated(), (3,)))


def create_scaling_space(factor):
    class Scale(keras.Layer):
        def __init__(self, offset=0, **kwargs):
            super().__init__(**kwargs)

        def call(self, x):
            return x * factor

    @dataclass(frozen=True)
    class Repeat(ev.Primitive):
        def lower(self, net, x):
            return net.use("scale", L.Keras(Scale), x)

    return ev.FixedEdge.chain(L.Keras(Scale, offset=ev.Choice(0, 1)), Repeat())


def test_each_space_keeps_its_own_classes_through_mutation_and_storage():
    spaces = {factor: create_scaling_space(factor) for factor in (2, 10)}
    for factor, space in spaces.items():
        child, _ = ev.mutate(space, Random(0))
        restored = ev.from_json(ev.to_json(child), collect_custom_classes(space))
        for genome in space, child, restored:
            assert ev.build(ev.lower(genome, (1,)))(np.ones((1, 1))) == factor**2
    with pytest.raises(ValueError, match="two different classes named 'Scale'"):
        collect_custom_classes(ev.FixedEdge.chain(*spaces.values()))


def test_the_global_keras_config_has_no_effect():
    genome = ev.FixedEdge.chain(L.Conv(2), L.Keras("Conv2D", filters=3, kernel_size=2), L.Flatten())
    stem, head = Stem(magnification=(2.0, 3.0)), Head(2, False, skewed=(True, False), cap=9.0)
    expected = build_random_network(ev.lower(genome, (5, 4, 2), stem=stem, head=head))
    x = generate_inputs((5, 4, 2))
    outputs = expected.model.predict_on_batch(x)
    set_keras_config("channels_first", "float16", "mixed_float16")
    try:
        network = build_stock_network(ev.lower(genome, (5, 4, 2), stem=stem, head=head), {})
        network.set_weights(expected.get_weights())
        for model in network.model, from_bytes(to_bytes(network.model), {}):
            np.testing.assert_array_equal(model.predict_on_batch(x), outputs)
        assert keras.config.floatx() == "float16"
    finally:
        set_keras_config()


def test_the_stem_clips_standardized_inputs():
    model = ev.build(ev.lower(L.Identity(), (3,), stem=Stem(clip_limit=4.0)))
    assert model.predict_on_batch(np.array([[-99.0, 1, 99]])).tolist() == [[-4, 1, 4]]
