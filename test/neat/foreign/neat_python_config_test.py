import configparser
import re

import neat as neat_python
import numpy as np
import pytest

from evolution import FormatError, neat
from evolution.neat import foreign
from examples.xor import INPUTS, TARGETS


def read_config(path):
    return foreign.load_neat_python_config(path, warn=False)


def test_a_config_starts_a_run_that_reaches_its_threshold(write_config):
    def compute_fitness(networks):
        return 4 - ((networks(INPUTS)[:, :, 0] - TARGETS) ** 2).sum(axis=1)

    with pytest.warns(UserWarning, match="compatibility_threshold") as caught:
        config = foreign.load_neat_python_config(write_config(pop_size=120, seed=3))
    assert all(name in str(caught[0].message) for name in config.notes)
    result = neat.evolve(compute_fitness, batch=True, verbose=False, **config.arguments)
    assert (result.stop_reason, result.best.score >= 3.9) == ("target", True)
    assert (result.population.size, result.population.seed) == (120, 3)


def test_values_map_to_equivalent_settings(write_config):
    path = write_config(conn_add_prob=0.4, node_delete_prob=0.1, weight_mutate_rate=0.3)
    arguments = read_config(path).arguments
    expected = {
        "inputs": 2,
        "outputs": 1,
        "recurrent": False,
        "add_link_rate": 0.4,
        "prune_link_rate": 0.5,
        "split_link_rate": 0.2,
        "remove_neuron_rate": 0.1,
        "weight_share": 0.4,
        "replace_weight_rate": 0.25,
        "weight_step": (0.5, 0.5),
        "first_weight_size": 1.0,
        "max_weight": 30.0,
        "stagnation": 20,
        "elites": 2,
        "survival_share": 0.2,
    }
    assert {name: arguments[name] for name in expected} == expected


def test_every_setting_of_neat_python_has_an_effect_or_is_reported(
    make_neat_python_config, tmp_path
):
    path, parser = tmp_path / "saved", configparser.ConfigParser()
    make_neat_python_config(
        seed=1, activation_options="sigmoid relu", activation_mutate_rate=0.1
    ).save(path)
    parser.read(path)
    before = read_config(path).arguments
    others = {"True": "False", "False": "True", "max": "mean", "gaussian": "uniform", "sum": "max"}
    others |= {"false": "true", "default": "true", "full_direct": "fs_neat"}
    others |= {"sigmoid": "abs", "sigmoid relu": "abs"}
    settings = [(section, *item) for section in parser.values() for item in section.items()]
    assert len(settings) > 65
    for section, name, value in settings:
        if value in others:
            section[name] = others[value]
        else:
            section[name] = str(float(value) / 2 + 0.01 if "." in value else int(value) + 1)
        with path.open("w") as file:
            parser.write(file)
        config = read_config(path)
        assert config.arguments != before or name in config.notes, name
        assert "no part of" not in config.notes.get(name, "")
        section[name] = value


def test_the_file_that_neat_python_saves_gives_the_same_run(
    make_neat_python_config, write_config, tmp_path
):
    make_neat_python_config().save(tmp_path / "saved")
    assert read_config(tmp_path / "saved").arguments == read_config(write_config()).arguments


def test_only_unsupported_values_are_reported(write_config):
    names = {"aggregation_default": "max", "weight_min_value": 0, "species_fitness_func": "mean"}
    assert names.keys().isdisjoint(read_config(write_config()).notes)
    assert names.keys() <= read_config(write_config(**names)).notes.keys()


def test_unknown_names_and_sections_are_reported(write_config):
    path = write_config(compatibility_excess_coefficient=1.0)
    path.write_text(path.read_text() + "[Game]\nlives = 3\n")
    assert {"compatibility_excess_coefficient", "[Game]"} <= read_config(path).notes.keys()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"no_fitness_termination": True}, False),
        ({"fitness_threshold": "inf"}, False),
        ({"fitness_criterion": "min"}, True),
        ({"fitness_criterion": "mean"}, True),
    ],
)
def test_only_a_threshold_on_the_best_score_is_a_target(changes, named, write_config):
    config = read_config(write_config(**changes))
    assert config.arguments.keys().isdisjoint({"target", "direction"})
    assert ("fitness_threshold" in config.notes) == named


