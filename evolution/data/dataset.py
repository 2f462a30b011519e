"""Turn the data arguments of a search into tasks: one for the search, and one for each fold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from evolution.core.errors import (
    ParameterError,
    ParameterTypeError,
    format_argument,
    format_parameter,
)
from evolution.core.validation import check_float, check_int
from evolution.data.contract import Contract
from evolution.data.inputs import Array, Modality, compute_fingerprint
from evolution.data.loading import RawDataset, load_source
from evolution.data.metrics import MetricLike, choose_scorer, get_metric_task
from evolution.data.planning import SplitPlan
from evolution.data.preparation import infer_preparation, restore_preparation
from evolution.data.record import (
    PROVENANCE_KEYS,
    Record,
    check_option,
    compare_records,
    decode_ranges,
    encode_ranges,
    migrate_record,
    reject_data,
    reject_option,
    report_data_change,
)
from evolution.data.scaling import StandardizationStats, TargetTransform, compute_clip_limit
from evolution.data.task import Split, Task

_FITTING_ROW_COUNT = 50_000
_MAX_RANK_COLUMN_COUNT = 16


class Dataset:
    """The data of a search, with its schema and the constraints on its splits.

    The options are those of ``evolution.search``, except for ``stored``.

    Args:
        stored: The result of ``Task.to_record()`` that a run stored, in any version. With it,
            nothing is inferred: the stored schema, default metric and split are used.

    Attributes:
        source: The data as it was given.
        roles: The role of each column of a table.

    Raises:
        DirectoryError: The data or an option differs from ``stored``. ``create_task`` and
            ``create_fold_tasks`` raise it too.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        task: str | None = None,
        kind: str | None = None,
        columns: Mapping[Any, str] | None = None,
        metric: MetricLike = None,
        direction: str | None = None,
        validation_data: Any = None,
        test_data: Any = None,
        groups: Any = None,
        order: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[Any, float] | str | None = None,
        stored: Record | None = None,
    ) -> None:
        if not isinstance(columns, Mapping | None):
            raise ParameterTypeError(
                "columns", f'columns must be a dict such as {{"zip": "category"}}: {columns!r}.'
            )
        self._record = record = migrate_record(stored) if stored else None
        contract = Contract.from_dict(record["contract"]) if record else None
        metadata = {"sample_weight": sample_weight, "groups": groups, "order": order}
        with report_data_change(record):
            source = load_source(
                x, y, columns or {}, task or get_metric_task(metric), metadata, contract
            )
            if test_data is not None:
                source = source._replace(test_data=test_data)
            self._split_options = {
                "groups": _identify_option(groups, source.groups),
                "order": _identify_option(order, source.order),
            }
            if record and contract:
                _check_options(record, task or source.task, kind, metric)
                metric, direction = metric or record["metric"], direction or record["direction"]
                self._data = restore_preparation(source, validation_data, contract, record)
            else:
                self._data = infer_preparation(
                    source,
                    validation_data,
                    task=task,
                    metric_task=get_metric_task(metric),
                    kind=kind,
                    infer_groups=groups is None,
                    infer_order=order is None and source.groups is None,
                    drop_reused_rows=groups is not False,
                )
        self.source, self.roles = source, self._data.roles
        data = self._data
        self._rows = np.setdiff1d(
            _find_weighted_rows(source), data.dropped_rows[0], assume_unique=True
        )
        # The folds share the default metric, so that their scores are comparable.
        self._metric = metric or choose_scorer(None, None, data.contract, data.targets).name
        self._direction, self._class_weight = direction, class_weight

    @property
    def notes(self) -> list[str]:
        """A sentence for each way in which the data changed a default."""
        return [*self.source.notes, *self._data.notes, *self._plan.notes]

    @property
    def split_qualifiers(self) -> list[str]:
        """A short phrase for each way in which the split is not random."""
        return self._plan.qualifiers

    def create_task(self, seed: int) -> Task:
        """Split the rows with ``seed``, or as the stored run did, and return the search's task."""
        if self._record:
            return self._restore_task(self._record, self._rows, self._data.test)
        sets = self._split_rows(self._rows, seed, has_test=self._data.test is not None)
        qualifiers = [] if self._data.test else self.split_qualifiers
        return self._create_task(sets, self._data.test, [*qualifiers, *self._data.qualifiers])

    def create_fold_tasks(
        self, count: int, seed: int, stored: Sequence[Record | None] | None = None
    ) -> list[Task]:
        """Return a task for each fold. Its test set is the fold's rows, never ``test_data``.

        Args:
            count: The number of folds.
            seed: The seed of the splits.
            stored: The stored record of each fold, with ``None`` for one that has not started.
        """
        count = check_int("folds", count, 2, len(self._rows))
        records = [migrate_record(r) if r else None for r in stored or [None] * count]
        stored_tests = [np.array(record["held out"][1]) if record else None for record in records]
        tasks = []
        for record, (rows, test) in zip(
            records, self._plan.splitter.split_folds(self._rows, stored_tests, seed), strict=True
        ):
            if record:  # Version 1 did not store the rows that an ordered fold leaves unused.
                is_complete = record["unused rows"] is not None or self.source.order is None
                tasks.append(self._restore_task(record, self._rows if is_complete else rows, None))
            elif len(rows) and len(test):
                sets = self._split_rows(rows, seed, has_test=True)
                tasks.append(self._create_task([*sets, test], None, self.split_qualifiers))
            else:
                raise ParameterError(
                    "folds", f"There are too few groups or timestamps for {count} folds."
                )
        return tasks

    @cached_property
    def _plan(self) -> SplitPlan:
        """The constraints on every new split."""
        return self._data.planner.build_plan(self._data.policy)

    def _split_rows(self, rows: Array, seed: int, *, has_test: bool) -> list[Array]:
        """Divide ``rows`` into the training set and each held-out set that is not given."""
        held_out_count = [self._data.validation is not None, has_test].count(False)
        sets, contract = (
            self._plan.splitter.split_rows(rows, held_out_count, seed),
            self._data.contract,
        )
        is_classification = contract.task == "classification"
        if not all(map(len, sets)):
            classes = f" of {contract.outputs:,} classes" if is_classification else ""
            problem = f"{len(rows):,} rows{classes} are too few to hold some out"
        elif is_classification and np.ptp(self._data.targets[sets[0]]) == 0:
            problem = "The training rows have only one class"
        else:
            return sets
        qualifiers = ", ".join(self.split_qualifiers)
        remedies = f"{format_argument('validation_data')} and {format_argument('test_data')}"
        if qualifiers:
            plain = (format_argument(option, value=False) for option in ("groups", "order"))
            problem += f" ({qualifiers})"
            remedies += f", or {' and '.join(plain)} for a random split"
        raise ValueError(f"{problem}. Add rows, or pass {remedies}.")

    def _create_task(
        self, sets: list[Array], test: RawDataset | None, qualifiers: list[str]
    ) -> Task:
        """Fit the encoder to the training rows ``sets[0]``, and build a new task."""
        data = self._data
        task = self._build_task(self._fit_contract(sets[0]), sets, test, is_new=True)
        if test is None:
            groups = self._plan.splitter.get_resampling_groups(task.test.rows)
            task = replace(task, test=task.test._replace(groups=groups))
        # A constant predictor may leave a user's metric undefined, as it does a correlation.
        if isinstance(self._metric, str) and math.isnan(
            task.compute_baseline_score(task.validation)
        ):
            raise ParameterError(
                "metric",
                f"{self._metric} is undefined on the {task.validation.size} validation rows.",
            )
        is_unused = np.zeros(len(data.targets), bool)
        is_unused[self._rows] = True
        is_unused[np.concatenate(sets)] = False
        provenance = {
            "input role": self.roles,
            "split options": self._split_options,
            "split policy": data.policy.to_dict(),
            "dropped rows": [encode_ranges(rows) for rows in data.dropped_rows],
            "unused rows": encode_ranges(np.flatnonzero(is_unused)),
            "qualifiers": qualifiers,
        }
        return replace(task, provenance=provenance)

    def _restore_task(self, record: Record, rows: Array, test: RawDataset | None) -> Task:
        """Rebuild the task of ``record`` from ``rows``, and check that the data is unchanged."""
        held_out = []
        givens = {"validation_data": self._data.validation, "test_data": test}
        for (name, given), stored_rows in zip(givens.items(), record["held out"], strict=True):
            if given is None and stored_rows:
                held_out.append(np.array(stored_rows))
            elif given is None or (stored_rows and given.x is not self.source.x):
                reject_option(name)
        excluded = np.concatenate([*held_out, decode_ranges(record["unused rows"] or [])])
        if excluded.max(initial=0) >= len(self.source.x):
            reject_data(f"x has {len(self.source.x):,} rows, and had more")
        train = rows[~np.isin(rows, excluded)]
        if record["split options"] is None:
            self._check_constraints([train, *held_out])
        with report_data_change(record):
            contract = Contract.from_dict(record["contract"])
            task = self._build_task(contract, [train, *held_out], test, is_new=False)
        compare_records(record, task.to_record() | {"split options": self._split_options})
        if record["test groups"] is not None:
            groups = np.array(record["test groups"]) if record["test groups"] else None
        else:
            groups = (
                task.test.groups
                if test
                else self._plan.splitter.get_resampling_groups(held_out[-1])
            )
        provenance = {key: record[key] for key in PROVENANCE_KEYS}
        return replace(task, test=task.test._replace(groups=groups), provenance=provenance)

    def _check_constraints(self, sets: list[Array]) -> None:
        """Check the user's groups and order against ``sets``, whose record lacks the options."""
        groups, times = self.source.groups, self.source.order
        for rows in sets[1:]:
            if groups is not None and np.isin(groups[rows], groups[sets[0]]).any():
                reject_option("groups")
            if times is not None and times[rows].min() <= times[sets[0]].max():
                reject_option("order")

    def _build_task(
        self, contract: Contract, sets: list[Array], test: RawDataset | None, *, is_new: bool
    ) -> Task:
        """Encode the data with ``contract``. Given held-out data replaces entries of ``sets``."""
        data = self._data
        x = contract.read_inputs(self.source.x)
        train, *held_out = (_make_split(self.source, x, data.targets, s, contract) for s in sets)
        if data.validation:
            given = _read_split("validation_data", data.validation, data.dropped_rows[1], contract)
            held_out.insert(0, given)
        if test:
            held_out.append(_read_split("test_data", test, np.zeros(0, int), contract))
        scorer = choose_scorer(
            self._metric, self._direction, contract, train.targets, train.weights
        )
        sample = train.sample_inputs(with_channels=x.ndim - 1 > data.kind.axes)
        if is_new and not contract.table:
            contract = replace(contract, clip_limit=compute_clip_limit(x, train.rows, sample))
        scales = StandardizationStats.from_values(
            "x", sample, robust=contract.clip_limit is not None
        )
        if contract.table:  # Standardization would magnify each rare category.
            scales = scales._replace(deviation=np.ones_like(scales.deviation))
        return Task(
            contract=contract,
            kind=data.kind,
            scorer=scorer,
            train=train,
            validation=held_out[0],
            test=held_out[1],
            scales=scales,
            link=None if contract.classes else TargetTransform.from_targets(train.targets),
            class_weights=compute_class_weights(
                self._class_weight, contract, train, balanced=scorer.balanced
            ),
        )

    def _fit_contract(self, train_rows: Array) -> Contract:
        """Return the contract with a table's encoder fitted to ``train_rows`` alone."""
        contract = self._data.contract
        if contract.columns is None or self._data.kind is not Modality.VECTOR:
            return contract
        from evolution.data.fitting import fit_table
        from evolution.data.parsing import select_columns

        rows = train_rows[:: math.ceil(len(train_rows) / _FITTING_ROW_COUNT)]
        series = select_columns("x", self.source.x.iloc[rows], contract.columns)
        roles = {name: self.roles[name] for name in contract.columns}
        ranks = _compute_target_ranks(contract, self._data.targets[rows])
        table = fit_table(series, roles, contract.notation, ranks)
        return replace(contract, table=table, input_shape=(table.width,))


