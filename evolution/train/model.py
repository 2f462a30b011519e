"""Builds the Keras model of a Plan, and reads and writes its weights by step key."""

import inspect
import itertools
import json
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from evolution.data.encoder import TabularEncoder
from evolution.layers.keras_layer import iterate_serialized_objects, iterate_sublayers
from evolution.layers.stem_head import LAST_DENSE
from evolution.plan.layer_specs import OPERATION_PREFIX, Call, OptimizerGroup
from evolution.plan.plan import Plan, Shape, Step
from evolution.train.keras_loader import keras, use_default_keras_config
from evolution.train.messages import ModelState, Weights
from evolution.train.preprocessing import add_preprocessor

_UNSAFE_LAYERS = "Lambda", "TFSMLayer", "TorchModuleWrapper"  # Loading these can run code.
_OPERATIONS = "reshape", "transpose", "sum", "mean", "max"

NESTED_MODEL_CLASSES = {"Sequential": "Sequential", "Functional": "Model"}
"""Maps the step kinds that are nested Keras models to their class names in ``keras``."""

BACKBONE_NAME = "evolved"
"""The Keras name of a Plan's model, which is nested in the model for a table."""

LOGIT_SCALE = "head scale"
"""The weight key of the factor that is folded into the last dense layer for inference."""


class PlanModel:
    """The Keras ``model`` of ``plan``, with its ``layers`` by step key.

    ``create_layer(step, name)`` returns the layer of a step. Operations have no layer.
    """

    @use_default_keras_config()
    def __init__(self, plan: Plan, create_layer: Callable[[Step, str], keras.Layer]) -> None:
        self.plan = plan
        self.layers: dict[str, keras.Layer] = {}
        tensors = [keras.Input(plan.input_shape, dtype="float32", name="input")]
        for index, step in enumerate(plan.steps[1:], start=1):
            inputs = [tensors[input_index] for input_index in step.inputs]
            if step.spec.call is Call.OPERATION:
                output = get_operation(step.kind)(*inputs, **step.arguments)
            elif factors := get_channel_factors(step):
                output = inputs[0] * keras.ops.convert_to_tensor(factors, "float32")
            else:
                self.layers[step.key] = layer = create_layer(step, get_layer_name(step, index))
                if step.spec.call is Call.SELF_ATTENTION:
                    output = layer(inputs[0], inputs[-1])
                else:
                    output = layer(inputs if len(inputs) > 1 else inputs[0])
                _check_step_size(step, tuple(output.shape[1:]), layer.count_params())
            tensors.append(output)
        self.model = keras.Model(tensors[0], tensors[-1], name=BACKBONE_NAME)

    def get_weights(self) -> Weights:
        """Return the value of every variable, by weight key."""
        return {key: keras.ops.convert_to_numpy(value) for key, value in self._iterate_variables()}

    def set_weights(self, weights: Weights) -> None:
        """Assign every variable its value in ``weights``."""
        for key, variable in self._iterate_variables():
            variable.assign(weights[key])
        self.finalize_state()

    def finalize_state(self) -> None:
        """Refresh the copies of their weights that ``Normalization`` layers compute with."""
        for layer in iterate_sublayers(self.model):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()

    def list_matrix_variables(self, *, normalized: bool) -> list[keras.Variable]:
        """Return the trainable weights in the optimizer group ``MATRIX``.

        ``normalized`` selects those that feed a batch normalization, whose scale therefore has no
        effect on the outputs, or all the others.
        """
        variables = []
        for step, successor in itertools.zip_longest(self.plan.steps, self.plan.steps[1:]):
            feeds_normalization = (
                successor is not None
                and successor.placement == step.placement
                and successor.kind == "BatchNormalization"
            )
            if feeds_normalization == normalized and (specs := self.plan.list_weight_specs(step)):
                variables += [
                    variable
                    for spec, variable in zip(specs, self.layers[step.key].weights, strict=False)
                    if spec.group is OptimizerGroup.MATRIX and variable.trainable
                ]
        return variables

    def _iterate_variables(self) -> Iterator[tuple[str, keras.Variable]]:
        for key, layer in self.layers.items():
            for index, variable in enumerate(layer.weights):
                # Keras numbers unnamed variables with a process-wide counter.
                name = re.sub(r"^variable_\d+$", "variable", variable.name)
                yield f"{key}|{index}|{name}", variable


def build(plan: Plan, custom_objects: Mapping[str, type] | None = None) -> keras.Model:
    """Build an untrained Keras model from a Plan.

    Args:
        plan: The result of ``lower``, or a trial's ``plan``.
        custom_objects: Custom layer classes by name. Needed only for a deserialized Plan.

    Returns:
        A functional model with float32 weights and channels last.

    Raises:
        ValueError: If a step names an unknown or unsafe layer, or misstates its size.
    """
    return build_stock_network(plan, custom_objects or {}).model


def build_stock_network(plan: Plan, custom_objects: Mapping[str, type]) -> PlanModel:
    """Build ``plan`` from stock Keras layers and the classes in ``custom_objects``."""
    classes = plan.custom_classes | {**custom_objects}
    return PlanModel(
        plan, lambda step, name: make_layer(step.kind, step.arguments, classes, name=name)
    )


