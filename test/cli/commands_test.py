import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import evolution as ev
from evolution.cli import main
from evolution.cli import search as search_command
from evolution.cli.predict import format_csv, format_json
from evolution.data.dataset import Dataset
from evolution.storage.checkpoint import Checkpoint
from evolution.storage.run_directory import RunDirectory

ROOT = Path(__file__).parents[2]


def make_people(rows, seed):
    rng = np.random.default_rng(seed)
    pay = rng.choice([10.5, 90.5], rows) + rng.integers(9, size=rows)
    return pd.DataFrame(
        {
            "id": [f"{number:04}" for number in rng.permutation(rows)],
            "label": np.where(pay > 50, "=rich", "<=50K"),
            "pay": pay,
            "city": rng.choice(["Zürich", "Oslo"], rows),
        }
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    make_people(200, 0).to_csv(directory / "people.csv", index=False)
    flags = f"--target label --trials 1 --seed 0 --max-params 20k -q -o {directory / 'logs'}"
    assert main(["search", str(directory / "people.csv"), *flags.split()]) == 0
    return directory / "logs"


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs a command in an empty directory and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, code=0):
        try:
            exit_code = main(line.split())
        except SystemExit as stop:
            exit_code = stop.code
        out, err = capsys.readouterr()
        assert exit_code == code, err
        return err if code else out

    return run_command


