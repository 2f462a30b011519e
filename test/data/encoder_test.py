import datetime as dt
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from evolution.data.contract import Contract
from evolution.data.dataset import Dataset
from evolution.data.description import describe_task

ROW_COUNT = 240
RNG = np.random.default_rng(0)
DAYS = pd.Series(
    pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(900, size=ROW_COUNT), "D")
)
TABLE = pd.DataFrame(
    {
        "Id": np.arange(ROW_COUNT) * 7,
        "size": RNG.normal(size=ROW_COUNT),
        "town": RNG.choice(["New York", "Köln", "7"], ROW_COUNT),
        "day": DAYS,
        "sold": RNG.choice(["no", "yes"], ROW_COUNT),
    }
)


def convert_to_serial(day):
    return (day - pd.Timestamp("1899-12-30")).days


def encode_table(table, training_table=None, **options):
    contract = (
        Dataset(table if training_table is None else training_table, "sold", **options)
        .create_task(0)
        .contract
    )
    return contract.encode_inputs(contract.read_inputs(table))


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("a", np.arange(ROW_COUNT)[::-1], "number"),
        ("a", [f"u{i}" for i in range(ROW_COUNT)], "id"),
        ("userId", RNG.permutation(10**6)[:ROW_COUNT], "id"),
        ("shop_id", np.arange(ROW_COUNT) % 9, "category"),
        ("paid", RNG.permutation(10**6)[:ROW_COUNT], "number"),
        ("a", ["?", *map(str, RNG.normal(size=ROW_COUNT - 1))], "number"),
        ("a", [True, False, None] * 80, "number"),
        ("a", ["1", "2", "3+"] * 80, "category"),
        ("a", ["May", "June", "March"] * 80, "category"),
        ("a", ["Marvel 2049", "Decade 10", "Junior 12"] * 80, "category"),
        ("a", pd.Categorical([1, 2, 3] * 80), "category"),
        ("a", [f"${n * 37.5:,.2f}" for n in range(ROW_COUNT)], "number"),
        ("a", [f"{n / 10}%" for n in range(ROW_COUNT)], "number"),
        ("a", ["01067", "80331"] * 120, "category"),
        ("a", [f"{n * 7:05}" for n in range(ROW_COUNT)], "id"),
        ("a", [str(10**19 + 7 * n) for n in range(ROW_COUNT)], "id"),
        ("a", [None] * ROW_COUNT, "ignore"),
        ("Order date", np.arange(ROW_COUNT) + 45_000, "date"),
        ("candidate", RNG.integers(40_000, 50_000, ROW_COUNT), "number"),
        ("sales_to_date", RNG.integers(50_000, size=ROW_COUNT), "number"),
    ],
)
def test_column_type_is_inferred_from_name_and_values(name, cells, role):
    dataset = Dataset(TABLE.assign(**{name: cells}), "sold")
    assert dataset.roles[name] == role
    assert (name in dataset.create_task(0).contract.columns) == (role not in ("id", "ignore"))


def test_inferred_types_are_described_and_can_be_overridden():
    dataset = Dataset(TABLE, columns={"day": "ignore"})
    lines = [
        " ".join(line.split())
        for line in describe_task(dataset, dataset.create_task(0)).splitlines()
    ]
    assert "the last column, 'sold'" in lines[2]
    assert lines[3:] == [
        "target sold",
        "classes no, yes",
        "id Id",
        "number size",
        "category town (3)",
        "ignore day",
    ]


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m-%d-%y", "%d-%b-%y"),
        *("%d %B %Y", "%b %d, %Y", "%A, %d %B %Y", "%Y-%m-%dT%H:%M:%SZ", " %d/%m/%Y %H:%M"),
        lambda day: day.date(),
        lambda day: day.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        lambda day: str(convert_to_serial(day)) if day.day % 3 else day.strftime("%d/%m/%Y"),
        lambda day: (day + dt.timedelta(hours=2)).strftime("%Y-%m-%d %H:%M+02:00"),
        lambda day: day.strftime(["%Y-%m-%d", "%d/%m/%Y", "%d %b %Y"][day.day % 3]),
    ],
)
def test_all_date_formats_encode_identically(date_format):
    formatted = (
        DAYS.dt.strftime(date_format) if isinstance(date_format, str) else DAYS.map(date_format)
    )
    np.testing.assert_array_equal(encode_table(TABLE.assign(day=formatted)), encode_table(TABLE))


@pytest.mark.parametrize("dtype", ["date32[pyarrow]", "timestamp[s, tz=UTC][pyarrow]"])
def test_arrow_dates_may_have_missing_values(dtype):
    incomplete = TABLE.assign(day=DAYS.mask(DAYS.index == 3))
    np.testing.assert_array_equal(
        encode_table(incomplete.astype({"day": dtype})), encode_table(incomplete)
    )


