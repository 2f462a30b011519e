"""A categorical choice between edges."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

from evolution.core.validation import check_choice
from evolution.encoding.edge import Edge, check_edge


@dataclass(frozen=True, init=False)
class OneOf(Edge):
    """One of several edges. The search mutates which one is selected.

    Args:
        options: The edges by label, or a list of edges, which are labeled ``"0"``, ``"1"``, ...
        start: The label of the initial option. Defaults to the first.
        name: The key of this choice in ``choices``.

    Raises:
        TypeError: If ``options`` is empty or has a value that is not an edge.
        ValueError: If ``start`` is not a label.

    Example:
        >>> from evolution import layers
        >>> OneOf({"max": layers.MaxPool(), "mean": layers.AveragePool()}, name="pool").choices
        {'pool': 'max'}
    """

    labels: tuple[str, ...]
    options: tuple[Edge, ...]
    index: int

    def __init__(
        self,
        options: Mapping[str, Edge] | Sequence[Edge],
        *,
        start: str | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(options, Sequence):
            options = {str(index): edge for index, edge in enumerate(options)}
        if not isinstance(options, Mapping) or not options:
            raise TypeError(f"OneOf takes a dict or a list of edges, got {options!r}.")
        self.__dict__.update(
            name=name,
            labels=tuple(map(str, options)),
            options=tuple(check_edge("Each option", edge) for edge in options.values()),
        )
        self.__dict__.update(self.choose(self.labels[0] if start is None else start).__dict__)

    @property
    def chosen(self) -> str:
        """The label of the selected option."""
        return self.labels[self.index]

    @property
    def parts(self) -> dict[int, Edge]:
        return {self.index: self.options[self.index]}

    def choose(self, label: str) -> Self:
        """Select an option.

        Args:
            label: One of ``labels``.

        Returns:
            The changed copy.

        Raises:
            ValueError: If ``label`` is unknown.
        """
        check_choice("The option", label, self.labels)
        return self.copy_with(index=self.labels.index(label))

    def with_part(self, placement: int, edge: Edge) -> Self:
        options = (*self.options[:placement], edge, *self.options[placement + 1 :])
        return self.copy_with(options=options)

    def map_edges(self, function: Callable[[Edge], Edge]) -> Self:
        return self.copy_with(options=tuple(map(function, self.options)))

    def _collect_choices(
        self, names: tuple[str, ...], choices: dict[str, str], visited_motifs: set[int]
    ) -> None:
        path = "/".join((*names, self.label))
        keys = (path if number == 1 else f"{path}_{number}" for number in count(1))
        choices[next(key for key in keys if key not in choices)] = self.chosen
        super()._collect_choices(names, choices, visited_motifs)
