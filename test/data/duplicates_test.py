import itertools

import numpy as np
import pandas as pd
import pytest

from evolution.data.dataset import Dataset
from evolution.data.description import describe_task

RNG = np.random.default_rng(0)
ORIGINAL = RNG.permutation(np.append(np.arange(200), RNG.integers(40, size=300)))
LABELS = (ORIGINAL < 40).astype(int)  # A rare class that was oversampled.
NUMBERS = RNG.normal(size=(200, 3)).round(3)[ORIGINAL]
IMAGES = RNG.integers(256, size=(200, 9, 9), dtype="uint8")[ORIGINAL]
TABLE = pd.DataFrame(NUMBERS, columns=list("abc")).assign(id=np.arange(500), town=ORIGINAL % 3)


def get_splits(task):
    return task.train, task.validation, task.test


@pytest.mark.parametrize(
    "x", [NUMBERS, np.asfortranarray(NUMBERS), IMAGES, TABLE, TABLE.astype(str)]
)
def test_duplicates_stay_in_one_set(x):
    dataset = Dataset(x, LABELS)
    for task in dataset.create_task(0), *dataset.create_fold_tasks(2, 0):
        assert sum(len(set(ORIGINAL[split.rows])) for split in get_splits(task)) == 200
        assert all(set(split.targets) == {0, 1} for split in get_splits(task))
        assert len(set(task.test.groups)) == len(set(ORIGINAL[task.test.rows]))
    assert "Duplicates of an earlier row: 300." in describe_task(dataset, dataset.create_task(0))


COARSE = np.array(list(itertools.product(range(4), repeat=3)))[RNG.integers(64, size=500)]


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (COARSE, COARSE.sum(axis=1) % 2, {}),
        (NUMBERS, RNG.normal(size=500), {}),
        (RNG.normal(size=(5, 9))[ORIGINAL % 5], ORIGINAL % 5 % 2, {}),
        (NUMBERS, LABELS, {"groups": np.arange(500)}),
    ],
    ids=["few possible rows", "measured again", "five usual cases", "the user's groups"],
)
def test_natural_repeats_are_split_at_random_and_reported(x, y, options):
    dataset = Dataset(x, y, **options)
    task = dataset.create_task(0)
    assert "duplicates kept in one set" not in task.to_record()["qualifiers"]
    assert "test rows equal a training row" in describe_task(dataset, task)


def test_frequent_zero_row_is_in_every_set():
    task = Dataset(
        np.vstack([NUMBERS, np.zeros((200, 3))]), np.append(LABELS, [0] * 200)
    ).create_task(0)
    assert all((split.rows >= 500).any() for split in get_splits(task))
    assert (
        sum(len(set(ORIGINAL[split.rows[split.rows < 500]])) for split in get_splits(task)) == 200
    )
