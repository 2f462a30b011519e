"""JAX compiles a step as a function of all the state, which it holds until ``sync_state``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import keras
import numpy as np

from evolution.data.inputs import Array
from evolution.train.data_loader import Batch
from evolution.train.engines.engine import Device, Engine

_NO_AUTOTUNING = {"xla_gpu_autotune_level": 0}

State = tuple[list[Any], ...]


class JaxEngine(Engine):
    def __init__(self, model: keras.Model, *, autotune: bool) -> None:
        super().__init__(model, autotune=autotune)
        self._variables = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        self._state: State | None = None
        self._step = _compile_function(
            self._run_stateless_step, model, autotune=autotune, donate_argnums=0
        )

    @staticmethod
    def get_device() -> Device:
        if (first := jax.devices()[0]).platform == "cpu":
            return Device(gpu=False, bfloat16=False)  # XLA gains nothing from it on a CPU.
        major = getattr(first, "compute_capability", "").partition(".")[0]
        return Device.from_gpu(int(major) if major.isdigit() else 0)

    @staticmethod
    def make_predictor(model: keras.Model) -> Callable[[Array], Any]:
        call = _compile_function(
            partial(model.stateless_call, training=False), model, autotune=False
        )
        weights = model.trainable_variables, model.non_trainable_variables
        return lambda x: call(*_get_values(weights), x)[0]

    def run_step(self, rate: float, batch: Batch) -> Any:
        state = self._state or _get_values(self._variables)
        loss, self._state = self._step(state, np.float32(rate), batch)
        return loss

    def sync_state(self) -> None:
        for variables, values in zip(self._variables, self._state or (), strict=False):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        self._state = None
        super().sync_state()

    def _run_stateless_step(self, state: State, rate: Any, batch: Batch) -> tuple[Any, State]:
        trainable, others, slots, metrics = state
        optimizer = self.model.optimizer
        with keras.StatelessScope(list(zip(optimizer.variables, slots, strict=True))) as scope:
            optimizer.learning_rate = rate
        slots = [scope.get_current_value(variable) for variable in optimizer.variables]
        logs, state = self.model.train_step((trainable, others, slots, metrics), batch.to_tensors())
        return logs["loss"], state


def _get_values(variables: State) -> State:
    return tuple([variable.value for variable in group] for group in variables)


def _compile_function(
    function: Callable[..., Any], model: keras.Model, *, autotune: bool, **options: Any
) -> Any:
    if not model.jit_compile:  # A user's layer may rule it out.
        return function
    return jax.jit(function, compiler_options=None if autotune else _NO_AUTOTUNING, **options)