def compute_class_weights(
    class_weight: object, contract: Contract, train: Split, *, balanced: bool
) -> Array:
    """Return the loss weight of each output. For multi-label data, it weights a label's presence.

    Args:
        class_weight: The user's argument, which takes precedence over ``balanced``.
        contract: The schema with the classes.
        train: The training set.
        balanced: Whether the metric asks for an equal total weight of all classes.
    """
    weights, name = np.ones(contract.outputs), format_parameter("class_weight")
    if class_weight is not None and contract.classes is None:
        raise ParameterError(
            "class_weight",
            f"A regression has no classes for {name}. Use {format_parameter('sample_weight')}.",
        )
    if isinstance(class_weight, Mapping):
        indices = contract.encode_labels(class_weight, name)
        for index, (label, weight) in zip(indices, class_weight.items(), strict=True):
            weights[index] = check_float(f"The {name} of {label!r}", weight, 1e-6, 1e6)
    elif class_weight is not None and str(class_weight) != "balanced":
        raise ParameterError(
            "class_weight",
            f'{name} must be "balanced" or a dict by label, got {class_weight!r:.80}.',
        )
    elif class_weight or balanced:
        frequencies = contract.compute_target_mean(train.targets, train.weights)
        # A class without training rows must not get a large weight for being rare.
        is_seen = (frequencies > 0) & (frequencies < 1)
        numerators = 1 - frequencies[is_seen] if contract.multilabel else 1
        weights[is_seen] = numerators / frequencies[is_seen]
    return weights


