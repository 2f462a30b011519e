import numpy as np
import pytest

from evolution import FormatError
from evolution.neat import foreign

# What multineat 0.12 gives for each activation of ONE_NEURON, at -0.25, 0.5 and 1.
RECORDED = [
    (-0.554599722, 0.462117157, 0.84828364),
    (0.222700139, 0.731058579, 0.92414182),
    (-0.905148254, 0.635148952, 0.978026115),
    (-0.905148254, 0.1853332, 0.999919873),
    (-1.0, 1.0, 1.0),
    (0.0, 0.0, 1.0),
    (-0.426990406, 0.764993805, -0.912126133),
    (0.286504797, 0.882496903, 0.043936934),
    (0.75, 0.75, 1.75),
    (-0.948984619, 0.841470985, 0.598472144),
    (0.02550769, 0.920735492, 0.799236072),
    (-0.75, 0.75, 1.75),
    (0.0, 0.5, 1.5),
    (0.313261688, 0.974076984, 1.701413278),
]
ONE_NEURON = """GenomeStart 0
Neuron 1 1 0 1 0 0 0 0
Neuron 2 2 0 1 0 0 0 0
Neuron 3 4 1 {} 1.5 0.25 0 9
Link 1 3 1 0 2
Link 2 3 2 0 -0.5
GenomeEnd
"""
# Linear neurons: the output is 3 * hidden, and hidden is 2 * x + 1.
CHAIN = """GenomeStart 7
Neuron 1 1 0.0 1 0.0 0.0 0.0 0.0
Neuron 2 2 0.0 1 0.0 0.0 0.0 0.0
Neuron 3 4 1.0 11 1.0 0.0 0.0 100.0
Neuron 9 3 0.5 11 1.0 0.0 0.0 0.0
Link 1 9 1 0 2.0
Link 2 9 2 0 1.0
Link 9 3 3 0 3.0
GenomeEnd
"""


@pytest.fixture
def run_genome(tmp_path):
    def load_and_run(text, rows=((1,), (2,), (3,)), **options):
        (tmp_path / "genome.txt").write_bytes(text.encode())
        genome = foreign.load_multineat_genome(tmp_path / "genome.txt", **options)
        return genome.network()(rows)[:, 0].tolist()

    return load_and_run


@pytest.mark.parametrize("activation", range(len(RECORDED)))
def test_each_activation_matches_multineat(activation, run_genome):
    actual = run_genome(ONE_NEURON.format(activation), [[-0.25], [0.5], [1]])
    np.testing.assert_allclose(actual, RECORDED[activation], atol=1e-9)


def test_feed_forward_genome_propagates_in_one_call(run_genome):
    assert (
        run_genome(CHAIN) == run_genome("\ufeff" + CHAIN.replace("\n", " \r\n\r\n")) == [9, 15, 21]
    )


def test_a_signal_takes_a_step_for_each_neuron_on_request_or_if_recurrent(run_genome):
    assert (
        run_genome(CHAIN, stepwise=True)
        == run_genome(CHAIN.replace("9 3 3 0", "9 3 3 1"))
        == [0, 9, 15]
    )


def test_cycle_makes_a_genome_recurrent_without_a_recurrent_flag(run_genome):
    assert run_genome(CHAIN.replace("GenomeEnd", "Link 3 3 4 0 1.0\nGenomeEnd")) == [0, 9, 24]


def test_parallel_link_weights_are_summed(run_genome):
    assert run_genome(CHAIN.replace("GenomeEnd", "Link 9 3 4 0 1.0\nGenomeEnd")) == [12, 20, 28]


def test_neuron_bias_is_applied_if_enabled(run_genome):
    assert run_genome(CHAIN, internal_bias=True) == [109, 115, 121]


def test_a_genome_without_a_bias_neuron_keeps_all_its_inputs(run_genome):
    assert run_genome(CHAIN.replace("Neuron 2 2", "Neuron 2 1"), [[1, 5]]) == [21]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("GenomeEnd", "", "cut short"),
        ("GenomeStart", "NNstart", "holds 0 genomes"),
        ("GenomeEnd", "GenomeEnd\n" + CHAIN, "holds 2 genomes"),
        ("9 3 3 0 3.0", "9 3 3 0", "line 8, a Link needs 5 numbers, got 4"),
        ("9 3 3 0 3.0", "9 3 3 0 3,0", "line 8.*'3,0'"),
        ("9 3 3 0 3.0", "9 3 3 0 nan", "line 8, weight must be finite"),
        ("Link 9 3", "Lnk 9 3", "line 8.*Did you mean 'Link'"),
        ("Link 9 3", "Link 8 3", "starts at 8"),
        ("Link 9 3", "Link 9 1", "ends at 1"),
        ("Neuron 9 3", "Neuron 3 3", "same id"),
        ("Neuron 9 3", "Neuron 9 0", "neuron 9's type"),
        ("0.5 11", "0.5 14", "neuron 9's activation"),
        pytest.param("GenomeEnd", "Link\n" * 310_001 + "GenomeEnd", "more than", id="huge"),
    ],
)
def test_a_corrupt_genome_is_rejected(old, new, message, run_genome):
    with pytest.raises(FormatError, match=rf"genome\.txt cannot be read .*{message}"):
        run_genome(CHAIN.replace(old, new))
