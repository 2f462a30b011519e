import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from evolution.data.dataset import Dataset
from evolution.data.description import describe_task
from evolution.data.evaluation import evaluate_outputs

RNG = np.random.default_rng(0)
ROW_COUNT = 600
ROWS = np.arange(ROW_COUNT)
NOISE = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 2)), columns=["a", "b"])
LABELS = RNG.integers(2, size=ROW_COUNT)
ENTITIES = ROWS // 10
ENTITY_LABELS = RNG.integers(2, size=60)[ENTITIES]
ENTITY_NAMES = np.char.mod("x%d", ENTITIES)
ENTITY_VALUES = RNG.normal(size=(60, 3))[ENTITIES]
DATES = pd.date_range("2021-01-01", periods=ROW_COUNT)
WALK = 100 + (RNG.normal(size=ROW_COUNT) + 0.2).cumsum()
SHUFFLED = RNG.permutation(ROW_COUNT)
SORTED_INTEGERS = np.sort(RNG.choice(10**6, ROW_COUNT, replace=False))


def get_splits(task):
    return task.train, task.validation, task.test


def assert_groups_undivided(task, groups):
    sets = [set(groups[split.rows]) for split in get_splits(task)]
    assert sum(map(len, sets)) == len(set().union(*sets))


def assert_chronological_split(task, times):
    train, validation, test = (times[split.rows] for split in get_splits(task))
    assert train.max() < validation.min() <= validation.max() < test.min()


def assert_random_split(x, y, **options):
    task = Dataset(x, y, **options).create_task(0)
    plain = Dataset(RNG.normal(size=(len(x), 2)), y, groups=False, order=False).create_task(0)
    np.testing.assert_array_equal(task.test.rows, plain.test.rows)
    assert task.to_record()["qualifiers"] == []
    assert task.contract.columns == (tuple(x.columns) if hasattr(x, "columns") else None)


