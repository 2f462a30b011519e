import json

import pytest
from genomes import create_hierarchy

import evolution as ev
from evolution import layers as L


def test_truncated_json_raises_format_error():
    text = ev.to_json(create_hierarchy())
    for length in range(0, len(text), 997):
        with pytest.raises(ev.FormatError):
            ev.from_json(text[:length])


def test_newer_format_error_suggests_an_upgrade():
    document = json.loads(ev.to_json(L.Conv())) | {"format": 99}
    with pytest.raises(ev.FormatError, match="Upgrade"):
        ev.from_json(json.dumps(document))


def test_a_stored_cycle_raises_format_error():
    document = json.loads(ev.to_json(ev.FixedEdge.chain(L.Conv(), L.Conv(), L.Conv())))
    document["root"]["links"][1]["end"] = 1
    with pytest.raises(ev.FormatError, match="cycle"):
        ev.from_json(json.dumps(document))


def test_a_recursive_motif_raises_format_error():
    loop = {"type": "shared", "motif": 0}
    with pytest.raises(ev.FormatError, match="50 levels"):
        ev.from_json(json.dumps({"format": 1, "motifs": [loop], "root": loop}))


def test_an_unknown_primitive_round_trips_but_does_not_lower():
    text = ev.to_json(L.Dropout(ev.FloatRange(0, 0.5))).replace("Dropout", "Mine")
    genome = ev.from_json(text)
    assert ev.to_json(genome) == text
    with pytest.raises(TypeError, match="does not define the primitive 'Mine'"):
        ev.lower(genome, (4,))