def test_predict_preserves_row_order_and_ids_of_excel_csv(run_directory, run_cli):
    new = make_people(20, 1)
    shuffled = new[["city", "pay", "id"]].rename(columns=str.upper)
    shuffled.to_csv("new.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    text = run_cli(f"predict {run_directory} new.csv --probabilities --keep pay")
    table = pd.read_csv(io.StringIO(text), dtype={"ID": str})
    assert list(table) == ["ID", "PAY", "prediction", "probability_<=50K", "probability_=rich"]
    assert list(table["ID"]) == list(new["id"])
    assert list(table["prediction"]) == list(new["label"].replace("=rich", "'=rich"))
    run_cli(f"predict {run_directory} new.csv --json -o out.json")
    rows = json.loads(Path("out.json").read_text())
    assert [row["prediction"] for row in rows] == list(new["label"])


def test_predict_keeps_empty_rows_and_reports_input_drift(run_directory, capsys, tmp_path):
    (file := tmp_path / "new.csv").write_text("Staff\nid,pay,city\n1,11,Rom\n,,\n2,95,Bern\n")
    assert main(["predict", str(run_directory), str(file)]) == 0
    out, err = capsys.readouterr()
    assert [line.split(",")[0] for line in out.splitlines()] == ["id", "1", "", "2"]
    assert "Skipped: Staff" in err
    assert "'city', 3 of 3 values are new" in err


def test_labels_table_provides_targets_and_groups_without_its_index(run_cli, monkeypatch):
    def check_task(x, y, groups, **_):
        task = Dataset(x, y, groups=groups).create_task(0)
        assert (task.contract.classes, len(set(task.test.groups))) == ((0, 1), 1)
        raise KeyboardInterrupt

    monkeypatch.setattr(search_command, "search", check_task)
    np.save("x.npy", np.random.default_rng(0).random((60, 3)))
    pd.DataFrame({"y": np.arange(60) % 2, "who": np.arange(60) // 10}).to_csv("y.csv")
    run_cli("search x.npy --labels y.csv --groups who -o d", code=130)


def test_csv_output_escapes_only_formulas():
    unchanged = ["<=50K", "-1.5", "+3", "-", "A+", "a@b.c", "-1e-3"]
    escaped = ["=1+1", "@SUM(A1)", "-1+cmd|' /C calc'!A0", "+A1", "\t=1"]
    table = pd.DataFrame({"=name": [*unchanged, *escaped, "a\r=1"], "n": -2.5})
    header, *rows = csv.reader(io.StringIO(format_csv(table), newline=""))
    assert header == ["'=name", "n"]
    assert [row[0] for row in rows] == [*unchanged, *(f"'{cell}" for cell in escaped), "a\n=1"]
    assert {row[1] for row in rows} == {"-2.5"}


def test_json_output_has_null_for_non_finite_values():
    table = pd.DataFrame({"id": ["a", None], "n": np.float32([0.5, np.inf]), "ok": [True, False]})
    rows = [{"id": "a", "n": 0.5, "ok": True}, {"id": None, "n": None, "ok": False}]
    assert json.loads(format_json(table)) == rows


def test_images_are_predicted_by_file_name(run_cli):
    rng = np.random.default_rng(0)
    for directory, low in ("pets/dark", 0), ("pets/light", 150), ("new", 150):
        Path(directory).mkdir(parents=True)
        for number in range(20 if "pets" in directory else 2):
            pixels = rng.integers(low, low + 100, (10 + number, 12), np.uint8)
            Image.fromarray(pixels).save(f"{directory}/{number}.png")
    flags = "--trials 1 --seed 0 --image-size 8 --max-params 3000 -q --json"
    assert json.loads(run_cli(f"search pets -o logs {flags}"))["classes"] == ["dark", "light"]
    assert run_cli("predict logs new") == "file,prediction\n0.png,light\n1.png,light\n"


def test_show_imports_no_slow_modules(run_directory):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "evolution", "show", run_directory, "--json"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"keras", "tensorflow", "pandas", "sklearn", "scipy", "numba"}
    assert json.loads(process.stdout)["test_score"] == ev.load(run_directory).test_score


def test_show_summarizes_a_neat_run(run_cli):
    totals = {"generations": 2, "seconds": 3.0, "stop_reason": None}
    history = {"history/best": np.array([1.0, 3.5]), "history/mean": np.array([0, np.nan])}
    with RunDirectory.open_for_writing("logs", {"mode": "neat"}) as directory:
        directory.write_file("checkpoint.npz", Checkpoint(history, {"run": totals}).to_bytes())
        assert "It is running" in run_cli("show logs")
    assert "not running" in run_cli("show logs")
    assert "2 generations" in run_cli("show logs")
    summary = json.loads(run_cli("show logs --json"))
    assert (summary["best_score"], summary["latest"]) == (3.5, {"mean": None})


def test_export_and_report_write_their_files(run_directory, run_cli):
    exported = json.loads(run_cli(f"export {run_directory} model.keras --json"))
    assert exported["size"] == Path("model.keras").stat().st_size
    assert "<html" in Path(run_cli(f"report {run_directory}").strip()).read_text()


def test_flags_reach_the_search(run_cli, monkeypatch):
    received = {}

    def record_options(**options):
        received.update(options)
        raise KeyboardInterrupt

    monkeypatch.setattr(search_command, "search", record_options)
    run_cli(
        "search a.csv -o d --target p --target q --column a=b=id --class-weight <=50K=2 --test t "
        "--time 1m --groups g --folds 3 --max-flops 1.5M --max-file-size 32KiB --int8 "
        "--max-latency 200us",
        code=130,
    )
    assert (received["y"], received["columns"]) == (["p", "q"], {"a=b": "id"})
    assert (received["class_weight"], received["test_data"]) == (
        {"<=50K": 2},
        ev.DataFile(Path("t")),
    )
    assert (received["time_budget"], received["groups"], received["folds"]) == ("1m", "g", 3)
    assert [limit.limit for limit in received["constraints"]] == [1_500_000, 32768, 0.2]
    assert received["constraints"][1].device_format.int8


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (None, None)),
        ("--no-groups --no-order", (False, False)),
        ("--groups shop --order day", ("shop", "day")),
        ("--labels y.csv --no-groups --order", (False, True)),
    ],
)
def test_split_flags_reach_the_search(run_cli, monkeypatch, flags, expected):
    received = {}

    def record_options(**options):
        received.update(options)
        raise KeyboardInterrupt

    monkeypatch.setattr(search_command, "search", record_options)
    Path("y.csv").write_text("y\n1\n")
    run_cli(f"search a.csv -o d {flags}", code=130)
    assert (received["groups"], received["order"]) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("search peple.csv -o d", "Did you mean 'people.csv'"),
        ("search people.csv -o d --target lable", "--target names the column 'lable'"),
        ("search people.csv -o d --time soon", "--time must be"),
        ("search people.csv -o d --column pay", "NAME=ROLE"),
        ("search people.csv -o d --column pay=numbr", "Did you mean 'number'"),
        ("search people.csv -o d --class-weight rich", "LABEL=WEIGHT"),
        ("search people.csv -o d --max-params many", "such as 50000"),
        ("search people.csv -o d --int8", "--max-file-size"),
        ("search people.csv -o d --order pay --no-order", "not allowed with"),
        ("search legacy.csv -o d", "--encoding cp1252"),
        ("show d", "holds no run"),
        ("predict RUN short.csv", "lacks the columns ['pay']"),
        ("predict RUN people.csv -o people.csv", "overwrite the data"),
        ("predict RUN people.csv -o .", "not a regular file"),
        ("export RUN model.pt", ".onnx"),
    ],
)
def test_usage_error_prints_its_cause_and_exits_with_code_2(run_directory, run_cli, line, cause):
    make_people(50, 0).to_csv("people.csv", index=False)
    make_people(50, 0).to_csv("legacy.csv", encoding="cp1252")
    make_people(5, 0).drop(columns="pay").to_csv("short.csv", index=False)
    assert cause in run_cli(line.replace("RUN", str(run_directory)), code=2)
    assert not Path("d").exists()


def test_error_names_flags_and_leaves_file_names_unchanged(run_cli):
    Path("test_data.csv").write_bytes(b"a,b\n\xe9,1\n")
    message = run_cli("search test_data.csv -o d", code=2)
    assert "Cannot read test_data.csv." in message
    assert "such as --encoding cp1252" in message