ENTITY_CASES = {
    "id": (NOISE.assign(patient_id=ENTITIES), ENTITY_LABELS),
    "id sorted by class": (NOISE.assign(patient=ENTITIES), ENTITIES // 30),
    "text": (NOISE.assign(site=ENTITY_NAMES), ENTITY_LABELS),
    "wrong labels": (NOISE.assign(site=ENTITY_NAMES), ENTITY_LABELS ^ (SHUFFLED < 15)),
    "quantity": (NOISE.assign(site=ENTITY_NAMES), ENTITY_VALUES[:, 0]),
    "subject with other labels": (NOISE.assign(subject=ENTITIES), ENTITY_LABELS ^ (SHUFFLED < 60)),
    "patient with a noisy quantity": (
        NOISE.assign(patient_id=ENTITIES),
        ENTITY_VALUES[:, 0] + 0.3 * NOISE.a.to_numpy(),
    ),
    "index": (NOISE.set_axis(ENTITY_NAMES), ENTITY_LABELS),
    "index level": (NOISE.set_index([pd.Index(ENTITIES, name="user"), ROWS]), ENTITY_LABELS),
    "prefix of an identifier": (
        NOISE.assign(file=[f"p{row // 10}_scan{row % 10}.png" for row in ROWS]),
        ENTITY_LABELS,
    ),
    "array column": (np.column_stack([NOISE, ENTITIES]), ENTITY_LABELS),
    "load date": (pd.DataFrame(ENTITY_VALUES).assign(loaded=DATES[SHUFFLED]), ENTITY_LABELS),
    "replicates": (ENTITY_VALUES, RNG.normal(size=60)[ENTITIES] + 0.4 * NOISE.a.to_numpy()),
    "near duplicates": (
        RNG.random((60, 9, 9))[ENTITIES] + 0.03 * RNG.normal(size=(ROW_COUNT, 9, 9)),
        ENTITY_LABELS,
    ),
}


@pytest.mark.parametrize(("x", "y"), ENTITY_CASES.values(), ids=ENTITY_CASES)
def test_entities_stay_in_one_set(x, y):
    dataset = Dataset(x, y)
    for task in dataset.create_task(0), *dataset.create_fold_tasks(2, 0):
        assert_groups_undivided(task, ENTITIES)
        assert task.to_record()["qualifiers"]
    assert "groups=False" in describe_task(dataset, dataset.create_task(0))


def test_entity_column_is_a_feature_only_without_groups():
    x, y = ENTITY_CASES["id"]
    task = Dataset(x, y).create_task(0)
    assert task.contract.columns == ("a", "b")
    assert task.to_record()["qualifiers"] == ["split by patient_id"]
    assert_random_split(x, y, groups=False)


def test_duplicates_are_compared_without_letter_case():
    pairs = ROWS // 2
    towns = np.array(["Ely", "Rye", "Hove"])[pairs % 3]
    x = NOISE.iloc[pairs].assign(town=np.where(ROWS % 2, towns, np.char.upper(towns)))
    assert_groups_undivided(
        Dataset(x, LABELS[pairs] + NOISE.a.to_numpy() / 4).create_task(0), pairs
    )


AGES = RNG.integers(18, 80, ROW_COUNT)
BLOB_LABELS = ROWS % 30
ORDINARY_CASES = {
    "shop with varying sales": (
        NOISE.assign(shop_id=ENTITIES),
        10 * ENTITY_VALUES[:, 0] + 3 * NOISE.a.to_numpy(),
    ),
    "threshold": (NOISE.assign(age=AGES), AGES > 50),
    "smooth function": (NOISE.assign(age=AGES), np.sin(AGES / 10)),
    "ordinary category": (NOISE.assign(month=np.char.mod("m%d", SHUFFLED % 12)), SHUFFLED % 3),
    "strong predictor": (NOISE, 3 * NOISE.a + 0.01 * RNG.normal(size=ROW_COUNT)),
    "sorted measurement": (NOISE.assign(year=ROWS + 1400), 2.5 * ROWS + NOISE.a.to_numpy() / 9),
    "unsorted date": (NOISE.assign(born=DATES[SHUFFLED]), SHUFFLED + 50 * NOISE.a.to_numpy()),
    "threshold on a date": (NOISE.assign(born=DATES[SHUFFLED]), SHUFFLED > 300),
    "one cluster for each class": (
        RNG.normal(size=(30, 12))[BLOB_LABELS] + 0.1 * RNG.normal(size=(ROW_COUNT, 12)),
        BLOB_LABELS,
    ),
    "indicator of one of many classes": (NOISE.assign(feathers=ROWS % 5 == 0), ROWS % 5),
    "index of 64-bit hashes": (NOISE.set_axis(pd.Index(2**62 + SHUFFLED, name="key")), LABELS),
    "year and month without a trend": (
        NOISE.assign(year=1990 + SHUFFLED // 30, month=1 + SHUFFLED % 12),
        NOISE.a + NOISE.b,
    ),
    "binary features": (RNG.integers(2, size=(ROW_COUNT, 8)), LABELS),
}


@pytest.mark.parametrize(("x", "y"), ORDINARY_CASES.values(), ids=ORDINARY_CASES)
def test_ordinary_data_keeps_its_features_and_a_random_split(x, y):
    assert_random_split(x, y)


@pytest.mark.parametrize(
    ("name", "times", "y"),
    [
        ("date", DATES, LABELS),
        ("date", DATES[::-1], WALK),
        ("date", DATES[SHUFFLED], WALK[SHUFFLED]),
        ("date", DATES[ROWS % 100], NOISE.a.to_numpy() > 0),
        ("week", ROWS, WALK),
        ("step", ROWS, ROWS // 40 % 2),
    ],
    ids=["sorted", "descending", "shuffled", "panel", "number", "regimes"],
)
def test_time_series_is_split_by_time(name, times, y):
    x = NOISE.assign(**{name: times})
    dataset = Dataset(x, y)
    for task in dataset.create_task(0), *dataset.create_fold_tasks(2, 0):
        assert_chronological_split(task, times)
    assert dataset.create_task(0).to_record()["qualifiers"] == [f"split by time in {name}"]
    assert_random_split(x, y, order=False)


@pytest.mark.parametrize(
    ("x", "times"),
    [
        (NOISE.set_axis(DATES), DATES),
        (NOISE.set_axis(DATES.to_period()), DATES),
        (NOISE.set_index([ROWS % 3, DATES.tz_localize("UTC")]), DATES),
        (NOISE.assign(Year=DATES.year, Month=DATES.month, Day=DATES.day), DATES),
        (NOISE.assign(year=1990 + ROWS % 30), ROWS % 30),
        (NOISE.assign(quarter=[f"{1950 + row // 8}Q{row // 2 % 4 + 1}" for row in ROWS]), ROWS),
    ],
    ids=["index", "periods", "index level", "calendar fields", "yearly panel", "quarters"],
)
def test_time_without_a_date_column_is_detected_and_resumed(x, times):
    task = Dataset(x, WALK).create_task(0)
    for split_task in task, *Dataset(x, WALK, stored=task.to_record()).create_fold_tasks(2, 0):
        assert_chronological_split(split_task, times)


def test_autocorrelation_in_the_row_order_is_reported():
    def has_note(x, y, **options):
        return any("order=True" in note for note in Dataset(x, y, **options).notes)

    y = np.sin(ROWS / 10)
    assert has_note(NOISE, y)
    assert has_note(NOISE.to_numpy(), y)
    assert not has_note(NOISE, y, order=False)
    assert not has_note(NOISE, y[SHUFFLED])
    assert not has_note(NOISE, ROWS // 200)
    assert not has_note(NOISE.assign(angle=ROWS / 10), y)


@pytest.mark.parametrize("groups", [ENTITIES, ROWS % 40], ids=["consecutive", "panel"])
def test_groups_and_order_apply_together(groups):
    dataset = Dataset(NOISE, WALK, groups=groups, order=DATES)
    for task in dataset.create_task(0), *dataset.create_fold_tasks(2, 0):
        assert_groups_undivided(task, groups)
        assert_chronological_split(task, DATES)
    assert dataset.create_task(0).train.size > 0.45 * ROW_COUNT


@pytest.mark.parametrize("recording_count", [1, 4, 30])
@pytest.mark.parametrize("form", ["signal", "vector", "table"])
@pytest.mark.parametrize("stride", [1, 8])
def test_no_step_of_a_window_is_in_two_sets(recording_count, form, stride):
    steps = np.arange(900 * stride + 480).reshape(recording_count, -1)
    steps = sliding_window_view(steps, 16, axis=1)[:, ::stride].reshape(-1, 16)
    steps = RNG.permutation(steps)
    x = RNG.normal(size=steps.max() + 1)[steps]
    x = {"signal": x[..., None], "vector": x, "table": pd.DataFrame(x)}[form]
    dataset = Dataset(x, steps[:, 0] * 4 // steps.max() % 2)
    for task in dataset.create_task(0), dataset.create_fold_tasks(2, 0)[0]:
        sets = [set(steps[split.rows].flat) for split in get_splits(task)]
        assert sum(map(len, sets)) == len(set().union(*sets))
    assert dataset.create_task(0).train.size > len(x) / 2


CHURN = NOISE.assign(source=np.where(LABELS, "yes", "no"))
PRICES = NOISE.assign(source=np.exp(RNG.normal(size=ROW_COUNT)))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (CHURN, CHURN.source.map({"yes": 1, "no": 0})),
        (CHURN, 1 - LABELS),
        (CHURN, pd.get_dummies(CHURN.source)),
        (CHURN.assign(target=LABELS), "target"),
        (PRICES, np.log1p(PRICES.source).to_numpy()),
        (PRICES, PRICES.source > 1),
        (PRICES, np.round(PRICES.source.to_numpy() * 92.3)),
        (PRICES.round({"source": 1}), PRICES.source.to_numpy() / 0.92),
        (NOISE.assign(source=DATES[SHUFFLED].where(LABELS == 1)), LABELS),
        (PRICES.assign(cents=PRICES.source * 100), "cents"),
    ],
)
def test_recoded_target_is_not_a_feature(x, y):
    dataset = Dataset(x, y)
    assert dataset.create_task(0).contract.columns == ("a", "b")
    assert "'source' is the target in another encoding" in describe_task(
        dataset, dataset.create_task(0)
    )


@pytest.mark.parametrize("drop_first", [False, True])
def test_one_hot_columns_of_the_target_are_not_features(drop_first):
    y = pd.Series(np.array(["x", "y", "z"])[SHUFFLED % 3])
    x = NOISE.join(pd.get_dummies(y, drop_first=drop_first))
    assert Dataset(x, y).create_task(0).contract.columns == ("a", "b")


def test_kept_column_that_determines_the_target_is_reported():
    x = NOISE.assign(status=np.char.mod("s%d", SHUFFLED % 5))
    assert 'columns={"status": "ignore"}' in Dataset(x, SHUFFLED % 5 > 2).notes[0]
    assert Dataset(x, LABELS).notes == []
    assert Dataset(NOISE.to_numpy(), NOISE.b).notes[0].startswith("Column 1 of x determines")


def test_summands_of_the_target_are_reported():
    x = NOISE.assign(casual=AGES, registered=SHUFFLED)
    assert "['casual', 'registered']" in Dataset(x, AGES + SHUFFLED).notes[0]
    assert Dataset(x, AGES + SHUFFLED + RNG.normal(size=ROW_COUNT)).notes == []


def test_explicit_role_keeps_a_recoded_target():
    task = Dataset(CHURN, LABELS, columns={"source": "category"}).create_task(0)
    assert task.contract.columns == ("a", "b", "source")


@pytest.mark.parametrize("y", [ROWS // 300, ROWS // 100 % 2, np.sort(NOISE.a)])
def test_identifier_of_a_sorted_table_is_dropped_or_rejected(y):
    assert Dataset(NOISE.assign(customerid=SORTED_INTEGERS), y).roles["customerid"] == "id"
    with pytest.raises(ValueError, match=r'columns=\{"ref": "id"\}'):
        Dataset(NOISE.assign(ref=SORTED_INTEGERS), y)
    assert_random_split(NOISE.assign(ref=SORTED_INTEGERS), y, columns={"ref": "number"})


@pytest.mark.parametrize("x", [NOISE, RNG.random((ROW_COUNT, 64, 64, 4), dtype="float32")])
def test_given_test_rows_are_dropped_from_training(x):
    task = Dataset(x[:503], LABELS[:503], test_data=(x[500:], LABELS[500:])).create_task(0)
    assert sorted([*task.train.rows, *task.validation.rows]) == list(range(500))
    assert task.test.size == 100
    assert task.to_record()["qualifiers"] == ["3 training rows dropped as duplicates"]


def test_coarse_rows_that_test_data_repeats_by_chance_are_kept():
    x = RNG.integers(3, size=(ROW_COUNT, 3))
    task = Dataset(
        x[:500], x[:500].sum(1) % 2, test_data=(x[500:], x[500:].sum(1) % 2)
    ).create_task(0)
    assert task.train.size + task.validation.size == 500


def test_held_out_sets_must_differ_from_each_other_and_from_training(tmp_path):
    table = NOISE.assign(y=LABELS)
    table[500:].to_csv(path := tmp_path / "held_out.csv", index=False)
    with pytest.raises(ValueError, match="validation_data and test_data have the same rows"):
        Dataset(table[:500], validation_data=path, test_data=path)
    with pytest.raises(ValueError, match="All training rows are also in"):
        Dataset(table, test_data=table)
    task = Dataset(table[:400], validation_data=table[400:520], test_data=table[500:]).create_task(
        0
    )
    assert task.validation.size == 100


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "order"])
def test_same_index_in_another_order_is_rejected(name):
    arguments = {"y": LABELS, name: pd.Series(LABELS)}
    with pytest.raises(ValueError, match=f"{name} have the index of x in another order"):
        Dataset(NOISE.sort_values("a"), **arguments)


def test_unrelated_indices_are_paired_by_position():
    x = pd.concat([NOISE[:300], NOISE[300:].reset_index(drop=True)])
    train = Dataset(x, pd.Series(LABELS)).create_task(0).train
    np.testing.assert_array_equal(train.targets, LABELS[train.rows])


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_any_table_library_gives_the_same_task(convert):
    table = NOISE.assign(y=np.where(LABELS, "yes", "no"), weight=ROWS % 3, site=ENTITY_NAMES)

    def create_record(convert):
        train, test = convert(table[:500]), convert(table[500:][["y", "b", "a"]])
        return (
            Dataset(
                convert(table[:500][["a", "b"]]),
                train["y"],
                sample_weight=train["weight"],
                groups=train["site"],
                test_data=(test, convert(table[500:][["y"]])),
            )
            .create_task(0)
            .to_record()
        )

    actual, expected = create_record(convert), create_record(pd.DataFrame)
    assert all(actual[key] == expected[key] for key in ("data", "data (y)", "split", "weighting"))


def test_memory_is_linear_in_the_class_count():
    y = np.arange(100_000) % 20_000
    x = RNG.normal(size=(len(y), 2))
    tracemalloc.start()
    task = Dataset(x, y, task="classification", test_data=(x[:20] + 1, y[:20])).create_task(0)
    task.to_record()
    evaluation = evaluate_outputs(task, np.eye(20, 20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (evaluation.score, evaluation.confusion) == (1, None)
    assert peak < 100e6
