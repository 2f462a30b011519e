"""The hyperparameters of NEAT, with their defaults and ranges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from evolution.core.validation import check_choice, check_float, check_int, check_keywords
from evolution.generational.result import PARAMETER_ALIASES
from evolution.neat.activations import CODES, check_activation
from evolution.neat.kernels.activations import ACTIVATIONS, MAX_ACTIVATIONS
from evolution.neat.kernels.genes import Records
from evolution.neat.kernels.selection import SELECTIONS, SHARINGS

MAX_NEURONS = 10_000
"""The maximum number of output and hidden neurons in a genome."""
MAX_LINKS = 200_000
MAX_INPUTS = 100_000

LEGACY_VALUES: dict[str, Any] = {}
"""For each setting added after checkpoint version 1 whose default changes the algorithm, the value
that preserves the earlier behavior."""

_MAX_SPECIES = 100_000


def _make_number_field(default: float, low: float = 0, high: float = 1e9) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def _make_probability_field(default: float) -> Any:
    return _make_number_field(default, high=1)


def _make_range_field(low: float, high: float) -> Any:
    return field(default=(low, high), metadata={"span": (1e-9 if type(low) is float else 1, 1e9)})


def _make_choice_field(*choices: object) -> Any:
    """Return a dataclass field that accepts ``choices`` and defaults to the first."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The hyperparameters of NEAT.

    Weight magnitudes are relative. A neuron's *unit* is 4 for ``sigmoid`` and 1 for other
    activations. Its *scale* interpolates between its unit and the mean magnitude of its incoming
    weights.

    Args:
        recurrent: Allow delayed links. A full or layered start then also has a delayed link beside
            each link from an input.
        hidden_activations: The name or names from which a hidden neuron samples its activation.
        output_activations: The same for an output neuron.
        max_hidden: No mutation adds a hidden neuron beyond this many.
        max_links: No mutation adds a link beyond this many.
        max_weight: Mutation and crossover keep weights and biases within plus or minus this.
        size_penalty: Subtracted from the fitness for each neuron and link, in selection only.
        mutate_weights_rate: The probability that a child of one parent has its weights mutated.
        weight_share: The fraction of its weights and biases that then change.
        weight_step: The standard deviation of a change, in scales. Each child samples one from this
            range, on a log scale.
        relative_share: The fraction of a neuron's scale that comes from its incoming weights.
        replace_weight_rate: The probability that a change is a new weight instead.
        new_weight_size: The standard deviation of a new weight, in scales.
        first_weight_size: The standard deviation of a weight in the first generation, in units.
        bias_scale: The scale of initial biases and bias mutations, relative to weights.
        balance_changes: Preserve a neuron's output at rest: its bias offsets a change to a link
            from a sigmoid, and an undelayed link offsets a change to its delayed duplicate.
        speed_scale: The factor on such a paired change. The pair responds to the source's time
            derivative.
        add_link_rate: The probability of a new link. An undelayed one is any that closes no cycle
            and does not start at an output.
        split_link_rate: The probability of a new neuron, on a random link.
        growth_brake: Divides ``split_link_rate`` by ``1 + growth_brake * hidden_count``. Lower it
            for large networks.
        prune_link_rate: The probability that a link is pruned.
        remove_neuron_rate: The probability that a hidden neuron is bypassed and removed, if that
            takes four links at most.
        change_activation_rate: The probability that a neuron samples its activation again.
        keep_split_link_rate: The probability that the link stays, and the new neuron is a *feature*
            neuron parallel to it, with random weights.
        feature_inputs: The number of additional random inputs that a feature neuron samples.
        feature_input_size: The range of the standard deviation of weights into a feature, in units.
        feature_output_size: The same range for the outgoing weight, in scales. One sample sets
            both.
        delayed_link_share: With ``recurrent``, the fraction of new links that are delayed.
        crossover_rate: The probability that a child has two parents.
        crossed_weights_share: Multiplies ``mutate_weights_rate`` for such a child.
        interspecies_rate: The probability that the mate comes from a random species.
        blend_rate: The probability that matching genes lie on the line through the parents.
            Otherwise each comes from either.
        blend_spread: The standard deviation along that line from its middle. The parents are 1
            apart.
        structure_distance: The distance for each link that only one genome has.
        weight_distance: Multiplies the mean difference in weight of the links that both have.
        threshold: The initial compatibility distance within which a genome joins a species.
        threshold_step: The fraction by which ``threshold`` moves per generation while the species
            count is outside ``target_species``.
        target_species: The target range of the species count.
        max_species: At this species count, a genome joins the nearest species. Unless passed, it
            rises to the top of ``target_species``.
        stagnation: A species that has not improved for this many generations gets no offspring,
            unless it holds the best member.
        young_boost: The bonus fraction of offspring for a species that just improved. It falls to 0
            for the most stagnant.
        sharing: Whether the selection weight (merit), from 0 to 1, follows ``'rank'`` or
            ``'score'``. A species' offspring count is proportional to its mean merit.
        pressure: The exponent applied to the merit.
        selection: Within a species: ``'truncation'``, ``'tournament'`` or ``'proportional'`` (to
            merit).
        survival_share: For truncation, the top fraction of a species that reproduces.
        tournament_size: For tournament selection, the number of members compared.
        elites: The number of best members of a species that are copied unchanged.
        elite_species_size: A smaller species has no elites, unless it holds the best member.

    Raises:
        TypeError: A name is unknown, or a value has the wrong type.
        ValueError: A value is out of range.

    Example:
        >>> Settings(elites=2).replace(recurrent=True).given
        {'elites': 2, 'recurrent': True}
    """

    # Networks
    recurrent: bool = _make_choice_field(False, True)
    hidden_activations: Sequence[str] = ("sigmoid",)
    output_activations: Sequence[str] = ("sigmoid",)
    max_hidden: int = _make_number_field(500, high=MAX_NEURONS)
    max_links: int = _make_number_field(MAX_LINKS, low=1, high=MAX_LINKS)
    max_weight: float = _make_number_field(400.0, low=1e-9)
    size_penalty: float = _make_number_field(0.0)

    # Mutation of weights
    mutate_weights_rate: float = _make_probability_field(1.0)
    weight_share: float = _make_probability_field(0.45)
    weight_step: tuple[float, float] = _make_range_field(0.05, 1.5)
    relative_share: float = _make_probability_field(0.9)
    replace_weight_rate: float = _make_probability_field(0.02)
    new_weight_size: float = _make_number_field(1.5)
    first_weight_size: float = _make_number_field(2.0)
    bias_scale: float = _make_number_field(0.1)
    balance_changes: bool = _make_choice_field(True, False)
    speed_scale: float = _make_number_field(10.0)

    # Mutation of structure
    add_link_rate: float = _make_probability_field(0.25)
    split_link_rate: float = _make_probability_field(0.35)
    growth_brake: float = _make_number_field(0.6)
    prune_link_rate: float = _make_probability_field(0.1)
    remove_neuron_rate: float = _make_probability_field(0.02)
    change_activation_rate: float = _make_probability_field(0.03)
    keep_split_link_rate: float = _make_probability_field(1.0)
    feature_inputs: int = _make_number_field(5, high=100)
    feature_input_size: tuple[float, float] = _make_range_field(1.0, 10.0)
    feature_output_size: tuple[float, float] = _make_range_field(0.5, 20.0)
    delayed_link_share: float = _make_probability_field(0.3)

    # Crossover
    crossover_rate: float = _make_probability_field(0.25)
    crossed_weights_share: float = _make_probability_field(0.15)
    interspecies_rate: float = _make_probability_field(0.05)
    blend_rate: float = _make_probability_field(0.9)
    blend_spread: float = _make_number_field(1.25)

    # Species
    structure_distance: float = _make_number_field(1.0)
    weight_distance: float = _make_number_field(0.1)
    threshold: float = _make_number_field(3.0, low=1e-9)
    threshold_step: float = _make_probability_field(0.15)
    target_species: tuple[int, int] = _make_range_field(4, 8)
    max_species: int = _make_number_field(10, low=1, high=_MAX_SPECIES)
    stagnation: int = _make_number_field(15, low=1)
    young_boost: float = _make_number_field(0.3)
    sharing: Literal["rank", "score"] = _make_choice_field(*SHARINGS)
    pressure: int = _make_number_field(6, low=1, high=32)

    # Selection
    selection: Literal["truncation", "tournament", "proportional"] = _make_choice_field(*SELECTIONS)
    survival_share: float = _make_probability_field(0.08)
    tournament_size: int = _make_number_field(5, low=1, high=1000)
    elites: int = _make_number_field(1)
    elite_species_size: int = _make_number_field(5, low=1)

    def __new__(cls, **given: Any) -> Self:
        check_keywords("NEAT", given, cls.__dataclass_fields__, PARAMETER_ALIASES)
        settings = super().__new__(cls)
        vars(settings)["_given"] = tuple(given)
        return settings

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if choices := setting.metadata.get("choices"):
                check_choice(name, value, choices)
                value = choices[choices.index(value)]
            elif limits := setting.metadata.get("range"):
                value = (check_int if setting.type is int else check_float)(name, value, *limits)
            elif limits := setting.metadata.get("span"):
                check = check_int if setting.type == tuple[int, int] else check_float
                value = _check_range(name, value, check, *limits)
            else:
                value = _check_activations(name, value)
            object.__setattr__(self, name, value)
        if "max_species" not in self.given:  # Keeps target_species reachable.
            vars(self)["max_species"] = min(
                max(self.max_species, self.target_species[1]), _MAX_SPECIES
            )

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were passed explicitly, by name.

        Context defaults never replace them.
        """
        return {name: getattr(self, name) for name in vars(self)["_given"]}

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Create the settings of Stanley and Miikkulainen (2002) for a population of 150.

        Args:
            **changes: Settings that override the paper's.

        Returns:
            The settings, with this library's extensions disabled.
        """
        return cls(**_PAPER | changes)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the settings for a checkpoint.

        Returns:
            The resolved value of every setting, by keyword.
        """
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """Read settings that this or an earlier version stored.

        Args:
            record: The result of ``to_dict``. A setting that was added later is absent, and takes
                its value in ``LEGACY_VALUES`` or else its default.

        Returns:
            Settings in which every stored value counts as passed explicitly.

        Raises:
            TypeError: ``record`` has an unknown key.
        """
        return cls(**LEGACY_VALUES | record)

    def replace(self, **changes: Any) -> Self:
        """Create a modified copy.

        Args:
            **changes: The new values, by name.

        Returns:
            The validated settings.
        """
        return type(self)(**self.given | changes)

    def with_only_mutations(self, **rates: float) -> Self:
        """Return a copy in which every mutation rate is 0, except those in ``rates``."""
        return self.replace(**dict.fromkeys(_MUTATION_RATES, 0.0) | rates)

    @cached_property
    def packed(self) -> Records:
        """The settings as a structured array of one record, for the kernels."""
        names = [*dict.fromkeys([*ACTIVATIONS, *self.hidden_activations, *self.output_activations])]
        codes = np.resize([CODES[name] for name in names], MAX_ACTIVATIONS)
        values: dict[str, Any] = {"activation_codes": codes}
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, str):
                values[setting.name] = setting.metadata["choices"].index(value)
            elif setting.name.endswith("_activations"):
                values[setting.name] = sum(1 << names.index(name) for name in value)
            else:
                values[setting.name] = value
        arrays = {name: np.asarray(value) for name, value in values.items()}
        layout = np.dtype([(name, a.dtype, a.shape) for name, a in arrays.items()], align=True)
        return np.array([tuple(values.values())], layout)


