import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import evolution as ev
from evolution.data.dataset import Dataset
from evolution.data.splits import split_at_random

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(120, 4)), np.arange(120) % 3


def create_task(x=X, y=Y, **options):
    return Dataset(x, y, **options).create_task(0)


def replace_row(array, value):
    array = array.astype(object if value is None else float)
    array[7] = value
    return array


@pytest.mark.parametrize(
    "y",
    [
        np.array([3, 10, 700])[Y],
        np.array(["cat", "dog", "émeu"])[Y],
        np.array([b"a", b"b", b"c"])[Y],
        pd.Series(np.array(["a", "b", "c"])[Y], dtype="category"),
        Y == 0,
        Y.astype("float32"),
        np.eye(3, dtype="uint8")[Y],
    ],
)
def test_predictions_preserve_the_label_type(y):
    task = create_task(y=y)
    one_hot = np.eye(task.contract.outputs)[task.train.targets]
    np.testing.assert_array_equal(
        task.contract.decode_outputs(one_hot), np.asarray(y)[task.train.rows]
    )


@pytest.mark.parametrize(
    ("y", "options", "expected"),
    [
        (X[:, 0], {}, ("regression", "rmse")),
        (np.arange(120), {}, ("regression", "rmse")),
        (X[:, :2], {}, ("regression", "r2")),
        (X > 0, {}, ("multilabel", "f1")),
        (Y, {"metric": "mae"}, ("regression", "mae")),
        (Y[:, None], {}, ("classification", "accuracy")),
        (np.arange(120) % 24, {}, ("classification", "accuracy")),
        (np.arange(120) % 24 + 18, {}, ("regression", "rmse")),
        (np.arange(120) < 12, {}, ("classification", "balanced_accuracy")),
    ],
)
def test_task_and_metric_are_inferred_from_the_targets(y, options, expected):
    task = create_task(y=y, **options)
    assert (task.contract.task, task.scorer.name) == expected


@pytest.mark.parametrize(
    ("shape", "kind"),
    [((28, 28), "image"), ((128, 6), "signal"), ((9, 9, 3), "image"), ((5, 5, 5, 1), "volume")],
)
def test_kind_is_inferred_from_the_shape(shape, kind):
    assert create_task(np.zeros((120, *shape))).kind == kind


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y[:-1]}, "y has 119 rows, and its x has 120"),
        ({"x": replace_row(X, np.nan)}, "x holds NaN in row 7"),
        ({"x": replace_row(X, np.inf)}, "x holds inf in row 7"),
        ({"x": replace_row(X, None)}, "x holds NaN in row 7"),
        ({"y": replace_row(Y, np.nan)}, "y holds NaN in row 7"),
        ({"y": replace_row(Y.astype(str), None)}, "y holds None in row 7"),
        ({"y": np.ones(120, int)}, "only one class, 1"),
        ({"y": np.full(120, 0.5)}, "Every value of y is 0.5"),
        ({"y": X, "task": "multilabel"}, "of 0 and 1 only"),
        ({"y": np.arange(120), "task": "classification"}, "120 different values in 120 rows"),
        ({"y": X[:, 0], "task": "classification"}, "quantities and not classes"),
        (
            {"y": np.arange(120) % 60, "task": "classification"},
            "120 rows of 60 classes are too few",
        ),
        ({"x": X[:, 0]}, r"reshape\(-1, 1\)"),
        ({"x": X.astype(str).astype(object) + "kg"}, "x must be numbers"),
        ({"x": np.zeros((120, 3, 8, 8))}, "channels first"),
        ({"x": X + np.array([0, 0, 1.7e9, 0])}, "Column 2 of x varies by"),
        ({"y": X[:, 0] + 1.7e9}, "Column 0 of y varies by"),
        ({"x": []}, "at least one value"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"metric": "rmse", "task": "classification"}, "metric for classification"),
        ({"metric": "accuracy", "direction": "minimize"}, "has direction='maximize'"),
        ({"metric": lambda y, predicted: y == predicted}, "must return one number"),
        ({"task": "clasification"}, "Did you mean 'classification'"),
        ({"groups": Y[:5]}, "one entry for each of 120 rows"),
        ({"validation_data": (X[:, :2], Y)}, r"must have shape \(4,\)"),
        ({"validation_data": (X + 1, Y + 1)}, r"labels that y does not have: \[3\]"),
        ({"validation_data": X}, "must be a pair"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_task(**options)


def test_f1_uses_the_minority_class():
    task = create_task(y=np.where(np.arange(120) < 20, "fraud", "ok"), metric="f1")
    assert task.compute_baseline_score(task.test) == 0


def test_direction_of_a_custom_metric_is_inferred():
    assert create_task(y=X[:, 0], metric=metrics.mean_absolute_error).scorer.direction == "minimize"
    assert (
        create_task(metric=ev.Metric(metrics.log_loss, probabilities=True)).scorer.direction
        == "minimize"
    )
    assert create_task(metric=metrics.matthews_corrcoef).scorer.direction == "maximize"


def test_functions_with_one_name_have_different_identities():
    plain, scaled = (create_task(metric=lambda a, b, k=k: k * np.mean(a == b)) for k in (1, 100))
    assert plain.to_record() != scaled.to_record()


def test_columns_are_matched_by_name():
    table = pd.DataFrame(X, columns=list("abcd"))
    contract = create_task(table).contract
    np.testing.assert_array_equal(
        contract.read_inputs(table[list("dcab")].assign(e=1)), np.float32(X)
    )
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        contract.read_inputs(table.drop(columns="b"))


def test_given_data_replaces_the_held_out_sets():
    task = create_task(validation_data=(X[:9] + 1, Y[:9]), test_data=(X[:5] + 2, Y[:5]))
    assert (task.train.size, task.validation.size, task.test.size) == (120, 9, 5)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.integers(0, 99))
def test_random_split_is_a_stratified_partition(sizes, seed):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    parts = split_at_random(strata, np.arange(len(strata)), 2, seed)
    assert sorted(np.concatenate(parts)) == list(range(len(strata)))
    train, *held_out = (np.bincount(strata[rows], minlength=len(sizes)) for rows in parts)
    assert train.min() >= 1
    for counts in held_out:
        assert np.abs(counts - 0.15 * np.array(sizes)).max() < 1


def test_no_group_is_in_two_sets():
    groups = np.array([f"patient {i}" for i in RNG.integers(20, size=120)])
    task = create_task(groups=groups)
    parts = [set(groups[split.rows]) for split in (task.train, task.validation, task.test)]
    assert sum(map(len, parts)) == len(set(groups))
