import pickle
import shutil

import pytest

import evolution as ev
from benchmarks.faults.fixtures import VERSION_1_DIRECTORY
from evolution.encoding import serialization
from evolution.plan.plan import Plan


def test_a_run_opens_without_rebuilding_its_networks(monkeypatch):
    for owner, name in (serialization, "from_dict"), (Plan, "from_list"):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("It was decoded."))
    result = ev.load(VERSION_1_DIRECTORY / "layers")
    assert f"{result.pareto_front[-1].param_count:,} parameters" in str(result)


def test_a_stored_trial_pickles_and_its_metrics_are_those_of_its_steps():
    for trial in pickle.loads(pickle.dumps(ev.load(VERSION_1_DIRECTORY / "layers").trials)):
        for name in "param_count", "flops", "depth":
            assert getattr(trial.plan, name) == getattr(Plan(trial.plan.steps), name)
        assert ev.Trial.from_dict(trial.to_dict()) == trial
        assert not hasattr(trial, "gnome")


def test_a_genome_of_a_newer_format_names_its_trial_and_file(tmp_path, monkeypatch):
    copy = shutil.copytree(VERSION_1_DIRECTORY / "layers", tmp_path / "run")
    monkeypatch.setattr(serialization, "FORMAT_VERSION", 0)
    with pytest.raises(ev.FormatError, match=r"Trial 1 in .*run\.sqlite.*Upgrade"):
        str(ev.load(copy).trials[1].genome)
