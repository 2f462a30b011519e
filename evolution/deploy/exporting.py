"""``export``: convert a model, verify the converted files on raw inputs, and write them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from evolution.core.errors import ParameterError, ParameterTypeError, format_argument
from evolution.core.validation import check_choice
from evolution.data.contract import Contract
from evolution.data.inputs import Array
from evolution.data.metrics import score_without_warnings
from evolution.deploy.artifacts import ExportArtifact, ExportSource, build_artifact
from evolution.deploy.conversion import ExportError, require_packages, wrap_conversion
from evolution.deploy.formats import RUNTIMES, check_int8, measure_latency
from evolution.deploy.report import Export, Scores
from evolution.deploy.samples import ExportData, Samples, generate_export_data, split_export_data
from evolution.deploy.writing import write_files
from evolution.evolve.trial import Trial
from evolution.layer_search.result import Result, load
from evolution.storage.run_directory import DATABASE_FILE_NAME, MODEL_FILE_NAME, PathLike

_SUFFIXES = ".keras", ".onnx", ".tflite", ".py"
_RANGE_TOLERANCE = 0.01  # Relative to an output's range. GPU rounding reaches a tenth of this.
_MAGNITUDE_TOLERANCE = 1e-5  # Relative to an output's magnitude, for nearly constant outputs.


def export(
    result: Result | PathLike,
    file: PathLike,
    *,
    int8: bool = False,
    data: Any = None,
    trial: Trial | int | None = None,
) -> Export:
    """Write the model of a search as ``.keras``, ``.onnx``, ``.tflite`` or ``.py``.

    Before anything is written, the files run in their own runtime on raw inputs, and their
    outputs are compared with the model's. Only unmodified files of an earlier export are replaced.

    Args:
        result: The result of ``search``, or its run directory.
        file: The output path. Its suffix selects the format. Auxiliary files, such as a table's
            encoder, are written next to it.
        int8: Whether to quantize a TFLite file's trained layers to int8. Requires ``data``.
        data: The samples for calibration, verification and scoring: ``(x, y)`` as ``search`` took
            them, a path, a DataFrame with its target column, or ``x`` alone. By default, the
            outputs are compared on synthetic samples.
        trial: A trial of ``result.pareto_front``, or its number, to export instead of the final
            model.

    Returns:
        A report of the written files and of their verification.

    Raises:
        TypeError: ``result`` or ``data`` has an unsupported type.
        ValueError: An argument is invalid, or the export would replace a file that is not an
            unmodified file of an earlier export.
        ImportError: The format requires a package that is not installed.
        ExportError: A layer cannot be converted, or a float file's outputs differ from the model's
            by more than 0.01 in a probability or 1% of a target's range.

    Example::

        report = ev.export("logs", "model.tflite", int8=True, data=(x, y))
        print(report.size, report.scores.exported)
    """
    if not isinstance(result, Result | str | os.PathLike):
        raise ParameterTypeError(
            "result",
            f"result must be a search's result or its directory, got a {type(result).__name__}. "
            f"To export another trial than the best, pass {format_argument('trial')}.",
        )
    path = Path(file).expanduser()
    check_choice("The file's suffix", path.suffix.lower(), _SUFFIXES)
    format = path.suffix.lower()[1:]
    check_int8(int8, format)
    if int8 and data is None:
        raise ParameterError(
            "data",
            f"int8 requires calibration samples, which a run does not store. "
            f"Pass {format_argument('data')}.",
        )
    require_packages(format)
    _check_output_path(path)
    result = result if isinstance(result, Result) else load(result)
    source, contract = ExportSource.from_result(result, trial), result.contract
    if data is None:
        export_data = generate_export_data(source.plan, contract, source.network)
    else:
        export_data = split_export_data(result, data, calibrate=int8)

    samples, calibration = export_data.verification, export_data.calibration
    artifact = build_artifact(source, format, calibration.get_features() if calibration else None)
    with wrap_conversion(format):
        outputs, expected = _compute_outputs(artifact, source, samples)
    runtime, errors = RUNTIMES.get(format, "Keras"), np.abs(outputs - expected)
    if not (errors <= (np.inf if int8 else _compute_tolerance(contract, expected))).all():
        raise ExportError(
            f"In {runtime}, the outputs differ from the model's by up to {errors.max():.3g}, "
            f"so {path} was not written."
        )

    auxiliary_files = {
        path.with_suffix(suffix): content for suffix, content in artifact.auxiliary_files.items()
    }
    write_files(path, artifact.content, auxiliary_files)
    first_input = samples.select_subset(slice(1)).get_features()
    return Export(
        file=path,
        companions=tuple(auxiliary_files),
        size=len(artifact.content),
        int8=int8,
        takes=_describe_input(contract, format, auxiliary_files),
        runtime=runtime,
        compared=f"{samples.size:,} {'random rows' if data is None else 'rows'}",
        difference=float(errors.max()),
        changed=_compute_label_mismatch_rate(contract, outputs, expected),
        latency=measure_latency(artifact.predict, first_input) if format in RUNTIMES else None,
        scores=_compute_scores(export_data, outputs, expected),
    )


def _check_output_path(path: Path) -> None:
    """Raise ``ParameterError`` if ``path`` is a directory or the model file of a run."""
    if path.is_dir():
        raise ParameterError("file", f"{path} is a directory.")
    if path.name == MODEL_FILE_NAME and (path.parent / DATABASE_FILE_NAME).exists():
        raise ParameterError("file", f"{path} belongs to a run. Choose another name.")


def _compute_outputs(
    artifact: ExportArtifact, source: ExportSource, samples: Samples
) -> tuple[Array, Array]:
    """Return the outputs of ``artifact`` from the raw ``samples``, and those of ``source``."""
    outputs, expected = [], []
    for batch in map(samples.select_subset, source.contract.iterate_batches(samples.size)):
        outputs.append(artifact.predict(artifact.encode(batch)))
        expected.append(source.network.predict_on_batch(batch.get_features()))
    return np.concatenate(outputs), np.concatenate(expected)


def _compute_tolerance(contract: Contract, expected: Array) -> Array:
    """Return the allowed absolute error of each output, scaled to a regression target's range."""
    if contract.classes:
        return np.array(_RANGE_TOLERANCE)
    ranges = np.ptp(expected, axis=0) if len(expected) > 1 else np.abs(expected[0])
    magnitudes = np.abs(expected).max(axis=0)
    return np.asarray(_RANGE_TOLERANCE * ranges + _MAGNITUDE_TOLERANCE * magnitudes)