def resolve_settings(settings: Settings | None, changes: dict[str, Any]) -> Settings:
    """Return ``settings``, or the defaults if it is ``None``, with ``changes`` applied."""
    if settings is not None and not isinstance(settings, Settings):
        raise TypeError(f"settings must be a neat.Settings, got {settings!r}.")
    settings = settings or _DEFAULTS
    return settings.replace(**changes) if changes else settings


class ActivationNames(NamedTuple):
    """The activation of each output neuron and each hidden neuron of a genome."""

    output: list[str]
    hidden: list[str]


def apply_context_defaults(
    settings: Settings,
    *,
    ancestor: ActivationNames | None,
    cppns: bool = False,
    novelty: bool = False,
) -> Settings:
    """Return ``settings`` with the defaults for CPPNs, novelty or a starting genome.

    ``ancestor`` has the activations of the starting genome. Explicit settings take precedence.
    """
    if cppns and settings.recurrent:
        raise ValueError("A substrate is feed-forward, so it cannot go with recurrent=True.")
    defaults = _get_descendant_defaults(ancestor) if ancestor else {}
    if cppns:
        defaults |= _CPPN_DEFAULTS
    if novelty:
        defaults |= _NOVELTY_DEFAULTS
    return settings.replace(**defaults | settings.given) if defaults else settings


