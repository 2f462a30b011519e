"""Type inference and parsing of units, durations, dates, categories and pandas dtypes."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolution.data.contract import Contract
from evolution.data.dataset import Dataset
from evolution.data.encoder import UNKNOWN, CsvDialect
from evolution.data.fitting import fit_table
from evolution.data.type_inference import choose_roles, infer_role


def fit_contract(cells, name="a", role=None):
    frame = pd.DataFrame({name: list(cells) * 2, "other": np.arange(2 * len(cells)) / 2})
    roles = choose_roles(frame, {name: role} if role else {})
    series = [frame[name], frame["other"]]
    table = fit_table(series, roles, CsvDialect(), np.zeros((len(frame), 1)))
    return Contract((table.width,), (), None, "<f8", columns=tuple(roles), table=table)


def parse_cells(contract, cells):
    return contract.read_inputs(pd.DataFrame({contract.columns[0]: cells, "other": 0}))[:, 0]


def convert_to_days(*dates):
    return np.array(dates, "datetime64[s]").astype(float) / 86_400


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("temperature", range(100, 400), "number"),
        ("year", range(1700, 2020), "number"),
        ("step", range(300), "number"),
        ("Unnamed: 0", range(300), "id"),
        ("account", range(5_550_000_000, 5_550_000_300), "id"),
        ("Sales to date", range(12_000, 50_000, 99), "number"),
        ("salesToDate", range(12_000, 50_000, 99), "number"),
        ("to_date", range(42_000, 50_000, 99), "date"),
        ("population", range(10**9, 2 * 10**9, 10**7), "number"),
        ("t", range(1_700_000_000, 1_700_000_300), "date"),
        ("code", [f"P{index % 30}M" for index in range(90)], "category"),
        ("code", [f"SKU {index}" for index in range(90)], "id"),
        ("rank", ["1st", "2nd", "3rd"] * 9, "category"),
        ("ticket", [f"PC {index}" if index % 4 == 0 else str(index) for index in range(90)], "id"),
        ("address", [f"{index} Main St" for index in range(90)], "id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_column_type_inference(name, cells, role):
    assert infer_role(pd.Series(cells, name=name)) == role


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12.5 kg", "7kg", "-1,200.5 kg", ""], [12.5, 7, -1200.5, np.nan]),
        (["EUR 12.00", "EUR 1,300.50", "(EUR 2.50)"], [12, 1300.5, -2.5]),
        (["12,5 €", "3,25 €"], [12.5, 3.25]),
        (["R$ 4.5", "R$ 10"], [4.5, 10]),
        (["1 year", "3 years"], [1, 3]),
        (["20 °C", "-3°C"], [20, -3]),
        (["80 m²", "95.5 m2"], [80, 95.5]),
        (["50 km/h", "7 km/h"], [50, 7]),
        (["13:45", "07:05", "0:00:30"], [49_500, 25_500, 30]),
        (["1:45 PM", "12:10 am"], [49_500, 600]),
        (["2h 50m", "45m", "3h", "1 day, 0:00:05"], [10_200, 2700, 10_800, 86_405]),
        (["PT1H30M", "PT20S"], [5400, 20]),
    ],
    ids=str,
)
def test_numbers_with_units_and_durations(cells, expected):
    contract = fit_contract(cells)
    np.testing.assert_allclose(parse_cells(contract, cells), expected)
    np.testing.assert_allclose([parse_cells(contract, [cell])[0] for cell in cells], expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{index} {'kg' if index % 2 else 'lb'}" for index in range(40)], "'a'.* kg and lb"),
        ([str(index) if index % 3 else "pending" for index in range(40)], "'a'.*'pending'"),
        ([str(index) if index % 3 else "<0.5" for index in range(40)], "'a'.*'<0.5'"),
        (["59:30", "1:02:03"], "'a'.* h:mm or mm:ss"),
        (["24-Mar", "25-Apr"], "'a'.*'24-Mar'"),
        (["03/25/2024", "03/26/2024", "04.03.2024"], "'a'.*opposite order"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_column_is_rejected_by_name(cells, message):
    with pytest.raises(ValueError, match=message):
        fit_contract(cells)


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("a", ["Mar-24", "Dec-99"], ["2024-03-01", "1999-12-01"]),
        ("a", ["15/06/55", "01/02/88", "3/4/01"], ["1955-06-15", "1988-02-01", "2001-04-03"]),
        ("a", ["15-Jun-41", "2-Jan-55"], ["1941-06-15", "1955-01-02"]),
        ("a", ["15/06/24 10:30", "15/06/31 00:00"], ["2024-06-15T10:30", "2031-06-15"]),
        ("date", [20240304, 19991231], ["2024-03-04", "1999-12-31"]),
        ("date", ["202403", "199912"], ["2024-03-01", "1999-12-01"]),
        ("timestamp", [1_700_006_400, 1_600_041_600], ["2023-11-15", "2020-09-14"]),
        ("created_at", ["1700006400000", "1600041600000"], ["2023-11-15", "2020-09-14"]),
        ("time", [1_700_006_400.5, 1_600_041_600.0], ["2023-11-15", "2020-09-14"]),
    ],
    ids=str,
)
def test_date_formats(name, cells, expected):
    contract, days = fit_contract(cells, name), convert_to_days(*expected)
    np.testing.assert_allclose(parse_cells(contract, cells), days, atol=0.01)
    np.testing.assert_allclose(
        [parse_cells(contract, [cell])[0] for cell in cells], days, atol=0.01
    )


@pytest.mark.parametrize(
    ("training_cells", "cell", "message"),
    [
        (["$5", "$7.50"], "¥500", r"\$ and ¥"),
        (["5 kg", "7 kg"], "12 lb", "kg and lb"),
        (["5", "7"], "12 lb", "'12 lb'"),
        (["03/25/2024", "04/01/2024"], "04.03.2024", "opposite order"),
        (["25.03.2024", "01.04.2024"], "03/04/2024", "day or the month first"),
    ],
)
def test_a_change_of_notation_after_training_is_rejected(training_cells, cell, message):
    with pytest.raises(ValueError, match=message):
        parse_cells(fit_contract(training_cells), [cell])


@pytest.mark.parametrize(
    "cells", [["3.1", "3.10"], ["mW", "MW", "kWh"], ["Polish", "polish"], ["01", "1"], ["NA", ""]]
)
def test_categories_are_not_normalized(cells):
    assert sorted(parse_cells(fit_contract(cells, role="category"), cells)) == [*range(len(cells))]


@pytest.mark.parametrize(
    ("training_cells", "cells", "expected"),
    [
        (["EU", "NA"], ["", None, "na"], [UNKNOWN, UNKNOWN, 1]),
        (["?", "a"], ["", "N/A"], [0, 0]),
        (["3.1", "7"], ["3.10", "007", 7.0], [UNKNOWN, 1, 1]),
        (["01067", "3.10"], [1067, 3.1], [0, 1]),
        (["MW", "Solar", "mW"], ["SOLAR", "mw"], [1, UNKNOWN]),
    ],
)
def test_an_unseen_spelling_matches_only_if_unambiguous(training_cells, cells, expected):
    assert parse_cells(fit_contract(training_cells, role="category"), cells).tolist() == expected


SPELLINGS = st.text("aAnN07.ß ?", max_size=3)


@settings(max_examples=40)
@given(st.lists(SPELLINGS, min_size=1, max_size=6), st.lists(SPELLINGS, max_size=20))
def test_the_exported_lookup_table_matches_every_string(training_cells, cells):
    column = fit_contract(training_cells, role="category").table.columns[0]

    def normalize_key(text):
        return " ".join((text if column.cased else text.casefold()).split())

    lookup = {normalize_key(text): index for text, index in column.build_lookup_table().items()}
    cells += training_cells
    assert column.get_category_indices(cells) == [
        lookup.get(normalize_key(text), UNKNOWN) for text in cells
    ]


def make_arrow_array(values, arrow_type):
    return pd.arrays.ArrowExtensionArray(pa.array(values, arrow_type))


TIMES = [dt.time(1), dt.time(2, 30), dt.time(23)]
DATES = [dt.date(2020, 1, 1), dt.date(2021, 1, 1), dt.date(2022, 5, 1)]
DECIMALS = [Decimal("1.125"), Decimal("2.500"), Decimal("7.250")]
ARRAYS = {
    "decimal": DECIMALS,
    "time": TIMES,
    "date": DATES,
    "bytes": [b"a", b"b", b"c"],
    "float16": np.array([1.5, 2, 3], "float16"),
    "Int64": pd.array([1, 2, 3], "Int64"),
    "datetime": pd.to_datetime(DATES).tz_localize("Asia/Tokyo").array,
    "timedelta": pd.to_timedelta([1.5, 2, 3], "s").array,
    "period": pd.period_range("2020-01", periods=3, freq="M").array,
    "quarter": pd.period_range("2020-01", periods=3, freq="Q").array,
    "interval": pd.interval_range(0, 3).array,
    "binned": pd.cut([1, 2, 3], 3),
    "sparse": pd.arrays.SparseArray([0, 1.5, 2]),
    "arrow decimal": make_arrow_array(DECIMALS, pa.decimal128(6, 3)),
    "arrow time": make_arrow_array(TIMES, pa.time64("us")),
    "arrow date": make_arrow_array(DATES, pa.date32()),
    "arrow duration": make_arrow_array([1500, 2000, 3000], pa.duration("ms")),
    "arrow float16": make_arrow_array(np.array([1.5, 2, 3], "float16"), pa.float16()),
    "arrow binary": make_arrow_array([b"a", b"b", b"c"], pa.binary()),
    "arrow large_string": make_arrow_array(["a", "b", "c"], pa.large_string()),
    "arrow dictionary": make_arrow_array([4, 5, 6], pa.dictionary(pa.int8(), pa.int64())),
    "arrow string_view": None,
}


@pytest.mark.parametrize("dtype", ARRAYS)
def test_every_dtype_is_a_feature_and_a_target(dtype):
    if ARRAYS[dtype] is None:  # Arrow cannot index a string_view array.
        cells = make_arrow_array(["a", "b", "c"] * 20, pa.string_view())
    else:
        cells = pd.Series(ARRAYS[dtype]).array[np.arange(60) % 3]
    frame = pd.DataFrame({"a": cells, "b": np.random.default_rng(0).normal(size=60)})
    contract = Dataset(frame, "b").create_task(0).contract
    assert len(np.unique(contract.encode_inputs(contract.read_inputs(frame)), axis=0)) == 3
    for arguments in (frame, "a"), (frame[["b"]], frame["a"]):
        assert len(np.unique(Dataset(*arguments).create_task(0).train.targets)) == 3


@pytest.mark.parametrize(
    "cells",
    [[[1], [2]] * 30, [1j, 2j] * 30, make_arrow_array([[1], [2]] * 30, pa.list_(pa.int8()))],
)
def test_a_column_of_non_scalars_is_rejected_by_name(cells):
    with pytest.raises(ValueError, match="'a' must hold one"):
        Dataset(pd.DataFrame({"a": cells, "b": np.arange(60) / 7}), "b").create_task(0)
