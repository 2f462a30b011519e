"""Constraints on a network. Each is a function from a Plan to a ``Violation`` or ``None``."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from evolution.core.validation import check_float, check_int, format_suggestion
from evolution.encoding.edge import Edge
from evolution.encoding.leaf import Leaf
from evolution.encoding.shared import transform_genome
from evolution.plan.builder import Primitive
from evolution.plan.plan import Plan, Step

_FAMILIES = (
    "Conv",
    "SeparableConv",
    "DepthwiseConv",
    "UpSampling",
    "ZeroPadding",
    *(f"{scope}{reduction}Pooling" for scope in ("", "Global") for reduction in ("Max", "Average")),
)
_BUILT_IN_LAYERS = {
    "Add",
    "Concatenate",
    *(f"{family}{rank}D" for family in _FAMILIES for rank in (1, 2, 3)),
}


class Violation(NamedTuple):
    """The return value of a constraint that is not satisfied.

    Attributes:
        rule: The name of the constraint, for messages.
        value: The network's value of the constrained quantity.
        limit: The bound that ``value`` is beyond.
    """

    rule: str
    value: float
    limit: float

    @property
    def excess(self) -> float:
        """The distance of ``value`` from ``limit``, as a fraction of ``limit``."""
        return abs(self.value - self.limit) / (abs(self.limit) or 1)

    def __str__(self) -> str:
        return f"{self.rule} is {self.value:,.12g} where the limit is {self.limit:,.12g}"


Constraint = Callable[[Plan], Violation | None]
Kind = type[Primitive] | str
"""A primitive's class, such as ``layers.Conv``, or a Keras class name, such as ``"Conv2D"``."""


def find_violations(plan: Plan, constraints: Iterable[Constraint]) -> list[Violation]:
    """Return the violations of ``constraints`` by ``plan``."""
    results = []
    for constraint in constraints:
        violation: object = constraint(plan)
        if isinstance(violation, Violation):
            results.append(violation)
        elif violation is not None:
            raise TypeError(
                f"The constraint {constraint!r} returned {violation!r}. Return None for a network "
                "that satisfies it, and Violation(rule, value, limit) for one that does not."
            )
    return results


def check_kinds(constraints: Iterable[Constraint], space: Edge) -> None:
    """Raise ``ValueError`` if ``constraints`` name a layer that cannot occur in ``space``."""
    known = {*_BUILT_IN_LAYERS, *Leaf.kinds}

    def collect_kind(edge: Edge) -> Edge:
        if isinstance(edge, Leaf):
            known.add(edge.settings.get("class_name", edge.kind))
        return edge

    transform_genome(space, collect_kind)
    for rule in constraints:
        if isinstance(rule, _CountBound | NeverFollows):
            for kind in (rule.kind, getattr(rule, "after", rule.kind)):
                if isinstance(kind, str) and kind not in known:
                    raise ValueError(
                        f"No layer is called {kind!r}.{format_suggestion(kind, known)}"
                    )


@dataclass(frozen=True)
class _UpperBound:
    limit: float
    plan_attribute: ClassVar[str]

    def __post_init__(self) -> None:
        check_float(f"{type(self).__name__}'s limit", self.limit, low=0)

    @classmethod
    def get_value(cls, plan: Plan) -> int:
        """Return the constrained quantity of ``plan``."""
        return int(getattr(plan, cls.plan_attribute))

    def __call__(self, plan: Plan) -> Violation | None:
        value = self.get_value(plan)
        return Violation(type(self).__name__, value, self.limit) if value > self.limit else None


class MaxParams(_UpperBound):
    """Limits the parameter count, as ``model.count_params()`` reports it.

    Args:
        limit: The maximum number of weights, trainable or not.

    Raises:
        ValueError: If ``limit`` is negative.

    Example:
        >>> from evolution import layers, lower
        >>> print(MaxParams(10)(lower(layers.Dense(4), (3,))))
        MaxParams is 16 where the limit is 10
    """

    plan_attribute = "param_count"