def _get_descendant_defaults(ancestor: ActivationNames) -> dict[str, Any]:
    """Return the defaults that restrict descendants to the activations of ``ancestor``."""
    defaults: dict[str, Any] = {"output_activations": ancestor.output}
    if ancestor.hidden:
        defaults["hidden_activations"] = ancestor.hidden
    if len(set(ancestor.output)) > 1:  # An output could otherwise mutate to another's activation.
        defaults["change_activation_rate"] = 0.0
    return defaults


def _check_range(
    name: str, value: object, check: Callable[..., float], lowest: float, highest: float
) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (low, high), got {value!r}.")
    low = check(f"{name}[0]", value[0], lowest, highest)
    return low, check(f"{name}[1]", value[1], low, highest)


def _check_activations(name: str, value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not names:
        raise TypeError(f"{name} must be one or more names of activations, got {value!r}.")
    for activation in names:
        check_activation(name, activation)
    return tuple(dict.fromkeys(names))


_CPPN_DEFAULTS = {
    # Each gives a kind of regularity: edges, symmetry, repetition and mirroring.
    "hidden_activations": ("tanh", "gauss", "sin", "abs"),
    # Weights take either sign and any size.
    "output_activations": ("linear",),
}
# Novelty is relative to its generation, so stagnation cannot be measured.
_NOVELTY_DEFAULTS = {"stagnation": 10**9}
_DEFAULTS = Settings()
_MUTATION_RATES = (
    "mutate_weights_rate",
    "add_link_rate",
    "split_link_rate",
    "prune_link_rate",
    "remove_neuron_rate",
    "change_activation_rate",
)
_PAPER: dict[str, Any] = {
    "hidden_activations": "steep_sigmoid",
    "output_activations": "steep_sigmoid",
    "mutate_weights_rate": 0.8,
    "weight_share": 1.0,
    "weight_step": (1.0, 1.0),
    "relative_share": 0.0,
    "replace_weight_rate": 0.1,
    "new_weight_size": 1.0,
    "first_weight_size": 1.0,
    "bias_scale": 1.0,
    "balance_changes": False,
    "add_link_rate": 0.05,
    "split_link_rate": 0.03,
    "prune_link_rate": 0.0,
    "remove_neuron_rate": 0.0,
    "keep_split_link_rate": 0.0,
    "growth_brake": 0.0,
    "crossover_rate": 0.75,
    "crossed_weights_share": 1.0,
    "interspecies_rate": 0.001,
    "blend_rate": 0.0,
    "structure_distance": 1.0,
    "weight_distance": 0.4,
    # The paper uses 3, but there a split adds 2 to the distance, and here it adds 3.
    "threshold": 4.5,
    "threshold_step": 0.0,
    "max_species": 1000,
    "stagnation": 15,
    "young_boost": 0.0,
    "sharing": "score",
    "pressure": 1,
    "selection": "truncation",
    "survival_share": 0.2,
    "elites": 1,
    "elite_species_size": 6,
}
