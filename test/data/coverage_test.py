"""The reported interval covers the score on fresh data, even for a model that memorizes.

Each generator returns features and targets in which nothing predicts new entities or later times.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from evolution.data.dataset import Dataset
from evolution.data.evaluation import evaluate_outputs

SEED_COUNT = 20
ENTITY_COUNT = 120


def draw_entities(rng):
    entities = np.repeat(np.arange(ENTITY_COUNT), rng.integers(2, 7, ENTITY_COUNT))
    entities = rng.permutation(entities)
    return entities, rng.integers(2, size=ENTITY_COUNT)[entities]


def generate_entity_table(rng):
    entities, y = draw_entities(rng)
    names = np.char.mod("site-%d", rng.choice(10**9, ENTITY_COUNT))[entities]
    height = rng.normal(170, 9, ENTITY_COUNT)[entities]
    pulse = rng.normal(size=len(y))
    return pd.DataFrame({"site": names, "height": height, "pulse": pulse}), y


def generate_entity_array(rng):
    entities, y = draw_entities(rng)
    constants = rng.integers(20, size=(ENTITY_COUNT, 4))[entities]
    return np.column_stack([constants, rng.normal(size=len(y))]), y


def generate_replicates(rng):
    entities, _ = draw_entities(rng)
    y = rng.normal(size=ENTITY_COUNT)[entities] + 0.3 * rng.normal(size=len(entities))
    return rng.normal(size=(ENTITY_COUNT, 4))[entities], y


def generate_near_duplicates(rng):
    entities, y = draw_entities(rng)
    return rng.normal(size=(ENTITY_COUNT, 12))[entities] + 0.1 * rng.normal(size=(len(y), 12)), y


def generate_windows(rng):
    recordings = rng.normal(size=(60, 1, 3)) + 0.1 * rng.normal(size=(60, 44, 3)).cumsum(axis=1)
    windows = [
        recording[start : start + 24] for recording in recordings for start in range(0, 21, 4)
    ]
    return np.array(windows), np.repeat(rng.integers(2, size=60), 6)


def generate_time_series(rng):
    # The fresh data continues the series, so only the first half is the data set.
    series = pd.DataFrame(rng.normal(size=(2000, 4))).ewm(alpha=0.1).mean().to_numpy()
    frame = pd.DataFrame(series[:, 1:], columns=["a", "b", "c"])
    return frame.assign(date=pd.date_range("2020-01-01", periods=2000)), series[:, 0]


def draw_data_sets(generate, rng):
    """Return the data set, and fresh data from other entities or later times."""
    if generate is generate_time_series:
        x, y = generate(rng)
        return (x[:1000], y[:1000]), [(x[1000:], y[1000:])]
    return generate(rng), [generate(rng) for _ in range(2)]


def predict_nearest_neighbor(task, inputs):
    train_inputs = task.train.get_inputs(slice(None)).reshape(task.train.size, -1)
    nearest = cdist(inputs.reshape(len(inputs), -1), train_inputs).argmin(axis=1)
    targets = task.train.targets[nearest]
    return np.eye(2)[targets] if task.contract.classes else targets


def measure_coverage(generate, seed_count, **options):
    covered = []
    for seed in range(seed_count):
        data, fresh_sets = draw_data_sets(generate, np.random.default_rng(seed))
        task = Dataset(*data, **options).create_task(seed)
        outputs = predict_nearest_neighbor(task, task.test.get_inputs(slice(None)))
        low, high = evaluate_outputs(task, outputs).interval
        contract, scores = task.contract, []
        for x, y in fresh_sets:
            outputs = predict_nearest_neighbor(
                task, contract.encode_inputs(contract.read_inputs(x))
            )
            scores.append(task.scorer.score(contract.encode_targets(y), outputs, None))
        covered.append(low <= np.mean(scores) <= high)
    return np.mean(covered)


@pytest.mark.parametrize(
    "generate",
    [
        generate_entity_table,
        generate_entity_array,
        generate_replicates,
        generate_near_duplicates,
        generate_windows,
        generate_time_series,
    ],
)
def test_interval_covers_the_score_on_fresh_data(generate):
    assert measure_coverage(generate, SEED_COUNT) >= 0.8
    assert measure_coverage(generate, 4, groups=False, order=False) <= 0.25


def test_interval_of_an_autocorrelated_series_has_nearly_its_stated_coverage():
    assert measure_coverage(generate_time_series, 60) >= 0.88