def _check_options(
    record: Record,
    task: str | None,
    kind: str | None,
    metric: MetricLike,
) -> None:
    """Raise ``DirectoryError`` if an option that was passed differs from ``record``."""
    check_option("task", record["task"], task)
    check_option("kind", record["kind"], kind)
    if isinstance(metric, str):
        check_option("metric", record["metric"], metric)
    elif metric is None and record["metric function"]:
        reject_option("metric", detail=f" (the function {record['metric']})")


def _identify_option(argument: Any, values: Array | None) -> str | bool | None:
    """Return a fingerprint of the parsed ``values``, or the ``argument`` ``None`` or ``False``."""
    return argument if values is None else compute_fingerprint(values)


def _find_weighted_rows(source: RawDataset) -> Array:
    """Return the indices of the rows of ``source`` whose weight is not zero."""
    return np.arange(len(source.y)) if source.weights is None else np.flatnonzero(source.weights)


def _make_split(
    source: RawDataset, x: Array, targets: Array, rows: Array, contract: Contract
) -> Split:
    """Return the ``rows`` of ``source``, whose encoded data are ``x`` and ``targets``."""
    return Split(
        x=x,
        rows=rows,
        targets=targets[rows],
        groups=None if source.groups is None else source.groups[rows],
        weights=None if source.weights is None else source.weights[rows],
        table=contract.table,
    )


def _read_split(name: str, source: RawDataset, dropped_rows: Array, contract: Contract) -> Split:
    """Encode the held-out data ``source`` of the parameter ``name``, without ``dropped_rows``."""
    label = format_parameter(name)
    x, targets = (
        contract.read_inputs(source.x, f"{label}'s x"),
        contract.encode_targets(source.y, f"{label}'s y"),
    )
    rows = np.setdiff1d(_find_weighted_rows(source), dropped_rows, assume_unique=True)
    return _make_split(source, x, targets, rows, contract)


def _compute_target_ranks(contract: Contract, targets: Array) -> Array:
    """Return a few columns of standardized ranks that summarize ``targets`` without outliers."""
    if contract.task == "classification":
        by_size = np.argsort(-np.bincount(targets), kind="stable")
        targets = targets[:, None] == by_size[: min(_MAX_RANK_COLUMN_COUNT, contract.outputs - 1)]
    columns = targets[:, :_MAX_RANK_COLUMN_COUNT].T
    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in columns], axis=1)
    return np.asarray((ranks - ranks.mean(axis=0)) / ranks.std(axis=0).clip(1e-9))
