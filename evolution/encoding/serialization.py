"""JSON serialization of genomes. Deserialization never imports or runs what the text names."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from evolution.core.errors import FormatError
from evolution.core.validation import check_choice, check_int
from evolution.core.versioning import check_version, wrap_format_errors
from evolution.encoding.complex_edge import ComplexEdge, Link
from evolution.encoding.edge import Edge
from evolution.encoding.fixed_edge import FixedEdge
from evolution.encoding.genes import Choice, FloatRange, Gene, IntRange, to_json_value
from evolution.encoding.leaf import Leaf, UnknownPrimitive, WrapperEdge
from evolution.encoding.mutable_edge import MutableEdge
from evolution.encoding.one_of import OneOf
from evolution.encoding.shared import Shared, transform_genome

FORMAT_VERSION = 1
MAX_BYTES = 2**25
MAX_DEPTH = 50
MAX_EDGES = 100_000

Json = dict[str, Any]

_NAME = "The genome"


def to_json(genome: Edge) -> str:
    """Serialize a genome.

    Args:
        genome: Any edge.

    Returns:
        A versioned JSON document.

    Raises:
        FormatError: If ``genome`` has more than 50 levels or 100,000 edges.
    """
    return json.dumps(to_dict(genome))


def from_json(text: str, custom_objects: Mapping[str, type] | None = None) -> Edge:
    """Deserialize a genome.

    Args:
        text: The result of ``to_json``.
        custom_objects: Classes by name, for the genome's custom Keras layers. An unlisted
            custom primitive resolves to the most recently defined class of its name.

    Returns:
        The genome.

    Raises:
        FormatError: If ``text`` is invalid, too large, or of a newer format version.

    Example:
        >>> from evolution import layers
        >>> from_json(to_json(layers.Conv(8))) == layers.Conv(8)
        True
    """
    with wrap_format_errors(_NAME):
        return from_dict(parse_json(text), custom_objects)


def parse_json(text: str | bytes) -> Any:
    """Parse the JSON ``text``, or raise ``ValueError`` if it is longer than ``MAX_BYTES``."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is longer than {MAX_BYTES:,} bytes.")
    return json.loads(text)


def to_dict(genome: Edge) -> Json:
    """Serialize ``genome`` to JSON-compatible values."""
    writer = _Writer()
    root = writer.write_edge(genome, 1)
    return {"format": FORMAT_VERSION, "motifs": writer.motifs, "root": root}


def collect_custom_classes(genome: Edge) -> dict[str, type]:
    """Return the ``custom_objects`` that ``from_dict`` needs for ``genome`` and its mutants.

    Raises ``ValueError`` if two different classes in ``genome`` have the same name.
    """
    classes: dict[str, type] = {}

    def collect_classes(edge: Edge) -> Edge:
        for cls in edge.list_custom_classes() if isinstance(edge, Leaf) else ():
            if classes.setdefault(cls.__name__, cls) is not cls:
                raise ValueError(
                    f"The space has two different classes named {cls.__name__!r}. Saved models "
                    "and genomes identify a class by its name, so rename one of them."
                )
        return edge

    transform_genome(genome, collect_classes)
    return classes


def from_dict(document: Json, custom_objects: Mapping[str, type] | None = None) -> Edge:
    """Deserialize the result of ``to_dict``. ``from_json`` describes ``custom_objects``."""
    with wrap_format_errors(_NAME):
        check_version(_NAME, document["format"], FORMAT_VERSION)
        reader = _Reader(document["motifs"], custom_objects or {})
        reader.check_size(document["root"], 1)
        return reader.read_edge(document["root"])


class _SizeLimiter:
    """Enforces the size limits. Each use of a motif counts, to prevent exponential expansion."""

    edge_count = 0

    def count_edge(self, depth: int) -> None:
        self.edge_count += 1
        if depth > MAX_DEPTH or self.edge_count > MAX_EDGES:
            raise FormatError(
                f"{_NAME} is too large: one may nest {MAX_DEPTH} levels deep and hold "
                f"{MAX_EDGES:,} edges."
            )