@pytest.mark.parametrize("date_format", [int, float, str, "{},5".format])
def test_spreadsheet_serials_parse_as_dates(date_format):
    noon = TABLE.assign(day=DAYS + pd.Timedelta(hours=12 * ("," in str(date_format(1)))))
    serials = TABLE.assign(day=DAYS.map(convert_to_serial).map(date_format))
    expected = encode_table(noon)
    np.testing.assert_array_equal(encode_table(serials, noon), expected)
    np.testing.assert_array_equal(encode_table(serials, columns={"day": "date"}), expected)
    np.testing.assert_array_equal(
        encode_table(serials.rename(columns={"day": "dueDate"})), expected
    )


def test_ambiguous_date_order_is_required_and_stored():
    ambiguous = TABLE.assign(day=DAYS.map(lambda day: day.replace(day=day.day % 12 + 1)))
    formatted = ambiguous.assign(day=ambiguous.day.dt.strftime("%d/%m/%Y"))
    with pytest.raises(ValueError, match=r"'day'.* the day or the month first.*date_dmy"):
        encode_table(formatted)
    np.testing.assert_array_equal(
        encode_table(formatted, columns={"day": "date_dmy"}), encode_table(ambiguous)
    )
    unambiguous = TABLE.assign(day=DAYS.dt.strftime("%d/%m/%Y"))
    np.testing.assert_array_equal(
        encode_table(formatted, unambiguous), encode_table(ambiguous, TABLE)
    )
    with pytest.raises(ValueError, match="'12/31/2021' in row 0"):
        encode_table(TABLE.assign(day="12/31/2021"), unambiguous)


def test_case_whitespace_and_dtype_variants_match_known_values():
    variants = TABLE.astype({"town": object})
    variants.loc[::3, "town"] = variants.town.map(
        {"New York": " new  YORK", "Köln": "KÖLN ", "7": 7.0}
    )
    variants.loc[::5, "sold"] = variants.sold.str.upper() + " "
    np.testing.assert_array_equal(encode_table(variants, TABLE), encode_table(TABLE))
    task = Dataset(variants, "sold", test_data=variants[::5]).create_task(0)
    assert task.contract.classes == ("no", "yes")
    np.testing.assert_array_equal(task.test.targets, TABLE.sold[::5] == "yes")


def test_missing_values_and_unseen_categories_have_distinct_encodings():
    incomplete = TABLE.assign(size=TABLE["size"].mask(TABLE.index % 4 == 0))
    contract = Dataset(incomplete, "sold").create_task(0).contract
    rows = pd.concat([TABLE[:1]] * 6, ignore_index=True).assign(town="7", size=np.nan)
    rows.loc[1, "size"] = contract.table.columns[0].fill
    rows.loc[2:, "town"] = ["Köln", "New York", "Paris", "Rome"]
    inputs = contract.encode_inputs(contract.read_inputs(rows))
    assert np.isfinite(inputs).all()
    assert len(np.unique(inputs, axis=0)) == 5
    np.testing.assert_array_equal(inputs[4], inputs[5])


def test_encoder_is_independent_of_held_out_rows():
    table = TABLE.assign(sold=np.sign(TABLE["size"]) + RNG.normal(size=ROW_COUNT) / 9)
    task = Dataset(table, "sold").create_task(0)
    held_out = np.concatenate([task.validation.rows, task.test.rows])
    table.loc[held_out, ["size", "town", "sold"]] = 1e6, "Paris", 99.0
    changed = Dataset(table, "sold").create_task(0)
    assert changed.contract == task.contract
    np.testing.assert_array_equal(changed.scales, task.scales)
    assert Contract.from_dict(json.loads(json.dumps(task.contract.to_dict()))) == task.contract


def test_bins_are_fitted_at_target_steps_and_not_to_noise():
    table = pd.DataFrame(np.random.default_rng(1).random((3000, 2)), columns=["step", "noise"])
    ramps = Dataset(table, table.step.to_numpy() > 0.3).create_task(0).contract.table.ramps
    assert [ramp.signal for ramp in ramps].count(1) == 1
    assert any(abs(ramp.start - 0.3) < 0.01 and ramp.run < 0.01 for ramp in ramps)


def test_named_columns_give_targets_groups_and_weights_and_are_no_features(tmp_path):
    table = TABLE.assign(cost=RNG.random(ROW_COUNT), shop=TABLE.index % 30, w=TABLE.index % 4)
    table.to_csv(path := tmp_path / "a.csv", index=False)
    later = table.assign(day=table.day + pd.Timedelta(days=1000))
    later.to_csv(tmp_path / "b.csv", index=False)
    options = {"groups": "shop", "sample_weight": "w", "test_data": tmp_path / "b.csv"}
    task = Dataset(path, ["cost", "size"], **options).create_task(0)
    assert task.contract.columns == ("town", "day", "sold")
    assert (task.contract.target_names, task.contract.id_columns) == (("cost", "size"), ("Id",))
    assert not set(table.shop[task.train.rows]) & set(table.shop[task.validation.rows])
    np.testing.assert_array_equal(task.test.weights, table.w[table.w > 0])
    np.testing.assert_allclose(task.test.targets, table[["cost", "size"]][table.w > 0])


