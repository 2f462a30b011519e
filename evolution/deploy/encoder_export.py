"""Export of a table's encoder, which converts raw columns to the network's input.

The encoder is a separate file because constraints see only the Plan, so they bound only the
network's file.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from evolution.data.encoder import UNKNOWN, Column, ColumnType, TabularEncoder
from evolution.data.inputs import Array
from evolution.deploy.conversion import wrap_conversion
from evolution.deploy.formats import DeviceFormat
from evolution.deploy.samples import Samples
from evolution.train.keras_loader import keras
from evolution.train.model import BACKBONE_NAME
from evolution.train.preprocessing import (
    add_preprocessor,
    build_category_lookup,
    invert_casefold,
    list_whitespace_characters,
    supports_strings,
)
from evolution.train.serialization import from_bytes, to_bytes

_REGEX_OPSET = 20  # The first ONNX opset with RegexFullMatch.


class EncoderArtifact(NamedTuple):
    """The encoder's ``files`` by suffix, and a function that runs them on raw samples."""

    files: dict[str, bytes]
    encode: Callable[[Samples], Array]


def export_encoder(table: TabularEncoder, format: str) -> EncoderArtifact:
    """Return the encoder of ``table`` that accompanies a network exported in ``format``."""
    with wrap_conversion(format):
        return {"onnx": _export_onnx, "tflite": _export_tflite, "py": _export_keras}[format](table)


def _export_keras(table: TabularEncoder) -> EncoderArtifact:
    """Return a Keras encoder that takes a dict of columns."""
    inputs = keras.Input((table.width,), dtype="float32", name="input")
    outputs = keras.layers.Identity(dtype="float32", name="output")(inputs)
    content = to_bytes(add_preprocessor(keras.Model(inputs, outputs, name=BACKBONE_NAME), table))
    model = from_bytes(content, {})
    return EncoderArtifact(
        {".encoder.keras": content},
        lambda samples: model.predict_on_batch(samples.get_columns(use_strings=supports_strings())),
    )


def _export_tflite(table: TabularEncoder) -> EncoderArtifact:
    """Return a TFLite encoder, and a JSON file for the category lookup that TFLite lacks."""
    device_format = DeviceFormat("tflite")
    content = device_format.convert_model(_build_numeric_encoder(table))
    schema = json.dumps([_describe_column(column) for column in table.columns], indent=2)
    predict = device_format.load_model(content)

    def encode_samples(samples: Samples) -> Array:
        columns = samples.get_columns()
        values = [_look_up_values(entry, columns[entry["name"]]) for entry in json.loads(schema)]
        return predict(np.stack(values, axis=1, dtype=np.float32))

    files = {".encoder.tflite": content, ".columns.json": schema.encode()}
    return EncoderArtifact(files, encode_samples)


def _describe_column(column: Column) -> dict[str, Any]:
    """Return the entry of ``column`` in the ``.columns.json`` file."""
    entry: dict[str, Any] = {"name": column.name, "role": column.role}
    if column.role is ColumnType.CATEGORY:
        entry["case_sensitive"] = column.cased
        entry["categories"] = column.build_lookup_table() | build_category_lookup(column)
    return entry


def _look_up_values(entry: dict[str, Any], cells: Array) -> Array:
    """Convert ``cells`` to numbers by their ``.columns.json`` entry, as the docs tell users to."""
    if "categories" not in entry:
        return cells
    texts = cells if entry["case_sensitive"] else map(str.casefold, cells)
    return np.array([entry["categories"].get(" ".join(text.split()), UNKNOWN) for text in texts])


