"""Corrupts stored files at random. A reader must raise ``FormatError`` or return a valid value."""

import io
import json
import math
import re
import shutil
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

import evolution as ev
from benchmarks.faults.fixtures import FOREIGN_DIRECTORY, INPUT_SHAPE, ROOT, VERSION_1_DIRECTORY
from evolution import neat, weights
from evolution.neat import foreign
from evolution.storage.atomic_io import pack_arrays, read_arrays
from evolution.storage.checkpoint import Checkpoint

_INVALID_VALUES = [None, True, -1, 0, 1, 3, 2**31, 10**30, 10**400, 0.5, 1e308, math.inf, math.nan]
_INVALID_VALUES += ["", "x", "relu", [], [0], [[]], [None, None], {}, {"x": 1}]

Corruption = Callable[[bytes, Random], bytes]


class FuzzTarget(NamedTuple):
    """A ``file`` in ``directory``, with the functions that ``corrupt`` and ``read`` it.

    If ``exact``, a corrupt file that is not rejected must give the same value as the original.
    """

    name: str
    directory: Path
    file: str
    corrupt: Corruption
    read: Callable[[Path], Any]
    exact: bool = False


def fuzz_reader(
    target: FuzzTarget, round_count: int, output_directory: Path, seed: int = 0
) -> Counter[str]:
    """Read ``round_count`` corrupt copies of ``target``, and return the count of each outcome."""
    file = shutil.copytree(target.directory, output_directory) / target.file
    original_content, expected, counts = file.read_bytes(), target.read(file), Counter[str]()
    for round_index in range(round_count):
        file.write_bytes(target.corrupt(original_content, Random(f"{seed} {round_index}")))
        start_time = time.process_time()
        try:
            actual = target.read(file)
            assert not target.exact or actual == expected, (
                "The corrupt file gave a different value."
            )
            counts["read"] += 1
        except Exception as error:
            # A reader that takes a string cannot name the file.
            names_file = str(file) in str(error) or target.read in (_read_layer_genome, _read_plan)
            if not (isinstance(error, ev.FormatError) and names_file):
                error.add_note(f"{target.name}, seed {seed}, round {round_index}")
                raise
            counts["rejected"] += 1
        counts["maximum seconds"] = max(
            counts["maximum seconds"], round(time.process_time() - start_time, 2)
        )
    return counts


def corrupt_bytes(content: bytes, rng: Random) -> bytes:
    """Return ``content`` truncated, with one bit flipped, or with a range of bytes zeroed."""
    offset, zeros = rng.randrange(len(content)), bytes(rng.choice([1, 16, 512]))
    before, flipped = (
        content[:offset],
        bytes([content[offset] ^ 1 << rng.randrange(8)]) + content[offset + 1 :],
    )
    return before + rng.choice([b"", flipped, flipped, zeros + content[offset + len(zeros) :]])


def corrupt_json(content: bytes, rng: Random) -> bytes:
    """Return ``content`` with a JSON value replaced, deleted or duplicated, or corrupt bytes."""
    if rng.random() < 0.1:
        return corrupt_bytes(content, rng)
    entries = [*_iterate_entries(document := json.loads(content))]
    (container, key), (other_container, other_key) = rng.choice(entries), rng.choice(entries)
    if (random_value := rng.random()) < 0.15:
        del container[key]
    elif random_value < 0.25 and isinstance(container, list):
        container.append(container[key])
    else:
        container[key] = (
            json.loads(json.dumps(other_container[other_key]))
            if random_value < 0.4
            else rng.choice(_INVALID_VALUES)
        )
    return json.dumps(document).encode()


def corrupt_tokens(content: bytes, rng: Random) -> bytes:
    """Return ``content`` with a whitespace-separated token replaced, or with corrupt bytes."""
    if rng.random() < 0.2:
        return corrupt_bytes(content, rng)
    tokens = [*re.finditer(rb"\S+", content)]
    token, replacement = (
        rng.choice(tokens),
        rng.choice([str(rng.choice(_INVALID_VALUES)).encode(), rng.choice(tokens)[0]]),
    )
    return content[: token.start()] + replacement + content[token.end() :]


def corrupt_checkpoint(content: bytes, rng: Random) -> bytes:
    """Return a valid archive like ``content`` in which the header or one array is invalid."""
    arrays = dict(np.load(io.BytesIO(content)))
    if rng.random() < 0.5:
        header = corrupt_json(arrays["header.json"].tobytes(), rng)
        return pack_arrays(arrays | {"header.json": np.frombuffer(header, np.uint8)})
    array = arrays.pop(name := rng.choice(sorted(arrays)))
    scrambled = np.frombuffer(rng.randbytes(array.nbytes), array.dtype).reshape(array.shape)
    invalid_arrays = [
        array[1:],
        array[::-1],
        array[None],
        array[:0],
        scrambled,
        np.array(1),
        np.array(["x"]),
    ]
    return pack_arrays(arrays | ({name: rng.choice(invalid_arrays)} if rng.random() < 0.9 else {}))


