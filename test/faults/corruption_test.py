import json
import zipfile

import numpy as np
import pytest

import evolution as ev
from benchmarks.faults.fixtures import VERSION_1_DIRECTORY
from benchmarks.faults.fuzzing import TARGETS, fuzz_reader
from evolution import layers as L
from evolution.encoding import serialization
from evolution.storage.atomic_io import read_arrays
from evolution.storage.checkpoint import Checkpoint


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_corrupt_file_is_rejected_or_read_correctly(target, tmp_path):
    assert fuzz_reader(target, 10 if target.file == "best.keras" else 50, tmp_path / "copy")[
        "rejected"
    ]


def test_population_with_invalid_champion_is_rejected(tmp_path):
    checkpoint = Checkpoint.from_file(VERSION_1_DIRECTORY / "neat/checkpoint.npz")
    checkpoint.values["state"][-1] = []
    (tmp_path / "saved.npz").write_bytes(checkpoint.to_bytes())
    with pytest.raises(ev.FormatError, match=r"saved\.npz"):
        ev.neat.Population.load(tmp_path / "saved.npz")


def test_compressed_archive_is_rejected(tmp_path):
    np.savez_compressed(tmp_path / "bomb.npz", zeros=np.zeros(100_000))
    with pytest.raises(ev.FormatError, match=r"bomb\.npz.*more than its own size"):
        read_arrays(tmp_path / "bomb.npz")


def test_archive_with_corrupt_directory_is_rejected(tmp_path):
    np.savez(file := tmp_path / "weights.npz", kernel=np.ones(3))
    file.write_bytes(file.read_bytes()[:-18] + bytes(18))
    with pytest.raises(ev.FormatError, match="list of contents"):
        read_arrays(file)


def test_oversized_or_pickled_array_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "vast.npz", "w") as archive, archive.open("a.npy", "w") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**15,)}
        np.lib.format.write_array_header_1_0(file, header)
    np.savez(tmp_path / "pickle.npz", a=np.array([{}]))
    for name in "vast", "pickle":
        with pytest.raises(ev.FormatError, match=rf"{name}\.npz"):
            read_arrays(tmp_path / f"{name}.npz")


def test_exponentially_expanding_genome_is_rejected_before_construction(monkeypatch):
    leaf = serialization.to_dict(L.Identity())["root"]
    uses = [{"type": "shared", "motif": index} for index in range(21)]
    doubled = [{"type": "one_of", "labels": ["a", "b"], "options": [use] * 2} for use in uses[:-1]]
    monkeypatch.delattr(serialization._Reader, "read_edge")
    with pytest.raises(ev.FormatError, match="100,000 edges"):
        ev.from_json(json.dumps({"format": 1, "motifs": [leaf, *doubled], "root": uses[-1]}))


@pytest.mark.parametrize(
    ("text", "count", "message"), [("[", 10**6, "too deeply"), (" ", 2**25 + 1, "longer than")]
)
def test_genome_json_depth_and_length_are_limited(text, count, message):
    with pytest.raises(ev.FormatError, match=message):
        ev.from_json(text * count)
