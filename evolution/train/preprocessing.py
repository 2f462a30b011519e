"""The preprocessing model of a table: from a dict of columns to the network's input.

Only TensorFlow supports string tensors. A model built on another backend takes category indices.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from evolution.data.encoder import UNKNOWN, Column, ColumnType, TabularEncoder
from evolution.data.inputs import Array
from evolution.train.keras_loader import keras

_PADDING_TOKEN, _UNKNOWN_TOKEN = 0, 1  # Reserved by TextVectorization.
_MAX_CASEFOLD_LENGTH = 3  # Unicode folds one character into at most three.


def add_preprocessor(core: keras.Model, table: TabularEncoder, *, text: bool = True) -> keras.Model:
    """Return a model that takes a dict of the columns of ``table`` and applies ``core``.

    If ``text`` is true and the backend supports strings, category columns are string inputs.
    Otherwise they are category indices.
    """
    # A nested model keeps the layer names that Keras generates apart from the column names.
    preprocessor = _build_preprocessor(table, f"{core.name}_encoding", text and supports_strings())
    inputs = {}
    for index, (column, tensor) in enumerate(zip(table.columns, preprocessor.inputs, strict=True)):
        is_valid = column.name not in ("", core.name, preprocessor.name) and "/" not in column.name
        name = column.name if is_valid else f"{core.name}_column_{index}"
        inputs[column.name] = keras.Input((1,), dtype=tensor.dtype, name=name)
    with suppress_input_name_warning():
        return keras.Model(inputs, core(preprocessor(list(inputs.values()))), name="table")


def supports_strings() -> bool:
    """Return whether the active Keras backend supports string tensors."""
    return bool(keras.backend.backend() == "tensorflow")


def has_string_inputs(model: keras.Model) -> bool:
    """Return whether any input of ``model`` has the string dtype."""
    return any(tensor.dtype == "string" for tensor in model.inputs)


def build_model_inputs(
    model: keras.Model, table: TabularEncoder, values: Array
) -> dict[str, Array]:
    """Convert ``values`` from ``Contract.read_inputs`` to the input dict of ``model``."""
    return split_columns(table, values, text=has_string_inputs(model))


def split_columns(table: TabularEncoder, values: Array, *, text: bool) -> dict[str, Array]:
    """Split ``values`` into columns by name. Categories become strings if ``text`` is true."""
    if text:
        return table.split_by_name(values)
    return {column.name: cells for column, cells in zip(table.columns, values.T, strict=True)}


@contextmanager
def suppress_input_name_warning() -> Iterator[None]:
    """Suppress the Keras warning about a dict key that differs from its input's name.

    The two differ for a column name that is no valid layer name, such as one with a slash.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        yield


def build_category_lookup(column: Column) -> dict[str, int]:
    """Return the category index for each normalized spelling of a category of ``column``.

    A string is normalized by collapsing and trimming its whitespace and, unless the column is
    case-sensitive, by ``str.casefold``. Every export format implements this same lookup.
    """
    return {
        " ".join((text if column.cased else text.casefold()).split()): index
        for text, index in column.build_lookup_table().items()
    }


@cache
def list_whitespace_characters() -> list[str]:
    """Return every character at which ``str.split`` splits."""
    return [*filter(str.isspace, map(chr, range(sys.maxunicode + 1)))]


@cache
def invert_casefold() -> dict[str, list[str]]:
    """Return, for each result of ``str.casefold``, the other characters that fold to it."""
    sources = defaultdict(list)
    for character in map(chr, range(sys.maxunicode + 1)):
        if (folded := character.casefold()) != character:
            sources[folded].append(character)
    return dict(sources)


