import csv
import datetime
import decimal
import gzip
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from evolution import FormatError
from evolution.data.dataset import Dataset
from evolution.data.encoder import Column, ColumnType, CsvDialect
from evolution.data.files import csv_reader, read
from evolution.data.numbers import infer_decimal_separators
from evolution.data.parsing import read_column
from evolution.data.type_inference import infer_role

CLEAN = """\
id,city,day,age,pay,member,label
007,Zürich,2024-01-15,39,51234.5,true,<=50K
012,"São Paulo, SP",2024-02-20,,-1200.75,false,None
103,,2023-12-01,38,980.25,true,>50K
"""
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
EUROPEAN = """\
id;city;day;age;pay;member;label
007;Zürich;2024-01-15;39;51.234,5;TRUE;<=50K
012;São Paulo, SP;2024-02-20;;-1.200,75;FALSE;None
103;;2023-12-01;38;980,25;TRUE;>50K
"""
EXPECTED = pd.DataFrame(
    {
        "id": ["007", "012", "103"],
        "city": ["Zürich", "São Paulo, SP", ""],
        "day": ["2024-01-15", "2024-02-20", "2023-12-01"],
        "age": [39, np.nan, 38],
        "pay": [51234.5, -1200.75, 980.25],
        "member": [1.0, 0.0, 1.0],
        "label": ["<=50K", "None", ">50K"],
    }
)
EQUIVALENT_FILES = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": EUROPEAN.replace(";", "\t").encode("utf-16"),
    "windows": EUROPEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "sep line": "sep=|\n" + EUROPEAN.replace(";", "|"),
    "title": "Staff, by city\nYear:,2024\n\n" + CLEAN,
    "padded title": "Staff;;;;;;\n;;;;;;\n" + EUROPEAN,
    "comments": "# Exported today\n" + CLEAN + "# The end\n",
    "units": HEADER + ",,,years,EUR,,\n" + "".join(ROWS),
    "empty rows": HEADER + ROWS[0] + "\n,,,,,,\n  \n" + "".join(ROWS[1:]) + "\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "trailing separator": HEADER + "".join(row.replace("\n", ",\n") for row in ROWS),
    "joined files": HEADER + ROWS[0] + HEADER + "".join(ROWS[1:]),
    "total and note": CLEAN + "Total,,,77,51014,,\n\nSource: payroll\n",
    "spaces": CLEAN.replace(",", ", ").replace(",  SP", ", SP"),
    "gaps": CLEAN.replace("20,,", "20,?,").replace("980.25", " 980.25"),
    "money": CLEAN.replace("51234.5", '"$51,234.50"').replace("-1200.75", '"($1,200.75)"'),
    "typography": EUROPEAN.replace("51.2", "51\u202f2").replace("-1.2", "\u22121 2"),
    "minus sign": CLEAN.replace("-1200", "\u22121200"),
    "guarded ids": CLEAN.replace("007", '="007"'),
}


