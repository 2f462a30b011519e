"""The samples that calibrate an exported file, and the separate ones that verify and score it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from evolution.core.errors import ParameterError, ParameterTypeError, format_parameter
from evolution.data.contract import Contract
from evolution.data.encoder import Column, ColumnType, TabularEncoder
from evolution.data.inputs import Array, compute_fingerprint, is_table
from evolution.data.loading import load_held_out
from evolution.data.metrics import Scorer, choose_scorer
from evolution.data.normalization import find_columns
from evolution.data.paths import is_path, read_for_model
from evolution.layer_search.result import Result
from evolution.plan.plan import Plan
from evolution.storage.run_directory import RunDirectory

_MAX_CALIBRATION_SAMPLES = 1000
_MAX_CALIBRATION_VALUES = 1 << 25
_MAX_SCORED_SAMPLES = 10_000
_SYNTHETIC_SAMPLE_COUNT = 64


class Samples(NamedTuple):
    """The samples at ``indices`` of a data set, which is not copied.

    ``values`` is the result of ``Contract.read_inputs``. For a ``table``, ``strings`` holds each
    category column as the user wrote it, so that verification covers the exported category lookup.
    """

    values: Array
    indices: Array
    table: TabularEncoder | None
    strings: Mapping[str, Array]
    targets: Array | None = None

    @classmethod
    def from_data(cls, contract: Contract, x: Any, y: Array | None) -> Self:
        """Read all samples of ``x``, with the targets ``y`` if given."""
        values, strings = contract.read_inputs(x), {}
        if contract.table:
            from evolution.data.parsing import select_columns  # These modules import pandas.
            from evolution.data.strings import StringColumn

            series = select_columns("x", x, contract.columns or ())
            for column, cells in zip(contract.table.columns, series, strict=True):
                if column.role is ColumnType.CATEGORY:
                    texts = StringColumn.from_series(cells)
                    strings[column.name] = texts.expand_to_rows(
                        np.array(texts.values.to_pylist(), object)
                    )
        targets = None if y is None else contract.encode_targets(y)
        return cls(values, np.arange(len(values)), contract.table, strings, targets)

    @property
    def size(self) -> int:
        """The number of samples."""
        return len(self.indices)

    def select_subset(self, selection: Array | slice) -> Self:
        """Return the samples at the positions ``selection``, in data set order."""
        return self._replace(indices=np.sort(self.indices[selection]))

    def get_features(self) -> Array:
        """Return the network's float32 input, computed as ``Result.predict`` computes it."""
        values = self.values[self.indices]
        return np.asarray(self.table.encode_values(values) if self.table else values, np.float32)

    def get_columns(self, *, use_strings: bool = True) -> dict[str, Array]:
        """Return a table's columns by name. Categories are indices unless ``use_strings``."""
        assert self.table
        names = [column.name for column in self.table.columns]
        columns = dict(zip(names, self.values[self.indices].T, strict=True))
        if use_strings:
            columns |= {name: cells[self.indices] for name, cells in self.strings.items()}
        return columns


class ExportData(NamedTuple):
    """The ``verification`` samples, their ``description``, and disjoint ``calibration`` samples.

    ``scorer`` is ``None`` if the verification samples cannot be scored.
    """

    verification: Samples
    description: str
    calibration: Samples | None = None
    scorer: Scorer | None = None