def build_inference_model(
    trained: ModelState,
    custom_objects: Mapping[str, type],
    table: TabularEncoder | None = None,
    *,
    text: bool = True,
) -> keras.Model:
    """Build the inference model of ``trained``. With a ``table``, it takes raw columns."""
    with preserve_random_state():
        network = build_stock_network(trained.plan, custom_objects)
    network.set_weights(trained.weights)
    for variable in network.layers[LAST_DENSE].weights:
        variable.assign(variable * trained.weights[LOGIT_SCALE])
    with use_default_keras_config():
        return add_preprocessor(network.model, table, text=text) if table else network.model


def extract_weights(inference_model: keras.Model, plan: Plan) -> Weights:
    """Extract the weights of ``plan`` from its ``inference_model``."""

    def get_layer(step: Step, name: str) -> keras.Layer:
        if step.kind == "Reshape":  # It has no weights, and another name in version-1 models.
            return make_layer(step.kind, step.arguments, {}, name=name)
        return inference_model.get_layer(name)

    return PlanModel(plan, get_layer).get_weights() | {LOGIT_SCALE: np.ones((), np.float32)}


def get_layer_name(step: Step, index: int) -> str:
    """Return the Keras name of the layer of ``step``, which is at ``index`` in its Plan."""
    # Keras names its reshape operations "reshape_<n>", and names must be unique in a model.
    kind = "reshape_layer" if step.kind == "Reshape" else step.kind
    return re.sub(r"[^a-z0-9]+", "_", f"{kind}_{index}".lower())


def get_operation(kind: str) -> Callable[..., Any]:
    """Return the ``keras.ops`` function of a step's ``kind``, if a Plan may contain it."""
    if (name := kind.removeprefix(OPERATION_PREFIX)) not in _OPERATIONS:
        raise ValueError(f"{kind!r} is not a Keras layer that a network may hold.")
    return cast(Callable[..., Any], getattr(keras.ops, name))


def get_channel_factors(step: Step) -> tuple[float, ...] | None:
    """Return the factors of a stem or head ``step`` that scales each channel separately.

    It is built as a multiplication: on every call, ``Rescaling`` would choose the axis of its
    factors from the global ``image_data_format``.
    """
    scale = step.arguments.get("scale")
    is_built_in = step.kind == "Rescaling" and step.primitive in ("Stem", "Head")
    return scale if is_built_in and isinstance(scale, tuple) else None


@use_default_keras_config()
def make_layer(
    kind: str, arguments: Mapping[str, Any], custom_objects: Mapping[str, type], **options: Any
) -> keras.Layer:
    """Instantiate the layer class named ``kind``. Neither it nor ``arguments`` can run code."""
    config = {"dtype": "float32", **arguments, **options}
    classes = add_registry_aliases(custom_objects, arguments)
    for nested in iterate_serialized_objects(arguments):
        if (name := nested["class_name"]) in _UNSAFE_LAYERS:
            raise ValueError(f"{name!r} is not a Keras layer that a network may hold.")
    if kind in custom_objects:
        _check_constructor(custom_objects[kind])
        with keras.saving.custom_object_scope(classes):
            return cast(Any, custom_objects[kind]).from_config(convert_tuples_to_lists(config))
    if kind in NESTED_MODEL_CLASSES:
        del config["dtype"]
        return getattr(keras, NESTED_MODEL_CLASSES[kind]).from_config(
            convert_tuples_to_lists(config), classes
        )
    stock_class = getattr(keras.layers, kind, None)
    if not isinstance(stock_class, type) or kind in _UNSAFE_LAYERS:
        raise ValueError(f"{kind!r} is not a Keras layer that a network may hold.")
    # from_config of some layers requires arguments that the constructor has defaults for.
    return stock_class(**keras.saving.deserialize_keras_object(config, classes, safe_mode=True))


def add_registry_aliases(
    classes: Mapping[str, type], arguments: Mapping[str, Any]
) -> dict[str, type]:
    """Return ``classes``, also keyed by the Keras registry names that ``arguments`` use."""
    aliases = {
        nested["registered_name"]: classes[nested["class_name"]]
        for nested in iterate_serialized_objects(arguments)
        if nested["class_name"] in classes and nested.get("registered_name")
    }
    return aliases | {**classes}


def convert_tuples_to_lists(config: dict[str, Any]) -> Any:
    """Return ``config`` with lists in place of tuples, as Keras expects from a JSON file."""
    return json.loads(json.dumps(config))


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the state of ``random`` on exit: Keras draws the seeds of new layers from it."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def _check_step_size(step: Step, shape: Shape, params: int) -> None:
    """Raise unless ``step`` declares the actual ``shape`` and ``params`` of its layer."""
    if (shape, params) != (step.shape, step.params):
        raise ValueError(
            f"The {step.kind} layer {step.role!r} at {'/'.join(step.path)} has the shape {shape} "
            f"and {params:,} parameters, but its Plan says {step.shape} and {step.params:,}. "
            f"In {step.primitive or 'a primitive'}.lower, give net.add its shape= and params=."
        )


def _check_constructor(layer_class: type) -> None:
    parameters = inspect.signature(layer_class.__init__).parameters  # type: ignore[misc]
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not (has_kwargs or {"name", "dtype", "trainable"} <= set(parameters)):
        raise TypeError(
            f"{layer_class.__name__}.__init__ must take **kwargs and pass them to "
            "super().__init__, or Keras cannot name the layer or load it again."
        )
