import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from evolution.data.dataset import Dataset
from evolution.data.inputs import convert_table

COLUMNS = {"size": [1.5, 2.5, 4.0] * 20, "town": ["Ely", "Rye"] * 30}


@pytest.mark.parametrize(
    "make_table",
    [pl.DataFrame, pl.LazyFrame, pa.table, dict, lambda c: pd.DataFrame(c).to_records(index=False)],
)
def test_any_table_with_named_columns_is_read_by_name(make_table):
    contract = Dataset(pd.DataFrame(COLUMNS), np.arange(60) / 7).create_task(0).contract
    reordered = make_table(dict(reversed(COLUMNS.items())))
    np.testing.assert_array_equal(
        contract.read_inputs(reordered), contract.read_inputs(pd.DataFrame(COLUMNS))
    )


def test_a_dict_of_scalars_is_one_record():
    assert convert_table({"size": 2, "town": "Ely"}).to_dict("list") == {
        "size": [2],
        "town": ["Ely"],
    }


def test_arrays_and_lists_are_unchanged_and_do_not_import_pandas():
    script = (
        "import sys, numpy; from evolution.data.inputs import convert_table;"
        "assert all(convert_table(x) is x for x in (numpy.ones((2, 2)), [[1]], 'a.csv', None));"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_sparse_matrix_is_read_as_its_dense_array():
    x = np.random.default_rng(0).random((60, 4)).round(1)
    task = Dataset(sparse.csr_matrix(x), sparse.csr_array(x > 0.5)).create_task(0)
    assert task.contract.task == "multilabel"
    np.testing.assert_array_equal(task.contract.read_inputs(sparse.coo_array(x)), x)