def test_target_column_is_excluded_from_features():
    assert "sold" not in Dataset(TABLE, TABLE.sold).create_task(0).contract.columns
    assert "sold" not in Dataset(TABLE, TABLE.sold.to_numpy()).create_task(0).contract.columns


def test_case_sensitive_symbols_are_distinct():
    table = TABLE.assign(town=["AA", "Aa", "aa"] * 80, sold=list("AaBb") * 60)
    for dataset in (
        Dataset(table, table.sold.to_numpy()),
        Dataset(table, columns={"sold": "category"}),
    ):
        contract = dataset.create_task(0).contract
        assert contract.classes == ("A", "B", "a", "b")
        assert contract.read_inputs(table[:3])[:, 1].tolist() == [0, 1, 2]


def test_description_reports_explicit_and_duplicated_test_rows():
    dataset = Dataset(TABLE, test_data=TABLE[:50])
    text = describe_task(dataset, dataset.create_task(0))
    assert "for validation (held out at random, with classes in proportion), 50 for test" in text
    assert "testing (as given)" in text
    assert "50 training rows are also held out" in text


def test_ordered_splits_are_chronological():
    dataset = Dataset(TABLE.assign(day=DAYS.dt.strftime("%d %b %Y")), "sold", order="day")
    for task in (dataset.create_task(0), *dataset.create_fold_tasks(3, 0)):
        train, validation, test = (DAYS[s.rows] for s in (task.train, task.validation, task.test))
        assert train.max() < validation.min() <= validation.max() < test.min()


def test_folds_test_every_row_once_and_divide_no_group():
    shops = np.arange(ROW_COUNT) % 30
    tasks = Dataset(
        TABLE, "sold", groups=shops, test_data=TABLE[:9].assign(size=0.0)
    ).create_fold_tasks(4, 0)
    assert sorted(np.concatenate([task.test.rows for task in tasks])) == list(range(ROW_COUNT))
    for task in tasks:
        parts = [set(shops[split.rows]) for split in (task.train, task.validation, task.test)]
        assert sum(map(len, parts)) == 30


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"y": "sodl"}, "Did you mean 'sold'"),
        (TABLE, {"columns": {"twon": "id"}}, "Did you mean 'town'"),
        (TABLE, {"columns": {"town": "categry"}}, "Did you mean 'category'"),
        (TABLE, {"order": "town"}, "order needs dates or numbers"),
        (TABLE, {"sample_weight": "size"}, "no negative weight"),
        (TABLE, {"class_weight": {"maybe": 2}}, "labels that y does not have"),
        (TABLE, {"test_data": TABLE.drop(columns="town")}, r"lacks the columns \['town'\]"),
        (TABLE, {"test_data": TABLE.drop(columns="sold")}, "names the column 'sold'"),
        (TABLE[["Id", "sold"]], {}, "all ids or empty"),
        (TABLE.rename(columns={"day": "town"}), {}, "more than one column named 'town'"),
        (TABLE.assign(size=["5 kg", *range(ROW_COUNT - 1)]), {}, "'size' .* '5 kg' in row 0"),
        (TABLE.assign(size=[*[0.5] * (ROW_COUNT - 1), np.inf]), {}, "'inf' in row"),
        (TABLE.assign(day=["13/1/2020", "1/13/2020"] * 120), {}, "in one order"),
        (TABLE.assign(sold=["lots", *range(ROW_COUNT - 1)]), {}, "'sold' .* 'lots' in row 0"),
        (
            TABLE.assign(sold=[" ", *TABLE.sold[1:]]),
            {},
            "'sold' is empty in 1 of its rows, first in row 0",
        ),
        (TABLE.assign(sold=["N/A", *TABLE.sold[1:]]), {}, "'N/A', which may be an empty cell"),
        (TABLE.assign(sold=list("AaBb") * 60), {}, "both letter cases"),
        (TABLE, {"y": ["sold", "town"]}, "Several targets .* 'sold' holds"),
        (
            TABLE.assign(size=["tbd", *(f"${n}.50" for n in range(1, ROW_COUNT))]),
            {},
            "'tbd' in row 0",
        ),
        (TABLE.assign(size=["$1", "€2"] * 120), {}, r"amounts in"),
        (np.ones((9, 2)), {}, "y is missing"),
        (np.ones((9, 2)), {"y": "sold"}, "x is not a table"),
    ],
)
def test_invalid_tables_raise_descriptive_errors(table, options, message):
    with pytest.raises(ValueError, match=message):
        Dataset(table, **options).create_task(0)


def test_a_memory_mapped_x_is_never_copied(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (4000, 8000))
    tracemalloc.start()
    task = Dataset(x, np.arange(4000) % 2).create_task(0)
    task.to_record()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert np.shares_memory(task.train.x[0], x[0])
