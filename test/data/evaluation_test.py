import numpy as np
import pytest
from sklearn import metrics

from evolution.data.dataset import Dataset
from evolution.data.evaluation import evaluate_outputs

RNG = np.random.default_rng(0)


def evaluate_predictions(labels, is_correct, groups=None):
    """Evaluate a model that predicts ``labels`` correctly where ``is_correct`` is true."""
    x = RNG.normal(size=(len(labels), 1))
    task = Dataset(x, labels, metric="accuracy", test_data=(x + 1e-3, labels)).create_task(0)
    object.__setattr__(task, "test", task.test._replace(groups=groups))
    return evaluate_outputs(task, np.eye(2)[np.where(is_correct, labels, 1 - labels)])


@pytest.mark.parametrize("rows", [400, 20_000])
def test_interval_is_binomial_for_independent_rows(rows):
    result = evaluate_predictions(np.arange(rows) % 4 // 3, np.arange(rows) % 5 > 0)
    margins = np.abs(np.array(result.interval) - 0.8)
    np.testing.assert_allclose(margins, 1.96 * np.sqrt(0.16 / rows), rtol=0.25)
    assert result.confusion == (np.array([[12, 3], [1, 4]]) * rows // 20).tolist()


def test_correlated_errors_widen_the_interval_and_few_groups_give_none():
    labels, groups = np.arange(400) % 2, np.arange(400) // 20
    independent, correlated = (
        evaluate_predictions(labels, groups % 5 > 0, value).interval for value in (None, groups)
    )
    assert np.ptp(correlated) > 3 * np.ptp(independent)
    assert evaluate_predictions(labels, groups % 5 > 0, groups % 3).interval is None


def test_perfect_score_on_few_rows_has_a_wide_interval():
    low, high = evaluate_predictions(np.arange(30) % 2, True).interval
    assert 0.8 < low < 0.94 < high == 1


@pytest.mark.parametrize("name", ["accuracy", "balanced_accuracy", "f1", "roc_auc", "mae", "r2"])
def test_weighted_scores_agree_with_scikit_learn(name):
    values, weights = RNG.random((2, 200))
    y = values if name in ("mae", "r2") else values > 0.7
    task = Dataset(values[:, None], y, metric=name, sample_weight=weights).create_task(0)
    rows = task.test.rows
    probabilities = (values[rows] + RNG.random(len(rows))) / 2
    function = getattr(metrics, f"{name}_score", metrics.mean_absolute_error)
    predictions = probabilities if name in ("mae", "r2", "roc_auc") else probabilities > 0.5
    outputs = (
        probabilities[:, None] if task.link else np.column_stack([1 - probabilities, probabilities])
    )
    expected = function(y[rows], predictions, sample_weight=weights[rows])
    assert task.compute_score(task.test, outputs) == pytest.approx(expected)


def test_class_of_two_rows_is_only_in_the_training_set():
    y = np.repeat([0, 1, 2], [60, 40, 2])
    assert np.sum(Dataset(RNG.random((102, 2)), y).create_task(0).train.targets == 2) == 2