def _compute_label_mismatch_rate(
    contract: Contract, outputs: Array, expected: Array
) -> float | None:
    """Return the fraction of samples whose predicted labels differ, or ``None`` for regression."""
    if contract.classes is None:
        return None
    mismatches = contract.decode_outputs(outputs) != contract.decode_outputs(expected)
    return float(mismatches.reshape(len(mismatches), -1).any(axis=1).mean())


def _describe_input(contract: Contract, format: str, auxiliary_paths: Iterable[Path]) -> str:
    """Return a description of the main file's input, for the report."""
    if contract.table and format == "keras":
        return "a dict of the table's columns"
    shape = " x ".join(map(str, [1 if format == "tflite" else "rows", *contract.input_shape]))
    for path in auxiliary_paths:
        if path.stem.endswith(".encoder"):
            return f"float32 of shape {shape}, which {path.name} computes from the table's columns"
    return f"float32 of shape {shape}, unscaled"


def _compute_scores(data: ExportData, outputs: Array, expected: Array) -> Scores | None:
    """Score the file's ``outputs`` and the model's ``expected`` outputs, if ``data`` allows it."""
    samples = data.verification
    if data.scorer is None or samples.targets is None:
        return None
    targets = samples.targets[samples.indices]
    return Scores(
        metric=data.scorer.name,
        exported=score_without_warnings(data.scorer, targets, outputs, None),
        original=score_without_warnings(data.scorer, targets, expected, None),
        size=samples.size,
        rows=data.description,
    )
