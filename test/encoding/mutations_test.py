from random import Random

import pytest

import evolution as ev
from evolution import layers as L
from evolution.encoding.mutations import mutate


@pytest.mark.parametrize(
    "mutator",
    [
        lambda edge, rng: L.MaxPool(),
        lambda edge, rng: ev.Change("words", edge),
        lambda edge, rng: rng.randint(3),
    ],
)
def test_an_invalid_mutator_raises_an_error_with_its_name(mutator):
    mutator.__name__ = "mine"
    with pytest.raises(TypeError, match="he mutation mine"):
        mutate(L.Conv(), Random(0), {mutator: 1.0})
