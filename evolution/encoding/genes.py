"""Genes: hyperparameters that evolve. A gene is a set of allowed values and a current value."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Integral, Real
from random import Random
from typing import Any, Self

from evolution.core.validation import check_choice, check_float, check_int


class Gene[T](ABC):
    """The base class of ``Choice``, ``IntRange`` and ``FloatRange``. ``value`` is its state."""

    value: T

    @property
    @abstractmethod
    def boundary_values(self) -> Sequence[T]:
        """The values to validate: if they are valid for a hyperparameter, all values are."""

    @abstractmethod
    def sample_value(self, rng: Random) -> T:
        """Return a value drawn uniformly with ``rng``."""

    @abstractmethod
    def sample_neighbor(self, rng: Random) -> T:
        """Return a random value near ``value``, which differs from it unless there is only one."""

    def with_value(self, value: T) -> Self:
        """Return a copy whose current value is ``value``."""
        changed = copy(self)
        changed.__dict__["value"] = value
        return changed


@dataclass(frozen=True, init=False)
class Choice(Gene[Any]):
    """A categorical gene.

    Args:
        *options: The allowed values.
        start: The initial value. Defaults to the first option.

    Raises:
        ValueError: If there are no options, one is a list, or ``start`` is not among them.

    Example:
        >>> Choice(3, 1, 5).value
        3
    """

    options: tuple[Any, ...]
    value: Any

    def __init__(self, *options: Any, start: Any = ...) -> None:
        if not options or any(isinstance(option, list) for option in options):
            raise ValueError(
                f"Choice takes separate arguments, as in Choice(1, 3); got {options!r}."
            )
        value = options[0] if start is ... else start
        check_choice("start", value, options)
        self.__dict__.update(options=to_json_value(options), value=to_json_value(value))

    @property
    def boundary_values(self) -> Sequence[Any]:
        return self.options

    def sample_value(self, rng: Random) -> Any:
        return rng.choice(self.options)

    def sample_neighbor(self, rng: Random) -> Any:
        return rng.choice(
            [option for option in self.options if option != self.value] or [self.value]
        )


@dataclass(frozen=True, init=False)
class IntRange(Gene[int]):
    """An integer gene with the values ``low``, ``low + step``, ... up to ``high``.

    Args:
        low: The smallest value.
        high: The inclusive upper bound.
        step: The difference between consecutive values.
        start: The initial value. Defaults to the median.

    Raises:
        ValueError: If ``high < low``, ``step < 1``, or ``start`` is not one of the values.

    Example:
        >>> IntRange(16, 128, step=16).value
        64
    """

    low: int
    high: int
    step: int
    value: int

    def __init__(self, low: int, high: int, *, step: int = 1, start: int | None = None) -> None:
        low = check_int("low", low)
        high, step = check_int("high", high, low=low), check_int("step", step, low=1)
        values = range(low, high + 1, step)
        value = values[(len(values) - 1) // 2] if start is None else check_int("start", start)
        if value not in values:
            raise ValueError(f"start must be from {low} to {high} in steps of {step}, got {start}.")
        self.__dict__.update(low=low, high=high, step=step, value=value)

    @property
    def options(self) -> range:
        """All allowed values."""
        return range(self.low, self.high + 1, self.step)

    @property
    def boundary_values(self) -> Sequence[int]:
        return self.low, self.options[-1]

    def sample_value(self, rng: Random) -> int:
        return rng.choice(self.options)

    def sample_neighbor(self, rng: Random) -> int:
        options = self.options
        index = options.index(self.value)
        max_distance = max(1, abs(self.value) // (2 * self.step))
        lower, higher = (
            options[max(0, index - max_distance) : index],
            options[index + 1 :][:max_distance],
        )
        sides = [side for side in (lower, higher) if side]
        return rng.choice(rng.choice(sides)) if sides else self.value


@dataclass(frozen=True, init=False)
class FloatRange(Gene[float]):
    """A real-valued gene. Sampled values are rounded to four significant digits.

    Args:
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        log: Whether to sample on a logarithmic scale.
        start: The initial value. Defaults to the midpoint on that scale.

    Raises:
        ValueError: If ``high < low``, ``start`` is out of range, or ``log`` and ``low <= 0``.

    Example:
        >>> FloatRange(0.01, 1, log=True).value
        0.1
    """

    low: float
    high: float
    log: bool
    value: float

    def __init__(
        self, low: float, high: float, *, log: bool = False, start: float | None = None
    ) -> None:
        low = check_float("low", low)
        high = check_float("high", high, low=low)
        if log and low <= 0:
            raise ValueError(f"low must be positive when log=True, got {low}.")
        self.__dict__.update(low=low, high=high, log=log)
        value = (
            self._interpolate_value(0.5)
            if start is None
            else check_float("start", start, low, high)
        )
        self.__dict__["value"] = value

    @property
    def boundary_values(self) -> Sequence[float]:
        return self.low, self.high

    def sample_value(self, rng: Random) -> float:
        return self._interpolate_value(rng.random())

    def sample_neighbor(self, rng: Random) -> float:
        if self.low == self.high:
            return self.value
        low, high, value = map(math.log if self.log else float, (self.low, self.high, self.value))
        position = (value - low) / (high - low)
        return self._interpolate_value(rng.uniform(max(0, position - 0.3), min(1, position + 0.3)))

    def _interpolate_value(self, position: float) -> float:
        """Return the value at ``position``, where 0 is ``low`` and 1 is ``high``."""
        if self.log:
            value = self.low * math.pow(self.high / self.low, position)
        else:
            value = self.low + (self.high - self.low) * position
        return min(max(float(f"{value:.4g}"), self.low), self.high)


def get_value(setting: Any) -> Any:
    """Return the current value of ``setting`` if it is a gene, and otherwise ``setting`` itself."""
    return setting.value if isinstance(setting, Gene) else setting


def to_json_value(value: Any) -> Any:
    """Return ``value`` in a form that JSON preserves: tuples for lists, and no NumPy scalars."""
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(to_json_value, value))
    if value is None or isinstance(value, bool | str | Gene):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    raise TypeError(
        f"A setting must be a number, a string, a list of those or a gene, got {value!r}."
    )
