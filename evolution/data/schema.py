"""The stored form of a ``Contract``, in ``best.json`` and in a run's database.

The stored keys are listed here, so that renaming a Python attribute does not change the format.
Changing a key or its meaning requires a new ``SCHEMA_VERSION`` and a migration.
"""

from collections.abc import Mapping
from typing import Any

from evolution.core.versioning import check_version
from evolution.data.encoder import (
    UNKNOWN,
    Column,
    ColumnType,
    CsvDialect,
    OneHotFeature,
    PiecewiseLinearBin,
    TabularEncoder,
)
from evolution.data.normalization import NA_VALUES

SCHEMA_VERSION = 2

Record = dict[str, Any]

# Each schema maps a stored key to the attribute that holds its value.
_CONTRACT_SCHEMA = {
    "input_shape": "input_shape",
    "target_shape": "target_shape",
    "classes": "classes",
    "label_dtype": "label_dtype",
    "multilabel": "multilabel",
    "target_names": "target_names",
    "id_columns": "id_columns",
    "columns": "columns",
    "positive": "positive",
    "clip_limit": "clip_limit",
}
_NOTATION_SCHEMA = {"marks": "marks", "separator": "separator", "encoding": "encoding"}
_COLUMN_SCHEMA = {
    "name": "name",
    "role": "role",
    "fill": "fill",
    "categories": "categories",
    "spellings": "spellings",
    "cased": "cased",
    "percent": "percent",
    "missing_index": "missing_index",
    "unit": "unit",
    "min_year": "min_year",
    "dotted_dates": "dotted_dates",
    "parser_version": "parser_version",
}
_RAMP_SCHEMA = {"signal": "signal", "start": "start", "run": "run", "low": "low", "high": "high"}
_LEVEL_SCHEMA = {"signal": "signal", "value": "value"}


def serialize_contract(contract: Any) -> Record:
    """Return ``contract`` as a JSON-serializable record of version ``SCHEMA_VERSION``."""
    return {
        "format": SCHEMA_VERSION,
        **_serialize_fields(contract, _CONTRACT_SCHEMA),
        "table": _serialize_table(contract.table) if contract.table else None,
        "notation": _serialize_fields(contract.notation, _NOTATION_SCHEMA),
    }


def deserialize_contract(record: Record) -> dict[str, Any]:
    """Return the keyword arguments of ``Contract`` from a ``record`` of any supported version."""
    version = record.get("format", 1)
    check_version("The data schema", version, SCHEMA_VERSION)
    if version == 1:
        record = _migrate_contract_v1(record)
    return {
        **_deserialize_fields(record, _CONTRACT_SCHEMA),
        "table": _deserialize_table(record["table"]) if record["table"] else None,
        "notation": CsvDialect(**_deserialize_fields(record["notation"], _NOTATION_SCHEMA)),
    }


def _serialize_table(table: TabularEncoder) -> Record:
    return {
        "columns": [_serialize_fields(column, _COLUMN_SCHEMA) for column in table.columns],
        "ramps": [_serialize_fields(ramp, _RAMP_SCHEMA) for ramp in table.ramps],
        "levels": [_serialize_fields(level, _LEVEL_SCHEMA) for level in table.levels],
    }


def _deserialize_table(record: Record) -> TabularEncoder:
    columns = [Column(**_deserialize_fields(item, _COLUMN_SCHEMA)) for item in record["columns"]]
    return TabularEncoder(
        tuple(column._replace(role=ColumnType(column.role)) for column in columns),
        tuple(
            PiecewiseLinearBin(**_deserialize_fields(item, _RAMP_SCHEMA))
            for item in record["ramps"]
        ),
        tuple(
            OneHotFeature(**_deserialize_fields(item, _LEVEL_SCHEMA)) for item in record["levels"]
        ),
    )


def _serialize_fields(instance: Any, schema: Mapping[str, str]) -> Record:
    return {key: getattr(instance, attribute) for key, attribute in schema.items()}


def _deserialize_fields(record: Record, schema: Mapping[str, str]) -> dict[str, Any]:
    """Return the values of ``record`` by attribute name, with JSON lists as tuples."""
    return {
        attribute: tuple(record[key]) if isinstance(record[key], list) else record[key]
        for key, attribute in schema.items()
    }


def _migrate_contract_v1(record: Record) -> Record:
    """Convert a version-1 ``record``, which stored ramps and levels by position, to version 2."""
    if table := record["table"]:
        ramp_keys, level_keys = ("signal", "start", "run", "low", "high"), ("signal", "value")
        table = {
            "columns": [_migrate_column_v1(column) for column in table["columns"]],
            "ramps": [dict(zip(ramp_keys, ramp, strict=True)) for ramp in table["ramps"]],
            "levels": [dict(zip(level_keys, level, strict=True)) for level in table["levels"]],
        }
    return record | {"table": table, "clip_limit": None}


def _migrate_column_v1(record: Record) -> Record:
    """Add the version-2 keys to a column's ``record``, with values that preserve its parsing."""
    indices = {category.lower(): index for index, category in enumerate(record["categories"])}
    return record | {
        "missing_index": next(
            (indices[marker] for marker in NA_VALUES if marker in indices), UNKNOWN
        ),
        "unit": "",
        "min_year": None,
        "dotted_dates": None,
        "parser_version": 1,
    }
