import os
import shutil
import time
from random import Random

import keras
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import evolution as ev
from evolution import layers as L
from evolution import neat, weights
from evolution.html_report import search_page
from evolution.storage.run_directory import RunDirectory

MARKUP = "<img src=x onerror=alert(1)> & </table>"
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = np.array([MARKUP, "b", "ç"])[np.digitize(x[:, 0] + x[:, 1] ** 2 / 2, [0, 1])]
    dense = L.Dense(ev.IntRange(4, 16, step=4), name="<b>wide")
    return ev.search(
        pd.DataFrame(x, columns=["<b>bold", "plain"]),
        y,
        space=ev.MutableEdge([dense, L.Identity()], max_vertices=3),
        recipe=ev.Recipe(trial_steps=10, finish=False),
        trials=3,
        seed=0,
        directory=tmp_path_factory.mktemp("runs") / "run",
        verbose=False,
    )


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        assert not os.environ.get("CI"), "Chromium is not on PATH."
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a run's report, and asserts no other request or console log."""
    page, events = browser.new_page(viewport=LAPTOP), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def open_report(directory):
        url = ev.write_report(directory, tmp_path / "out" / "report.html").as_uri()
        page.goto(url)
        assert set(events) == {url}
        return page

    yield open_report
    page.close()


def get_table_rows(page, title):
    section = page.locator("section", has=page.get_by_role("heading", name=title))
    rows = section.locator("table").first.locator("tr:has(td):visible").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def copy_run(result, directory, changes, **state):
    """Copy the run to ``directory``, and add a copy of trial 0 with each of ``changes``."""
    shutil.copytree(result.directory, directory)
    with RunDirectory.open_for_writing(directory, {}) as run:
        first, start = run.read_records()[0], len(result.trials)
        records = {n + 1: first | {"number": n} | change for n, change in enumerate(changes, start)}
        run.commit(records, state=run.get_value("state") | state)
    return directory


def make_failed_record(error):
    return make_child_record("cut: a", None) | {"state": "failed", "error": error}


def make_child_record(mutation, score, kind="mutation"):
    return {"parent": 0, "kind": kind, "mutations": [mutation], "score": score}


def test_page_shows_scores_and_tables_of_the_result(result, open_report):
    page = open_report(result.directory)
    header = page.locator("header").inner_text()
    for value in (result.test_score, *result.test_interval, result.trivial_score):
        assert f"{value:.4g}" in header
    assert "Too few trials" in header
    front = [str(trial.number) for trial in reversed(result.pareto_front)]
    assert [row[0] for row in get_table_rows(page, "Size and score")] == front
    assert get_table_rows(page, "Lineage")[0][0] == str(result.best.number)
    sizes = [int(row[2].replace(",", "") or 0) for row in get_table_rows(page, "Best network")]
    assert sum(sizes) == result.best.param_count
    recalls = result.confusion.diagonal() / result.confusion.sum(axis=1)
    expected = {
        label: f"{recall:.1%}" for label, recall in zip(result.classes, recalls, strict=True)
    }
    assert {row[0]: row[2] for row in get_table_rows(page, "Classes")} == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"qualifiers": ("split by time", MARKUP)}, f"split by time\n{MARKUP}"),
        ({"test_score": None, "from_model": True}, "not measured\nneeds test_data"),
        ({"test_score": None, "stop_reason": "interrupted"}, "not yet"),
    ],
)
def test_test_score_is_shown_with_its_qualifiers(
    result, open_report, monkeypatch, attributes, expected
):
    modified = ev.load(result.directory)
    vars(modified).update(attributes)
    monkeypatch.setattr(search_page, "Result", lambda store: modified)
    assert expected in open_report(result.directory).locator("header dl > div").first.inner_text()


