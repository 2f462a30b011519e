import re
from ast import literal_eval
from dataclasses import asdict
from pathlib import Path

import pytest

from evolution import neat


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"add_link_rat": 0.1}, "no option 'add_link_rat'. Did you mean 'add_link_rate'"),
        ({"add_link_rate": 7}, "add_link_rate must be between 0 and 1, got 7"),
        ({"elites": 1.5}, "elites must be a whole number"),
        ({"threshold": float("nan")}, "threshold must be finite"),
        ({"selection": "tornament"}, "Did you mean 'tournament'"),
        ({"recurrent": "yes"}, "recurrent must be one of"),
        ({"hidden_activations": ["sine"]}, "Did you mean 'sin'"),
        ({"hidden_activations": "Relu"}, "Did you mean 'relu'"),
        ({"recurrent": "False"}, "without quotes"),
        ({"output_activations": []}, "one or more"),
        ({"target_species": (9, 3)}, "target_species"),
        ({"weight_step": 0.5}, "must be a pair"),
    ],
)
def test_invalid_setting_raises_at_every_entry_point(setting, message):
    for call in (
        lambda: neat.Settings(**setting),
        lambda: neat.Settings.paper(**setting),
        lambda: neat.Population(2, 1, **setting),
        lambda: neat.evolve(pytest.fail, inputs=2, outputs=1, **setting),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_keyword_overrides_one_of_the_given_settings():
    population = neat.Population(2, 1, settings=neat.Settings.paper(), elites=4)
    assert population.settings == neat.Settings.paper(elites=4) != neat.Settings(elites=4)


def test_only_settings_that_were_not_chosen_are_replaced_by_context_defaults():
    search = {"substrate": neat.Substrate(neat.line(2), neat.line(1)), "novelty": True}
    chosen = neat.Settings(hidden_activations="sigmoid").replace(stagnation=15)
    settings = neat.Population(2, 1, settings=chosen, **search).settings
    assert settings == chosen.replace(output_activations="linear")


def test_species_limit_is_at_least_the_species_target():
    assert neat.Settings(target_species=(15, 20)).max_species == 20


def test_one_page_lists_every_setting_with_its_default_and_the_papers():
    page = (Path(__file__).parents[2] / "docs/reference/neat-settings.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \| `(.+?)` \|", page, re.MULTILINE)
    for column, settings in (1, neat.Settings()), (2, neat.Settings.paper()):
        assert {row[0]: literal_eval(row[column]) for row in rows} == asdict(settings)