def _build_preprocessor(table: TabularEncoder, name: str, use_strings: bool) -> keras.Model:
    """Return a model from a list of column tensors to the features that ``table`` encodes."""
    inputs, values = [], []
    for index, column in enumerate(table.columns):
        is_string = use_strings and column.role is ColumnType.CATEGORY
        input_name = f"column_{index}"
        tensor = keras.Input((1,), dtype="string" if is_string else "float32", name=input_name)
        inputs.append(tensor)
        values.append(_look_up_categories(tensor, column, input_name) if is_string else tensor)
    features = table.encode_values(keras.ops.concatenate(values, axis=1), keras.ops)
    return keras.Model(inputs, features, name=name)


def _look_up_categories(strings: Any, column: Column, name: str) -> Any:
    """Return the category index of each of ``strings``, as float32 of shape ``(batch, 1)``.

    Built-in Keras layers handle only ASCII case and whitespace. So the strings are normalized as
    character tokens, and a category is identified by a position-weighted sum of its tokens.
    """
    lookup = build_category_lookup(column)
    alphabet = sorted(set("".join(lookup)) | {" "})
    token_ids = {character: index for index, character in enumerate(alphabet, _UNKNOWN_TOKEN + 1)}
    tokens = _tokenize_normalized_text(strings, token_ids, column.cased, name)

    # Positions count from 1. Two more weights cover the leading space and overlong strings.
    weight_count = max(map(len, lookup)) + 3
    max_weight = 2**62 // (weight_count * (len(alphabet) + 2))
    weights = np.random.default_rng(0).integers(max_weight, size=weight_count)
    hashes = [
        sum(token_ids[character] * int(weights[index]) for index, character in enumerate(text, 1))
        for text in (f" {key}".rstrip() for key in lookup)
    ]

    ops = keras.ops
    is_token = ops.minimum(tokens, 1)
    lengths = ops.sum(is_token, axis=2, keepdims=True)
    positions = ops.cumsum(lengths, axis=1) - lengths + ops.cumsum(is_token, axis=2)
    weighted = tokens * ops.take(weights, ops.minimum(positions, weight_count - 1))
    string_hashes = ops.expand_dims(ops.sum(weighted, axis=(1, 2)), 1)
    matches = keras.layers.IntegerLookup(vocabulary=hashes, name=f"{name}_category")(string_hashes)
    return ops.take(np.array([UNKNOWN, *lookup.values()], np.float32), matches)


def _tokenize_normalized_text(
    strings: Any, token_ids: dict[str, int], cased: bool, name: str
) -> Any:
    """Return the tokens of the normalized ``strings``, with one space before each word.

    The shape is ``(batch, characters, 4)``: each input character yields up to four tokens, and
    the rest is padding. Case is folded unless ``cased`` is true.
    """
    replacements = {character: character for character in token_ids}
    if not cased:
        for folded, sources in invert_casefold().items():
            if set(folded) <= token_ids.keys():
                replacements |= dict.fromkeys(sources, folded)
    replacements |= dict.fromkeys(list_whitespace_characters(), "")
    replacements.pop("\0", None)  # NumPy reads it as the empty string, which Keras reserves.

    expansions = np.zeros((len(replacements) + 2, _MAX_CASEFOLD_LENGTH), np.int64)
    expansions[_UNKNOWN_TOKEN, 0] = token_ids.get("\0", _UNKNOWN_TOKEN)
    for row, replacement in zip(expansions[2:], replacements.values(), strict=True):
        row[: len(replacement)] = [token_ids[character] for character in replacement]

    ops = keras.ops
    characters = keras.layers.TextVectorization(
        standardize=None, split="character", vocabulary=[*replacements], name=f"{name}_characters"
    )(strings)
    is_in_word = ops.take((expansions[:, 0] != _PADDING_TOKEN).astype(np.int64), characters)
    starts_word = ops.maximum(ops.diff(ops.pad(is_in_word, [[0, 0], [1, 0]])), 0)
    spaces = ops.expand_dims(starts_word * token_ids[" "], 2)
    return ops.concatenate([spaces, ops.take(expansions, characters, axis=0)], axis=2)
