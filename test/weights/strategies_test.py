import numpy as np
import pytest

from evolution.weights import ES, PBIL

SCORES = np.array([3.0, -np.inf, 7.0, 5.0, 1.0, 2.0, 0.0, 4.0])


@pytest.mark.parametrize("strategy", [ES(), PBIL()])
def test_utilities_are_monotonic_in_rank(strategy):
    shares = strategy.shares(SCORES)
    assert np.array_equal(shares, strategy.shares(1000 * SCORES**3 - 5))
    assert (np.diff(shares[np.argsort(SCORES)]) >= 0).all()
    assert shares[2] > shares[1]


def test_pbil_averages_the_elite():
    assert PBIL().shares(SCORES).tolist() == [0, 0, 0.5, 0.5, 0, 0, 0, 0]


def test_failed_member_is_excluded_from_the_elite():
    scores = np.array([-np.inf, 1.0, -np.inf, -np.inf])
    assert PBIL(elite=3).shares(scores).tolist() == [0, 1, 0, 0]


def test_es_utilities_are_zero_for_equal_scores():
    assert not ES().shares(np.ones(64)).any()


def test_sigma_decreases_when_no_member_outscores_the_mean():
    assert ES().adapt_sigma(0.1, 8.0, SCORES, generation=0) < 0.1


def test_sigma_increases_at_half_success_and_for_ties():
    assert ES().adapt_sigma(0.1, 2.5, SCORES, generation=0) > 0.1
    assert ES().adapt_sigma(0.1, 1.0, np.ones(8), generation=0) > 0.1


def test_maximum_sigma_halves_after_anneal_generations():
    assert ES(sigma=2, anneal=50).adapt_sigma(2, -1.0, SCORES, generation=50) == pytest.approx(1)
    assert ES(sigma=2, anneal=None).adapt_sigma(2, -1.0, SCORES, generation=50) == 2


@pytest.mark.parametrize(
    "options",
    [{"sigma": 0}, {"learning_rate": 1.5}, {"anneal": 0}, {"elite": 0}],
)
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PBIL(**options)
