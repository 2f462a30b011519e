"""A NumPy forward pass for chains of dense layers, which avoids Keras's per-call overhead."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import keras
import numpy as np

from evolution.weights.data import Floats
from evolution.weights.keras_model import KerasModel
from evolution.weights.kernels import sigmoid, softmax

ArrayFunction = Callable[[Floats], Floats]


def relu(x: Floats) -> Floats:
    return np.maximum(x, 0)


def elu(x: Floats) -> Floats:
    return relu(x) + np.expm1(np.minimum(x, 0))


def gelu(x: Floats) -> Floats:
    from scipy.special import ndtr  # Slow to import, and rarely needed.

    return x * ndtr(x)  # type: ignore[no-any-return]


_ACTIVATIONS: dict[Any, list[ArrayFunction]] = {
    keras.activations.linear: [],
    keras.activations.relu: [relu],
    keras.activations.leaky_relu: [lambda x: np.maximum(x, 0.2 * x)],
    keras.activations.elu: [elu],
    keras.activations.gelu: [gelu],
    keras.activations.silu: [lambda x: x * sigmoid(x)],
    keras.activations.softplus: [lambda x: np.logaddexp(0, x)],
    keras.activations.tanh: [np.tanh],
    keras.activations.sigmoid: [sigmoid],
    keras.activations.softmax: [softmax],
}


class DenseLayer(NamedTuple):
    """A layer's indices in ``trainable_weights``, and the fixed functions that follow it."""

    kernel_index: int
    bias_index: int | None
    activations: list[ArrayFunction]

    def apply_linear(self, tensors: list[Floats], x: Floats) -> Floats:
        """Return ``x @ kernel + bias``, with both variables taken from ``tensors``."""
        kernel = tensors[self.kernel_index]
        # One large product is much faster than one per member.
        z = (x.reshape(-1, len(kernel)) @ kernel).reshape(*x.shape[:-1], -1)
        if self.bias_index is not None:
            z += tensors[self.bias_index]
        return z


class DenseStack(NamedTuple):
    """Fixed ``preprocessing`` functions that output vectors, followed by trainable ``layers``."""

    model: KerasModel
    preprocessing: list[ArrayFunction]
    layers: list[DenseLayer]

    def preprocess_inputs(self, x: Any) -> Floats:
        """Return the first dense layer's input for the batch ``x``."""
        return apply_functions(self.preprocessing, np.asarray(x, np.float32))

    def create_predictor(self, weights: Floats) -> Callable[[Any], Floats]:
        """Return the model with ``weights`` as a function of a batch."""
        tensors = self.model.split_weights(weights)

        def predict_batch(x: Any) -> Floats:
            outputs = self.preprocess_inputs(x)
            for layer in self.layers:
                outputs = apply_functions(layer.activations, layer.apply_linear(tensors, outputs))
            return outputs

        return predict_batch

    def strip_output_activation(self) -> DenseStack | None:
        """Return the stack without its final softmax or sigmoid, or ``None`` if it has none.

        Probabilities underflow to 0, which would make large errors indistinguishable.
        """
        *hidden, last = self.layers
        units = self.model.shapes[last.kernel_index][1]
        if last.activations[-1:] != [softmax if units > 1 else sigmoid]:
            return None
        return self._replace(layers=[*hidden, last._replace(activations=last.activations[:-1])])


def apply_functions(functions: list[ArrayFunction], x: Floats) -> Floats:
    """Apply ``functions`` to ``x`` in order."""
    for function in functions:
        x = function(x)
    return x


def build_dense_stack(model: KerasModel) -> DenseStack | None:
    """Convert ``model`` to a ``DenseStack``, or return ``None`` if a layer is unsupported."""
    stack = DenseStack(model, [], [])
    indices = {id(variable): index for index, variable in enumerate(model.model.trainable_weights)}
    functions = stack.preprocessing
    for layer in _list_chained_layers(model.model):
        if layer.dtype_policy.name != "float32":
            return None
        if layer.trainable_weights:
            is_dense = type(layer) is keras.layers.Dense and not layer.non_trainable_weights
            if not is_dense or len(layer.input.shape) != 2:
                return None
            functions = []
            bias_index = indices[id(layer.bias)] if layer.use_bias else None
            stack.layers.append(DenseLayer(indices[id(layer.kernel)], bias_index, functions))
            converted = _ACTIVATIONS.get(layer.activation)
        else:
            converted = _convert_fixed_layer(layer)
        if converted is None:
            return None
        functions += converted
    return stack if stack.layers else None


def _list_chained_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the layers of ``model`` if each feeds only the next one, and otherwise ``[]``."""
    if type(model) is not keras.Sequential and not isinstance(model, keras.Function):
        return []
    if type(model).__module__.partition(".")[0] != "keras":  # A subclass may override ``call``.
        return []
    layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    if type(model) is not keras.Sequential:
        links = [(previous.output, layer.input) for previous, layer in pairwise(layers)]
        links += [(model.input, layers[0].input), (layers[-1].output, model.output)]
        if any(source is not sink for source, sink in links):
            return []
    has_single_input = isinstance(getattr(model, "input_shape", None), tuple)
    has_shared_layer = len(set(map(id, layers))) < len(layers)
    return layers if has_single_input and not has_shared_layer else []


def _convert_fixed_layer(layer: keras.Layer) -> list[ArrayFunction] | None:
    """Return the inference functions of a non-trainable ``layer``, or ``None`` if unsupported."""
    layer_type, layers = type(layer), keras.layers
    if layer_type is layers.Dropout:
        return []
    if layer_type is layers.Flatten and layer.data_format == "channels_last":
        return [lambda x: x.reshape(len(x), -1)] if len(layer.input.shape) != 2 else []
    if layer_type is layers.Activation:
        return _ACTIVATIONS.get(layer.activation)
    if layer_type is layers.Softmax and layer.axis == -1:
        return [softmax]
    if layer_type is layers.ReLU:
        is_standard = layer.max_value is None and not (layer.negative_slope or layer.threshold)
        return [relu] if is_standard else None
    if layer_type is layers.Rescaling and not (np.ndim(layer.scale) or np.ndim(layer.offset)):
        return [lambda x: x * np.float32(layer.scale) + np.float32(layer.offset)]
    if layer_type is layers.Normalization and not layer.invert:
        mean, variance = map(keras.ops.convert_to_numpy, (layer.mean, layer.variance))
        deviation = np.maximum(np.sqrt(variance), keras.config.epsilon())
        return [lambda x: (x - mean) / deviation]
    return None
