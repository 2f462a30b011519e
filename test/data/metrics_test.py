import keras
import numpy as np
import pytest
from sklearn import metrics

from evolution.data.contract import Contract
from evolution.data.metrics import choose_scorer

RNG = np.random.default_rng(0)


def make_scorer(metric, y):
    contract = Contract.from_data((1,), y, None, None, ())
    return choose_scorer(metric, None, contract, contract.encode_targets(y))


def test_a_keras_metric_keeps_no_state_between_scores():
    y = RNG.normal(size=50)
    scorer = make_scorer(keras.metrics.MeanAbsoluteError(), y)
    scores = [scorer.score(y[:, None], y[:, None] + error, None) for error in (5, 1)]
    assert scores == pytest.approx([5, 1])
    assert scorer.direction == "minimize"


@pytest.mark.parametrize(
    ("name", "class_count", "compute_expected"),
    [
        ("SparseCategoricalAccuracy", 3, lambda y, p: np.mean(y == p.argmax(axis=1))),
        ("CategoricalAccuracy", 3, lambda y, p: np.mean(y == p.argmax(axis=1))),
        ("Accuracy", 3, lambda y, p: np.mean(y == p.argmax(axis=1))),
        ("AUC", 2, lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        ("Precision", 2, lambda y, p: metrics.precision_score(y, p.argmax(axis=1))),
    ],
)
def test_a_keras_metric_gets_outputs_in_its_format(name, class_count, compute_expected):
    y, probabilities = np.arange(90) % class_count, RNG.dirichlet([1] * class_count, 90)
    scorer = make_scorer(getattr(keras.metrics, name)(), np.array(list("abc"))[y])
    expected = compute_expected(y, probabilities)
    assert scorer.score(y, probabilities, None) == pytest.approx(expected, abs=0.005)


def test_a_metric_without_a_direction_requires_one():
    with pytest.raises(ValueError, match='direction="maximize"'):
        make_scorer(lambda y, predicted: 1.0, RNG.normal(size=50))
    correlation = make_scorer(lambda y, predicted: np.corrcoef(y, predicted)[0, 1], np.arange(50.0))
    assert correlation.direction == "maximize"
