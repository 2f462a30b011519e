from random import Random

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers as K
from scipy.special import expit, softmax

import evolution as ev
from evolution.data.dataset import Dataset
from evolution.encoding.mutations import add_branch, widen
from evolution.model_import.adoption import import_model
from evolution.model_import.reading import read_model
from evolution.train.inheritance import inherit_weights
from evolution.train.model import build_stock_network

X = np.random.default_rng(0).uniform(0, 4, (60, 8, 8, 3)).astype("float32")
ROWS = np.arange(60)
TARGETS = {
    "classes": ROWS % 3,
    "binary": ROWS % 2,
    "labels": np.column_stack([ROWS % 2, ROWS % 3 == 0]),
    "values": np.column_stack([np.exp(ROWS / 3 - 15), 50 + ROWS / 7]),
}


class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(shape[-1],), initializer="ones")

    def call(self, x):
        return x * self.gain


def apply_conv(x, filters=6, **options):
    return K.Conv2D(filters, 3, padding="same", **options)(x)


def apply_residual_block(x):
    inner = K.ReLU()(K.BatchNormalization()(apply_conv(x, 5, use_bias=False)))
    return K.Add()([K.BatchNormalization(epsilon=1e-5)(apply_conv(inner, x.shape[-1])), x])


def apply_squeeze_excite(x):
    squeezed = K.Dense(2, activation="relu")(K.GlobalAveragePooling2D(keepdims=True)(x))
    return x * K.Dense(x.shape[-1], activation="sigmoid")(squeezed)


def apply_nested_model(x, trainable):
    inner = keras.Input(x.shape[1:])
    model = keras.Model(inner, apply_residual_block(inner))
    model.trainable = trainable
    return model(x)


def apply_three_way_sum(x):
    first = apply_conv(x, x.shape[-1])
    return K.Add()([x, first, apply_conv(first, x.shape[-1])])


BLOCKS = {
    "conv": lambda x: apply_conv(x, activation="relu"),
    "no bias": lambda x: K.LeakyReLU(0.1)(apply_conv(x, use_bias=False)),
    "norm": lambda x: K.ReLU(6)(K.BatchNormalization(scale=False)(apply_conv(x))),
    "late norm": lambda x: K.BatchNormalization(center=False)(apply_conv(x, activation="tanh")),
    "separable": lambda x: K.BatchNormalization()(K.SeparableConv2D(5, 3, padding="same")(x)),
    "depthwise": lambda x: K.DepthwiseConv2D(3, padding="same", use_bias=False)(apply_conv(x)),
    "dilated": lambda x: apply_conv(x, dilation_rate=2),
    "pool": lambda x: K.Dropout(0.2)(K.MaxPooling2D(padding="same")(x)),
    "residual": apply_residual_block,
    "shortcut": lambda x: apply_conv(apply_conv(x), 4, strides=2) + K.Conv2D(4, 1, strides=2)(x),
    "three ways": apply_three_way_sum,
    "concatenate": lambda x: K.Concatenate()([apply_conv(x, 3), x, apply_conv(apply_conv(x), 2)]),
    "joined sum": lambda x: (
        K.Concatenate()([apply_conv(x, 2), apply_conv(x, 2)]) + apply_conv(x, 4)
    ),
    "squeeze": lambda x: apply_squeeze_excite(apply_conv(x)),
    "split": lambda x: keras.ops.multiply(*keras.ops.split(apply_conv(x), 2, axis=-1)),
    "nested": lambda x: apply_nested_model(x, True),
    "frozen": lambda x: apply_nested_model(x, False),
    "custom": lambda x: Gain()(apply_conv(x)) + apply_conv(x),
    "scaling": lambda x: K.Normalization()(K.Rescaling(0.5, offset=-1)(x)),
    "augmenting": lambda x: keras.Sequential([K.RandomFlip(), K.GaussianNoise(0.1)])(x),
}
# The task, the last layers, and the function from their outputs to those of a search result.
HEADS = {
    "softmax": ("classes", lambda: [K.Dense(3, activation="softmax")], lambda p: p),
    "logits": ("classes", lambda: [K.Dense(3, use_bias=False)], lambda z: softmax(z, axis=1)),
    "no dense": ("classes", lambda: [K.Dense(3), Gain(), K.Softmax()], lambda p: p),
    "hidden softmax": ("classes", lambda: [K.Dense(3), K.Softmax(), K.Dropout(0.1)], lambda p: p),
    "sigmoid": ("binary", lambda: [K.Dense(1, activation="sigmoid")], lambda p: np.c_[1 - p, p]),
    "logit": ("binary", lambda: [K.Dense(1)], lambda z: expit(np.c_[-z, z])),
    "labels": ("labels", lambda: [K.Dense(2), K.Activation("sigmoid")], lambda p: p),
    "values": ("values", lambda: [K.Dense(2), K.Rescaling(30, offset=5)], lambda y: y),
    "positive": ("values", lambda: [K.Dense(2, activation="softplus")], lambda y: y),
}