def test_mutations_and_failures_are_counted_and_markup_is_escaped(result, open_report, tmp_path):
    parent = result.trials[0].score
    changes = [
        *(make_child_record("<i>: a", parent + gain) for gain in (0.1, 0.2, -0.1)),
        *(
            make_failed_record(f"Error: {MARKUP} at {line_number}\nmore")
            for line_number in (12, 345)
        ),
        make_failed_record("Another"),
        make_child_record("any text", parent, kind="control"),
    ]
    page = open_report(copy_run(result, tmp_path / "run", changes, stop_reason=None))
    assert "In progress" in page.locator("header").inner_text()
    mutations = {row[0]: row[1:] for row in get_table_rows(page, "Mutations")}
    assert mutations["<i>"][:3] == ["3", "67%", "+0.1"]
    assert mutations["control"][0] == str(1 + [t.kind for t in result.trials].count("control"))
    assert mutations["cut"] == ["3", "0%", "", "0", "3"]
    assert get_table_rows(page, "Failed trials") == [
        ["2", f"Error: {MARKUP} at 12", "6, 7"],
        ["1", "Another", "8"],
    ]
    assert ["Columns", "<b>bold, plain"] in get_table_rows(page, "Configuration")
    assert page.locator("img, td b, td i").count() == 0


def test_run_without_successful_trials_shows_errors(result, open_report, tmp_path):
    directory = copy_run(result, tmp_path / "run", [], best_model=None)
    with RunDirectory.open_for_writing(directory, {}) as run:
        record = run.read_records()[0] | make_failed_record("Out of memory")
        run.clear_records()
        assert "No trial has ended yet." in open_report(directory).inner_text("header")
        run.commit({1: record})
        assert get_table_rows(open_report(directory), "Failed trials") == [
            ["1", "Out of memory", "0"]
        ]


def test_report_of_10000_trials_is_small_and_fits_a_phone_viewport(result, open_report, tmp_path):
    rng = Random(0)
    changes = [
        make_failed_record(f"Error {'x' * (n % 60)}")
        if n % 9 == 0
        else make_child_record("widen: a", rng.random() / 9) | {"parent": n, "ended": 9.0 + n}
        for n in range(10_000)
    ]
    directory = copy_run(result, tmp_path / "run", changes)
    started = time.process_time()
    file = ev.write_report(directory, tmp_path / "report.html")
    assert time.process_time() - started < 10
    assert file.stat().st_size < 1e6
    page = open_report(directory)
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.evaluate("document.documentElement.scrollHeight") < 10 * PHONE["height"]
    assert len(get_table_rows(page, "Failed trials")) == 10
    page.get_by_label("Show all 20 rows").check()
    assert page.locator("tr.more:visible").count() == 10


def test_a_neat_run_shows_its_champion(open_report, tmp_path):
    options = {"inputs": 2, "outputs": 1, "size": 20, "generations": 5, "seed": 0, "verbose": False}
    result = neat.evolve(lambda net: net([1.0, 0.5])[0], directory=tmp_path / "run", **options)
    page = open_report(tmp_path / "run")
    assert page.locator("dd.value").all_inner_texts() == [f"{result.best.score:.4g}", "5"]
    assert page.locator("img").evaluate("image => image.naturalWidth") > 0
    assert page.locator(".chart").count() == 4


def test_a_run_of_weight_evolution_shows_its_curves_and_layers(open_report, tmp_path):
    x = np.random.default_rng(0).normal(size=(64, 2))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation="softmax")])
    weights.evolve(model, x, (x[:, 0] > 0) * 1, generations=9, directory=tmp_path, verbose=False)
    page = open_report(tmp_path)
    charts = [chart.get_attribute("aria-label") for chart in page.locator(".chart").all()]
    assert charts == [f"{name} by generation" for name in ("log_loss", "Accuracy", "Sigma")]
    assert get_table_rows(page, "The network") == [["Dense[0]", "units 2, activation softmax"]]


def test_report_requires_an_html_path_and_a_run_directory(result, tmp_path):
    with pytest.raises(ValueError, match=r"ends in \.html"):
        ev.write_report(result.directory, result.directory / "best.json")
    with pytest.raises(ev.DirectoryError, match="holds no run"):
        ev.write_report(tmp_path, tmp_path / "report.html")
