"""Translates a neat-python config to arguments of ``neat.evolve``, and reports the differences."""

import math
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

from evolution.core.validation import check_choice, check_float
from evolution.neat.foreign import neat_python_ini
from evolution.neat.foreign.neat_python_network import ACTIVATIONS
from evolution.neat.serialization import read_text
from evolution.neat.settings import MAX_NEURONS, Settings
from evolution.storage.run_directory import PathLike

MAX_BYTES = 2**16

Values = dict[str, Any]
Notes = dict[str, str]

_RENAMED = {
    "num_inputs": "inputs",
    "num_outputs": "outputs",
    "pop_size": "size",
    "seed": "seed",
    "conn_add_prob": "add_link_rate",
    "conn_delete_prob": "prune_link_rate",
    "node_add_prob": "split_link_rate",
    "node_delete_prob": "remove_neuron_rate",
    "max_stagnation": "stagnation",
    "elitism": "elites",
    "survival_threshold": "survival_share",
}
_OTHER_MUTATIONS = {
    "node_add_prob": "A new neuron goes beside a link, and the chance falls as a genome grows.",
    "node_delete_prob": "The paths through a removed neuron become links.",
    "conn_delete_prob": "The neurons that a removed link cuts off go with it.",
}
_MIN_SCALE, _MAX_SCALE = 1e-9, 1e9  # The range of a size in Settings.
_LIMITS = ("weight_min_value", "weight_max_value")
_ACTIVATION_NAMES = {"sigmoid": "steep_sigmoid", "identity": "linear", "lelu": "leaky_relu"}
_RESCALED = {
    "sigmoid": "sigmoid takes 4.9z, not 5z",
    "tanh": "tanh takes z, not 2.5z",
    "sin": "sin takes z, not 5z",
    "gauss": "gauss is exp(-z**2), not exp(-5 * z**2)",
    "softplus": "softplus is log(1 + exp(z)), with no factors",
}

# Prefixes of the keys that are ignored, with the reason.
_NOT_USED = {
    "reset_on_extinction": "a population never dies out",
    "single_structural_mutation": "each structural mutation is drawn on its own",
    "structural_mutation_surer": "each structural mutation is drawn on its own",
    "weight_init_": "new weights are bell-shaped around 0",
    "bias_": "biases follow the settings of weights",
    "response_": "a neuron has no response factor",
    "time_constant_": "there are no continuous-time neurons",
    "aggregation_": "evolved neurons sum their inputs",
    "enabled_": "links are removed, never disabled",
    "compatibility_": "the distance differs, and its threshold adapts to keep a few species",
    "species_fitness_func": "a species is judged by its best member",
    "species_elitism": "only the best genome's species is spared from stagnation",
    "min_species_size": "a species may shrink to nothing",
}
# The values of those keys that match this library's behavior, and so need no note.
_EQUIVALENT_VALUES: dict[str, tuple[Any, ...]] = {
    "reset_on_extinction": (False,),
    "single_structural_mutation": (False,),
    "structural_mutation_surer": ("default", False),
    "weight_init_mean": (0,),
    "weight_init_type": ("gaussian", "normal"),
    "aggregation_default": ("sum",),
    "aggregation_options": (["sum"],),
    "aggregation_mutate_rate": (0,),
    "enabled_default": (True,),
    "enabled_mutate_rate": (0,),
    "enabled_rate_to_true_add": (0,),
    "enabled_rate_to_false_add": (0,),
    "species_fitness_func": ("max",),
}


class Config(NamedTuple):
    """A translated neat-python config.

    Attributes:
        arguments: Keyword arguments for ``neat.evolve``.
        notes: An explanation for each setting that is ignored or interpreted differently.
    """

    arguments: Values
    notes: Notes


def load_neat_python_config(path: PathLike, *, warn: bool = True) -> Config:
    """Load a neat-python config, for ``neat.evolve(fitness, **config.arguments)``.

    Args:
        path: The config file: UTF-8 text of at most 64 KiB.
        warn: Whether to emit a warning that lists the notes.

    Returns:
        The arguments and the notes.

    Raises:
        FormatError: The file is invalid, has a misspelled name, or needs an unsupported feature.
    """
    config = read_text(path, "neat-python config", MAX_BYTES, _translate_config)
    if warn and config.notes:
        names = defaultdict(list)
        for name, note in config.notes.items():
            names[note].append(name)
        lines = "".join(f"\n  {', '.join(group)}\n      {note}" for note, group in names.items())
        warnings.warn(f"Evolution reads these settings of {path} differently:{lines}", stacklevel=2)
    return config


def _translate_config(text: str) -> Config:
    """Translate ``text``. Each step pops its keys from ``remaining``; the rest get a note."""
    values, unknown = neat_python_ini.parse_config(text)
    remaining = dict(values)
    arguments = {
        translated: remaining.pop(source_name)
        for source_name, translated in _RENAMED.items()
        if source_name in remaining
    }
    notes: Notes = {}
    for step in (
        _translate_termination,
        _translate_start,
        _translate_structure,
        _translate_activations,
        _translate_weight_mutation,
        _translate_weight_limits,
    ):
        step_notes = step(remaining, arguments)
        notes |= {name: note for name, note in step_notes.items() if name in values}
    for name, value in remaining.items():
        if value not in _EQUIVALENT_VALUES.get(name, ()):
            reason = next(
                explanation for start, explanation in _NOT_USED.items() if name.startswith(start)
            )
            notes[name] = f"Not used: {reason}."
    notes |= dict.fromkeys(unknown, "Not used: it is no part of neat-python 2.0's own config.")
    return Config(arguments, notes)


