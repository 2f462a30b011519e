"""Times to import, to the first terminal output, and to the first saved model."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import evolution as ev
from benchmarks.speed import Measurement
from benchmarks.speed._inputs import time_python_process, train_run, write_orders_csv

EXAMPLES = Path(__file__).parents[2] / "examples"
_WORD = re.compile(rb"(?<![\[\d;?])[A-Za-z]{3}")  # Not a part of an escape sequence.


def run_benchmarks(output_directory: Path) -> Iterator[Measurement]:
    baseline = "`import numpy`", time_python_process("-c", "import numpy")
    yield Measurement(
        "`import evolution`", "", time_python_process("-c", "import evolution"), *baseline
    )
    yield Measurement(
        "`evolution --help`", "", time_python_process("-m", "evolution", "--help"), *baseline
    )

    run, data = train_run(output_directory, "table"), write_orders_csv(output_directory, 1_000_000)
    commands = {
        "search": [data, "-o", output_directory / "begun"],
        "predict": [run, data],
        "export": [run, output_directory / "begun.onnx"],
        "show": [run],
        "report": [run],
    }
    for name, arguments in commands.items():
        size = "1,000,000 rows" if data in arguments else ""
        seconds = time_first_output("-m", "evolution", name, *arguments)
        yield Measurement(f"First output of `evolution {name}`", size, seconds, *baseline)

    # NEAT's kernels are compiled once, for all later runs.
    time_python_process("-m", "examples.xor", max_repeats=1)
    names = sorted({file.stem for file in EXAMPLES.glob("[!_]*.py")} - {"cifar10"})
    delays = {name: time_first_output("-m", f"examples.{name}") for name in names}
    for name in sorted(names, key=delays.get)[-3:]:
        yield Measurement(
            f"First output of `examples.{name}`", "one of the 3 slowest", delays[name], *baseline
        )

    if (cifar10 := output_directory / "cifar10.npz").exists():
        command = "-m", "examples.cifar10", "--data", cifar10, "--seed", 0, "-o"
        yield Measurement(
            "First output of `examples.cifar10`",
            "",
            time_first_output(*command, output_directory / "c"),
            *baseline,
        )
        with run_in_terminal(*command, run := output_directory / "cifar10") as reader:
            start = time.perf_counter()
            while not (run / "best.keras").exists():
                if select.select([reader], [], [], 0.05)[0]:  # A full terminal buffer blocks it.
                    os.read(reader, 10_000)
            seconds = time.perf_counter() - start
        with np.load(cifar10) as data:
            accuracy = np.mean(ev.load(run).predict(data["x_test"]) == data["y_test"].ravel())
        yield Measurement(
            f"Its first `best.keras`, {accuracy:.0%} accuracy", "10-minute budget", seconds
        )


def time_first_output(*arguments: object) -> float:
    """Return the seconds until Python, run with ``arguments``, prints a word to its terminal."""
    with run_in_terminal(*arguments) as reader:
        start, output = time.perf_counter(), b""
        while not _WORD.search(output):
            output += os.read(reader, 1000)
        return time.perf_counter() - start


@contextmanager
def run_in_terminal(*arguments: object) -> Iterator[int]:
    """Run Python with ``arguments``, yield its terminal's descriptor, and kill it on exit."""
    reader, terminal = pty.openpty()
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": terminal, "stderr": terminal, "start_new_session": True}
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        subprocess.Popen(
            command, env=os.environ | {"TMPDIR": temporary_directory}, **options
        ) as process,
    ):
        os.close(terminal)
        try:
            yield reader
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            os.close(reader)
