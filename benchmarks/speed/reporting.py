"""Times of ``show`` and ``report`` on a long run, compared with only parsing its trials."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

import evolution as ev
from benchmarks.speed import Measurement
from benchmarks.speed._inputs import time_python_process, train_run
from evolution.layer_search.serialization import encode_trial
from evolution.storage.run_directory import RunDirectory

_NETWORK_COUNT = 200
_BASELINE_SCRIPT = """
import json, sqlite3, sys
for (text,) in sqlite3.connect(sys.argv[1] + "/run.sqlite").execute("SELECT json FROM records"):
    json.loads(text)
"""


def run_benchmarks(output_directory: Path) -> Iterator[Measurement]:
    for count in 100, 10_000:
        run, size = (
            copy_with_trials(train_run(output_directory, "images"), count),
            f"{count:,} trials",
        )
        baseline = "`sqlite3` and `json`", time_python_process("-c", _BASELINE_SCRIPT, run)
        for command in "show", "report":
            yield Measurement(
                f"`evolution {command}`",
                size,
                time_python_process("-m", "evolution", command, run),
                *baseline,
            )


def copy_with_trials(run: Path, count: int) -> Path:
    """Copy ``run``, extended to ``count`` trials with real genomes and synthetic scores."""
    first, rng, shape = ev.load(run).best, Random(0), ev.load(run).contract.input_shape
    breeder = ev.Study(first.genome, ev.AgingEvolution(), input_shape=shape).breeder
    children = [breeder.child(first.genome, rng) for _ in range(_NETWORK_COUNT)]
    stored = [
        encode_trial(
            replace(first, genome=child.genome, plan=child.plan, mutations=child.mutations)
        )
        for child in children
    ]
    records = {
        number + 1: rng.choice(stored)
        | {"number": number, "parent": rng.randrange(number), "ended": first.ended + number}
        | {"score": first.score * rng.random()}
        for number in range(1, count)
    }
    with RunDirectory.open_for_writing(
        shutil.copytree(run, run.with_name(f"{count}-trials")), {}
    ) as copy:
        copy.commit(records)
    return copy.path
