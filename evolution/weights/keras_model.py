"""Inference with any Keras model on flat weight vectors."""

import math
import tempfile
import warnings
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import keras
import numpy as np

from evolution.train.model import preserve_random_state
from evolution.weights.data import Floats, concatenate_arrays, index_arrays, split_batches

_KERAS_BATCH_SIZE = 32  # The default of ``keras.Model.predict``.


class KerasModel:
    """A private copy of the user's model. A flat vector has its trainable weights in order.

    Inference never changes the copy. The state of stateful layers is passed in and out instead.
    """

    def __init__(self, model: keras.Model) -> None:
        _check_model(model)
        self.model = _copy_model(model)
        tensors = [variable.numpy() for variable in self.model.trainable_weights]
        self.shapes = [tensor.shape for tensor in tensors]
        self.sizes = [tensor.size for tensor in tensors]
        self.initial_weights: Floats = np.concatenate(tensors, axis=None, dtype=np.float32)
        if not np.isfinite(self.initial_weights).all():
            raise ValueError("model must have finite weights, but some are NaN or infinite.")
        inputs = getattr(self.model, "inputs", ())
        self.static_batch_size: int | None = inputs[0].shape[0] if inputs else None
        self.step_size = self.static_batch_size or _KERAS_BATCH_SIZE
        self._slices = [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]
        self._population_model: _PopulationModel | None = None

    def split_weights(self, weights: Floats) -> list[Floats]:
        """Return a view of ``weights`` for each trainable variable."""
        pairs = zip(self._slices, self.shapes, strict=True)
        return [weights[index].reshape(shape) for index, shape in pairs]

    def is_stateful(self, batch: Any) -> bool:
        """Return whether inference on ``batch`` updates a variable other than a random seed."""
        variables = self._get_population_model(batch).state_variables
        return any(variable.name != "seed_generator_state" for variable in variables)

    def predict_population(self, population: Floats, x: Any) -> Any:
        """Return the outputs on ``x`` for each row of ``population``, along a new first axis.

        A stateful model gets ``x`` in order, ``step_size`` samples a call, from its initial state.
        """
        predict = self._create_population_predictor(population)
        if not self.is_stateful(index_arrays(x, slice(self.step_size))):
            return predict(x)
        return concatenate_arrays(list(map(predict, split_batches(x, self.step_size))), axis=1)

    def create_predictor(self, weights: Floats) -> Callable[[Any], Any]:
        """Return the model with ``weights`` as a function that keeps its state between calls."""
        predict = self._create_population_predictor(weights[None])
        return lambda x: index_arrays(predict(x), 0)

    def _create_population_predictor(self, population: Floats) -> Callable[[Any], Any]:
        state: list[Any] | None = None

        def predict_batch(x: Any) -> Any:
            nonlocal state
            model = self._get_population_model(x)
            if state is None:
                state = [np.stack([v.numpy()] * len(population)) for v in model.state_variables]
            outputs, *state = model.predict_on_batch(([population, *state], x))
            return outputs

        return predict_batch

    def _get_population_model(self, batch: Any) -> _PopulationModel:
        """Build it on first use, since only a call shows which variables inference updates."""
        if self._population_model is None:
            with _RecordingScope() as scope:
                self.model(keras.tree.map_structure(np.asarray, batch), training=False)
            variables = list(scope.updated_variables.values())
            self._population_model = _PopulationModel(self.model, self._slices, variables)
        return self._population_model


def assign_weights(model: keras.Model, weights: Floats) -> keras.Model:
    """Set the trainable variables of ``model`` from the flat vector ``weights``, and return it."""
    variables = model.trainable_weights
    ends = list(accumulate(math.prod(variable.shape) for variable in variables))
    for variable, value in zip(variables, np.split(weights, ends[:-1]), strict=True):
        variable.assign(value.reshape(variable.shape))
    return model


class _RecordingScope(keras.StatelessScope):  # type: ignore[misc]
    """Records the variables that are assigned. An RNN's state is not in ``model.variables``."""

    def __init__(self) -> None:
        super().__init__()
        self.updated_variables: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.updated_variables[id(update[0])] = update[0]


class _PopulationModel(keras.Model):  # type: ignore[misc]
    """Loops over members inside the backend's graph, since a call costs more than a small model."""

    def __init__(
        self, model: keras.Model, slices: list[slice], state_variables: list[keras.Variable]
    ) -> None:
        super().__init__(name="population", autocast=False, dtype="float32")
        self._model = model
        self._slices = slices
        self.state_variables = state_variables
        self.built = True

    def call(self, inputs: tuple[list[Any], Any]) -> Any:
        """Map ``([weights, *state], x)`` to ``[outputs, *new_state]``, with a row per member."""
        members, x = inputs

        def run_member(member: list[Any]) -> list[Any]:
            weights, *state = member
            values = [
                (variable, keras.ops.reshape(weights[index], variable.shape))
                for variable, index in zip(self._model.trainable_weights, self._slices, strict=True)
            ]
            values += zip(self.state_variables, state, strict=True)
            with keras.StatelessScope(values) as scope:
                outputs = self._model(x, training=False)
            return [outputs, *map(scope.get_current_value, self.state_variables)]

        return keras.ops.map(run_member, members)


def _check_model(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model, got {type(model).__name__}.")
    if not model.built:
        raise ValueError("model is not built. Start it with keras.Input, or call it once.")
    if not model.trainable_weights:
        raise ValueError("model has no trainable weights to evolve.")
    if any(variable.regularizer or variable.constraint for variable in model.trainable_weights):
        warnings.warn(
            "Weight evolution does not apply the model's regularizers and constraints.",
            stacklevel=4,
        )


@preserve_random_state()
def _copy_model(model: keras.Model) -> keras.Model:
    try:
        if isinstance(model, keras.Sequential | keras.Function):
            copy = keras.models.clone_model(model, clone_function=_copy_layer, recursive=True)
        else:
            copy = keras.models.clone_model(model)
        # Only loading a file makes an adapted Normalization layer recompute its constants.
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.weights.h5")
            copy.set_weights(model.get_weights())
            copy.save_weights(path)
            copy.load_weights(path)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "model must be clonable by Keras. Implement get_config in its custom classes, with "
            f"keys that their constructors accept. Cause: {error}"
        ) from error
    # A config does not record `trainable` of a whole model or of a single variable.
    for copied, original in zip(copy.weights, model.weights, strict=True):
        copied.trainable = original.trainable
    return copy


def _copy_layer(layer: keras.Layer) -> keras.Layer:
    if type(layer) is keras.layers.Lambda:  # Its config would lose the function's globals.
        return keras.layers.Lambda(
            layer.function,
            output_shape=layer.compute_output_shape,
            arguments=layer.arguments,
            name=layer.name,
        )
    config = layer.get_config()
    if hasattr(layer, "get_vocabulary"):  # An adapted vocabulary is in neither config nor weights.
        config["vocabulary"] = layer.get_vocabulary()
    return type(layer).from_config(config)
