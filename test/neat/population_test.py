import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolution.core.errors import FormatError, GraphError, SearchError
from evolution.neat import Genome, Population

PAIR = np.repeat([0, 1], 50)


def make_two_species(scores, **changes):
    """Return a population whose two halves are species, and its ranking by ``scores``."""
    population = Population(2, 1, size=100, seed=0, **changes)
    ranking = population.rank(scores)
    population.group(ranking, PAIR)
    return population, ranking


def test_each_start_has_its_topology():
    assert {(g.size, g.depth) for g in Population(3, 2, seed=0)} == {(6, 1)}
    assert {(g.size, g.depth) for g in Population(3, 2, start=[4, 2], seed=0)} == {(6 + 24, 3)}
    sparse = Population(3, 2, start="sparse", seed=0)
    assert {genome.size for genome in sparse} == {1}
    assert len({genome.links[0].innovation for genome in sparse}) == 6
    own = Genome(3, 2, links=[(0, 3, 0.25)])
    descendants = Population(3, 2, start=own, seed=0)
    assert descendants[0] == own
    assert len(set(descendants)) > 75


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start": "ful"}, ValueError, "Did you mean 'full'"),
        ({"start": "best.json"}, TypeError, "Genome.load"),
        ({"start": [0]}, ValueError, "width"),
        ({"start": [5000, 5000]}, GraphError, "at most"),
        ({"start": [30, 30], "size": 1_000_000}, ValueError, "genes"),
        ({"start": Genome(3, 1)}, ValueError, "2 inputs"),
        ({"start": Genome(2, 1, links=[(2, 2, 1, True)])}, GraphError, "recurrent=True"),
        ({"size": 1}, ValueError, "size"),
        ({"direction": "min"}, ValueError, "direction"),
    ],
)
def test_an_invalid_start_is_reported(options, error, message):
    with pytest.raises(error, match=message):
        Population(2, 1, **options)


def test_hidden_and_output_neurons_are_limited_to_their_own_activations(make_mutated_population):
    population = make_mutated_population(
        hidden_activations=["sin", "gauss"], output_activations="tanh"
    )
    assert {n.activation for g in population for n in g.neurons[:2]} == {"tanh"}
    assert {n.activation for g in population for n in g.neurons[2:]} == {"sin", "gauss"}


@settings(max_examples=25)
@given(st.integers(0, 999), st.booleans(), st.sampled_from(["full", "sparse", [2, 2]]))
def test_breeding_makes_no_cycle_and_keeps_every_invariant(
    make_mutated_population, seed, recurrent, start
):
    population = make_mutated_population(
        generations=60, size=10, seed=seed, recurrent=recurrent, start=start
    )
    rows = np.ones((2, 3))
    for genome in population:
        rebuilt = Genome.from_json(genome.to_json())  # Checks all, and derives the wiring anew.
        assert rebuilt == genome
        assert recurrent or not genome.recurrent
        np.testing.assert_array_equal(rebuilt.network()(rows), genome.network()(rows))


def test_genomes_stay_within_their_limits(make_mutated_population):
    population = make_mutated_population(max_hidden=2, max_links=20, max_weight=0.5, recurrent=True)
    assert max(len(genome.hidden) for genome in population) == 2
    assert max(len(genome.links) for genome in population) == 20
    assert max(abs(link.weight) for genome in population for link in genome.links) == 0.5


@pytest.mark.parametrize("size", [2, 3, 37])
@pytest.mark.parametrize("selection", ["truncation", "tournament", "proportional"])
def test_population_size_is_exact_at_any_threshold(make_mutated_population, size, selection):
    low = {"threshold": 1e-9, "threshold_step": 0, "max_species": 1000, "stagnation": 2}
    population = make_mutated_population(
        size=size, generations=100, selection=selection, elites=3, **low
    )
    assert len(population.ask()) == population.species["size"].sum() == size


def test_the_threshold_moves_until_the_species_are_in_range(make_mutated_population):
    for threshold in 0.01, 1000:
        options = {"threshold": threshold, "target_species": (6, 9), "max_species": 100}
        counts = [
            len(make_mutated_population(size=100, generations=n, **options).species)
            for n in (1, 80)
        ]
        assert not 3 <= counts[0] <= 14
        assert 3 <= counts[1] <= 14


