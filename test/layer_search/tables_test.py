import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import evolution as ev
from evolution.train import preprocessing, serialization


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(size=400), "town": rng.choice(["Ely", "Rye"], 400)})
    table["sold"] = np.where((table["size"] > 0) == (table.town == "Ely"), "yes", "no")
    table.to_csv(path := tmp_path_factory.mktemp("data") / "sales.csv", index_label="id")
    return table, path


@pytest.fixture(scope="module")
def run(sales, fast_search_options, tmp_path_factory):
    recipe = ev.Recipe(trial_steps=100, finish=False)
    options = fast_search_options | {
        "trials": 1,
        "recipe": recipe,
        "directory": tmp_path_factory.mktemp("run"),
    }
    return ev.search(sales[1], **options)


def test_model_predicts_from_files_tables_and_columns(run, sales):
    table, path = sales
    assert np.mean(run.predict(path) == table.sold) > 0.9
    expected = run.predict_proba(table[["town", "size"]])
    inputs = {name: table[name].to_numpy() for name in ("size", "town")}
    np.testing.assert_allclose(run.model.predict_on_batch(inputs), expected, atol=1e-5)
    np.testing.assert_allclose(run.core_model(run.encode(table)), expected, atol=1e-5)
    assert run.model.count_params() == run.best.param_count


@pytest.mark.parametrize("has_string_inputs", [True, False])
def test_model_inputs_match_a_trial_model_on_another_backend(
    run, sales, tmp_path, monkeypatch, has_string_inputs
):
    copy = shutil.copytree(run.directory, tmp_path / "copy")
    if has_string_inputs:
        for module in preprocessing, serialization:
            monkeypatch.setattr(module, "supports_strings", lambda: False)
    else:
        numbered = preprocessing.add_preprocessor(run.core_model, run.contract.table, text=False)
        numbered.save(copy / "best.keras")
    loaded = ev.load(copy)
    outputs = loaded.model_for(loaded.best)(loaded.model_inputs(sales[0]))
    np.testing.assert_allclose(outputs, run.predict_proba(sales[0]), atol=1e-5)


def test_summary_reports_confidence_interval_and_baseline(run):
    low, high = run.test_interval
    assert run.trivial_score < low < run.test_score <= high
    assert np.trace(run.confusion) / run.confusion.sum() == pytest.approx(run.test_score)
    for words in ("95% interval", "Trivial baseline", "small a test set"):
        assert words in str(run)
        assert words in run._repr_html_()
    assert "Too few trials" not in str(run)  # The search requested only one trial.


def test_load_imports_no_slow_library(run):
    script = (
        "import sys, evolution as ev; print(ev.load(sys.argv[1]));"
        "sys.exit(sorted({'keras', 'pandas', 'sklearn', 'scipy'} & set(sys.modules)) or None)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, run.directory], text=True)
    assert printed.strip() == str(run)