class MaxFlops(_UpperBound):
    """Limits the computation per sample.

    Args:
        limit: The maximum number of FLOPs, at two per multiply-add.

    Raises:
        ValueError: If ``limit`` is negative.
    """

    plan_attribute = "flops"


class MaxDepth(_UpperBound):
    """Limits the number of convolution, dense, recurrent and attention layers on any path.

    Args:
        limit: The maximum depth, including the head.

    Raises:
        ValueError: If ``limit`` is negative.
    """

    plan_attribute = "depth"


@dataclass(frozen=True)
class _CountBound:
    kind: Kind
    limit: int
    sign: ClassVar[int]

    def __post_init__(self) -> None:
        _get_kind_name(self.kind)
        check_int(f"{type(self).__name__}'s limit", self.limit, low=0)

    def __call__(self, plan: Plan) -> Violation | None:
        count = len({_get_instance_id(step, self.kind) for step in plan.steps} - {None})
        if self.sign * count <= self.sign * self.limit:
            return None
        return Violation(f"{type(self).__name__}({_get_kind_name(self.kind)})", count, self.limit)


class MaxCount(_CountBound):
    """Limits the number of layers of one kind.

    Args:
        kind: A primitive class such as ``layers.Conv``, which counts edges of that class, or a
            Keras class name such as ``"Conv2D"``, which counts layers wherever they occur.
        limit: The maximum count.

    Raises:
        TypeError: If ``kind`` is neither a primitive class nor a string.
    """

    sign = 1


class MinCount(_CountBound):
    """Requires a number of layers of one kind.

    Args:
        kind: A primitive class such as ``layers.Conv``, which counts edges of that class, or a
            Keras class name such as ``"Conv2D"``, which counts layers wherever they occur.
        limit: The minimum count.

    Raises:
        TypeError: If ``kind`` is neither a primitive class nor a string.
    """

    sign = -1


@dataclass(frozen=True)
class NeverFollows:
    """Forbids one kind of layer to read the output of another, directly or through a merge.

    Args:
        kind: The later layer: a primitive class, or a Keras class name.
        after: The earlier layer, in the same form.

    Raises:
        TypeError: If either argument is neither a primitive class nor a string.
    """

    kind: Kind
    after: Kind

    def __post_init__(self) -> None:
        _get_kind_name(self.kind)
        _get_kind_name(self.after)

    def __call__(self, plan: Plan) -> Violation | None:
        pairs = set()
        propagated: list[set[str]] = []  # For each step, the instances of ``after`` in its output.
        for step in plan.steps:
            incoming = set[str]().union(*(propagated[i] for i in step.inputs))
            if later := _get_instance_id(step, self.kind):
                pairs |= {(earlier, later) for earlier in incoming - {later}}
            # A block's normalization and activation do not separate it from the next block.
            is_same_edge = any(plan.steps[i].placement == step.placement for i in step.inputs)
            if instance_id := _get_instance_id(step, self.after):
                propagated.append({instance_id})
            else:
                propagated.append(incoming if is_same_edge or not step.primitive else set())
        rule = f"NeverFollows({_get_kind_name(self.kind)}, {_get_kind_name(self.after)})"
        return Violation(rule, len(pairs), 0) if pairs else None


def _get_instance_id(step: Step, kind: Kind) -> str | None:
    """Return the id of the layer or edge of ``kind`` that ``step`` belongs to, if any."""
    if step.kind == kind:
        return step.key
    return step.placement if step.primitive == _get_kind_name(kind) else None


def _get_kind_name(kind: object) -> str:
    if isinstance(kind, str):
        return kind
    if isinstance(kind, type) and issubclass(kind, Primitive):
        return kind.__name__
    raise TypeError(
        f'A kind is a class such as layers.Conv or a Keras name such as "Conv2D", got {kind!r}.'
    )
