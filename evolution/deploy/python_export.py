"""Generates plain Keras source code from a Plan."""

import inspect
import math
import pprint
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from evolution.deploy.conversion import ExportError
from evolution.plan.layer_specs import Call
from evolution.plan.plan import Plan, Step
from evolution.train.model import (
    NESTED_MODEL_CLASSES,
    add_registry_aliases,
    convert_tuples_to_lists,
    get_channel_factors,
    get_layer_name,
    get_operation,
    make_layer,
)

WEIGHTS_SUFFIX = ".weights.h5"
_LINE_WIDTH = 100

_MODULE_TEMPLATE = '''"""A network that Evolution found, in plain Keras.

load_model() returns it with the trained weights from the {weights_suffix} file next to this one.
build_model() returns it untrained: its Normalization layers then need adapt(), and a layer with
trainable=False needs weights.
"""

from contextlib import ExitStack, contextmanager
from pathlib import Path

import keras
from keras import layers
{labels}

@contextmanager
def use_default_config():
    """Create float32, channels-last layers, whatever the global Keras configuration is."""
    config = keras.config
    with ExitStack() as stack:
        stack.callback(config.set_dtype_policy, config.dtype_policy())
        stack.callback(config.set_floatx, config.floatx())
        stack.callback(config.set_image_data_format, config.image_data_format())
        config.set_dtype_policy("float32")
        config.set_floatx("float32")
        config.set_image_data_format("channels_last")
        yield


@use_default_config()
def build_model({parameters}):
{body}


def load_model({parameters}):
    model = build_model({parameters})
    model.load_weights(Path(__file__).with_suffix("{weights_suffix}"))
    return model
{encoder}'''

_ENCODER_FUNCTION = '''

@use_default_config()
def load_encoder():
    """Return a model from a dict of the table's columns to the network's input."""
    return keras.saving.load_model(Path(__file__).with_suffix(".encoder.keras"))
'''


def generate_source(
    plan: Plan,
    labels: Sequence[Any] | None,
    custom_classes: Mapping[str, type],
    *,
    has_encoder: bool = False,
) -> str:
    """Return a module that builds ``plan``. Its functions take ``custom_classes`` as arguments."""
    consumers = defaultdict(set)
    for index, step in enumerate(plan.steps):
        for input_index in step.inputs:
            consumers[input_index].add(index)
    variables = ["x" if consumers[i] <= {i + 1} else f"x{i}" for i in range(len(plan.steps))]
    variables[0] = "inputs"
    input_shape = _format_literal(plan.input_shape)
    lines = [f'inputs = keras.Input({input_shape}, dtype="float32", name="input")']
    edge_path = None
    for index, step in enumerate(plan.steps[1:], start=1):
        if step.primitive and step.path != edge_path:
            edge_path = step.path
            lines += ["", f"# {_format_literal('/'.join(edge_path))[1:-1]}"]
        inputs = ", ".join(variables[i] for i in step.inputs)
        if step.spec.call is Call.OPERATION:
            get_operation(step.kind)  # Rejects an unsupported operation.
            arguments = [inputs, *(_format_argument(*item) for item in step.arguments.items())]
            opening = f"{variables[index]} = keras.{step.kind}("
            lines += _wrap_items(opening, arguments, ")", _LINE_WIDTH - 4)
            continue
        if factors := get_channel_factors(step):
            opening = f"{variables[index]} = {inputs} * keras.ops.convert_to_tensor(["
            literals = [*map(_format_literal, factors)]
            lines += _wrap_items(opening, literals, '], "float32")', _LINE_WIDTH - 4)
            continue
        if step.spec.call is Call.SELF_ATTENTION:
            inputs = f"{variables[step.inputs[0]]}, {variables[step.inputs[-1]]}"
        elif len(step.inputs) > 1:
            inputs = f"[{inputs}]"
        if step.kind in NESTED_MODEL_CLASSES:
            lines += _format_nested_model(step, index, custom_classes)
            lines.append(f"{variables[index]} = model({inputs})")
            continue
        constructor = step.kind if step.kind in custom_classes else f"layers.{step.kind}"
        arguments = _format_arguments(step, index, custom_classes)
        opening = f"{variables[index]} = {constructor}("
        lines += _wrap_items(opening, arguments, f")({inputs})", _LINE_WIDTH - 4)
    lines.append('return keras.Model(inputs, x, name="evolved")')
    return _MODULE_TEMPLATE.format(
        weights_suffix=WEIGHTS_SUFFIX,
        labels=_format_labels(labels) if labels else "",
        encoder=_ENCODER_FUNCTION if has_encoder else "",
        parameters=", ".join(custom_classes),
        body=textwrap.indent("\n".join(lines), "    "),
    )


