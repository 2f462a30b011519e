"""Converts a Keras model to a graph of calls, and a subgraph back to a Keras layer."""

from dataclasses import dataclass, field
from typing import Any, Self

from evolution.plan.plan import Shape
from evolution.train.keras_graph import has_graph, retrace_model
from evolution.train.keras_loader import keras


@dataclass(frozen=True)
class Port:
    """The output at ``index`` of ``node``."""

    node: Node
    index: int = 0

    @property
    def shape(self) -> Shape:
        return self.node.shapes[self.index]


@dataclass(eq=False, repr=False)
class Node:
    """A call of a layer or a ``keras.ops`` operation, with ports instead of tensors as arguments.

    ``dominator`` is the nearest single-output node that every path from the input passes through.
    """

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shapes: list[Shape]
    dominator: Node | None = field(init=False, default=None)
    depth: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        if inputs := self.inputs:
            self.depth = 1 + max(node.depth for node in inputs)
            while len(set(inputs)) > 1 or len(inputs[0].shapes) > 1:
                deepest = max(inputs, key=lambda node: node.depth)
                inputs = [(node.dominator or node) if node is deepest else node for node in inputs]
            self.dominator = inputs[0]

    @classmethod
    def create_input(cls, shape: Shape) -> Self:
        """Create the node of an input with ``shape``."""
        return cls(None, (), {}, [shape])

    @property
    def ports(self) -> list[Port]:
        leaves = keras.tree.flatten([self.args, self.kwargs])
        return [leaf for leaf in leaves if isinstance(leaf, Port)]

    @property
    def inputs(self) -> list[Node]:
        return [port.node for port in self.ports]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def list_nodes_after(self, start: Node) -> list[Node]:
        """Return this node and its ancestors after ``start``, in topological order."""
        visited: dict[Node, None] = {}  # A set's order would differ between processes.
        pending = [self]
        while pending:
            if (node := pending.pop()) is not start and node not in visited:
                visited[node] = None
                pending += node.inputs
        return sorted(visited, key=lambda node: node.depth)


def trace_layer(layer: Any, x: Node) -> Node:
    """Return the output node of ``layer`` applied to ``x``. Trainable submodels are inlined."""
    tensor = keras.Input(x.shape)
    tracer = _Tracer({id(tensor): Port(x)})
    output = (
        retrace_model(layer, tensor, tracer.record_call)
        if has_graph(layer)
        else tracer.record_call(layer, tensor)
    )
    ports = [tracer.ports[id(item)] for item in keras.tree.flatten(output)]
    if len(ports) > 1:
        raise ValueError(f"it has {len(ports)} outputs, and a search takes one")
    if len(ports[0].node.shapes) > 1:
        return Node(keras.layers.Identity(), (ports[0],), {}, [ports[0].shape])
    return ports[0].node


def extract_layer(start: Node, end: Node) -> Any:
    """Return a layer, with weights, that computes the output of ``end`` from that of ``start``."""
    nodes = end.list_nodes_after(start)
    if len(nodes) == 1 and isinstance(end.operation, keras.Layer) and _is_plain_call(end):
        return end.operation
    tensors = {Port(start): keras.Input(start.shape, name="input")}
    copies: dict[int, Any] = {}

    def resolve_port(leaf: Any) -> Any:
        return tensors[leaf] if isinstance(leaf, Port) else leaf

    for node in nodes:
        original = node.operation
        if id(original) not in copies:
            # Keras's automatic names depend on the process, but resuming needs a stable genome.
            name = f"{type(original).__name__.lower()}_{len(copies)}"
            config = keras.saving.serialize_keras_object(original)
            config["config"]["name"] = name
            copies[id(original)] = keras.saving.deserialize_keras_object(config)
        args, kwargs = keras.tree.map_structure(resolve_port, (node.args, node.kwargs))
        outputs = keras.tree.flatten(copies[id(original)](*args, **kwargs))
        tensors |= {Port(node, index): tensor for index, tensor in enumerate(outputs)}
        if isinstance(original, keras.Layer):
            copies[id(original)].set_weights(original.get_weights())
    return keras.Model(tensors[Port(start)], tensors[Port(end)], name=_get_subgraph_name(nodes))


class _Tracer:
    """Records calls as nodes. ``ports`` maps the ``id`` of each tensor to its port."""

    def __init__(self, ports: dict[int, Port]) -> None:
        self.ports = ports
        self._live_tensors: list[Any] = []  # The id of a freed tensor could be reused.

    def record_call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        self._live_tensors += (outputs := keras.tree.flatten(result))
        # Keras records these for any layer that takes them, and sets them again on each call.
        kwargs = {
            name: value
            for name, value in kwargs.items()
            if name != "training" and not (name.endswith("mask") and _is_empty(value))
        }
        args, kwargs = keras.tree.map_structure(self._get_port, (args, kwargs))
        node = Node(operation, args, kwargs, [tuple(item.shape[1:]) for item in outputs])
        frozen = getattr(operation, "weights", None) and not operation.trainable_weights
        if has_graph(operation) and not frozen and _is_plain_call(node):
            node = trace_layer(operation, node.inputs[0])
        self.ports |= {id(tensor): Port(node, index) for index, tensor in enumerate(outputs)}
        return result

    def _get_port(self, leaf: Any) -> Any:
        return self.ports[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf


def _is_plain_call(node: Node) -> bool:
    """Return whether the only argument of ``node`` is the only output of another node."""
    is_unary = len(node.args) == 1 and isinstance(node.args[0], Port) and not node.kwargs
    return is_unary and len(node.inputs[0].shapes) == 1


def _is_empty(value: Any) -> bool:
    return all(leaf is None for leaf in keras.tree.flatten(value))


def _get_subgraph_name(nodes: list[Node]) -> str:
    layers = (node.operation.name for node in nodes if isinstance(node.operation, keras.Layer))
    return next(layers, type(nodes[0].operation).__name__.lower())
