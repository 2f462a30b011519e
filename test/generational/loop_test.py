import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from evolution.core.budget import Budget, Direction, StopReason
from evolution.core.errors import DirectoryError, FormatError
from evolution.generational.loop import run_generations
from evolution.monitoring.callbacks import Callback
from evolution.storage import checkpoint
from evolution.storage.checkpoint import Branch, Checkpoint
from evolution.storage.run_directory import RunDirectory


class Counter:
    """An evolver whose score increases by ``step`` per generation."""

    def __init__(self, step=1.0):
        self.step, self.total, self.evaluated = step, 0.0, []

    def evaluate_generation(self, generation):
        self.evaluated.append(generation)
        return self.step

    def apply_evaluation(self, evaluation):
        self.total += evaluation
        return {"best": self.total} | ({"even": 1.0} if self.total % 2 == 0 else {})

    def finalize_best(self):
        return {}

    def reevaluate_best(self, *, branched):
        return self.total

    def format_status(self):
        return f"total {self.total}"

    def create_checkpoint(self):
        return Checkpoint({"total": np.array(self.total)}, {})

    def restore_checkpoint(self, checkpoint):
        self.total = float(checkpoint.arrays["total"])

    def write_artifacts(self, run, board, generation):
        run.write_file("total.txt", str(self.total).encode())


