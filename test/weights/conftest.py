import keras
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def seed_initializers():
    keras.utils.set_random_seed(0)


@pytest.fixture
def blobs():
    """Return `(x, y)` for three linearly separable classes in four dimensions."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=200)
    return (4 * np.eye(3, 4)[y] + rng.normal(size=(200, 4))).astype(np.float32), y


@pytest.fixture
def model():
    layers = keras.layers.Dense(8, activation="relu"), keras.layers.Dense(3, activation="softmax")
    return keras.Sequential([keras.Input((4,)), *layers])
