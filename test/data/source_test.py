import numpy as np
import pandas as pd
import pytest

from evolution.data.dataset import Dataset

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
LABELS = RNG.integers(2, size=300)


def test_list_of_records_is_a_table():
    frame = pd.DataFrame({"a": X[:, 0], "town": RNG.choice(["Ely", "Rye"], 300), "y": LABELS})
    records = frame.to_dict("records")
    task = Dataset(records, "y").create_task(0)
    np.testing.assert_array_equal(task.train.x, Dataset(frame, "y").create_task(0).train.x)
    np.testing.assert_array_equal(task.contract.read_inputs(records[:2]), task.train.x[:2])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ma.masked_greater(X, 2), LABELS, "x has masked values"),
        (X, np.ma.masked_greater(X[:, 0], 2), "y has masked values"),
        (X, [["a"], ["a", "b"]] * 150, "a column of 0 and 1 for each label"),
        (np.array([[1, "Ely"]] * 300, object), LABELS, "pass a DataFrame"),
    ],
)
def test_unsupported_container_is_rejected_with_a_remedy(x, y, message):
    with pytest.raises(ValueError, match=message):
        Dataset(x, y)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (RNG.poisson(np.exp(1.5 + X[:, 0] / 2)).clip(0, 15), "regression"),
        (500 * np.round(3 * X[:, 0]).clip(-7, 7), "regression"),
        (np.round(X[:, 0]), "classification"),
        (RNG.permutation(15)[np.round(3 * X[:, 0]).clip(-7, 7).astype(int)], "classification"),
        (RNG.integers(15, size=300), "classification"),
    ],
    ids=["counts", "prices", "ratings", "unordered classes", "unrelated classes"],
)
def test_more_than_ten_ordered_integers_are_a_regression_target(y, expected):
    assert Dataset(X, y).create_task(0).contract.task == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2024Q2", "2024-04-01"), ("Q4 2023", "2023-10-01"), ("2020-W53", "2020-12-28")],
)
def test_quarter_or_iso_week_is_its_first_day(text, expected):
    task = Dataset(pd.DataFrame({"a": X[:, 0], "period": text}), LABELS).create_task(0)
    assert task.train.x[0, 1] == np.datetime64(expected).astype(int)


def test_plain_numbers_of_a_file_are_parsed_once_and_other_columns_stay_text(tmp_path):
    codes = RNG.choice(["3.1", "3.10"], 300)
    frame = pd.DataFrame({"version": codes, "a": X[:, 0], "shop_id": LABELS[::-1], "y": LABELS})
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    dataset = Dataset(path, columns={"version": "category"})
    assert [dtype.kind == "f" for dtype in dataset.source.x.dtypes] == [False, True, False]
    task = dataset.create_task(0)
    assert task.contract.table.columns[0].categories == ("3.1", "3.10")
    np.testing.assert_array_equal(task.contract.read_inputs(frame), task.train.x)
    resumed = Dataset(path, columns={"version": "category"}, stored=task.to_record())
    np.testing.assert_array_equal(resumed.create_task(0).train.x, task.train.x)