def run_loop(evolver, generations=None, seconds=None, problem=None, **options):
    budget = Budget(seconds, generations, StopReason.GENERATIONS)
    problem = {"mode": "count", **(problem or {})}
    return run_generations(evolver, budget, problem=problem, owns=["total.txt"], **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_without_a_directory_has_a_history_and_writes_no_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    totals = run_loop(Counter(), 3)
    assert (totals.stop_reason, totals.generations) == ("generations", 3)
    np.testing.assert_equal(totals.history, {"best": [1, 2, 3], "even": [np.nan, 1, np.nan]})
    assert not list(tmp_path.iterdir())
    assert "total 3.0" in capsys.readouterr().err


@pytest.mark.parametrize("direction", Direction)
def test_run_stops_at_the_target(direction):
    totals = run_loop(Counter(direction.sign), 9, target=4 * direction.sign, direction=direction)
    assert (totals.stop_reason, totals.generations) == ("target", 4)


class Recorder(Callback):
    def __init__(self):
        self.events = []

    def on_run_begin(self, completed_count, best_score):
        self.events.append(("begin", completed_count, best_score))

    def on_generation_end(self, generation, metrics):
        self.events.append(("generation", generation, metrics["best"]))

    def on_new_best(self, score):
        self.events.append(("best", score))

    def on_run_end(self, stop_reason):
        self.events.append(("end", stop_reason))


def test_callbacks_receive_each_event_in_order(tmp_path):
    options = {"directory": tmp_path, "callbacks": [recorder := Recorder()]}
    run_loop(Counter(), 1, **options)
    run_loop(Counter(0), 2, **options)
    assert recorder.events == [
        *[("begin", 0, None), ("generation", 1, 1), ("best", 1), ("end", "generations")],
        *[("begin", 1, 1), ("generation", 2, 1), ("end", "generations")],
    ]


def test_an_exception_in_a_callback_loses_no_generation(tmp_path):
    callback = Callback()
    callback.on_generation_end = lambda generation, metrics: generation == 3 and 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_loop(Counter(), 9, directory=tmp_path, callbacks=[callback])
    run_loop(resumed := Counter(), 4, directory=tmp_path)
    assert resumed.evaluated == [3]


def test_messages_are_emitted_through_logging(caplog):
    with caplog.at_level("INFO", "evolution"):
        run_loop(Counter(), 2)
    assert "Stopped (generations) after 2 generations" in caplog.text


def test_even_the_shortest_time_budget_gives_one_generation():
    assert run_loop(Counter(), seconds=1e-9)[:2] == ("time", 1)


def test_budgets_are_totals_across_resumes(tmp_path):
    slow = Counter()
    slow.evaluate_generation = lambda generation: time.sleep(0.02) or 1.0
    run_loop(slow, 3, directory=tmp_path)
    assert run_loop(Counter(), seconds=0.05, directory=tmp_path)[:2] == ("time", 3)
    totals = run_loop(resumed := Counter(), 5, directory=tmp_path)
    assert resumed.evaluated == [3, 4]
    assert list(totals.history["best"]) == [1, 2, 3, 4, 5]
    events = EventAccumulator(str(tmp_path / "tensorboard/count")).Reload().Scalars("best")
    assert [(event.step, event.value) for event in events] == [(n, n) for n in range(1, 6)]


@pytest.mark.parametrize(
    ("method", "finished"), [("evaluate_generation", 2), ("apply_evaluation", 3)]
)
def test_signal_interrupts_an_evaluation_but_not_an_update(tmp_path, method, finished):
    counter, handler = Counter(), signal.getsignal(number := signal.SIGINT)
    original = getattr(counter, method)

    def call_with_signal(argument):
        if counter.total == 2:
            os.kill(os.getpid(), number)
        return original(argument)

    setattr(counter, method, call_with_signal)
    assert run_loop(counter, 9, directory=tmp_path)[:2] == ("interrupted", finished)
    assert float((tmp_path / "total.txt").read_text()) == finished
    assert signal.getsignal(number) == handler


@pytest.mark.parametrize(
    ("number", "handler"),
    [
        (signal.SIGTERM, signal.SIG_DFL),
        (signal.SIGHUP, signal.SIG_DFL),
        (signal.SIGHUP, signal.SIG_IGN),
    ],
)
def test_termination_signal_saves_and_exits_unless_ignored(tmp_path, request, number, handler):
    before, counter = signal.signal(number, handler), Counter()
    request.addfinalizer(lambda: signal.signal(number, before))
    counter.evaluate_generation = lambda _: (
        (counter.total == 2 and signal.raise_signal(number)) or 1.0
    )
    if handler == signal.SIG_IGN:
        assert run_loop(counter, 4, directory=tmp_path)[:2] == ("generations", 4)
    else:
        with pytest.raises(SystemExit, match=str(128 + number)):
            run_loop(counter, 4, directory=tmp_path)
        assert (tmp_path / "total.txt").read_text() == "2.0"


@pytest.mark.parametrize("method", ["evaluate_generation", "finalize_best"])
def test_signal_does_not_wait_for_finalization(tmp_path, method):
    counter, concluded = Counter(), []

    def maybe_interrupt(name):
        if name == method and counter.total == 2:
            os.kill(os.getpid(), signal.SIGINT)

    counter.evaluate_generation = lambda _: maybe_interrupt("evaluate_generation") or 1.0
    counter.finalize_best = lambda: maybe_interrupt("finalize_best") or concluded.append(True) or {}
    totals = run_loop(counter, 2 if method == "finalize_best" else 9, directory=tmp_path)
    assert (totals[:2], concluded) == (("interrupted", 2), [])
    assert (tmp_path / "total.txt").read_text() == "2.0"


def test_a_crash_between_any_two_files_leaves_a_run_that_resumes(tmp_path, monkeypatch):
    crashes, replace = [], Path.replace

    def replace_and_copy(source, target):
        replace(source, target)
        crashes.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(crashes))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy)
        run_loop(Counter(), 2, directory=tmp_path / "run", keep_every=1)
    assert len(crashes) > 6
    for directory in crashes:
        assert (directory / "total.txt").exists() or not (directory / "checkpoint.npz").exists()
        assert list(run_loop(Counter(), 3, directory=directory, keep_every=1).history["best"]) == [
            1,
            2,
            3,
        ]
        assert len(list((directory / "generations").iterdir())) == 3


