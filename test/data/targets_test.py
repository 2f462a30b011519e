import tracemalloc

import numpy as np
import pandas as pd
import pytest

from evolution.data.contract import Contract
from evolution.data.dataset import Dataset
from evolution.data.metrics import choose_scorer, predict_baseline
from evolution.data.type_inference import choose_roles


def infer_task(x, y):
    roles = choose_roles(x, {}) if isinstance(x, pd.DataFrame) else {}
    return Contract.from_data(x.shape[1:], y, None, None, (), x=x, roles=roles).task


@pytest.mark.parametrize("make_x", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("seed", range(3))
def test_the_features_distinguish_class_indices_from_quantities(make_x, seed):
    rng = np.random.default_rng(seed)
    with_rare_class = np.r_[np.repeat(np.arange(29), 20), [29] * 4]
    with_unused_index = np.delete(np.arange(30), 7)[rng.integers(29, size=600)]
    for y in with_rare_class, with_unused_index:
        x = rng.normal(size=(30, 12))[y] + rng.normal(size=(len(y), 12))
        assert infer_task(make_x(x), y) == "classification"
    x = rng.normal(size=(3000, 6))
    scores = (50 + 20 * x[:, 0] + 9 * x[:, 1]).clip(0, 100).astype(int)
    balanced_scores = x[:, 0].argsort().argsort() // 30
    counts = rng.poisson(np.exp(2 + x[:, 0].clip(max=1.5)))
    for y in scores, balanced_scores, counts:
        assert infer_task(make_x(x), y) == "regression"


@pytest.mark.parametrize("shape", [(8, 8), (30, 2)], ids=["image", "signal"])
@pytest.mark.parametrize("class_count", [15, 28])
def test_indices_are_classes_for_images_and_signals(shape, class_count):
    rng = np.random.default_rng(0)
    y = np.r_[rng.integers(class_count - 2, size=900), [class_count - 1] * 3]
    x = rng.normal(size=(len(y), *shape)) + y[:, None, None]
    assert Dataset(x, y).create_task(0).contract.task == "classification"
    with pytest.raises(ValueError, match='task="classification" or task="regression"'):
        Dataset(x, np.r_[y[:-40], class_count + np.arange(40)])


def test_many_integers_without_evidence_require_the_task():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match='task="classification" or task="regression"'):
        infer_task(rng.normal(size=(2000, 4)), rng.integers(101, size=2000))


def test_a_target_of_mostly_distinct_strings_is_rejected():
    y = np.array([f"note {index % 180}" for index in range(200)])
    with pytest.raises(ValueError, match="180 different strings in 200 rows"):
        infer_task(np.ones((200, 1)), y)


def read_csv_contract(path, labels):
    pd.DataFrame({"a": np.random.default_rng(0).random(120), "y": labels}).to_csv(path, index=False)
    return Dataset(path).create_task(0).contract


@pytest.mark.parametrize("labels", [("(1)", "(2)"), ("10%", "20%"), ("$10", "$5"), ("01", "1")])
def test_labels_are_not_normalized(tmp_path, labels):
    assert read_csv_contract(tmp_path / "a.csv", labels * 60).classes == labels


@pytest.mark.parametrize("template", ["{}%", "${}", "{} kg", "{}h 5m"])
def test_many_decorated_numbers_are_a_regression_target(tmp_path, template):
    labels = [template.format(index + 30) for index in range(120)]
    assert read_csv_contract(tmp_path / "a.csv", labels).task == "regression"


def test_labels_that_may_be_symbols_are_not_merged(tmp_path):
    with pytest.raises(ValueError, match="both letter cases"):
        read_csv_contract(tmp_path / "a.csv", ["mWh", "MWh", "other"] * 40)


@pytest.mark.parametrize(
    "metric", ["accuracy", "log_loss", lambda y, predicted: np.mean(y == predicted)]
)
def test_scoring_memory_is_not_quadratic_in_the_class_count(metric):
    y = np.arange(20_000) % 10_000
    tracemalloc.start()
    contract = Contract.from_data((1,), y, "classification", None, ())
    scorer = choose_scorer(metric, None, contract, y)
    scorer.score(y, predict_baseline(contract, y, None, len(y)), None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(y) * 10_000  # One byte per sample and class.
