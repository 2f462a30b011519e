"""Decide how the data is used: by inference for a new run, or from a resumed run's record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from evolution.core.errors import ParameterError, format_argument, format_parameter
from evolution.data import leakage
from evolution.data.contract import IMBALANCE_RATIO, Contract
from evolution.data.duplicates import RowReader
from evolution.data.encoder import ColumnType
from evolution.data.inputs import Array, Modality, choose_modality, is_table
from evolution.data.loading import RawDataset, load_held_out
from evolution.data.normalization import find_columns
from evolution.data.planning import SplitPlanner
from evolution.data.record import Record, SplitPolicy, decode_ranges, reject_data, reject_option


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """The decisions about a data set that all of its splits share.

    Attributes:
        roles: The role of each column of a table.
        kind: The input modality.
        contract: The schema. Its tabular encoder is fitted again for each split.
        targets: The encoded target of each row.
        validation: The given validation data.
        test: The given test data.
        policy: The inferred constraints on a split.
        planner: Builds the splitter for ``policy``.
        dropped_rows: The rows of ``x`` and of ``validation`` that a later set duplicates.
        notes: A sentence for each dropped column and for the dropped rows.
        qualifiers: Short phrases that qualify the test score, apart from the split's own.
    """

    roles: dict[str, ColumnType]
    kind: Modality
    contract: Contract
    targets: Array
    validation: RawDataset | None
    test: RawDataset | None
    policy: SplitPolicy
    planner: SplitPlanner
    dropped_rows: list[Array]
    notes: list[str] = field(default_factory=list)
    qualifiers: list[str] = field(default_factory=list)


def infer_preparation(
    source: RawDataset,
    validation_data: Any,
    *,
    task: str | None,
    metric_task: str | None,
    kind: str | None,
    infer_groups: bool,
    infer_order: bool,
    drop_reused_rows: bool,
) -> Preparation:
    """Infer the schema of ``source``, and what keeps its target out of the test score.

    Args:
        source: The training data.
        validation_data: The user's argument.
        task: The user's argument.
        metric_task: The task that the metric implies.
        kind: The user's argument.
        infer_groups: Whether to look for entities, duplicates and overlapping windows.
        infer_order: Whether to look for a time column.
        drop_reused_rows: Whether to drop the rows that given held-out data duplicates.
    """
    roles = _infer_roles(source.x, source.roles)
    features = {name: role for name, role in roles.items() if role.is_feature}
    shape = (len(features),) if roles else source.x.shape[1:]
    modality = choose_modality(shape, kind)
    contract = Contract.from_data(
        shape,
        source.y,
        task or source.task,
        metric_task,
        source.target_names,
        # Raw pixels or time steps cannot show whether adjacent labels are similar.
        x=source.x if modality is Modality.VECTOR else None,
        roles=features,
        notation=source.notation,
    )
    contract = _apply_roles(replace(contract, notation=source.notation), roles)
    targets = contract.encode_targets(source.y)
    if contract.task == "classification" and contract.outputs == 2:
        sizes = np.bincount(targets, minlength=2)
        contract = replace(contract, positive=0 if sizes[1] > IMBALANCE_RATIO * sizes[0] else 1)

    sample = leakage.draw_sample(RowReader([source.x], roles, source.notation), targets)
    if modality is not Modality.VECTOR:  # The columns are the steps of a signal.
        sample = sample.drop_columns(sample.columns)
    explicit_names = {str(name) for name in find_columns(source.roles, roles)}
    notes: list[str] = []
    qualifiers: list[str] = []

    def drop_columns(names: Iterable[str], role: ColumnType, reason: str) -> None:
        """Give the columns ``names`` the ``role``, unless the user chose or needs them."""
        for name in names:
            if name not in explicit_names and sum(r.is_feature for r in roles.values()) > 1:
                argument = format_argument("columns", {name: roles[name].value})
                notes.append(f"{name!r} {reason}, so it is not a feature. {argument} keeps it.")
                roles[name] = role

    copies = leakage.find_target_copies(sample, source.target_names)
    identifiers = (
        leakage.find_sorted_identifiers(sample, [*explicit_names, *copies, *source.named["order"]])
        if roles
        else []
    )
    drop_columns(identifiers, ColumnType.ID, "numbers the rows of a sorted table")
    if roles:
        drop_columns(copies, ColumnType.IGNORE, "is the target in another encoding")
    for name in [*identifiers, *copies]:
        if name not in explicit_names and roles.get(name, ColumnType.NUMBER).is_feature:
            qualifiers.append(f"column {name} of x determines the target")
            notes.append(f"Column {name} of x determines the target, so the score may be too good.")
    sample = sample.drop_columns([*identifiers, *copies])

    validation, test = _load_held_out(source, validation_data, _apply_roles(contract, roles))
    planner = _create_planner(source, roles, targets, validation, test)
    policy = planner.infer_policy(sample, groups=infer_groups, order=infer_order)
    entities = [key[0] for key in policy.group_keys if len(key) == 1 and key[0] in roles]
    labels = [name for name in entities if leakage.is_entity_label(name, roles[name])]
    drop_columns(labels, ColumnType.ID, "identifies the groups")
    sample = sample.drop_columns([*labels, *explicit_names])
    for name in leakage.find_determining_categories(sample):
        notes.append(
            f"{name!r} alone determines the target. If it is unknown at prediction time, pass "
            f"{format_argument('columns', {name: 'ignore'})}."
        )
    if roles and (summands := leakage.find_target_summands(sample)):
        notes.append(
            f"The target is the exact sum or difference of {summands!s:.200}. If they are unknown "
            f"at prediction time, pass {format_argument('columns', {summands[0]: 'ignore'})}, "
            "and the same for the others."
        )
    is_unordered = not (policy.time_columns or policy.group_keys or policy.separate_windows)
    if infer_order and is_unordered and not test and leakage.has_serial_correlation(sample):
        # Rows that are sorted by location or by batch look the same, so the split stays random.
        notes.append(
            "Adjacent rows have similar targets. If the rows are in time order, a random split "
            f"overestimates the score: pass {format_argument('order', value=True)}."
        )

    if validation and test:
        planner.check_held_out_differs()
    dropped_rows = [np.zeros(0, int), np.zeros(0, int)]
    if drop_reused_rows:
        dropped_rows = planner.find_reused_rows()
        sources = {"training": source, "validation": validation}
        for (name, part), rows in zip(sources.items(), dropped_rows, strict=True):
            if part and len(rows):
                qualifiers.append(f"{len(rows):,} {name} rows dropped as duplicates")
                notes.append(_describe_dropped_rows(name, len(rows), len(part.y)))
    if test:
        qualifiers += planner.describe_shared_groups(policy)
    return Preparation(
        roles=roles,
        kind=modality,
        contract=_apply_roles(contract, roles),
        targets=targets,
        validation=validation,
        test=test,
        policy=policy,
        planner=planner,
        dropped_rows=dropped_rows,
        notes=notes,
        qualifiers=qualifiers,
    )


def restore_preparation(
    source: RawDataset, validation_data: Any, contract: Contract, record: Record
) -> Preparation:
    """Apply the stored ``contract`` and ``record`` to ``source``, without any inference.

    Raises:
        DirectoryError: The row count, the columns or their given roles differ from ``record``.
    """
    if record["row count"] not in (None, len(source.x)):
        reject_data(f"x has {len(source.x):,} rows, and had {record['row count']:,}")
    names = source.target_names
    if names and contract.target_names and None in find_columns(contract.target_names, names):
        reject_data(f"the target is {list(names)}, and was {list(contract.target_names)}")
    roles = {name: ColumnType(role) for name, role in record["input role"].items()}
    if is_table(source.x):
        _check_columns(source, roles)
    targets = contract.encode_targets(source.y)
    validation, test = _load_held_out(source, validation_data, contract)
    return Preparation(
        roles=roles,
        kind=Modality(record["kind"]),
        contract=contract,
        targets=targets,
        validation=validation,
        test=test,
        policy=SplitPolicy.from_dict(record["split policy"]),
        planner=_create_planner(source, roles, targets, validation, test),
        dropped_rows=[decode_ranges(ranges) for ranges in record["dropped rows"]],
    )


def _infer_roles(x: Any, explicit_roles: Mapping[Any, str]) -> dict[str, ColumnType]:
    """Return the role of each column of ``x``, or an empty dict if it is not a table."""
    if not is_table(x):
        if explicit_roles:
            raise ParameterError(
                "columns",
                f"{format_parameter('columns')} gives roles to a table's columns, and x is not "
                "a table.",
            )
        return {}
    from evolution.data.parsing import check_table
    from evolution.data.type_inference import choose_roles

    check_table("x", len(x), x.columns)
    roles = choose_roles(x, explicit_roles)
    if not any(role.is_feature for role in roles.values()):
        raise ParameterError(
            "columns",
            f"The columns {list(roles)!s:.200} are all ids or empty. To learn from one, give it "
            f"a role: {format_argument('columns', {next(iter(roles)): 'number'})}.",
        )
    return roles


def _apply_roles(contract: Contract, roles: Mapping[str, ColumnType]) -> Contract:
    """Return ``contract`` with the feature and id columns of ``roles``."""
    if not roles:
        return contract
    features = tuple(name for name, role in roles.items() if role.is_feature)
    identifiers = tuple(name for name, role in roles.items() if role is ColumnType.ID)
    return replace(contract, input_shape=(len(features),), columns=features, id_columns=identifiers)


def _check_columns(source: RawDataset, roles: Mapping[str, ColumnType]) -> None:
    """Raise ``DirectoryError`` if ``source`` has a column or a role that ``roles`` lacks."""
    for (name, role), stored_name in zip(
        source.roles.items(), find_columns(source.roles, roles), strict=True
    ):
        stored, given = roles.get(stored_name, ColumnType.IGNORE), ColumnType(role)
        is_refined = given is ColumnType.DATE and stored.is_date
        if given is not stored and not is_refined and (given.is_feature or stored.is_feature):
            reject_option("columns", detail=f" ({name!r} is '{stored}' there, '{given}' here)")
    known = {*find_columns([*roles, *source.roles], source.x.columns)}
    for name, cells in source.x.items():
        if name not in known and cells.nunique() > 1:  # Version 1 did not store empty columns.
            reject_data(f"x has the new column {name!r}")


def _load_held_out(
    source: RawDataset, validation_data: Any, contract: Contract
) -> tuple[RawDataset | None, RawDataset | None]:
    """Load ``validation_data`` and the test data of ``source``, as tables if ``source.x`` is."""

    def load_data(name: str, data: Any) -> RawDataset | None:
        """Load the argument ``data`` of the parameter ``name``."""
        if data is None:
            return None
        held_out, label = load_held_out(name, data, contract, source.named), f"{name}'s x"
        if contract.columns is None:
            return held_out._replace(x=contract.read_inputs(held_out.x, label))
        if is_table(held_out.x):
            return held_out
        import pandas as pd

        from evolution.data.parsing import select_columns

        has_all_columns = np.shape(held_out.x)[1:] == source.x.shape[1:]
        names = list(map(str, source.x.columns)) if has_all_columns else contract.columns
        return held_out._replace(x=pd.concat(select_columns(label, held_out.x, names), axis=1))

    return load_data("validation_data", validation_data), load_data("test_data", source.test_data)


def _create_planner(
    source: RawDataset,
    roles: Mapping[str, ColumnType],
    targets: Array,
    validation: RawDataset | None,
    test: RawDataset | None,
) -> SplitPlanner:
    """Create the planner for the rows of ``source`` and the given held-out data."""
    parts = [source.x, *(part.x if part else source.x[:0] for part in (validation, test))]
    return SplitPlanner(source, RowReader(parts, roles, source.notation), targets)


def _describe_dropped_rows(set_name: str, dropped_count: int, row_count: int) -> str:
    """Return the note about dropped rows, or raise ``ParameterError`` if no row remains."""
    remedy = f"{format_argument('groups', value=False)} keeps them."
    if dropped_count == row_count:
        raise ParameterError(
            "test_data",
            f"All {set_name} rows are also in {format_parameter('validation_data')} or "
            f"{format_parameter('test_data')}, so a score would not be that of new data. "
            f"Pass separate rows. {remedy}",
        )
    return f"{dropped_count:,} {set_name} rows are also held out, so they are dropped. {remedy}"