def read_and_parse(path, **options):
    """Read ``path``, and parse the columns that are inferred to be numeric."""
    frame = read(path, **options).x
    notation = CsvDialect(infer_decimal_separators(frame), frame.attrs.get("separator"))

    def parse_column(name, cells):
        if infer_role(cells) is not ColumnType.NUMBER:
            return cells.tolist()
        return read_column(cells, Column(name, ColumnType.NUMBER), notation)

    return pd.DataFrame({name: parse_column(name, cells) for name, cells in frame.items()})


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_and_parse(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_equivalent_files_yield_the_same_frame(read_table, variant):
    pd.testing.assert_frame_equal(read_table(EQUIVALENT_FILES[variant]), EXPECTED)


def test_gzip_and_uppercase_suffixes_are_read(read_table):
    pd.testing.assert_frame_equal(read_table(gzip.compress(CLEAN.encode()), "T.CSV.GZ"), EXPECTED)


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ('a,b\n"1,234",x\n', {}, [1234]),
        ("a,b\n1.234,x\n", {}, [1.234]),
        ("a\tb\n1.234\tx\n", {}, [1.234]),
        ("a;b\n1.234;0,5\n", {}, [1234]),
        ("a;b\n1,234;0,5\n", {}, [1.234]),
        ("a;b\n1,234;0.5\n", {}, [1234]),
        ("a;b\n1,234;x\n", {"decimal": ","}, [1.234]),
        ("a\n1,5\n2\n", {}, [1.5, 2]),
        ("a,b\n\u22121.25,x\n", {}, [-1.25]),
        ("a,b\nÖl,1\n".encode("utf-16-be"), {"encoding": "utf-16-be"}, ["Öl"]),
        ("a,b\n12%,x\n", {}, [0.12]),
        ('a,b\n3.751,"1,5"\n', {}, [3751]),
        ("a,b\nWAHR,1\nFALSCH,2\nWAHR,3\n", {}, [1, 0, 1]),
        ("a,b\n12345678901234567891,x\n", {}, ["12345678901234567891"]),
        ("a,b\nEU,1\nNA,2\n", {}, ["EU", "NA"]),
        ("a,b\nNA,NA\n5,2\n7,3\n", {}, [np.nan, 5, 7]),
        ("a,b\nShell,40\nEsso,30\nTotal,20\n", {}, ["Shell", "Esso", "Total"]),
        ("a,b\nShell,40\nEsso,30\nTotal,70\nAverage,35\n", {}, ["Shell", "Esso"]),
        ("a,b\n" + "1,x\n" * 300 + "007,x\n", {}, ["1"] * 300 + ["007"]),
        ("a,b\n" + "-,x\n" * 300 + '"1,000",x\n', {}, [np.nan] * 300 + [1000]),
        ("a,b\n" + "1,x\n" * 300 + "one,x\n", {}, ["1"] * 300 + ["one"]),
        ('a,b\n"two\nlines",x\n', {}, ["two\nlines"]),
        ("a,b\nМосква,1\n".encode("cp1251"), {"encoding": "windows-1251"}, ["Москва"]),  # noqa: RUF001
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_cells_are_parsed_to_expected_values(read_table, content, options, values):
    np.testing.assert_equal(read_table(content, **options)["a"].tolist(), values)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (",a\n0,5\n1,7\n", ["Unnamed: 0", "a"]),
        ("0,1,2\n5,3,8\n4,4,1\n", ["0", "1", "2"]),
        ("land,2019,2020\nx,3,8\ny,4,1\n", ["land", "2019", "2020"]),
        ("400.5,410,label\n3,1,0\n4,1,1\n", ["400.5", "410", "label"]),
        ("5.1,3.5,setosa\n4.9,3.0,virginica\n", ["column 1", "column 2", "column 3"]),
        ("a,b\nx,y\nz,w\n", ["a", "b"]),
        (",town,age\nann,Ely,NA\nbob,Rye,31\n", ["Unnamed: 0", "town", "age"]),
        ("land,1990,2005,y\nx,3,8,a\ny,4,9,b\n", ["land", "1990", "2005", "y"]),
        ("400,410,420,y\n3,4,9,a\n4,1,1,b\n", ["400", "410", "420", "y"]),
        ("# rooms,area\n3,80\n4,95\n", ["rooms", "area"]),
    ],
)
def test_header_is_distinguished_from_data_rows(read_table, content, names):
    frame = read_table(content)
    assert (list(frame), len(frame)) == (names, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "no data rows"),
        ("a,b\n1,2\n".encode("utf-16-le"), "NUL characters"),
        ("a,b\nPlzeň,2\n".encode("cp1250"), 'encoding="cp1252"'),
        ('a,b,c\n1,"big box,5\n2,12" pipe,3\n4,x,1\n', "Line 2 opens a quote"),
        ('a\tb\n"big\t5\n12" pipe\t3\n4\n', "Line 2 opens a quote"),
        ("a,b\n1,5,2\n2,5,3\n", "Line 2 has 3 cells"),
        ("a,a\n1,2\n", "named 'a'"),
        ("a,b\n1,2\n1,5,2\n", "Line 3 has 3 cells"),
        ("a,b,c\n1,2,3\n1,2", "Line 3 has 2 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', "Line 3 opens a quote"),
        (np.random.default_rng(0).bytes(2000), "not text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_malformed_table_raises(read_table, content, message):
    with pytest.raises(FormatError, match=rf"t\.csv.*{message}"):
        read_table(content)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a;b\n1.234;x\n", {}, "'a', 1.234 could have decimals or thousands"),
        ("a;b\n1,5;x\n3.5;x\n1.250;x\n", {}, "'a', 1.250 could have"),
        ("a;b\n122,0;x\n", {"decimal": "."}, "given as '.', and the column 'a' has 122,0"),
        ("a;b\n" + "".join(f"{n},5;x\n" for n in range(20)) + "ca. 3;x\n", {}, "'ca. 3' in row 21"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_ambiguous_number_raises(read_table, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_table(content, **options)


def test_footer_does_not_disable_the_arrow_parser(read_table, monkeypatch):
    monkeypatch.delattr(csv_reader, "_parse_checked_rows")
    for variant in "total and note", "comments", "empty rows":
        pd.testing.assert_frame_equal(read_table(EQUIVALENT_FILES[variant]), EXPECTED)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.xlsx", "t.parquet", "t.npz", "t.npy", "t.json"])
def test_content_that_mismatches_the_suffix_raises(read_table, name):
    with pytest.raises(FormatError, match=name):
        read_table(CLEAN, name)


def test_missing_file_error_suggests_a_name(read_table, tmp_path):
    read_table(CLEAN, "sales.csv")
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'sales\.csv'"):
        read(tmp_path / "sale.csv")


def test_size_limit_counts_decompressed_bytes(read_table, monkeypatch):
    monkeypatch.setattr(csv_reader, "MAX_BYTES", 1000)
    with pytest.raises(FormatError, match="limit"):
        read_table(gzip.compress(b"a,b\n" * 1000), "t.csv.gz")


def write_workbook(path, *sheets):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    for name in sheets:
        sheet = book.create_sheet(name)
        sheet.append([None, "Staff"])
        sheet.append([])
        sheet.append([None, *EXPECTED])
        for row in EXPECTED.astype(object).where(EXPECTED.notna(), None).to_numpy().tolist():
            row[2] = datetime.date.fromisoformat(row[2])
            sheet.append([None, *row])
    book.save(path)
    return path


def test_workbook_matches_its_csv_export(tmp_path):
    pd.testing.assert_frame_equal(
        read_and_parse(write_workbook(tmp_path / "T.XLSX", "Data")), EXPECTED
    )


@pytest.mark.parametrize("name", ["staff.xls", "staff.ods"])
def test_xls_and_ods_yield_stored_values(name):
    """Both files have a title row and percent, date and time formats. The ODS file ends with
    an empty row that is repeated a million times."""
    loaded = read(Path(__file__).with_name(name))
    assert loaded.passed_over == ("Staff",)
    assert list(loaded.x) == ["id", "pay", "share", "day", "at", "ok", "town", "hours"]
    first = "007", "1.1250", "2.1%", "2024-01-31", "2024-01-31 18:30:00", "True", "Köln"
    assert tuple(loaded.x.iloc[0]) == (*first, "08:30:00")
    assert loaded.x["town"].tolist() == ["Köln", ""]


def test_several_large_sheets_require_the_sheet_option(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", "2023", "2024")
    with pytest.raises(FormatError, match=r"\['2023', '2024'\].*sheet="):
        read(path)
    pd.testing.assert_frame_equal(read_and_parse(path, sheet="2024"), EXPECTED)


def test_oversized_sheet_raises_before_loading(tmp_path):
    with pytest.raises(FormatError, match="XFD1048576"):
        read(write_cells(tmp_path, {"A1": "a", "XFD1048576": 1}))


def test_parquet_keeps_its_index_as_a_column_and_decimals_as_numbers(tmp_path):
    frame = EXPECTED.assign(pay=[decimal.Decimal(str(pay)) for pay in EXPECTED["pay"]])
    frame.set_index("id").to_parquet(tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(read_and_parse(tmp_path / "t.parquet"), EXPECTED)


def test_parquet_parts_are_read_under_a_unified_schema(tmp_path):
    parts = {"year=1": {"a": [1], "b": [None]}, "year=2": {"a": [2.5], "b": ["x"], "c": [7]}}
    for name, columns in parts.items():
        (directory := tmp_path / "t.parquet" / name).mkdir(parents=True)
        pd.DataFrame(columns).to_parquet(directory / "part.parquet")
    frame = read(tmp_path / "t.parquet").x.astype(object).fillna(0)
    assert frame.to_dict("list") == {"a": [1, 2.5], "b": [0, "x"], "c": [0, 7], "year": [1, 2]}
    pd.DataFrame({"a": ["text"]}).to_parquet(directory / "text.parquet")
    with pytest.raises(FormatError, match=r"text\.parquet is incompatible"):
        read(tmp_path / "t.parquet")


def write_cells(directory, values, formats=()):
    book = openpyxl.Workbook()
    for reference, value in values.items():
        book.active[reference] = value
    for reference, number_format in dict(formats).items():
        book.active[reference].number_format = number_format
    book.save(directory / "t.xlsx")
    return directory / "t.xlsx"


def test_formatted_empty_cell_does_not_extend_the_sheet(tmp_path):
    path = write_cells(tmp_path, {"A1": "a", "A2": 5}, {"XFD1048576": "0.00"})
    assert read(path).x["a"].tolist() == ["5"]


def test_percent_format_is_read_as_its_csv_export(tmp_path):
    values = {"C2": "a", "C3": 0.021, "C4": 1, "C5": 0.01234, "C6": 2.1, "C7": 0.5}
    formats = {"C3": "0.0%", "C4": "0%", "C5": "0.00%", "C6": '0.0"%"'}
    cells = read(write_cells(tmp_path, values, formats)).x["a"].tolist()
    assert cells == ["2.1%", "100%", "1.2340%", "2.1", "0.5"]


@pytest.mark.parametrize(("stored", "is_computed"), [("", False), ("0", False), ("10", True)])
def test_formula_needs_a_stored_value(tmp_path, stored, is_computed):
    source = write_cells(tmp_path, {"A1": "a", "B1": "b", "A2": 5, "B2": "=A2*2"})
    path = tmp_path / "stored.xlsx"
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(path, "w") as copy:
        for name in original.namelist():
            content = original.read(name).decode()
            copy.writestr(name, re.sub("<v ?/>|<v></v>", f"<v>{stored}</v>", content))
    if is_computed:
        assert read(path).x["b"].tolist() == ["10"]
    else:
        with pytest.raises(FormatError, match=r"formula in cell B2 .* no stored value"):
            read(path)


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "t.txt").write_text(content)
        return read(tmp_path / "t.txt", **options)

    return write_and_read


def test_encoding_error_carries_its_parameter(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\nPlzeň,1\n", "cp1250")
    with pytest.raises(FormatError) as error:
        read(tmp_path / "t.csv")
    assert error.value.parameter == "encoding"
    assert read(tmp_path / "t.csv", encoding="cp1250").x["a"].tolist() == ["Plzeň"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["column 1", "column 2"]),
        ({"header": "a b"}, ["a", "b"]),
        ({"fmt": "%8.2f"}, ["column 1", "column 2"]),
    ],
)
def test_savetxt_output_is_read(tmp_path, options, names):
    values = np.array([[1.5, -2], [30, 0.25], [7, 1]])
    np.savetxt(tmp_path / "t.txt", values, **options)
    frame = read_and_parse(tmp_path / "t.txt")
    assert (list(frame), frame.to_numpy().tolist()) == (names, values.tolist())


@pytest.mark.parametrize(
    "content",
    [
        '"age" "town"\n"1" 39 "New York, NY"\n"2" NA "Ely"\n',
        '"age","town"\n"1",39,"New York, NY"\n"2",NA,"Ely"\n',
        "age\ttown\n1\t39\tNew York, NY\n2\tNA\tEly\n",
    ],
)
def test_write_table_output_has_a_column_of_row_names(read_text, content):
    expected = {"Unnamed: 0": ["1", "2"], "age": ["39", "NA"], "town": ["New York, NY", "Ely"]}
    assert read_text(content).x.to_dict("list") == expected


@pytest.mark.parametrize("lines", [["full name", "Ann Lee", "Bo Ray"], ["y", "class 1", "class 2"]])
def test_spaces_in_one_column_are_not_separators(read_text, lines):
    assert read_text("\n".join(lines)).x.to_dict("list") == {lines[0]: lines[1:]}


@pytest.mark.parametrize("length", [150_000, 2_000_000])
def test_long_cell_is_read(read_text, length):
    limit, text = csv.field_size_limit(), "word, " * (length // 6) + "end"
    assert read_text(f'a,b\n1,"{text}"\n2,x\n').x["b"].tolist() == [text, "x"]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "cells",
    [['"big', "box", '12" pipe'], ['"big', "box", 'pipe 12"'], ['"', "x", '"'], ['"A" grade', "x"]],
)
def test_quotes_in_unquoted_tsv_are_literal(read_text, cells):
    rows = "".join(f"{index}\t{cell}\t7\n" for index, cell in enumerate(cells))
    assert read_text(f"a\tb\tc\n{rows}").x["b"].tolist() == cells


@pytest.mark.parametrize("cell", ['say "hi"', "two\nlines", "a\ttab"])
def test_quoted_tsv_is_unquoted(read_text, cell):
    content = pd.DataFrame({"a": [1, 2], "b": [cell, "x"]}).to_csv(sep="\t", index=False)
    assert read_text(content).x["b"].tolist() == [cell, "x"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a,1 b,2 Subtotal,3 c,4 d,5 Subtotal,9 Total,12", "a b c d"),
        ("a,1 b,2 Total,3 c,4 Total,4 d,5 e,1", "a b c d e"),
        ("a,1 b,2 East-Total,3 c,4 d,5 West-Total,9 e,1 f,1 g,1", "a b c d e f g"),
        ("a,1 b,2 Subtotal,3 c,4", "a b c"),
        ("Total-Recall,7 a,1 b,2 Total,10", "Total-Recall a b"),
        ("a,5 b,2 Total-Recall,4 c,4", "a b Total-Recall c"),
        ("a,1 Total,1 b,1 Total,1 c,1", "a Total b Total c"),
    ],
)
def test_total_rows_are_skipped_if_they_are_sums(read_text, rows, expected):
    loaded = read_text("\n".join(["name,sales", *rows.split()]))
    assert loaded.x["name"].tolist() == expected.split()
    assert len(loaded.passed_over) == len(rows.split()) - len(expected.split())


@pytest.mark.parametrize("sparse_row", [",,", "17,,", "new,,"])
@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize(
    ("header", "names"), [("id,a,b\n", ["a", "b"]), ("", ["column 2", "column 3"])]
)
def test_prediction_rows_align_with_input_rows(read_text, sparse_row, index, header, names):
    rows = ["9,5,3", "8,4,1", "7,9,2"]
    rows[index:index] = [",,", sparse_row] if index else [sparse_row]
    frame = read_text(header + "\n".join(rows) + "\n\n", names=names, labelled=False).x
    assert [",".join(row) for row in frame.to_numpy().tolist()] == rows


def test_prediction_skips_units_totals_and_footers(read_text):
    content = "id,a,b\n,kg,m\nx,5,3\ny,4,1\nTotal,9,4\n,,\nSource: survey,,\n"
    assert read_text(content, names=["a", "b"], labelled=False).x["id"].tolist() == ["x", "y"]


def test_bare_number_raises_after_training_on_a_percent_format(tmp_path):
    rng = np.random.default_rng(0)
    values = {"A1": "rate", "B1": "y"}
    for row in range(2, 102):
        values |= {f"A{row}": round(0.3 * rng.random(), 3), f"B{row}": rng.normal()}
    path = write_cells(tmp_path, values, {f"A{row}": "0.0%" for row in range(2, 102)})
    contract = Dataset(path, "y").create_task(0).contract
    assert contract.read_inputs(pd.DataFrame({"rate": ["2.1%"]})).item() == pytest.approx(0.021)
    with pytest.raises(ValueError, match="210%"):
        contract.read_inputs(pd.DataFrame({"rate": ["2.1"]}))
