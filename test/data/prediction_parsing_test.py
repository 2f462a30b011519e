"""Prediction parses a cell by the training rules, independently of the other cells."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from evolution.data.contract import Contract
from evolution.data.dataset import Dataset
from evolution.data.paths import DataFile, read_for_model


@pytest.fixture
def write_csv(tmp_path):
    def write_series(cells, separator=",", labels=("no", "yes"), encoding="utf-8"):
        rows = [f'"{cell}"{separator}{labels[i % len(labels)]}' for i, cell in enumerate(cells)]
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        file.write_text("\n".join([f"{cells.name}{separator}y", *rows]), encoding)
        return file

    return lambda cells, *arguments, name="a", **options: write_series(
        pd.Series(cells, name=name), *arguments, **options
    )


def fit_contract(x, **options):
    contract = Dataset(x, **options).create_task(0).contract
    return Contract.from_dict(json.loads(json.dumps(contract.to_dict())))


def parse_file(contract, file):
    return contract.read_inputs(read_for_model(contract, file).x).ravel().tolist()


@pytest.mark.parametrize(
    ("name", "separator", "cells", "expected"),
    [
        ("kg", ",", ["1,250", "0,750", "2,750"], [1.25, 0.75, 2.75]),
        ("km", "\t", ["12.500", "60,5", "7"], [12500, 60.5, 7]),
        ("density", ";", ["1.125", "0.5", "2"], [1.125, 0.5, 2]),
        ("pay", ",", ["$1,250", "($5.50)", "12.5%"], [1250, -5.5, 0.125]),
        ("region", ",", ["NA", "EU", "APAC"], [2, 1, 0]),
        ("store_id", ",", ["1,001", "1,002", "7"], [0, 1, 2]),
    ],
)
def test_single_rows_parse_as_in_a_batch(write_csv, name, separator, cells, expected):
    contract = fit_contract(write_csv(cells * 20, separator, name=name))
    assert parse_file(contract, write_csv(cells, separator, name=name)) == expected
    assert [
        parse_file(contract, write_csv([cell], separator, name=name))[0] for cell in cells
    ] == expected
    assert contract.read_inputs(pd.DataFrame({name: cells})).ravel().tolist() == expected


def test_decimal_separator_and_encoding_are_stored(write_csv):
    file = write_csv(["1.250", "2.500", "980"] * 20, ";", name="цена", encoding="cp1251")
    contract = fit_contract(DataFile(file, decimal=",", encoding="cp1251"), test_data=file)
    for encoding in "cp1251", "utf-8-sig":
        assert parse_file(contract, write_csv(["1.250"], ";", name="цена", encoding=encoding)) == [
            1250
        ]


def test_another_dialect_parses_correctly_or_raises(write_csv, tmp_path):
    contract = fit_contract(write_csv(["1,5", "2.500", "980"] * 20, ";"))
    assert parse_file(contract, write_csv(["1.5", "2500"])) == [1.5, 2500]
    with pytest.raises(ValueError, match="decimals or thousands"):
        parse_file(contract, file := write_csv(["1.125"]))
    assert parse_file(contract, DataFile(file, decimal=".")) == [1.125]
    book = openpyxl.Workbook()
    for row in ["a", "y"], [1.125, "no"]:
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    assert parse_file(contract, tmp_path / "new.xlsx") == [1.125]


def test_missing_or_added_percent_sign_raises(write_csv):
    signed = fit_contract(write_csv(["2,1%", "35%", "0,5%"] * 20, ";"))
    assert parse_file(signed, write_csv(["0.25", "0", "250%"])) == [0.25, 0, 2.5]
    with pytest.raises(ValueError, match=r"with percent signs, and '2.1' in row 2 .* as 210%"):
        parse_file(signed, write_csv(["0.25", "2.1"]))
    with pytest.raises(ValueError, match="as 210%"):
        signed.read_inputs(pd.DataFrame({"a": [2.1]}))
    with pytest.raises(ValueError, match=r"without percent signs, and '2.1%' .* as 0.021"):
        parse_file(fit_contract(write_csv([2.1, 35, 8] * 20)), write_csv(["2.1%"]))
    assert parse_file(fit_contract(write_csv([0.021, 0.35, 0.08] * 20)), write_csv(["25%"])) == [
        0.25
    ]


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (["3.1", "3.10", "3.9"], "classification", ("3.1", "3.10", "3.9")),
        (["1", "1.0", "2"], None, (1, 2)),
        (["TRUE", "false"], None, (False, True)),
        (["1", "2", "3+"], None, ("1", "2", "3+")),
    ],
)
def test_csv_labels_parse_to_expected_classes(write_csv, labels, task, classes):
    file = write_csv(np.arange(60) / 4, ",", labels)
    assert fit_contract(file, task=task, test_data=file, groups=False).classes == classes
