"""Normalize the many forms of the data arguments to features, targets and per-row metadata."""

from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from evolution.core.errors import (
    ParameterError,
    ParameterTypeError,
    format_argument,
    format_parameter,
)
from evolution.core.validation import check_choice
from evolution.data.contract import Contract, read_targets
from evolution.data.encoder import CsvDialect
from evolution.data.inputs import Array, convert_table, is_table, read_numbers
from evolution.data.normalization import find_columns, require_column
from evolution.data.paths import is_path, read_for_model, read_path
from evolution.data.sample_metadata import read_groups, read_order, read_weights


class RawDataset(NamedTuple):
    """The raw input data, before any column or target is encoded.

    Attributes:
        x: A DataFrame or an array.
        y: The labels or quantities.
        target_names: The names of the target columns.
        weights: The sample weights.
        groups: The group index of each row.
        order: The timestamp of each row.
        named: The columns that each option named. Only those of ``order`` are still in ``x``.
        test_data: The test set that the file of ``x`` contains.
        is_target_inferred: Whether the last column was taken as ``y``.
        roles: The explicit roles of columns of ``x``.
        task: The task that a role given for the target implies.
        notation: The CSV dialect of ``x``.
        notes: Messages about rows that were skipped and labels that were merged.
    """

    x: Any
    y: Array
    target_names: tuple[str, ...] = ()
    weights: Array | None = None
    groups: Array | None = None
    order: Array | None = None
    named: Mapping[str, tuple[str, ...]] = {}
    test_data: Any = None
    is_target_inferred: bool = False
    roles: Mapping[Any, str] = {}
    task: str | None = None
    notation: CsvDialect = CsvDialect()
    notes: tuple[str, ...] = ()


def load_source(
    x: Any,
    y: Any,
    roles: Mapping[Any, str],
    task: str | None,
    metadata: Mapping[str, Any],
    contract: Contract | None = None,
) -> RawDataset:
    """Load the training data.

    Args:
        x: An array, a table or a path.
        y: The targets, the names of their columns, or ``None``.
        roles: The ``columns`` argument.
        task: The task, if the arguments determine it.
        metadata: ``sample_weight``, ``groups`` and ``order``, each as values or a column name.
        contract: The contract of a resumed run. It replaces inference about files and labels.
    """
    x, y, test_data, notes = convert_table(x), convert_table(y), None, []
    if is_path(x):
        loaded = read_for_model(contract, x, labelled=True) if contract else read_path(x)
        x, notes = loaded.x, loaded.notes
        if y is None:
            y, test_data = loaded.y, loaded.test_data
        if y is None and loaded.names:
            raise ValueError("The images have no labels. Put them in a subfolder for each class.")
    if not is_table(x):
        x = read_numbers("x", x)
    if contract is None:
        for name, values in {"y": y, **metadata}.items():
            check_index_order(name, values, x)
    named = {option: _find_named_columns(option, x, value) for option, value in metadata.items()}
    is_target_inferred = y is None
    if is_target_inferred:
        y = _find_last_column(x, [name for names in named.values() for name in names])
    notation = contract.notation if contract else _infer_notation(x)
    if target_columns := _find_named_columns("y", x, y):
        y = x[target_columns]
    is_y_named = bool(target_columns)
    if is_table(x) and not is_y_named:
        target_columns = _find_leaked_targets(x, y)
    names = _get_target_names(y)
    is_target = [column is not None for column in find_columns(roles, names)]
    implied_task = _infer_task(set(compress(roles.values(), is_target)))
    roles = dict(compress(roles.items(), np.logical_not(is_target)))
    if is_table(y):
        from evolution.data.labels import read_target_table

        y_notation = notation if target_columns else _infer_notation(y)
        if contract:
            y = _reread_targets(y, names, y_notation, contract)
        else:
            as_written = implied_task == "classification"
            y, merges = read_target_table(
                y, names, y_notation, task or implied_task, as_written=as_written
            )
            notes += [f"Taken as one class: {', '.join(map(repr, group))}" for group in merges]
        y = y if is_y_named else y.reshape(len(y), -1)
    metadata = {**metadata, **{option: x[found[0]] for option, found in named.items() if found}}
    if dropped := [*target_columns, *named["groups"], *named["sample_weight"]]:
        x = x.drop(columns=dropped)
    named["y"] = target_columns
    if is_table(x) and contract is None:
        from evolution.data.type_inference import convert_plain_numbers

        x = convert_plain_numbers(x, roles, notation)
    return RawDataset(
        x=x,
        y=read_targets("y", y, len(x)),
        target_names=tuple(map(str, names)),
        weights=read_weights(metadata["sample_weight"], len(x), notation),
        groups=read_groups(metadata["groups"], len(x)),
        order=read_order(metadata["order"], len(x), roles, notation),
        named={option: tuple(map(str, columns)) for option, columns in named.items()},
        test_data=test_data,
        is_target_inferred=is_target_inferred,
        roles=roles,
        task=implied_task,
        notation=notation,
        notes=tuple(notes),
    )


