"""The syntax of neat-python's config file: its sections, its names, and the type of each value."""

import configparser
import difflib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from evolution.core.validation import check_choice, check_float, check_int
from evolution.neat.population import MAX_SIZE
from evolution.neat.settings import MAX_INPUTS, MAX_NEURONS

_SECTIONS = "neat defaultgenome defaultspeciesset defaultstagnation defaultreproduction"
_REQUIRED = ("pop_size", "num_inputs", "num_outputs", "feed_forward")
_TYPO_SIMILARITY = 0.85
_FLAGS = configparser.ConfigParser.BOOLEAN_STATES

Reader = Callable[[str, str], Any]


def parse_config(text: str) -> tuple[dict[str, Any], list[str]]:
    """Return the validated value of each known key, and the unknown keys and sections."""
    texts, unknown = _read_sections(text)
    if texts.get("seed") == "none":  # As neat-python's Config.save writes it.
        del texts["seed"]
    absent = _READERS.keys() - texts.keys()
    for name in [name for name in texts if name not in _READERS]:
        # neat-python lets a genome's section hold any name, so only a likely typo is refused.
        if suggestions := difflib.get_close_matches(name, absent, 1, _TYPO_SIMILARITY):
            raise ValueError(f"{name!r} is no setting. Did you mean {suggestions[0]!r}?")
        unknown.append(name)
    for name in _REQUIRED:
        if name in absent:
            raise ValueError(f"it lacks {name}.")
    values = {name: _READERS[name](name, text) for name, text in texts.items() if name in _READERS}
    return values, unknown


def _read_sections(text: str) -> tuple[dict[str, str], list[str]]:
    """Return the lowercased values of the standard sections, and the other sections' titles."""
    parser = configparser.ConfigParser(
        inline_comment_prefixes=("#", ";"), interpolation=None, default_section=""
    )
    try:  # Stripped, since an indented line would continue the value above it.
        parser.read_file(map(str.strip, text.splitlines()), "the file")
    except configparser.Error as error:
        raise ValueError(str(error)[:500]) from error
    titles = {section: section.strip().lower() for section in parser.sections()}
    if "izgenome" in titles.values():
        raise ValueError("[IZGenome] describes spiking networks, which Evolution does not run.")
    if "defaultgenome" not in titles.values():
        raise ValueError(f"it lacks [DefaultGenome]. Its sections are {parser.sections()[:10]}.")
    texts: dict[str, str] = {}
    others = []
    for section, title in titles.items():
        if title not in _SECTIONS.split():
            others.append(f"[{section}]")
        elif duplicates := texts.keys() & parser[section]:
            raise ValueError(f"{min(duplicates)} is in two sections.")
        else:
            texts |= {name: value.lower().strip("\"'") for name, value in parser[section].items()}
    return texts, others


def _try_parse_number(text: str, kind: type[float]) -> object:
    """Return ``kind(text)``, or ``text`` itself if that fails, for a later check to reject."""
    try:
        return kind(text)
    except ValueError:
        return text


def _parse_int(name: str, text: str, low: int = 0, high: float = 1e9) -> int:
    return check_int(name, _try_parse_number(text, int), low, high)


def _parse_float(name: str, text: str, low: float = -math.inf, high: float = math.inf) -> float:
    return check_float(name, _try_parse_number(text, float), low, high)


def _parse_limit(name: str, text: str) -> float:
    return (
        float(text)
        if _try_parse_number(text, float) in (-math.inf, math.inf)
        else _parse_float(name, text)
    )


def _parse_bool(name: str, text: str) -> bool:
    check_choice(name, text, _FLAGS)
    return _FLAGS[text]


def _parse_string(name: str, text: str) -> str:
    return text


def _parse_bool_or_string(name: str, text: str) -> bool | str:
    return _FLAGS.get(text, text)


def _parse_list(name: str, text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse_choice(choices: str, name: str, text: str) -> str:
    check_choice(name, text, choices.split())
    return text


def _parse_connection(name: str, text: str) -> tuple[str, float]:
    """Return the ``initial_connection`` scheme and the fraction of its links to create."""
    scheme, *rest = text.split() or [""]
    if scheme in ("partial", "partial_direct", "partial_nodirect"):
        return scheme, _parse_probability(f"the share after {name} = {scheme}", " ".join(rest))
    schemes = "unconnected fs_neat fs_neat_nohidden fs_neat_hidden full full_direct full_nodirect"
    return _parse_choice(f"{schemes} partial partial_direct partial_nodirect", name, text), 1.0


_parse_probability, _parse_scale = (
    partial(_parse_float, low=0, high=1),
    partial(_parse_float, low=0, high=1e9),
)
_NUMERIC_GENE: dict[str, Reader] = {
    "init_mean": _parse_float,
    "init_stdev": _parse_scale,
    "init_type": _parse_string,
    "mutate_rate": _parse_probability,
    "mutate_power": _parse_scale,
    "replace_rate": _parse_probability,
    "min_value": _parse_limit,
    "max_value": _parse_limit,
}
_NAMED_GENE: dict[str, Reader] = {
    "default": _parse_string,
    "options": _parse_list,
    "mutate_rate": _parse_probability,
}
_READERS: dict[str, Reader] = {
    "pop_size": partial(_parse_int, low=2, high=MAX_SIZE),
    "fitness_criterion": partial(_parse_choice, "max min mean"),
    "fitness_threshold": _parse_limit,
    "no_fitness_termination": _parse_bool,
    "reset_on_extinction": _parse_bool,
    "seed": partial(_parse_int, high=math.inf),
    "num_inputs": partial(_parse_int, low=1, high=MAX_INPUTS),
    "num_outputs": partial(_parse_int, low=1, high=MAX_NEURONS),
    "num_hidden": partial(_parse_int, high=MAX_NEURONS),
    "feed_forward": _parse_bool,
    "initial_connection": _parse_connection,
    "conn_add_prob": _parse_probability,
    "conn_delete_prob": _parse_probability,
    "node_add_prob": _parse_probability,
    "node_delete_prob": _parse_probability,
    "single_structural_mutation": _parse_bool,
    "structural_mutation_surer": _parse_bool_or_string,
    "enabled_default": _parse_bool_or_string,
    "enabled_mutate_rate": _parse_probability,
    "enabled_rate_to_true_add": _parse_float,
    "enabled_rate_to_false_add": _parse_float,
    "compatibility_disjoint_coefficient": _parse_scale,
    "compatibility_weight_coefficient": _parse_scale,
    "compatibility_threshold": _parse_limit,
    "species_fitness_func": partial(_parse_choice, "max min mean median median2"),
    "max_stagnation": partial(_parse_int, low=1),
    "species_elitism": _parse_int,
    "elitism": _parse_int,
    "survival_threshold": _parse_probability,
    "min_species_size": _parse_int,
    **{
        f"{gene}_{part}": reader
        for gene in ("weight", "bias", "response", "time_constant")
        for part, reader in _NUMERIC_GENE.items()
    },
    **{
        f"{gene}_{part}": reader
        for gene in ("activation", "aggregation")
        for part, reader in _NAMED_GENE.items()
    },
}
