"""Edges whose fields are hyperparameters."""

from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Self

from evolution.encoding.edge import Edge, check_edge
from evolution.encoding.genes import Gene, get_value, to_json_value

WIDTHS = ("filters", "units", "output_dim")
"""The names of the hyperparameters that set a layer's channel count."""

OMIT_DEFAULT = {"omit_default": True}
"""Field metadata: leave the default out of ``settings``, so older genomes keep their JSON."""


@dataclass(frozen=True)
class Leaf(Edge):
    """An edge whose dataclass fields are hyperparameters: JSON values or genes."""

    kinds: ClassVar[dict[str, type[Leaf]]] = {}
    """The subclasses by name, for deserialization, which never imports a module."""

    def __init_subclass__(cls) -> None:
        existing = Leaf.kinds.get(cls.__name__, cls)
        if existing.__module__.startswith("evolution.") and existing.__module__ != cls.__module__:
            raise TypeError(f"{cls.__name__} is the name of a built-in layer; choose another.")
        Leaf.kinds[cls.__name__] = cls

    def __post_init__(self) -> None:
        for setting in self._list_setting_fields():
            self.__dict__[setting.name] = to_json_value(getattr(self, setting.name))
        self.validate_settings()

    def validate_settings(self) -> None:
        """Raise ``TypeError`` or ``ValueError`` if a hyperparameter is invalid."""

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], name: str | None) -> Self:
        """Create an edge called ``name`` from its serialized ``settings``."""
        return cls(**settings, name=name)

    @property
    def kind(self) -> str:
        """The class name."""
        return type(self).__name__

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def settings(self) -> dict[str, Any]:
        """The hyperparameters by name, each a constant or a gene."""
        return {
            setting.name: getattr(self, setting.name)
            for setting in self._list_setting_fields()
            if setting.metadata != OMIT_DEFAULT or getattr(self, setting.name) != setting.default
        }

    @property
    def values(self) -> dict[str, Any]:
        """The current value of each hyperparameter, by name."""
        return {name: get_value(setting) for name, setting in self.settings.items()}

    @property
    def genes(self) -> dict[str, Gene[Any]]:
        """The hyperparameters that are genes, by name."""
        return {name: gene for name, gene in self.settings.items() if isinstance(gene, Gene)}

    def with_values(self, **values: Any) -> Self:
        """Return a copy in which some genes have other values.

        Args:
            **values: The new value of each gene, by hyperparameter name.

        Returns:
            The changed edge.

        Raises:
            KeyError: If a name is not that of a gene.
        """
        changed = {name: self.genes[name].with_value(value) for name, value in values.items()}
        return self._replace_settings(changed)

    def list_custom_classes(self) -> tuple[type, ...]:
        """Return the user-defined classes that the serialized form of this edge refers to."""
        return () if type(self).__module__.startswith("evolution.") else (type(self),)

    def bind_classes(self, classes: Mapping[str, type]) -> Self:
        """Return this edge with the class names in its settings resolved from ``classes``."""
        return self

    def check_setting(self, name: str, check: Callable[..., object], *limits: Any) -> None:
        """Call ``check(label, value, *limits)`` on each value of ``name`` other than ``None``."""
        setting = getattr(self, name)
        for value in setting.boundary_values if isinstance(setting, Gene) else [setting]:
            if value is not None:
                check(f"{self.kind}'s {name}", value, *limits)

    def __str__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in self.values.items() if value is not None]
        return f"{self.label}({', '.join(shown)})"

    def _replace_settings(self, changed: Mapping[str, Any]) -> Self:
        return self.from_settings({**self.settings, **changed}, self.name)

    @classmethod
    @cache
    def _list_setting_fields(cls) -> tuple[Field[Any], ...]:
        own_fields = fields(cls)[len(fields(Edge)) :]
        return tuple(setting for setting in own_fields if "part" not in setting.metadata)


@dataclass(frozen=True)
class WrapperEdge(Leaf):
    """An edge with hyperparameters and one inner ``edge``, which mutates like any other."""

    edge: Edge = field(metadata={"part": True})

    def __post_init__(self) -> None:
        check_edge(f"{self.kind}'s edge", self.edge)
        super().__post_init__()

    @property
    def parts(self) -> dict[int, Edge]:
        return {0: self.edge}

    def with_part(self, placement: int, edge: Edge) -> Self:
        return self.copy_with(edge=edge)

    def map_edges(self, function: Callable[[Edge], Edge]) -> Self:
        return self.copy_with(edge=function(self.edge))

    def __str__(self) -> str:
        return f"{super().__str__()} of {self.edge}"

    def _replace_settings(self, changed: Mapping[str, Any]) -> Self:
        return super()._replace_settings({**changed, "edge": self.edge})


@dataclass(frozen=True)
class UnknownPrimitive(Leaf):
    """A placeholder for a stored leaf whose class is not defined, so that its run still opens."""

    stored_kind: str
    stored_settings: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return self.stored_kind

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.stored_settings)
