import os
import signal

import keras
import pytest

import evolution as ev
from evolution import layers as L


def test_failed_trial_is_recorded_and_the_search_continues(rings, fast_search_options, tmp_path):
    parent = os.getpid()

    class Faulty(keras.Layer):
        def __init__(self, fault, **options):
            super().__init__(**options)
            self.fault = fault

        def call(self, x):
            if os.getpid() != parent and self.fault == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            if os.getpid() != parent and self.fault == "memory":
                raise MemoryError("too large")
            return x * float("nan") if self.fault == "nan" else x

    fault = ev.OneOf(
        {name: L.Keras(Faulty, fault=name) for name in ("none", "nan", "death", "memory")},
        name="fault",
    )
    options = fast_search_options | {
        "space": ev.FixedEdge.chain(L.Dense(8), fault),
        "inherit": False,
    }
    result = ev.search(*rings, trials=9, directory=tmp_path, **options)
    errors = {trial.genome.choices["fault"]: trial.error for trial in result.trials}
    assert errors["none"] is None
    assert "nan" in errors["nan"]
    assert "died with exit code -9" in errors["death"]
    assert "too large" in errors["memory"]
    assert result.stop_reason == "exhausted"
    assert result.pareto_front == [result.best] == result.trials[:1]


def test_error_common_to_all_trials_is_raised_and_the_run_can_be_retried(
    rings, fast_search_options, tmp_path
):
    def raise_error(x, rng):
        raise ZeroDivisionError("in my augmentation")

    with pytest.raises(ZeroDivisionError, match="in my augmentation"):
        ev.search(
            *rings,
            trials=9,
            directory=tmp_path,
            **fast_search_options | {"recipe": ev.Recipe(augment=[raise_error])},
        )
    recipe = ev.Recipe(optimizer=lambda: keras.optimizers.AdamW(0.02), finish=False)
    result = ev.search(
        *rings, trials=1, directory=tmp_path, **fast_search_options | {"recipe": recipe}
    )
    assert result.validation_score == result.best.score > 0.7
