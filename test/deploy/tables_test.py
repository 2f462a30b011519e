"""Every export of a table's model must agree with ``result.predict`` on raw inputs."""

import json
import runpy

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import example, given, settings
from hypothesis import strategies as st

import evolution as ev
from evolution.data.dataset import Dataset
from evolution.deploy import ExportError, encoder_export, exporting
from evolution.deploy.samples import Samples

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")

CATEGORIES = {
    "input": ["New York", "McLean ", "Ürümqi", "Großstadt", "St. John's (N)", ""],
    "unit": ["mW", "MW", "kW", "NA"],
    "code": ["7", "12", "2.5", "x"],
}
OTHER_STRINGS = ["NewYork", "York New", "New", "N/A", "?", "nan", "7.0", "07", "2.50", "[UNK]"]
WHITESPACE = st.text(" \t\n\xa0\u3000", max_size=2)


@st.composite
def draw_spelling(draw, strings):
    """Draw one of ``strings``, usually with its case and whitespace changed."""
    text = draw(st.sampled_from(strings))
    text = draw(st.sampled_from([str, str.upper, str.lower, str.title, str.swapcase]))(text)
    return draw(WHITESPACE) + text.replace(" ", " " + draw(WHITESPACE)) + draw(WHITESPACE)


RECORDS = st.fixed_dictionaries(
    {
        **{
            name: draw_spelling(known) | draw_spelling(OTHER_STRINGS)
            for name, known in CATEGORIES.items()
        },
        "area/m²": st.floats(-1e4, 1e4, width=32) | st.just(np.nan),
        "sold": st.integers(-10_000, 30_000).map(lambda day: day + 0.25) | st.just(np.nan),
    }
)


@pytest.fixture(scope="module")
def sales_path(tmp_path_factory):
    rng = np.random.default_rng(0)
    indices = {name: rng.integers(len(known), size=400) for name, known in CATEGORIES.items()}
    area = rng.uniform(10, 100, 400).round(1)
    frame = pd.DataFrame(
        {
            **{name: np.array(known)[indices[name]] for name, known in CATEGORIES.items()},
            "area/m²": np.where(rng.random(400) < 0.1, np.nan, area),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(700, size=400), "D"),
            "price": 1000 * np.exp(sum(indices.values()) / 4 + area / 25),
        }
    )
    frame.to_csv(path := tmp_path_factory.mktemp("data") / "sales.csv", index=False)
    return path


@pytest.fixture(scope="module")
def result(sales_path):
    return ev.search(
        sales_path,
        "price",
        order="sold",
        constraints=[ev.MaxFileSize(16_000, int8=True)],
        recipe=ev.Recipe(trial_steps=80, finish=False),
        trials=1,
        seed=0,
        verbose=False,
    )


def load_onnx(path):
    encoder = onnxruntime.InferenceSession(path.with_suffix(".encoder.onnx"))
    network = onnxruntime.InferenceSession(path)
    return lambda columns: network.run(None, {"input": encoder.run(None, columns)[0]})[0]


def load_tflite(path):
    schema = json.loads(path.with_suffix(".columns.json").read_text())
    encoder = Interpreter(str(path.with_suffix(".encoder.tflite"))).get_signature_runner()
    network = Interpreter(str(path)).get_signature_runner()

    def convert_cell(column, cell):
        if column["role"] != "category":
            return cell
        text = cell if column["case_sensitive"] else cell.casefold()
        return column["categories"].get(" ".join(text.split()), -1)

    def predict(columns):
        cells = [[convert_cell(entry, cell) for cell in columns[entry["name"]]] for entry in schema]
        rows = np.array(cells, np.float32).T[:, None].copy()
        return [network(input=encoder(input=row)["output"])["output"] for row in rows]

    return predict


def load_python(path):
    module = runpy.run_path(str(path))
    encoder, network = module["load_encoder"](), module["load_model"]()
    return lambda columns: network.predict_on_batch(encoder.predict_on_batch(columns))


def load_keras(path):
    return keras.saving.load_model(path).predict_on_batch


LOADERS = {".onnx": load_onnx, ".tflite": load_tflite, ".py": load_python, ".keras": load_keras}


