import json

import numpy as np
import pandas as pd
import pytest

from evolution import FormatError
from evolution.data.contract import Contract
from evolution.data.dataset import Dataset

COLUMN_V1 = {"fill": 0.0, "categories": [], "spellings": [], "cased": False, "percent": 0.0}
CONTRACT_V1 = {
    "input_shape": [3],
    "target_shape": [],
    "classes": ["no", "yes"],
    "label_dtype": "<U3",
    "multilabel": False,
    "target_names": ["y"],
    "id_columns": [],
    "columns": ["kind", "day", "price"],
    "table": {
        "columns": [
            COLUMN_V1 | {"name": "kind", "role": "category", "categories": ["3.1", "mw", "na"]},
            COLUMN_V1 | {"name": "day", "role": "date_mdy"},
            COLUMN_V1 | {"name": "price", "role": "number", "fill": 0.5},
        ],
        "ramps": [[2, 1.0, 4.0, -6.0, 6.0]],
        "levels": [[0, 0], [0, 2]],
    },
    "notation": {"marks": {}, "separator": ",", "encoding": None},
    "positive": 1,
}


def reload_contract(contract):
    return Contract.from_dict(json.loads(json.dumps(contract.to_dict())))


@pytest.mark.parametrize("transform", [lambda contract: contract, reload_contract])
def test_a_version_1_contract_keeps_its_parsing_rules(transform):
    contract = transform(Contract.from_dict(CONTRACT_V1))
    frame = pd.DataFrame(
        {
            "kind": ["3.10", "MW", ""],
            "day": ["06/15/55", "04.03.2024", "Mar-24"],
            "price": ["$5", "2.1%", ""],
        }
    )
    days = np.array(["2055-06-15", "2024-04-03", "0001-03-24"], "datetime64[D]").astype(int)
    values = contract.read_inputs(frame)
    np.testing.assert_allclose(values.T, [[0, 1, 2], days, [5, 0.021, np.nan]])
    np.testing.assert_allclose(contract.encode_inputs(values)[::2], [[1, 1, 0], [-0.125, 0, 1]])


def test_every_attribute_is_stored():
    frame = pd.DataFrame(
        {
            "weight": [f"{index} kg" for index in range(60)],
            "day": pd.date_range("1950-01-01", periods=60).strftime("%d.%m.%Y")[
                np.arange(60) * 7 % 60
            ],
            "kind": ["mW", "MW", ""] * 20,
        }
    )
    contract = Dataset(frame, np.random.default_rng(0).normal(size=60)).create_task(0).contract
    record = contract.to_dict()
    assert reload_contract(contract) == contract
    assert record["format"] == 2
    assert len(record) == len(vars(contract)) + 1
    assert len(record["table"]["columns"][0]) == len(contract.table.columns[0])


def test_a_newer_version_is_rejected():
    with pytest.raises(FormatError, match="version 3"):
        Contract.from_dict(CONTRACT_V1 | {"format": 3})