def _iterate_entries(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and key of every nested element of the JSON ``value``."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _iterate_entries(value[key])


def _read_search(file: Path) -> Any:
    result = ev.load(file.parent)
    return str(result), [trial.to_dict() for trial in result.trials]


def _read_model_weights(file: Path) -> Any:
    return [array.tobytes() for array in ev.load(file.parent).model.get_weights()]


def _read_array_contents(file: Path) -> Any:
    return {
        name: (array.dtype, array.shape, array.tobytes())
        for name, array in read_arrays(file).items()
    }


def _read_checkpoint(file: Path) -> Any:
    return Checkpoint.from_file(file).values, _read_array_contents(file)


def _run_generation(file: Path) -> None:
    """Load the NEAT run that contains ``file``, and evolve it for one generation."""
    with suppress(ev.SearchError):  # A run may have no champion.
        population = neat.load(file.parent).population
        population.tell(population.ask()(np.zeros((1, population.inputs)))[:, 0, 0])


def _read_weights_result(file: Path) -> None:
    with suppress(ev.SearchError):
        str(weights.load(file.parent))


def _read_layer_genome(file: Path) -> None:
    genome = ev.from_json(file.read_text(errors="replace"))
    assert ev.from_json(ev.to_json(genome)) == genome
    str(genome), genome.choices
    with suppress(TypeError, ev.ShapeError):  # A primitive may be unknown, or may not fit.
        ev.lower(genome, INPUT_SHAPE)


def _read_plan(file: Path) -> None:
    with suppress(json.JSONDecodeError, UnicodeError):
        plan = ev.Plan.from_list(json.loads(file.read_bytes()))
        str(plan), plan.fingerprint, plan.depth


def _read_config(file: Path) -> None:
    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # About unsupported settings.
        foreign.load_neat_python_config(file)


def _run_network(load: Callable[[Path], Any], file: Path) -> None:
    """Load a genome from ``file`` with ``load``, and evaluate its network once."""
    network = load(file).network()
    network(np.zeros(network.inputs))


def _create_genome_target(
    name: str, directory: Path, file: str, corrupt: Corruption, load: Any
) -> FuzzTarget:
    return FuzzTarget(name, directory, file, corrupt, partial(_run_network, load))


_LAYERS, _NEAT, _WEIGHTS, _GENOMES = (
    VERSION_1_DIRECTORY / name for name in ("layers", "neat", "weights", "genomes")
)
TARGETS = [
    FuzzTarget("database", _LAYERS, "run.sqlite", corrupt_bytes, _read_search, exact=True),
    FuzzTarget(
        "weights", _LAYERS, "weights/00000.npz", corrupt_bytes, _read_array_contents, exact=True
    ),
    FuzzTarget("best.keras", _LAYERS, "best.keras", corrupt_bytes, _read_model_weights, exact=True),
    FuzzTarget("checkpoint", _NEAT, "checkpoint.npz", corrupt_bytes, _read_checkpoint, exact=True),
    FuzzTarget(
        "values of a NEAT checkpoint", _NEAT, "checkpoint.npz", corrupt_checkpoint, _run_generation
    ),
    FuzzTarget(
        "values of a weights checkpoint",
        _WEIGHTS,
        "checkpoint.npz",
        corrupt_checkpoint,
        _read_weights_result,
    ),
    FuzzTarget(
        "best.keras of weights",
        _WEIGHTS,
        "best.keras",
        corrupt_bytes,
        _read_model_weights,
        exact=True,
    ),
    FuzzTarget("layer genome", _GENOMES, "layers.json", corrupt_json, _read_layer_genome),
    FuzzTarget("Plan", _GENOMES, "plan.json", corrupt_json, _read_plan),
    _create_genome_target("NEAT genome", _GENOMES, "neat.json", corrupt_json, neat.Genome.load),
    _create_genome_target(
        "HyperNEAT genome", _GENOMES, "hyper.json", corrupt_json, neat.HyperGenome.load
    ),
    _create_genome_target(
        "MultiNEAT genome",
        FOREIGN_DIRECTORY,
        "multineat.txt",
        corrupt_tokens,
        foreign.load_multineat_genome,
    ),
    _create_genome_target(
        "neat-python network",
        FOREIGN_DIRECTORY,
        "neat-python.json",
        corrupt_json,
        foreign.load_neat_python_network,
    ),
    FuzzTarget(
        "neat-python config", ROOT / "examples", "config-xor.ini", corrupt_tokens, _read_config
    ),
]
