"""Reads the JSON that neat-python's ``export_network_json`` writes."""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from evolution.core.validation import check_choice, check_float, check_int
from evolution.neat.foreign.conversion import Node, Stage, assemble_genome
from evolution.neat.genes import check_size
from evolution.neat.genome import Genome
from evolution.neat.kernels.activations import STEEPNESS
from evolution.neat.kernels.aggregations import AGGREGATIONS
from evolution.neat.serialization import MAX_BYTES, read_text
from evolution.storage.run_directory import PathLike

_IDENTICAL_ACTIVATIONS = "relu elu selu clamped inv log exp abs hat square cube"
_SCALE_AND_CLAMP = Stage("clamped", 5 / 60)
ACTIVATIONS = {
    "sigmoid": [Stage("steep_sigmoid", 5 / STEEPNESS)],
    "tanh": [Stage("tanh", 2.5)],
    "sin": [_SCALE_AND_CLAMP, Stage("sin", 60.0)],
    "gauss": [Stage("gauss", 5**0.5)],
    "softplus": [_SCALE_AND_CLAMP, Stage("softplus", 60.0), Stage("linear", 0.2)],
    "lelu": [Stage("leaky_relu")],
    "identity": [Stage("linear")],
    **{name: [Stage(name)] for name in _IDENTICAL_ACTIVATIONS.split()},
}
_UNSUPPORTED_TYPES = {"ctrnn": "continuous-time", "iznn": "spiking"}
_ZERO_NODE = Node([Stage("linear")], {})


def load_neat_python_network(path: PathLike) -> Genome:
    """Load a feed-forward or recurrent network exported by neat-python.

    Args:
        path: A file written by ``neat.export.export_network_json``.

    Returns:
        A genome whose network computes the same outputs as ``activate``.

    Raises:
        FormatError: The file is invalid, has a custom function, or is a ``ctrnn`` or ``iznn``
            network.
    """
    return read_text(path, "neat-python network", MAX_BYTES, _parse_network)


def _parse_network(text: str) -> Genome:
    export = json.loads(text)
    recurrent = _check_network_type(export) == "recurrent"
    inputs, outputs = export["topology"]["input_keys"], export["topology"]["output_keys"]
    entries = [entry for entry in export["nodes"] if entry["type"] != "input"]
    check_size(len(entries), len(export["connections"]))
    weights = _read_weights(export["connections"])
    nodes = {entry["id"]: _convert_node(entry, weights.pop(entry["id"], {})) for entry in entries}
    if len(nodes) < len(entries):
        raise ValueError("two of its nodes have the same id.")
    if weights:
        raise ValueError(f"a connection ends at {next(iter(weights))}, which is no node.")
    # neat-python leaves out the nodes that it never computes. They stay 0.
    sources = {source for node in nodes.values() for source in node.weights} if recurrent else set()
    zero_nodes = dict.fromkeys(sources.union(outputs).difference(inputs, nodes), _ZERO_NODE)
    return assemble_genome(inputs, outputs, nodes | zero_nodes, synchronous=recurrent)


def _check_network_type(export: Any) -> str:
    if not isinstance(export, dict) or "network_type" not in export:
        raise ValueError('it lacks "network_type". Write it with neat.export.export_network_json.')
    kind, version = str(export["network_type"]), export["format_version"]
    if str(version).partition(".")[0] != "1":
        raise ValueError(f"it has format_version {version!r}, and Evolution reads version 1.")
    if kind in _UNSUPPORTED_TYPES:
        raise ValueError(
            f"it is a {_UNSUPPORTED_TYPES[kind]} network ({kind}), and Evolution runs only "
            "feed-forward and recurrent ones."
        )
    check_choice("network_type", kind, ("feedforward", "recurrent"))
    return kind


def _read_weights(connections: list[dict[str, Any]]) -> dict[int, dict[int, float]]:
    """Return the weights of the enabled ``connections``, keyed by target and then by source."""
    weights: dict[int, dict[int, float]] = defaultdict(dict)
    for connection in connections:
        source, target = check_int("from", connection["from"]), check_int("to", connection["to"])
        check_choice("enabled", connection["enabled"], (True, False))
        if connection["enabled"]:
            if source in weights[target]:
                raise ValueError(f"it has two connections from {source} to {target}.")
            weights[target][source] = check_float("weight", connection["weight"])
    return weights


def _convert_node(entry: dict[str, Any], weights: dict[int, float]) -> Node:
    check_int("id", entry["id"])
    stages = ACTIVATIONS[_check_built_in(entry, "activation", ACTIVATIONS)]
    aggregation = _check_built_in(entry, "aggregation", (*AGGREGATIONS, "mean"))
    bias, response = check_float("bias", entry["bias"]), check_float("response", entry["response"])
    if aggregation == "product" and not weights:  # There an empty product is 1, and here 0.
        return Node(stages, weights, bias + response)
    return Node(stages, weights, bias, response, aggregation)


def _check_built_in(entry: dict[str, Any], role: str, names: Collection[str]) -> str:
    name = str(entry[role]["name"])
    if entry[role]["custom"]:
        raise ValueError(
            f"node {entry['id']} has the custom {role} {name!r}, whose code is not in the file."
        )
    check_choice(f"node {entry['id']}'s {role}", name, names)
    return name