def _translate_termination(remaining: Values, arguments: Values) -> Notes:
    criterion = remaining.pop("fitness_criterion", "max")
    threshold = remaining.pop("fitness_threshold", math.inf)
    if remaining.pop("no_fitness_termination", False) or threshold == math.inf:
        return {}
    if criterion == "max":
        arguments["target"] = check_float("fitness_threshold", threshold)
        return {}
    note = f"Not used: a target is for the best score, not the {criterion}, so the run has none."
    return dict.fromkeys(("fitness_criterion", "fitness_threshold"), note)


def _translate_start(remaining: Values, arguments: Values) -> Notes:
    hidden = remaining.pop("num_hidden", 0)
    scheme, fraction = remaining.pop("initial_connection", ("full", 1.0))
    if scheme == "unconnected" or scheme.startswith("fs_neat") or (fraction < 0.5 and not hidden):
        arguments["start"], result = "sparse", "one link, and no hidden neuron"
        is_equivalent = scheme.startswith("fs_neat") and arguments["outputs"] == 1 and not hidden
    elif hidden:
        arguments["start"], result = [hidden], "every link into and out of one hidden layer"
        arguments["max_hidden"] = min(hidden + Settings.max_hidden, MAX_NEURONS)
        is_equivalent = fraction == 1 and not scheme.endswith("_direct")
    else:
        arguments["start"], result = "full", "every input linked to every output"
        is_equivalent = fraction == 1
    names = ["initial_connection", "num_hidden"] if hidden else ["initial_connection"]
    return {} if is_equivalent else dict.fromkeys(names, f"A first genome has {result}.")


def _translate_structure(remaining: Values, arguments: Values) -> Notes:
    arguments["recurrent"] = not remaining.pop("feed_forward")
    notes = {
        source_name: note
        for source_name, note in _OTHER_MUTATIONS.items()
        if arguments.get(_RENAMED[source_name])
    }
    if arguments.get("elites"):
        arguments["elite_species_size"] = 1
    if arguments["recurrent"]:
        notes["feed_forward"] = "Only delayed links take a step; the others act at once."
    return notes


def _translate_activations(remaining: Values, arguments: Values) -> Notes:
    default, rate = (
        remaining.pop("activation_default", "random"),
        remaining.pop("activation_mutate_rate", 0),
    )
    options, notes = remaining.pop("activation_options", []), {}
    fixed = [] if default in ("random", "none") else [default]
    names = list(dict.fromkeys(fixed + options if rate or not fixed else fixed))
    for name in names:
        check_choice("an activation", name, ACTIVATIONS)
    if names:
        translated = [_ACTIVATION_NAMES.get(name, name) for name in names]
        arguments |= {"hidden_activations": translated, "output_activations": translated}
    arguments["change_activation_rate"] = rate
    if rescaled := "; ".join(_RESCALED[name] for name in names if name in _RESCALED):
        listed_in = "activation_default" if names == fixed else "activation_options"
        notes[listed_in] = f"Here {rescaled}."
    if rate and len(names) > 1:
        notes["activation_mutate_rate"] = "The chance is per genome, not per neuron."
        if fixed:
            notes["activation_default"] = "A new neuron gets any of activation_options."
    return notes


def _translate_weight_mutation(remaining: Values, arguments: Values) -> Notes:
    """Add the weight settings. As in neat-python, all children mutate by absolute steps."""
    arguments |= {"crossed_weights_share": 1.0, "relative_share": 0.0}
    if "weight_init_stdev" in remaining:
        size = remaining.pop("weight_init_stdev")
        arguments |= {"first_weight_size": size, "new_weight_size": size}
    if "weight_mutate_power" in remaining:
        arguments["weight_step"] = (max(remaining.pop("weight_mutate_power"), _MIN_SCALE),) * 2
    if "weight_mutate_rate" in remaining or "weight_replace_rate" in remaining:
        perturbed, replaced = (
            remaining.pop("weight_mutate_rate", 0),
            remaining.pop("weight_replace_rate", 0),
        )
        fraction = arguments["weight_share"] = min(perturbed + replaced, 1.0)
        arguments["replace_weight_rate"] = round(1 - perturbed / fraction, 12) if fraction else 0.0
    return {}


def _translate_weight_limits(remaining: Values, arguments: Values) -> Notes:
    limits = {name: remaining.pop(name) for name in _LIMITS if name in remaining}
    if not limits:
        return {}
    max_weight = arguments["max_weight"] = min(
        max(_MIN_SCALE, *map(abs, limits.values())), _MAX_SCALE
    )
    is_equivalent = list(limits.values()) == [-max_weight, max_weight]
    return (
        {}
        if is_equivalent
        else dict.fromkeys(limits, f"Weights lie between {-max_weight:g} and {max_weight:g}.")
    )