def build_model(blocks, head, summary=K.GlobalAveragePooling2D):
    """Build a model with random values in the weights that Keras initializes to 0 or 1."""
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input(X.shape[1:])
    for layer in [*map(BLOCKS.get, blocks), summary(), *head]:
        x = layer(x)
    model, rng = keras.Model(inputs, x), np.random.default_rng(0)
    for weight in model.weights:
        if weight.ndim == 1:
            weight.assign(rng.uniform(0.3, 1, weight.shape))
    for layer in model.layers:
        getattr(layer, "finalize_state", lambda: None)()
    return model


def import_start(model, targets="classes"):
    return import_model(read_model(model), Dataset(X, TARGETS[targets]).create_task(0))


def compute_outputs(adoption, genome=None):
    """Return the outputs of the start network, or of ``genome`` with inherited weights."""
    task, start = adoption
    plan = ev.lower(genome or start.genome, X.shape[1:], head=task.head)
    network = build_stock_network(plan, {"Gain": Gain})
    network.set_weights(inherit_weights(plan, network.get_weights(), start.trained))
    return np.asarray(network.model(X, training=False))


def assert_adopts(blocks, head, summary=K.GlobalAveragePooling2D):
    targets, layers, postprocess = HEADS[head]
    model = build_model(blocks, layers(), summary)
    expected, adoption = (
        postprocess(np.asarray(model(X, training=False))),
        import_start(model, targets),
    )
    genome = adoption.start.genome
    for growth in (widen, add_branch):
        genome = (ev.mutate(genome, Random(0), {growth: 1}) or [genome])[0]
    genome = ev.from_json(ev.to_json(genome), {"Gain": Gain})
    np.testing.assert_allclose(
        compute_outputs(adoption, genome), expected, atol=1e-3 * abs(expected).max()
    )


@settings(max_examples=6, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from([*BLOCKS]), min_size=2, max_size=4),
    st.sampled_from([*HEADS]),
    st.sampled_from([K.GlobalMaxPooling2D, K.Flatten]),
)
def test_import_and_growth_preserve_model_outputs(blocks, head, summary):
    assert_adopts(blocks, head, summary)


@pytest.mark.parametrize("index", range(len(HEADS)), ids=[*HEADS])
def test_each_block_and_head_keeps_the_outputs(index):
    assert_adopts([*BLOCKS][index :: len(HEADS)], [*HEADS][index])


def test_residual_network_narrows_without_projections():
    start = import_start(
        build_model(["conv", "residual", "shortcut", "nested"], [K.Dense(3)])
    ).start
    limit = ev.MaxParams(start.trained.plan.param_count // 3)
    study = ev.Study(
        start.genome, ev.RandomSearch(), input_shape=X.shape[1:], constraints=[limit], seed=0
    )
    assert not {"projection", "layer"} & {step.role for step in study.start.plan.steps}
    assert study.start.plan.depth == start.trained.plan.depth - 1  # The head.


def test_narrowing_keeps_the_most_important_channels():
    model = build_model(["conv"], [K.Dense(3, activation="softmax")], K.Flatten)
    kernel, bias = model.layers[-1].get_weights()
    kernel.reshape(-1, 6, 3)[:, :3] = 0
    model.layers[-1].set_weights([kernel, bias])
    adoption = import_start(model)
    genome = adoption.start.genome
    narrow = genome.with_part(0, genome.parts[0].with_values(filters=3))
    np.testing.assert_allclose(compute_outputs(adoption, narrow), model(X), atol=1e-4)


def test_a_head_with_another_class_count_is_replaced():
    start = import_start(build_model(["conv"], [K.Dense(7, activation="softmax")])).start
    assert not start.own_head
    assert [step.shape for step in start.trained.plan.steps[-3:]] == [(6,), (3,), (3,)]


class UnserializedState(keras.Layer):
    """A layer with state that is in neither its weights nor its config."""

    build_count = 0

    def build(self, shape):
        UnserializedState.build_count += 1
        self.factor = UnserializedState.build_count

    def call(self, x):
        return x * self.factor


def build_multi_port_model(inputs=1, outputs=1):
    tensors = [keras.Input(X.shape[1:]) for _ in range(inputs)]
    return keras.Model(tensors, [K.Dense(3)(sum(tensors)) for _ in range(outputs)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build_multi_port_model(inputs=2), "has 2 inputs"),
        (lambda: build_multi_port_model(outputs=2), "has 2 outputs"),
        (lambda: keras.Sequential([K.Dense(3)]), "not built"),
        (lambda: keras.Sequential([keras.Input((5,)), K.Dense(3)]), r"samples of shape \(5,\)"),
        (lambda: build_model([], [K.Lambda(lambda x: x), K.Dense(3)]), "Lambda layer"),
        (lambda: build_model([], [UnserializedState(), K.Dense(3)]), "gives other outputs"),
        (lambda: __file__, "must be a .keras file"),
    ],
)
def test_an_unsupported_model_raises_before_any_file_is_written(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        ev.search(X, TARGETS["classes"], start=make(), trials=1, directory=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_code_in_a_model_file_is_not_executed(tmp_path):
    build_model([], [K.Lambda(lambda x: x), K.Dense(3)]).save(tmp_path / "code.keras")
    with pytest.raises(ValueError, match="safe mode"):
        read_model(tmp_path / "code.keras")