class _Writer(_SizeLimiter):
    def __init__(self) -> None:
        self.motifs: list[Json] = []
        self._indices: dict[int, int] = {}

    def write_edge(self, edge: Edge, depth: int) -> Json:
        self.count_edge(depth)
        body = self._write_body(edge, depth + 1)
        return body | {"name": edge.name} if edge.name else body

    def _write_body(self, edge: Edge, depth: int) -> Json:
        if isinstance(edge, Leaf):
            settings = {key: _write_setting(value) for key, value in edge.settings.items()}
            leaf: Json = {"type": "leaf", "kind": edge.kind, "settings": settings}
            if isinstance(edge, WrapperEdge):
                leaf["edge"] = self.write_edge(edge.edge, depth)
            return leaf
        if isinstance(edge, Shared):
            motif = self.write_edge(edge.motif, depth)
            if self._indices.setdefault(id(edge.motif), len(self.motifs)) == len(self.motifs):
                self.motifs.append(motif)
            return {"type": "shared", "motif": self._indices[id(edge.motif)]}
        if isinstance(edge, OneOf):
            options = [self.write_edge(option, depth) for option in edge.options]
            return {
                "type": "one_of",
                "labels": edge.labels,
                "options": options,
                "index": edge.index,
            }
        if not isinstance(edge, ComplexEdge):
            raise TypeError(f"{edge.label} is neither a primitive nor a graph of edges.")
        body: Json = {
            "type": "fixed" if isinstance(edge, FixedEdge) else "complex",
            "links": [
                link._asdict() | {"edge": self.write_edge(link.edge, depth)} for link in edge.links
            ],
            "merge": edge.merge,
            "next_id": edge.next_id,
        }
        if isinstance(edge, MutableEdge):
            limits = {key: getattr(edge, key) for key in _MUTABLE_LIMITS}
            allowed = [self.write_edge(option, depth) for option in edge.allowed]
            body |= {"type": "mutable", "allowed": allowed, **limits}
        return body


class _Reader(_SizeLimiter):
    def __init__(self, motifs: list[Json], custom_objects: Mapping[str, type]) -> None:
        self._custom_objects = custom_objects
        self._leaf_classes = Leaf.kinds | {
            name: cls
            for name, cls in custom_objects.items()
            if isinstance(cls, type) and issubclass(cls, Leaf)
        }
        self._motifs = motifs
        self._shared: dict[int, Shared] = {}

    def check_size(self, body: Json, depth: int) -> None:
        """Check the size limits of ``body`` first: counting is 100 times faster than building."""
        self.count_edge(depth)
        parts = [link["edge"] for link in body.get("links", ())]
        parts += [*body.get("options", ()), *body.get("allowed", ())]
        if "edge" in body:
            parts.append(body["edge"])
        if "motif" in body:
            parts.append(self._motifs[body["motif"]])
        for part in parts:
            self.check_size(part, depth + 1)

    def read_edge(self, body: Json) -> Edge:
        name = _check_string("a name", body["name"]) if "name" in body else None
        if body["type"] == "leaf":
            settings = {key: _read_setting(value) for key, value in body["settings"].items()}
            if _check_string("a kind", body["kind"]) not in self._leaf_classes:
                return UnknownPrimitive(body["kind"], settings, name=name)
            if "edge" in body:
                settings["edge"] = self.read_edge(body["edge"])
            leaf = self._leaf_classes[body["kind"]].from_settings(settings, name)
            return leaf.bind_classes(self._custom_objects)
        if body["type"] == "shared":
            if (index := body["motif"]) not in self._shared:
                self._shared[index] = Shared(self.read_edge(self._motifs[index]))
            return self._shared[index].copy_with(name=name)
        if body["type"] == "one_of":
            labels = [_check_string("a label", label) for label in body["labels"]]
            options = dict(zip(labels, map(self.read_edge, body["options"]), strict=True))
            return OneOf(options, start=labels[body["index"]], name=name)
        check_choice("an edge's type", body["type"], ("mutable", "fixed", "complex"))
        links = [Link(**link | {"edge": self.read_edge(link["edge"])}) for link in body["links"]]
        for link in links:
            check_int("an edge's id", link.id, low=0)
        start = [(link.start, link.end, link.edge) for link in links]
        graph: ComplexEdge
        if body["type"] == "mutable":
            allowed = [self.read_edge(option) for option in body["allowed"]]
            limits = {key: body[key] for key in _MUTABLE_LIMITS}
            graph = MutableEdge(allowed, start=start, merge=body["merge"], name=name, **limits)
        else:
            kind = FixedEdge if body["type"] == "fixed" else ComplexEdge
            graph = kind(start, merge=body["merge"], name=name)
        return graph.copy_with(next_id=check_int("next_id", body["next_id"])).with_links(links)


_MUTABLE_LIMITS = "min_vertices", "max_vertices", "max_edges"


def _check_string(description: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{description} must be a string, got {value!r}.")
    return value


def _write_setting(setting: Any) -> Json:
    if isinstance(setting, Choice | IntRange | FloatRange):
        return {"gene": type(setting).__name__, **asdict(setting)}
    if isinstance(setting, Gene):
        raise TypeError(f"Only Choice, IntRange and FloatRange can be stored, got {setting!r}.")
    return {"value": setting}


def _read_setting(body: Json) -> Any:
    value = to_json_value(body["value"])
    if "gene" not in body:
        return value
    if body["gene"] == "Choice":
        return Choice(*to_json_value(body["options"]), start=value)
    if body["gene"] == "IntRange":
        return IntRange(body["low"], body["high"], step=body["step"], start=value)
    return FloatRange(body["low"], body["high"], log=body["log"], start=value)
