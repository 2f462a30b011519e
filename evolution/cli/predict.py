"""The ``evolution predict`` subcommand."""

import json
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evolution.cli.data_files import create_data_file
from evolution.cli.output import ExitCode
from evolution.data.description import detect_input_drift
from evolution.data.files import Loaded
from evolution.data.inputs import Array
from evolution.data.normalization import find_columns, require_column
from evolution.data.paths import read_for_model
from evolution.layer_search.result import Result, load
from evolution.storage.atomic_io import replace_file

_SIGNED_NUMBER = re.compile(r"[-+]*|[-+](\d[\d.,]*|\.\d+)([eE][-+]?\d+)?%?")


def run_command(options: Namespace) -> ExitCode:
    """Write the predictions for ``options.data`` as CSV or JSON."""
    result = load(options.directory)
    if options.probabilities and result.contract.task == "regression":
        raise ValueError("--probabilities requires classification, and this run is a regression.")
    if file := options.output:
        _check_output_file(file, options)
    loaded, copied = _read_input(options, result)
    notes = loaded.notes
    if result.contract.table:
        notes += detect_input_drift(result.contract.table, result.contract.read_inputs(loaded.x))
    sys.stderr.writelines(f"evolution predict: {note}\n" for note in notes)
    predicted = _compute_predictions(result, loaded.x, probabilities=options.probabilities)
    copied = {f"input {name}" if name in predicted else name: copied[name] for name in copied}
    table = pd.DataFrame(copied | predicted)
    content = (format_json(table) if options.json else format_csv(table)).encode(
        errors="surrogateescape"
    )
    if file:
        replace_file(file, content)
    else:
        sys.stdout.buffer.write(content)  # UTF-8, regardless of the locale.
    return ExitCode.SUCCESS


def _check_output_file(file: Path, options: Namespace) -> None:
    """Raise if ``file`` cannot be written, is the input file, or has another format's suffix."""
    if not file.parent.is_dir():
        raise ValueError(f"Cannot write {file}: the directory {file.parent} does not exist.")
    if file.exists() and not file.is_file():
        raise ValueError(f"Cannot write {file}: it is not a regular file.")
    if file.resolve() == options.data.resolve():
        raise ValueError(f"The predictions would overwrite the data in {file}.")
    if file.suffix.lower() not in ((".json", "") if options.json else (".csv", ".txt", "")):
        raise ValueError(f"--output takes a .csv file, or .json with --json; got {file}.")


def _read_input(options: Namespace, result: Result) -> tuple[Loaded, dict[str, Any]]:
    """Read ``options.data``, and return it with the id and ``--keep`` columns for the output."""
    loaded = read_for_model(result.contract, create_data_file(options.data, options))
    columns = list(getattr(loaded.x, "columns", ()))
    output_columns = [require_column("--keep", name, columns) for name in options.keep]
    if loaded.names is not None:
        return loaded, {"file": loaded.names}
    ids = [name for name in find_columns(result.contract.id_columns, columns) if name is not None]
    return loaded, {name: loaded.x[name].astype(object) for name in [*ids, *output_columns]}


def _compute_predictions(result: Result, x: Any, *, probabilities: bool) -> dict[str, Any]:
    """Return the prediction columns for ``x``, plus one per class if ``probabilities``."""
    contract = result.contract
    outputs = result.predict(x) if result.classes is None else result.predict_proba(x)
    outputs = outputs.reshape(len(outputs), -1)
    has_target_names = len(contract.target_names) == outputs.shape[1]
    labels = (
        contract.target_names if has_target_names else result.classes or range(outputs.shape[1])
    )
    if contract.task == "classification":
        columns = {"prediction": np.array(labels)[outputs.argmax(axis=1)]}
    else:
        values = (
            contract.decode_outputs(outputs)
            if contract.multilabel
            else _convert_to_float64(outputs)
        )
        names = [f"prediction_{label}" for label in labels] if len(labels) > 1 else ["prediction"]
        columns = dict(zip(names, values.T, strict=True))
    if probabilities:
        columns |= zip((f"probability_{label}" for label in labels), outputs.T, strict=True)
    return columns


def _convert_to_float64(values: Array) -> Array:
    """Convert ``values`` to float64 with the same digits, so that 1e6 prints without exponent."""
    return values.astype(str).astype(float)


def format_csv(table: pd.DataFrame) -> str:
    """Return ``table`` as CSV, with names and strings escaped against formula injection."""
    texts = table.select_dtypes(exclude=["number", "bool"])
    escaped = table.copy()
    escaped[texts.columns] = texts.astype(object).map(_escape_formula)
    return str(escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n"))


def _escape_formula(cell: Any) -> Any:
    """Prefix ``cell`` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(cell, str) or cell.isalnum():
        return cell
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")  # An unquoted \r would begin a new row.
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not _SIGNED_NUMBER.fullmatch(cell) else cell


def format_json(table: pd.DataFrame) -> str:
    """Return ``table`` as a JSON array of records, with null for NaN and infinity."""
    is_finite = table.replace([np.inf, -np.inf], np.nan).notna()
    names, rows = list(table), table.astype(object).where(is_finite, None).to_numpy().tolist()
    return json.dumps([dict(zip(names, row, strict=True)) for row in rows], default=str) + "\n"
