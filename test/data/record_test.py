import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evolution.core.errors import DirectoryError, FormatError
from evolution.core.random import derive_seed
from evolution.data import preparation
from evolution.data.dataset import Dataset
from evolution.data.paths import DataFile
from evolution.data.record import PROVENANCE_KEYS
from evolution.storage.run_directory import RunDirectory

FIXTURES = Path(__file__).parents[1] / "fixtures" / "version-1" / "runs"
RNG = np.random.default_rng(0)
PATIENTS = np.repeat(np.arange(60), 5)
TABLE = pd.DataFrame(
    {
        "patient_id": PATIENTS,
        "pulse": RNG.normal(70, 9, 300),
        "town": RNG.choice(["Ely", "Rye"], 300),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.permutation(300), "D"),
        "ill": RNG.choice(["yes", "no"], 60)[PATIENTS],
    }
)
ARGUMENTS = {"x": TABLE, "y": "ill"}


def serialize_record(task, version=2):
    record = json.loads(json.dumps(task.to_record()))
    added_keys = {*PROVENANCE_KEYS, "data version", "row count", "column checksums", "test groups"}
    return {key: value for key, value in record.items() if version == 2 or key not in added_keys}


def read_fixture_record(name, tmp_path):
    with RunDirectory.open_for_reading(shutil.copytree(FIXTURES / name, tmp_path / name)) as run:
        return run.get_value("problem")


def load_fixture_arrays(name):
    with np.load(FIXTURES / "data.npz") as arrays:
        return arrays[f"{name}_x"], arrays[f"{name}_y"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": "patient_id", "order": "day"},
        {"sample_weight": np.arange(300) % 4, "class_weight": "balanced", "metric": "f1"},
        {"validation_data": TABLE[:40], "test_data": TABLE[30:60]},
    ],
)
def test_resume_restores_every_task_without_inference(options, monkeypatch):
    dataset = Dataset(**ARGUMENTS, **options)
    records = [
        serialize_record(task)
        for task in (dataset.create_task(0), *dataset.create_fold_tasks(3, 0))
    ]
    monkeypatch.setattr(preparation, "leakage", None)
    monkeypatch.setattr(preparation.Contract, "from_data", None)
    resumed = Dataset(**ARGUMENTS, **options, stored=records[0])
    tasks = (
        resumed.create_task(seed=1),
        *resumed.create_fold_tasks(3, 0, stored=[records[1], None, None]),
    )
    assert list(map(serialize_record, tasks)) == records


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": TABLE[:-1]}, "data has changed.* 299 rows, and had 300"),
        ({"x": TABLE.assign(pulse=TABLE.pulse + 1)}, "data has changed.* column 'pulse'"),
        ({"x": TABLE.assign(pulse="high")}, "data has changed.* 'pulse'"),
        ({"x": TABLE.drop(columns="town")}, "data has changed.*'town'"),
        ({"x": TABLE.assign(age=np.arange(300))}, "data has changed.* new column 'age'"),
        ({"x": TABLE[::-1]}, "data has changed.* another order"),
        ({"x": TABLE.assign(ill=TABLE.ill.to_numpy()[::-1])}, "data has changed.* the target"),
        ({"y": "town"}, "data has changed.* the target"),
        ({"metric": "f1"}, "another metric"),
        ({"metric": lambda a, b: np.mean(a == b)}, "another metric"),
        ({"task": "regression"}, "another task"),
        ({"kind": "signal"}, "another kind"),
        ({"columns": {"pulse": "category"}}, "another columns"),
        ({"groups": False}, "another groups"),
        ({"order": "day"}, "another order"),
        ({"test_data": TABLE[:9]}, "another test_data"),
        ({"class_weight": {"yes": 3}}, "another sample_weight or class_weight"),
    ],
)
def test_resume_names_the_difference(changes, message):
    record = serialize_record(Dataset(**ARGUMENTS).create_task(0))
    with pytest.raises(DirectoryError, match=message):
        Dataset(**ARGUMENTS | changes, stored=record).create_task(0)


def test_resume_rejects_a_newer_record():
    with pytest.raises(FormatError, match="version 3"):
        Dataset(**ARGUMENTS, stored={"data version": 3})


@pytest.mark.parametrize("name", ["table", "signal", "image", "pareto", "folds", "start"])
def test_version_1_run_keeps_its_split(name, tmp_path):
    record = read_fixture_record(name, tmp_path)
    file = DataFile(FIXTURES / "visits.csv", encoding="cp1252")
    data = (file, "outcome") if name == "table" else load_fixture_arrays(name)
    identity = Dataset(*data, stored=record).create_task(0).to_record()
    assert all(identity[key] == record[key] for key in ("split", "data", "data (y)", "metric"))


@pytest.mark.parametrize("seed", [derive_seed(0, "folds"), 1])
def test_version_1_run_continues_with_the_rows_that_no_fold_tested(seed, tmp_path):
    dataset = Dataset(*load_fixture_arrays("folds"), stored=read_fixture_record("folds", tmp_path))
    records = [read_fixture_record(f"folds/folds/{n}-of-2", tmp_path / "f") for n in (1, 2)]
    tasks = dataset.create_fold_tasks(2, seed, stored=[records[0], None])
    assert [task.test.rows.tolist() for task in tasks] == [r["held out"][1] for r in records]


@pytest.mark.parametrize("option", [{"groups": PATIENTS}, {"order": "day", "groups": False}])
def test_version_1_record_checks_groups_and_order(option):
    dataset = Dataset(**ARGUMENTS, **option)
    task, fold = dataset.create_task(0), dataset.create_fold_tasks(2, 0)[0]
    resumed = Dataset(**ARGUMENTS, **option, stored=serialize_record(task, version=1))
    np.testing.assert_array_equal(resumed.create_task(0).test.groups, task.test.groups)
    resumed_fold = resumed.create_fold_tasks(
        2, 0, stored=[serialize_record(fold, version=1), None]
    )[0]
    np.testing.assert_array_equal(resumed_fold.train.rows, fold.train.rows)
    name = next(iter(option))
    with pytest.raises(DirectoryError, match=f"another {name}"):
        Dataset(
            **ARGUMENTS, **{name: np.arange(300) % 7}, stored=serialize_record(task, 1)
        ).create_task(0)