@pytest.mark.parametrize("threshold", [1e-9, 4, 8])
def test_a_genome_joins_the_first_species_within_the_threshold_or_beyond_the_cap_the_nearest(
    make_mutated_population, threshold
):
    population = Population(3, 2, size=60, seed=0, threshold=threshold, max_species=5)
    population.genomes = make_mutated_population(size=60, generations=4).genomes
    founders, expected = [], []
    for genome in population:
        gaps = np.array([genome.distance(founder) for founder in founders])
        if (gaps < threshold).any():
            expected.append(np.argmax(gaps < threshold))
        elif len(founders) == 5:
            expected.append(gaps.argmin())
        else:
            expected.append(len(founders))
            founders.append(genome)
    assert population.speciate(population.rank(-np.arange(60))).tolist() == expected


def test_species_age_resets_on_improvement_and_young_species_get_a_bonus():
    population, ranking = make_two_species(np.ones(100), young_boost=1.0)
    population.group(ranking, PAIR)
    population.group(population.rank(1 + PAIR), PAIR)
    assert population.species["age"].tolist() == [2, 0]
    assert population.share(ranking) == pytest.approx([100 / 3, 200 / 3], abs=1)


def test_a_stagnant_species_has_no_offspring_unless_it_holds_the_best():
    population, ranking = make_two_species(1 + PAIR, stagnation=2)
    for breeds in True, True, False:
        assert (population.share(ranking) > 0).tolist() == [breeds, True]
        population.group(ranking, PAIR)


def test_the_best_genome_is_copied_unchanged(make_mutated_population):
    population = make_mutated_population(elite_species_size=1000)
    best = population[11]
    population.tell(np.arange(30) == 11)
    assert best in list(population)


@pytest.mark.parametrize(
    ("options", "mean_rank"),
    [
        ({"selection": "truncation", "survival_share": 0.2}, 0.1),
        ({"selection": "tournament", "tournament_size": 3}, 1 / 4),
        ({"selection": "proportional", "pressure": 1}, 1 / 3),
    ],
)
def test_each_selection_method_has_its_expected_distribution(options, mean_rank):
    population = Population(1, 1, size=4000, seed=0, crossover_rate=0, **options)
    ranking = population.rank(-np.arange(4000))
    population.group(ranking, np.zeros(4000, int))
    parents = population.select(ranking, [4000])
    assert parents[:, 0].mean() / 4000 == pytest.approx(mean_rank, abs=0.015)


def test_mates_share_a_species_and_the_fitter_comes_first():
    population, ranking = make_two_species(np.arange(100), interspecies_rate=0, elites=0)
    first, second = population.select(ranking, [50, 50]).T
    assert (PAIR[first] == PAIR[second]).all()
    assert (first >= second).all()
    assert (first > second).any()


def test_ties_are_broken_by_size_then_index(make_mutated_population):
    population = make_mutated_population(size=300, generations=8)
    scores = np.random.default_rng(0).choice([np.nan, 0, 1, 2], 300, p=[0.1, 0.8, 0.09, 0.01])
    expected = np.lexsort([[genome.size for genome in population], -scores])
    assert population.rank(scores).order.tolist() == expected.tolist()


def test_size_penalty_changes_the_ranking_but_not_the_best_score(
    make_mutated_population,
):
    population = make_mutated_population(size_penalty=2.0)
    sizes = np.array([genome.size for genome in population])
    assert sizes[population.rank(sizes).order[0]] == sizes.min() < sizes.max()
    population.tell(sizes)
    assert population.best.score == sizes.max()


@pytest.mark.parametrize("sharing", ["rank", "score"])
@pytest.mark.parametrize("sign", [1, -1])
def test_negative_and_infinite_scores_are_accepted_and_nan_is_never_best(sharing, sign):
    direction = "maximize" if sign > 0 else "minimize"
    population = Population(2, 1, size=4, seed=0, sharing=sharing, direction=direction)
    population.tell([np.nan] * 4)
    with pytest.raises(SearchError, match="NaN"):
        _ = population.best
    for scores, best in [
        ([np.nan, -np.inf, np.nan, np.nan], -np.inf),
        ([np.nan, -5, -np.inf, -2], -2),
        ([-1e308, 1e308, np.nan, 0], 1e308),
        ([np.nan, np.inf, -np.inf, 0], np.inf),
    ]:
        population.tell(sign * np.array(scores))
        assert population.best.score == sign * best


