import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolution.data.dataset import Dataset
from evolution.train.backend import BackendError
from evolution.train.model import BACKBONE_NAME
from evolution.train.preprocessing import add_preprocessor
from evolution.train.serialization import from_bytes, load_core_model, to_bytes

TOWNS = ["New York", "York", "new", "St. John's", "ÉVRY", "a\xa0b", "7", "07.50", "[UNK]", ""]
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "price/m²": np.where(np.arange(600) % 9, RNG.normal(size=600), np.nan),
        "home town": RNG.choice(TOWNS, 600),
        "day": pd.to_datetime(RNG.integers(10**9, size=600), unit="s"),
        "floor": [f"n{i}" for i in range(600)],
    }
)


@pytest.fixture(scope="module")
def contract_and_model():
    y = (TABLE["price/m²"] > 0).to_numpy()
    contract = Dataset(TABLE, y, columns={"floor": "category"}).create_task(0).contract
    core = keras.Sequential([keras.Input(contract.input_shape), keras.layers.Identity()])
    return contract, from_bytes(to_bytes(add_preprocessor(core, contract.table)), {})


def test_saved_model_distinguishes_case_sensitive_categories():
    table = pd.DataFrame({"gene": ["AA", "Aa", "aa", "N/A"] * 10})
    contract = Dataset(table, np.arange(40) % 2).create_task(0).contract
    core = keras.Sequential([keras.Input(contract.input_shape), keras.layers.Identity()])
    cells = np.array(["AA", "Aa", "", "aa"], object)
    outputs = add_preprocessor(core, contract.table).predict_on_batch({"gene": cells})
    np.testing.assert_array_equal(outputs, np.eye(4))


def test_backend_without_strings_loads_core_model(contract_and_model, monkeypatch):
    contract = contract_and_model[0]
    x = keras.Input(contract.input_shape)
    core = keras.Model(x, keras.layers.Dense(2)(x), name=BACKBONE_NAME)
    content = to_bytes(add_preprocessor(core, contract.table))
    monkeypatch.setattr("evolution.train.serialization.supports_strings", lambda: False)
    with pytest.raises(BackendError, match="KERAS_BACKEND=tensorflow"):
        from_bytes(content, {})
    np.testing.assert_equal(load_core_model(content, {}).get_weights(), core.get_weights())


@settings(max_examples=60)
@given(
    price=st.floats(-1e9, 1e9) | st.just(np.nan),
    town=st.sampled_from([*TOWNS, "New York City", "York New", "7.0", "7.5", "nan", "Rome"]),
    case=st.sampled_from([str, str.upper, str.lower, str.title]),
    space=st.sampled_from([" ", "  ", "\t"]),
    day=st.integers(-20_000, 40_000).map(lambda days: days + 0.25) | st.just(np.nan),
)
def test_saved_model_encoding_matches_training_encoding(
    contract_and_model, price, town, case, space, day
):
    contract, model = contract_and_model
    text = space[1:] + case(town).replace(" ", space) + space[1:]
    row = pd.DataFrame({"price/m²": [price], "home town": [text], "day": [day], "floor": ["n1"]})
    values = contract.read_inputs(row.assign(day=pd.to_datetime(row.day, unit="D")))
    for columns in (
        {name: row[name].to_numpy() for name in row},
        contract.table.split_by_name(values),
    ):
        np.testing.assert_allclose(
            model.predict_on_batch(columns), contract.encode_inputs(values), atol=1e-5
        )