def load_held_out(
    name: str, data: Any, contract: Contract, named: Mapping[str, tuple[str, ...]]
) -> RawDataset:
    """Load held-out data in the form that ``contract`` describes.

    Args:
        name: The parameter's name, for messages.
        data: A pair ``(x, y)``, or a table or path that contains its targets.
        contract: The schema of the training data.
        named: The training data's columns for ``groups`` and ``sample_weight``, which are read
            here too if they are present.
    """
    data, label = convert_table(data), format_parameter(name)
    if is_path(data) or is_table(data):
        data = data, None
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ParameterTypeError(
            name, f"{label} must be a pair (x, y), a DataFrame or a path, got {data!r:.80}."
        )
    x, y = map(convert_table, data)
    if is_path(x):
        loaded = read_for_model(contract, x, labelled=True)
        x, y = loaded.x, loaded.y if y is None else y
    check_index_order(name, y, x)
    expected_names = contract.target_names
    if y is None and not (is_table(x) and expected_names):
        raise ParameterError(name, f"{label} has no labels. Pass a pair (x, y).")
    if columns := _find_named_columns(f"{label}'s y", x, list(expected_names) if y is None else y):
        y = x[columns]
    elif is_table(y) and len(expected_names) > 1:
        y = y[[require_column(f"{label}'s y", target, y.columns) for target in expected_names]]
    if is_table(y):
        names = expected_names if len(expected_names) == y.shape[1] else y.columns
        y = _reread_targets(y, names, contract.notation, contract)
    if not is_table(x) and contract.columns is None:
        x = contract.read_inputs(x, f"{label}'s x")

    def get_column(option: str) -> Any:
        """Return the column of ``x`` that ``option`` named in the training data, or ``None``."""
        found = find_columns(named.get(option, ()), getattr(x, "columns", ()))
        return next((x[column] for column in found if column is not None), None)

    return RawDataset(
        x=x,
        y=read_targets(f"{label}'s y", y, len(x)),
        weights=read_weights(get_column("sample_weight"), len(x), contract.notation),
        groups=read_groups(get_column("groups"), len(x)),
    )


def _reread_targets(frame: Any, names: Any, notation: CsvDialect, contract: Contract) -> Array:
    """Parse the target columns ``frame`` as the text or numbers that ``contract`` has."""
    from evolution.data.labels import read_target_table

    is_text = np.dtype(contract.label_dtype).kind in "US"
    task = None if is_text else "regression"
    return read_target_table(frame, names, notation, task, as_written=is_text)[0]


def check_index_order(name: str, values: Any, x: Any) -> None:
    """Raise ``ParameterError`` if ``values`` has the pandas index of ``x`` in another order.

    Alignment is no safe default: an index that was reset on one side looks the same.
    """
    if not (hasattr(x, "iloc") and hasattr(values, "iloc")) or len(x) != len(values):
        return
    if (
        not x.index.equals(values.index)
        and x.index.symmetric_difference(values.index, sort=False).empty
    ):
        raise ParameterError(
            name,
            f"The values of {name} have the index of x in another order. Pair the rows by index "
            "with .loc[x.index], or by position with .to_numpy().",
        )


def _get_target_names(y: Any) -> list[Any]:
    """Return the column names of a table or the name of a Series ``y``."""
    if is_table(y):
        return list(y.columns)
    return [] if getattr(y, "name", None) is None else [y.name]


def _find_last_column(x: Any, excluded: list[Any]) -> Any:
    """Return the name of the last column of ``x`` that is not ``excluded``."""
    if not (names := [name for name in getattr(x, "columns", ()) if name not in excluded]):
        raise ParameterError(
            "y", f"{format_parameter('y')} is missing, and x has no labels of its own."
        )
    return names[-1]


def _infer_notation(x: Any) -> CsvDialect:
    """Infer the CSV dialect of the table ``x``."""
    if not is_table(x):
        return CsvDialect()
    from evolution.data.numbers import infer_decimal_separators

    return CsvDialect(
        infer_decimal_separators(x), x.attrs.get("separator"), x.attrs.get("encoding")
    )


def _infer_task(target_roles: set[str]) -> str | None:
    """Return the task that the user's ``target_roles`` imply."""
    tasks = {"category": "classification", "number": "regression"}
    for role in target_roles:
        check_choice("The role of a target", role, tasks)
    return tasks[min(target_roles)] if target_roles else None


def _find_named_columns(option: str, x: Any, value: Any) -> list[Any]:
    """Return the columns of ``x`` that ``value`` names, or none if it has per-row values."""
    if value is None or isinstance(value, bool):
        return []
    names = [value] if isinstance(value, str | int) else value
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | int) for n in names):
        return []
    if not is_table(x):
        if isinstance(value, str):
            argument = format_argument(option, value)
            raise ParameterError(option, f"{argument} names a column, and x is not a table.")
        return []
    if names is value:
        is_text = all(isinstance(name, str) for name in names)
        is_distinct = len(set(names)) == len(names) <= x.shape[1]
        if not (is_text and is_distinct) or (len(names) == len(x) and not set(names) <= set(x)):
            return []
    label = format_parameter(option)
    if len(names) > 1 and not option.endswith("y"):
        raise ParameterError(option, f"{label} takes one column, got {value!r}.")
    return [
        require_column(label, name, x.columns) if column is None else column
        for name, column in zip(names, find_columns(names, x.columns), strict=True)
    ]


def _find_leaked_targets(x: Any, y: Any) -> list[Any]:
    """Return the columns of ``x`` that equal ``y``."""
    import pandas as pd

    if is_table(y):
        return [name for name, cells in y.items() if name in x.columns and x[name].equals(cells)]
    if np.shape(y) != (len(x),):
        return []
    values = pd.Series(y if hasattr(y, "iloc") else np.asarray(y)).to_numpy(object, na_value=None)

    def is_equal(cells: Any, rows: slice) -> bool:
        """Return whether ``cells`` equal ``y`` at ``rows``."""
        return bool((cells.iloc[rows].to_numpy(object, na_value=None) == values[rows]).all())

    return [
        name
        for name, cells in x.items()
        if is_equal(cells, slice(100)) and is_equal(cells, slice(None))
    ]