def split_export_data(result: Result, data: Any, *, calibrate: bool) -> ExportData:
    """Split ``data`` as the search did if it is the search's data set, and otherwise at random."""
    with RunDirectory.open_for_reading(result.run_path) as run:
        problem, contract = run.get_value("problem"), result.contract
    x, y, test_data = _unpack_data(contract, data)
    candidates = samples = Samples.from_data(contract, x, y)
    rng = np.random.default_rng(0)
    max_count = _MAX_CALIBRATION_VALUES // math.prod(contract.input_shape) + 1
    calibration_count = min(_MAX_CALIBRATION_SAMPLES, max_count)
    targets = samples.targets
    is_search_data = compute_fingerprint(samples.values) == problem["data"][0]
    validation, test = (np.array(indices, int) for indices in problem["held out"])
    if is_search_data:
        training = np.setdiff1d(samples.indices, np.append(validation, test))
        candidates = samples.select_subset(training)
    if is_search_data and len(test):
        verification, description = samples.select_subset(test), "test rows of the search"
    elif test_data:
        verification, description = Samples.from_data(contract, *test_data), "test rows of the file"
    elif is_search_data and len(validation):
        verification = samples.select_subset(validation)
        description = "validation rows of the search, so the score is optimistically biased"
    else:
        if is_search_data:  # All samples are training samples.
            targets = None
        order = rng.permutation(samples.size)
        boundary = min(calibration_count, samples.size // 2) if calibrate else 0
        candidates = samples.select_subset(order[:boundary])
        verification = samples.select_subset(order[boundary:][:_MAX_SCORED_SAMPLES])
        description = "rows not used for calibration" if calibrate else "rows of the data"
        description += "; training rows among them bias the score"

    calibration, scorer = None, None
    if calibrate:
        if not candidates.size:
            raise ParameterError(
                "data",
                "int8 requires separate samples for calibration and verification, but "
                f"{format_parameter('data')} has only one.",
            )
        calibration = candidates.select_subset(rng.permutation(candidates.size)[:calibration_count])
    if targets is not None:
        # A run stores only the name of a custom metric function, so the default metric is used.
        metric = None if problem["metric function"] else result.metric
        scorer = choose_scorer(metric, None, contract, targets, None)
    return ExportData(verification, description, calibration, scorer)


def generate_export_data(plan: Plan, contract: Contract, network: Any) -> ExportData:
    """Return synthetic verification samples on the scale of the training data of ``network``."""
    rng = np.random.default_rng(0)
    if contract.table:
        samples = _generate_table_samples(contract.table, rng)
    else:
        values = _generate_array(plan, network, rng)
        samples = Samples(values, np.arange(len(values)), None, {})
    return ExportData(samples, "random rows")


def _generate_array(plan: Plan, network: Any, rng: np.random.Generator) -> Array:
    """Return valid token ids, or inputs that are standard normal after the input scaling."""
    from evolution.train.model import get_layer_name

    shape = _SYNTHETIC_SAMPLE_COUNT, *plan.input_shape
    if sizes := [step.arguments["input_dim"] for step in plan.steps if step.reads_token_ids]:
        return rng.integers(min(sizes), size=shape)
    x = rng.normal(size=shape)
    stem = dict(enumerate(plan.steps[1:4], start=1))
    # Any Rescaling after the Normalization acts on standardized values.
    last = next((index for index in stem if stem[index].kind == "Normalization"), len(stem))
    for index in range(last, 0, -1):
        step = stem[index]
        if step.kind == "Normalization" and step.params and not step.arguments.get("invert"):
            mean, variance = network.get_layer(get_layer_name(step, index)).get_weights()[:2]
            x = x * np.sqrt(variance) + mean
        elif step.kind == "Rescaling":
            x = (x - step.arguments.get("offset", 0)) / step.arguments["scale"]
    return x


def _generate_table_samples(table: TabularEncoder, rng: np.random.Generator) -> Samples:
    """Return random rows of ``table`` that include every known spelling of every category."""
    spellings = {
        column.name: _list_spellings(column)
        for column in table.columns
        if column.role is ColumnType.CATEGORY
    }
    count = max([_SYNTHETIC_SAMPLE_COUNT, *map(len, spellings.values())])
    strings = {name: rng.permutation(np.resize(texts, count)) for name, texts in spellings.items()}
    values = np.empty((count, len(table.columns)), np.float32)
    for index, column in enumerate(table.columns):
        if column.name in strings:
            values[:, index] = column.get_category_indices(strings[column.name])
        else:
            midpoints = [ramp.start + ramp.run / 2 for ramp in table.ramps if ramp.signal == index]
            values[:, index] = rng.choice([column.fill, np.nan, *midpoints], count)
    return Samples(values, np.arange(count), table, strings)


def _list_spellings(column: Column) -> Array:
    """Return the known spellings of ``column``, case and whitespace variants, and a new string."""
    variants = [f" {category.swapcase()}\t" for category in column.categories]
    return np.array([*column.build_lookup_table(), *variants, "an unknown category"], object)


def _unpack_data(contract: Contract, data: Any) -> tuple[Any, Any, tuple[Any, Any] | None]:
    """Return ``x``, ``y`` if ``data`` has targets, and the test set if it is a file with one."""
    if isinstance(data, tuple) and len(data) != 2:
        raise ParameterTypeError(
            "data", f"data must be (x, y), x or a path, got a tuple of length {len(data)}."
        )
    x, y = data if isinstance(data, tuple) else (data, None)
    test_data = None
    if is_path(x):
        loaded = read_for_model(contract, x, labelled=True)
        x = loaded.x
        if y is None:
            y, test_data = loaded.y, loaded.test_data
    target_names = list(contract.target_names)
    if y is None and is_table(x) and None not in find_columns(target_names, x.columns):
        y = target_names or None
    if y is None:
        return x, None, None
    source = load_held_out("data", (x, y), contract, {})
    return source.x, source.y, test_data