def test_an_error_in_an_evaluation_loses_no_generation(tmp_path):
    failing = Counter()
    failing.evaluate_generation = lambda generation: [1.0, 1.0, 1.0][generation]
    with pytest.raises(IndexError):
        run_loop(failing, 9, directory=tmp_path)
    run_loop(resumed := Counter(), 4, directory=tmp_path)
    assert resumed.evaluated == [3]


def test_branch_starts_from_a_retained_generation_without_modifying_it(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run_loop(Counter(), 7, directory=old, keep_every=2, problem={"settings": 1})
    before = read_files(old)
    options = {"directory": new, "branch": Branch(old, 4), "problem": {"settings": 10}}
    assert list(run_loop(Counter(10), 5, **options).history["best"]) == [1, 2, 3, 4, 14]
    run_loop(resumed := Counter(10), 6, **options)
    assert resumed.evaluated == [5]
    assert read_files(old) == before
    with pytest.raises(DirectoryError, match="kept: 2, 4, 6"):
        run_loop(Counter(), 9, branch=Branch(old, 3))
    with pytest.raises(DirectoryError, match="another mode"):
        run_loop(Counter(), 9, branch=Branch(old, 4), problem={"mode": "other"})
    with pytest.raises(DirectoryError, match="another directory"):
        run_loop(Counter(), 9, directory=old, branch=Branch(old, 4), problem={"settings": 1})


def test_a_truncated_or_newer_checkpoint_is_reported(tmp_path, monkeypatch):
    run_loop(Counter(), 2, directory=tmp_path)
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(FormatError, match="Upgrade"):
        run_loop(Counter(), 3, directory=tmp_path)
    file = tmp_path / "checkpoint.npz"
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(FormatError, match=r"checkpoint\.npz is damaged"):
        run_loop(Counter(), 3, directory=tmp_path)


def test_a_directory_rejects_any_branch_but_its_own(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run_loop(Counter(), 4, directory=old, keep_every=2)
    run_loop(Counter(), 3, directory=new, branch=Branch(old, 2))
    for directory, branch in (new, Branch(old, 4)), (new, Branch("nope", 2)), (old, Branch(new)):
        with pytest.raises(DirectoryError, match="another branch"):
            run_loop(Counter(), 9, directory=directory, branch=branch)
    assert run_loop(Counter(), 5, directory=new).generations == 5
    run_loop(latest := Counter(), 6, branch=Branch(new))
    assert latest.evaluated == [5]


def test_missing_checkpoint_preserves_other_files_and_raises_with_a_remedy(tmp_path):
    run_loop(Counter(), 5, directory=tmp_path, keep_every=2)
    (tmp_path / "checkpoint.npz").write_bytes(b"PK")
    with pytest.raises(FormatError, match=r"damaged.*\(2, 4\).*Branch"):
        run_loop(Counter(), 9, directory=tmp_path)
    (tmp_path / "checkpoint.npz").unlink()
    before = read_files(tmp_path)
    with pytest.raises(DirectoryError, match=r"overwrite its generations and total\.txt.*Branch"):
        run_loop(Counter(), 9, directory=tmp_path)
    assert read_files(tmp_path) == before


def test_directory_without_a_checkpoint_accepts_another_configuration(tmp_path):
    failing = Counter()
    failing.evaluate_generation = lambda generation: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_loop(failing, 2, directory=tmp_path, problem={"inputs": 3})
    run_loop(Counter(), 2, directory=tmp_path, problem={"inputs": 2})
    with pytest.raises(DirectoryError, match="inputs"):
        run_loop(Counter(), 2, directory=tmp_path, problem={"inputs": 3})


def test_another_modes_directory_is_rejected_though_it_has_no_checkpoint(tmp_path):
    with RunDirectory.open_for_writing(tmp_path, {"mode": "search"}):
        pass
    with pytest.raises(DirectoryError, match="another mode"):
        run_loop(Counter(), 2, directory=tmp_path)
