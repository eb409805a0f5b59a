import numpy as np
import pytest

from credit.paper_figures.claims import FAILS, HOLDS, NO_EFFECT, Claim, samples_to_detect

CLAIM = Claim("It helps", smallest_effect=1.0, form="+.1f")
NOISE = np.array([-1, 0, 1, -1, 0, 1, 0, 0]) / 5  # its interval is 0 ± 0.13


@pytest.mark.parametrize(
    ("mean", "verdict"),
    [(2, HOLDS), (0.95, HOLDS), (0.5, NO_EFFECT), (0, NO_EFFECT), (-0.5, NO_EFFECT), (-0.95, FAILS), (-2, FAILS)],
)
def test_verdicts(mean, verdict):
    assert CLAIM.judge(mean + NOISE).verdict == verdict
    assert Claim("It is most", 1.0, level=50).judge(50 + mean + NOISE).verdict == verdict


def test_an_undecided_verdict_says_how_many_seeds_would_decide():
    assert CLAIM.judge([-0.5, 0.5, 1.5]).verdict == "undecided: about 34 seeds would decide"
    assert CLAIM.judge([3.0]) == ("It helps", "+3.0", "+1.0", "undecided: an interval needs two seeds")


def test_a_few_equal_samples_give_no_interval():
    assert CLAIM.judge([3.0] * 5) == ("It helps", "+3.0", "+1.0", "undecided: too few seeds, all with the same effect")
    assert CLAIM.judge([3.0] * 6) == ("It helps", "+3.0 [+3.0, +3.0]", "+1.0", HOLDS)


@pytest.mark.parametrize(("effect", "pairs"), [(0.2, 199), (0.5, 34), (0.8, 15), (1.0, 10)])
def test_the_seeds_needed_are_those_of_a_paired_t_test_with_80_percent_power(effect, pairs):
    """The textbook's values, from the noncentral t distribution."""
    assert samples_to_detect(effect, sd=1.0) == pairs