@pytest.fixture(scope="module")
def predict_functions(result, tmp_path_factory):
    """Functions of a dict of raw columns: one for each format, and one for ``result.model``."""
    directory = tmp_path_factory.mktemp("exports")
    return {"result.model": result.model.predict_on_batch} | {
        suffix: load(ev.export(result, directory / f"model{suffix}").file)
        for suffix, load in LOADERS.items()
    }


def assert_predictions_match(result, predict_functions, records):
    frame = pd.DataFrame(records)
    columns = {
        name: frame[name].to_numpy(object if name in CATEGORIES else np.float32) for name in frame
    }
    expected = result.predict(frame.assign(sold=pd.to_datetime(frame["sold"], unit="D")))
    for name, predict in predict_functions.items():
        np.testing.assert_allclose(np.ravel(predict(columns)), expected, rtol=1e-3, err_msg=name)


@settings(max_examples=60)
@given(records=st.lists(RECORDS, min_size=1, max_size=3))
def test_every_export_matches_predict_on_raw_inputs(result, predict_functions, records):
    assert_predictions_match(result, predict_functions, records)


@settings(max_examples=4)
@given(categories=st.lists(st.text(min_size=1), min_size=3, max_size=8, unique=True))
@example(categories=["s" * 40, "ﬃ st", "İz", "ΟΔΟΣ", "a\0", "\\E[^", "a|b", "ab"])
def test_encoders_match_predict_for_arbitrary_categories(categories):
    frame = pd.DataFrame({"name": [*categories, "other", "Another"] * 10})
    y = np.random.default_rng(0).normal(size=len(frame))
    contract = Dataset(frame, y, columns={"name": "category"}).create_task(0).contract
    variants = [str, str.upper, str.casefold, "\xa0{} ".format, "{}s".format, lambda text: text[1:]]
    strings = [variant(text) for text in categories for variant in variants]
    samples = Samples.from_data(contract, pd.DataFrame({"name": [*strings, "ß" * 20]}), None)
    for format in ("onnx", "py"):
        features = encoder_export.export_encoder(contract.table, format).encode(samples)
        np.testing.assert_array_equal(features, samples.get_features(), err_msg=format)


def test_table_export_ignores_global_keras_config(result, tmp_path, custom_keras_config):
    functions = {
        suffix: LOADERS[suffix](ev.export(result, tmp_path / f"model{suffix}").file)
        for suffix in (".py", ".onnx")
    }
    record = {"input": "McLean", "unit": "kW", "code": "x", "area/m²": 54.3, "sold": 18_500.25}
    assert_predictions_match(result, functions, [record])


@pytest.mark.parametrize("with_data", [False, True])
def test_verification_detects_encoder_that_fails_on_raw_strings(
    result, sales_path, with_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoder_export, "list_whitespace_characters", lambda: [" "])
    frame = pd.read_csv(sales_path, dtype=str, keep_default_na=False)
    data = frame.assign(input=frame["input"] + "\t") if with_data else None
    with pytest.raises(ExportError, match="outputs differ"):
        ev.export(result, tmp_path / "model.onnx", data=data)


def test_tolerance_scales_with_each_target_range(result):
    tolerance = exporting._compute_tolerance(result.contract, np.array([[2000, 1e6], [2010, 3e6]]))
    assert tolerance == pytest.approx([0.1, 2e4], rel=0.3)


def test_int8_export_is_scored_on_test_set_of_time_split(result, sales_path, tmp_path):
    report = ev.export(result, tmp_path / "model.tflite", int8=True, data=sales_path)
    assert report.size <= 16_000
    assert "model.encoder.tflite" in report.takes
    assert report.scores.rows == "test rows of the search"
    assert report.scores.original == pytest.approx(result.test_score, rel=1e-3)
    assert report.scores.exported == pytest.approx(result.test_score, rel=0.3)


def test_export_of_trial_matches_model_for(result, sales_path, tmp_path):
    path = ev.export(result, tmp_path / "model.keras", trial=0).file
    columns = result.model_inputs(sales_path)
    expected = result.model_for(0).predict_on_batch(columns)
    np.testing.assert_allclose(load_keras(path)(columns), expected, rtol=1e-5)