def _export_onnx(table: TabularEncoder) -> EncoderArtifact:
    """Return an ONNX encoder with an input for each column.

    tf2onnx cannot convert Keras string layers, so the category lookup is built from ONNX nodes.
    """
    import onnx
    from onnx import helper

    from evolution.deploy.onnx_export import create_session

    model = onnx.load_from_string(DeviceFormat("onnx").convert_model(_build_numeric_encoder(table)))
    if any(column.role is ColumnType.CATEGORY for column in table.columns):
        model = onnx.version_converter.convert_version(model, _REGEX_OPSET)
        model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    prefix = "encoder/"  # Keeps the internal tensor names apart from the column names.
    while any(column.name.startswith(prefix) for column in table.columns):
        prefix += "/"
    model = onnx.compose.add_prefix(model, prefix)
    graph = model.graph
    values_name, axis_name = graph.input.pop().name, f"{prefix}column_axis"
    nodes = [helper.make_node("Constant", [], [axis_name], value_ints=[1])]
    cell_names = [f"{prefix}column_{index}" for index in range(len(table.columns))]
    for column, cell_name in zip(table.columns, cell_names, strict=True):
        name, is_category = column.name or f"{prefix}unnamed", column.role is ColumnType.CATEGORY
        dtype = onnx.TensorProto.STRING if is_category else onnx.TensorProto.FLOAT
        graph.input.append(helper.make_tensor_value_info(name, dtype, ["rows"]))
        if is_category:
            nodes += _build_lookup_nodes(column, name, f"{cell_name}_category")
            name = nodes[-1].output[0]
        nodes.append(helper.make_node("Unsqueeze", [name, axis_name], [cell_name]))
    nodes += [helper.make_node("Concat", cell_names, [values_name], axis=1), *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    session = create_session(content := model.SerializeToString())
    input_names = [graph_input.name for graph_input in graph.input]

    def encode_samples(samples: Samples) -> Array:
        feed = dict(zip(input_names, samples.get_columns().values(), strict=True))
        return np.asarray(session.run(None, feed)[0])

    return EncoderArtifact({".encoder.onnx": content}, encode_samples)


def _build_lookup_nodes(column: Column, input_name: str, prefix: str) -> list[Any]:
    """Return ONNX nodes that map the strings in ``input_name`` to category indices of ``column``.

    ONNX has no operator that trims whitespace or folds Unicode case, so each category is matched
    by a regular expression. The last node has the result. Tensor names start with ``prefix``.
    """
    from onnx import helper

    keys_by_index = defaultdict(list)
    for key, index in build_category_lookup(column).items():
        keys_by_index[index].append(key)
    nodes = [helper.make_node("Constant", [], [prefix], value_float=float(UNKNOWN))]
    for index, keys in keys_by_index.items():
        previous = nodes[-1].output[0]
        match, value, result = (f"{prefix}_{index}_{part}" for part in ("match", "value", "result"))
        pattern = _build_category_pattern(keys, column.cased)
        nodes += [
            helper.make_node("RegexFullMatch", [input_name], [match], pattern=pattern),
            helper.make_node("Constant", [], [value], value_float=float(index)),
            helper.make_node("Where", [match, value, previous], [result]),
        ]
    return nodes


def _build_category_pattern(keys: Iterable[str], cased: bool) -> str:
    """Return an RE2 pattern for the strings whose normalized form is one of ``keys``."""
    space = _build_character_class(list_whitespace_characters())
    sources = {} if cased else invert_casefold()
    alternatives = (
        f"{space}+".join(_build_word_pattern(word, sources) for word in key.split()) for key in keys
    )
    return f"{space}*(?:{'|'.join(alternatives)}){space}*"


def _build_word_pattern(word: str, sources: dict[str, list[str]]) -> str:
    """Return an RE2 pattern for the strings that fold to ``word``, given the inverse fold map.

    One character can fold to up to three, as "ß" does to "ss". Branching on the span that covers
    the middle of ``word`` keeps the pattern's size polynomial.
    """
    if not word:
        return ""
    middle, alternatives = len(word) // 2, []
    for start in range(max(0, middle - 2), middle + 1):
        for end in range(middle + 1, min(len(word), start + 3) + 1):
            span = word[start:end]
            if characters := [*sources.get(span, ()), *([span] if len(span) == 1 else [])]:
                before, after = (
                    _build_word_pattern(w, sources) for w in (word[:start], word[end:])
                )
                alternatives.append(before + _build_character_class(characters) + after)
    return alternatives[0] if len(alternatives) == 1 else f"(?:{'|'.join(alternatives)})"


def _build_character_class(characters: Iterable[str]) -> str:
    """Return an RE2 character class for ``characters``, with all but alphanumerics escaped."""
    escaped = (char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in characters)
    return f"[{''.join(escaped)}]"


def _build_numeric_encoder(table: TabularEncoder) -> keras.Model:
    """Return a model from one float32 value for each column to the network's input."""
    values = keras.Input((len(table.columns),), dtype="float32", name="input")
    return keras.Model(values, table.encode_values(values, keras.ops), name="encoder")