def _format_literal(value: Any) -> str:
    """Return a Python expression for the JSON ``value``, with all strings safely quoted."""
    if isinstance(value, Mapping):
        items = (f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple):
        elements = ", ".join(map(_format_literal, value))
        return f"({elements},)" if len(value) == 1 else f"({elements})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str) and not {"'", '"'} & set(value):
        return f'"{repr(value)[1:-1]}"'
    return repr(value)


def _format_nested_model(step: Step, index: int, custom_classes: Mapping[str, type]) -> list[str]:
    """Return the lines that create the nested model of ``step`` from its config."""
    name = get_layer_name(step, index)
    make_layer(step.kind, step.arguments, custom_classes, name=name)  # Rejects unsafe layers.
    config = pprint.pformat(
        convert_tuples_to_lists({**step.arguments, "name": name}), width=90, compact=True
    )
    classes = ", ".join(
        f"{_format_literal(alias)}: {cls.__name__}"
        for alias, cls in add_registry_aliases(custom_classes, step.arguments).items()
    )
    assignment = (
        f"model = keras.{NESTED_MODEL_CLASSES[step.kind]}.from_config(config, {{{classes}}})"
    )
    return [*f"config = {config}".splitlines(), assignment]


def _format_arguments(step: Step, index: int, custom_classes: Mapping[str, type]) -> list[str]:
    """Return the keyword arguments of ``step`` that differ from its constructor's defaults."""
    name = get_layer_name(step, index)
    # make_layer rejects a kind that is not a layer or that could execute code.
    layer = make_layer(step.kind, step.arguments, custom_classes, name=name)
    parameters = inspect.signature(type(layer)).parameters
    return [
        _format_argument(key, value)
        for key, value in {**step.arguments, "name": name}.items()
        if key not in parameters or value != parameters[key].default
    ]


def _format_argument(key: str, value: Any) -> str:
    """Return the keyword argument ``key=value``, deserializing ``value`` if it is a config."""
    if not key.isidentifier():
        raise ExportError(f"The layer argument {key!r} is not a Python identifier.")
    if isinstance(value, Mapping) and "class_name" in value:
        return f"{key}=keras.saving.deserialize_keras_object({_format_literal(value)})"
    return f"{key}={_format_literal(value)}"


def _format_labels(labels: Sequence[Any]) -> str:
    """Return the definition of the ``CLASSES`` constant."""
    lines = _wrap_items("CLASSES = [", [*map(_format_literal, labels)], "]", _LINE_WIDTH)
    return "\n".join(["", "# In the order of the outputs.", *lines, ""])


def _wrap_items(opening: str, items: Sequence[str], closing: str, width: int) -> list[str]:
    """Return lines of at most ``width`` that list ``items`` between ``opening`` and ``closing``."""
    joined = ", ".join(items)
    if len(opening + joined + closing) <= width:
        return [opening + joined + closing]
    inner_lines = [joined] if len(joined) <= width - 4 else [f"{item}," for item in items]
    return [opening, *(f"    {line}" for line in inner_lines), closing]