@pytest.mark.parametrize("hidden", [0, 3])
@pytest.mark.parametrize("scheme", neat_python.genome.DefaultGenomeConfig.allowed_connectivity)
def test_initial_topology_matches_neat_python_or_is_reported(
    scheme, hidden, make_neat_python_config, write_config
):
    connection = f"{scheme} 0.6" if "partial" in scheme else scheme
    changes = {"initial_connection": connection, "num_hidden": hidden, "pop_size": 2}
    nodes, links = neat_python.Population(make_neat_python_config(**changes)).population[1].size()
    arguments, notes = read_config(write_config(**changes))
    del arguments["target"]
    converted = neat.Population(**arguments)[0]
    same = (len(converted.neurons), len(converted.links)) == (nodes, links)
    assert same == ("initial_connection" not in notes)


@pytest.mark.parametrize(
    ("default", "rate", "expected"),
    [
        ("lelu", 0, ["leaky_relu"]),
        ("lelu", 0.1, ["leaky_relu", "linear"]),
        ("random", 0, ["linear", "leaky_relu"]),
    ],
)
def test_activations_are_those_reachable_in_neat_python(default, rate, expected, write_config):
    options = {"activation_options": "identity lelu", "activation_mutate_rate": rate}
    arguments = read_config(write_config(activation_default=default, **options)).arguments
    assert arguments["hidden_activations"] == arguments["output_activations"] == expected


def test_every_built_in_activation_can_evolve(write_config):
    names = neat_python.activations.ActivationFunctionSet().functions
    path = write_config(activation_default="random", activation_options=" ".join(names), seed=0)
    arguments = read_config(path).arguments
    del arguments["target"]
    population = neat.Population(**arguments)
    assert len({genome.neurons[0].activation for genome in population}) == len(names)
    assert np.isfinite(population.ask()(INPUTS)).all()


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        str.upper,
        str.lower,
        lambda text: text.replace("\n", "  # 100% sure\n"),
        lambda text: text.replace("\n", " ; café\n").replace("=", ":"),
        lambda text: text.replace("\nnum", "\n\tnum"),
        lambda text: text.replace("True", "yes").replace("= sum", '= "sum"'),
    ],
)
def test_a_config_parses_despite_formatting_differences(retype, write_config):
    path = write_config()
    clean = read_config(path)
    path.write_bytes(retype(path.read_text()).encode())
    assert read_config(path) == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conn_add_prob": 7}, "conn_add_prob must be between 0 and 1, got 7"),
        ({"conn_add_prob": "0,5"}, "conn_add_prob must be a number, got '0,5'"),
        ({"conn_add_prob": None, "con_add_prob": 0.5}, "Did you mean 'conn_add_prob'"),
        ({"pop_size": "1e12"}, "pop_size must be a whole number"),
        ({"pop_size": 10**12}, "pop_size must be between"),
        ({"fitness_threshold": "nan"}, "fitness_threshold must be finite"),
        ({"num_inputs": None}, "lacks num_inputs"),
        ({"feed_forward": "ture"}, "Did you mean 'true'"),
        ({"initial_connection": "partial"}, "the share after initial_connection"),
        ({"activation_default": "my_sinc"}, "got 'my_sinc'"),
        ({"elitism": "2\nelitism = 3"}, "'elitism' in section 'DefaultReproduction' already"),
        ({"elitism": "2\npop_size = 3"}, "pop_size is in two sections"),
        ({"elitism": "2\n[IZGenome]"}, "spiking"),
        ({"elitism": "2\n" + "#" * 2**16}, "longer than 65536 bytes"),
    ],
)
def test_an_invalid_config_is_rejected_by_its_cause(changes, message, write_config):
    with pytest.raises(FormatError, match=re.escape(message)):
        read_config(write_config(**changes))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_reported(encoding, write_config):
    path = write_config()
    comment = "# café\n" if encoding == "cp1252" else ""
    path.write_text(comment + path.read_text(), encoding)
    with pytest.raises(FormatError, match="not UTF-8"):
        read_config(path)
