"""Describe what was inferred about the data, so that the user can check it before training."""

from collections import defaultdict

import numpy as np

from evolution.data.dataset import Dataset
from evolution.data.duplicates import hash_rows
from evolution.data.encoder import UNKNOWN, ColumnType, TabularEncoder
from evolution.data.inputs import Array
from evolution.data.task import Task

_MAX_NAME_COUNT = 40
_NOTABLE_REPEAT_FRACTION = 0.2
_MAX_COMPARED_VALUE_COUNT = 1 << 23
_OPTION_LABELS = {"y": "target", "groups": "groups", "order": "order", "sample_weight": "weights"}


def describe_task(dataset: Dataset, task: Task) -> str:
    """Return a summary of ``task``: its goal, split sizes, column roles and changed defaults."""
    source, contract = dataset.source, task.contract
    lines = [_describe_goal(task), _describe_splits(dataset, task)]
    if source.is_target_inferred:
        lines.append(f"No target was named, so it is the last column, {source.target_names[0]!r}.")
    lines += _describe_columns(dataset, task)
    lines += dataset.notes
    if task.scorer.name == "f1" and contract.task == "classification" and contract.outputs == 2:
        lines.append(f"F1 is that of the class {(contract.classes or ())[contract.positive]!r}.")
    if task.link and task.link.skewed.any():
        lines.append("The target is skewed, so the network learns its logarithm.")
    if contract.clip_limit:
        lines.append(
            f"x has extreme outliers, so the model clips its inputs at {contract.clip_limit:g} "
            "standard deviations."
        )
    if contract.task == "classification":
        tested = set(np.unique(task.test.targets).tolist())
        labels = enumerate(contract.classes or ())
        if untested := [repr(label) for index, label in labels if index not in tested]:
            lines.append(f"The test rows have none of the classes {_join_names(untested)}.")
    if (repeat_count := _count_repeats(task)) > _NOTABLE_REPEAT_FRACTION * task.test.size:
        lines.append(f"{repeat_count:,} of the test rows equal a training row.")
    return "\n".join(lines)


def detect_input_drift(table: TabularEncoder, values: Array) -> list[str]:
    """Return a message for each column of ``values`` that is empty or mostly new to ``table``."""
    messages = []
    for column, cells in zip(table.columns, values.T, strict=True):
        if column.role is not ColumnType.CATEGORY and np.isnan(cells).all():
            messages.append(f"The column {column.name!r} is empty.")
        elif column.categories and 2 * (new_count := np.sum(cells == UNKNOWN)) > len(cells):
            messages.append(
                f"In the column {column.name!r}, {new_count:,} of {len(cells):,} values are new "
                f"to the model, which knows {list(column.categories)!s:.200}."
            )
    return messages


def _describe_goal(task: Task) -> str:
    """Return the line with the task type, input shape, output count and metric of ``task``."""
    contract, count = task.contract, task.contract.outputs
    name, outputs = {
        "classification": ("Classification", "classes"),
        "multilabel": ("Multi-label classification", "labels"),
        "regression": ("Regression", "targets" if count > 1 else "target"),
    }[contract.task]
    inputs = f"{task.kind}s of shape {' x '.join(map(str, contract.input_shape))}"
    if contract.table:
        inputs = f"a table, encoded as {contract.table.width} numbers a row"
    metric = f"{task.scorer.direction} {task.scorer.name}"
    return f"{name} of {inputs} ({count} {outputs}), to {metric}."


def _describe_splits(dataset: Dataset, task: Task) -> str:
    """Return the line with the size and origin of each split of ``task``."""
    method = "held out at random"
    if dataset.split_qualifiers:
        method = f"held out: {', '.join(dataset.split_qualifiers)}"
    elif task.contract.task == "classification":
        method += ", with classes in proportion"
    validation, test = (
        method if split.x is task.train.x else "as given" for split in (task.validation, task.test)
    )
    validation = "" if validation == test else f" ({validation})"
    return (
        f"Samples: {task.train.size:,} for training, {task.validation.size:,} for validation"
        f"{validation}, {task.test.size:,} for testing ({test})."
    )


def _describe_columns(dataset: Dataset, task: Task) -> list[str]:
    """Return a line for the classes, and one for the columns of each option and role."""
    contract, named = task.contract, dataset.source.named
    names = defaultdict(list, {label: list(named[name]) for name, label in _OPTION_LABELS.items()})
    names["classes"] = list(map(str, contract.classes or ()))
    columns = contract.table.columns if contract.table else ()
    category_counts = {column.name: len(column.categories) for column in columns}
    for name, role in dataset.roles.items():
        suffix = f" ({category_counts.get(name, 0)})" if role is ColumnType.CATEGORY else ""
        names[role].append(name + suffix)
    return [f"  {label:<10}{_join_names(items)}" for label, items in names.items() if items]


def _count_repeats(task: Task) -> int:
    """Count the test rows that equal a training row, or return 0 for a large data set."""
    train, test = task.train, task.test
    if train.x.size > _MAX_COMPARED_VALUE_COUNT:
        return 0
    return int(np.isin(hash_rows(test.x[test.rows]), hash_rows(train.x[train.rows])).sum())


def _join_names(names: list[str]) -> str:
    """Join the first ``_MAX_NAME_COUNT`` of ``names``, and count the others."""
    omitted_count = len(names) - _MAX_NAME_COUNT
    text = ", ".join(names[:_MAX_NAME_COUNT])
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