def test_the_individual_steps_equal_tell(compute_xor_error):
    told, stepped = (Population(2, 1, seed=0, direction="minimize") for _ in range(2))
    for _ in range(5):
        told.tell(compute_xor_error(told.ask()))
        ranking = stepped.rank(stepped.note(compute_xor_error(stepped.ask())))
        stepped.group(ranking, stepped.speciate(ranking))
        stepped.reproduce(stepped.select(ranking, stepped.share(ranking)))
    assert list(told) == list(stepped)
    assert told.best == stepped.best


def test_tell_without_ask_raises(compute_xor_error):
    population = Population(2, 1, seed=0)
    population.tell(scores := compute_xor_error(population.ask()))
    with pytest.raises(ValueError, match="ask again"):
        population.tell(scores)
    population.tell([compute_xor_error(genome.network()) for genome in population])
    assert population.generation == 2


@pytest.mark.parametrize("outputs", [("linear", "linear"), ("linear", "tanh")])
def test_the_descendants_of_a_start_keep_its_activations(outputs):
    neurons = [(1, outputs[0]), (2, outputs[1]), (3, "relu")]
    start = Genome(1, 2, neurons=neurons, links=[(0, 3), (3, 1), (3, 2)])
    population = Population(1, 2, start=start, size=30, seed=0, survival_share=1.0)
    for scores in np.random.default_rng(0).random((40, 30)):
        population.tell(scores)
    for genome in [*population, *(start.mutate(seed=seed) for seed in range(100))]:
        assert [n.activation for n in genome.neurons] == [*outputs, *["relu"] * len(genome.hidden)]


def test_sizes_used_by_kernels_are_read_only():
    population = Population(2, 1, seed=0)
    networks = population.ask()
    for thing in population, population[0], networks, networks[0]:
        for name in "inputs", "outputs", *["size"] * (thing is population):
            with pytest.raises(AttributeError):
                setattr(thing, name, 5000)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p, r: p.tell([1.0] * 99), "100 scores"),
        (lambda p, r: p.tell([None] * 100), "must be numbers"),
        (lambda p, r: p.speciate(r._replace(order=r.order * 0)), "each member once"),
        (lambda p, r: p.share(r._replace(merit=r.merit[:5])), "merit"),
        (lambda p, r: p.share(r._replace(merit=r.merit * np.nan)), "merit"),
        (lambda p, r: (r.order.put(0, 10**9), p.speciate(r)), "order must be between"),
        (lambda p, r: (r.merit.fill(-1), p.select(r, [50, 50])), "merit"),
        (lambda p, r: p.species["size"].fill(10**6), "read-only"),
        (lambda p, r: p.group(r, PAIR - 1), "labels must be between"),
        (lambda p, r: p.select(r, [50, 49]), "sum to 100"),
        (lambda p, r: p.select(r, [100]), "shape"),
        (lambda p, r: p.reproduce(np.full((100, 2), 100)), "parents must be between"),
        (lambda p, r: p.reproduce(np.full((100, 2), -1)), "parents must be between"),
    ],
)
def test_steps_reject_invalid_kernel_arguments(step, message):
    with pytest.raises((ValueError, TypeError), match=message):
        step(*make_two_species(np.arange(100)))


def test_a_saved_population_continues_exactly_and_saving_changes_nothing(
    make_mutated_population, tmp_path
):
    unsaved, saved = (
        make_mutated_population(recurrent=True),
        make_mutated_population(recurrent=True),
    )
    saved.save(tmp_path / "population.npz")
    loaded = Population.load(tmp_path / "population.npz")
    for scores in np.random.default_rng(0).random((10, 30)) / 2:
        for population in unsaved, saved, loaded:
            population.tell(scores)
    for population in saved, loaded:
        assert list(population) == list(unsaved)
        assert population.species.tolist() == unsaved.species.tolist()
        assert population.best == unsaved.best


def test_a_corrupt_population_is_rejected(make_mutated_population, tmp_path):
    file, checkpoint = tmp_path / "population.npz", make_mutated_population().create_checkpoint()
    file.write_bytes(checkpoint.to_bytes()[:-100])
    with pytest.raises(FormatError, match="damaged"):
        Population.load(file)
    checkpoint.arrays["genomes/links"]["innovation"][0] = 2**50
    file.write_bytes(checkpoint.to_bytes())
    with pytest.raises(FormatError, match="no output or hidden neuron"):
        Population.load(file)
