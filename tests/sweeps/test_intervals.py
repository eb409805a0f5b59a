import numpy as np
import pytest
from scipy import stats

from credit.sweeps.intervals import mean_interval, metric_bounds


@pytest.mark.parametrize("count", [2, 3, 5, 20])
def test_a_true_tie_is_called_a_tie_19_times_in_20(count):
    _, low, high = mean_interval(np.random.default_rng(0).normal(size=(count, 2000)))
    assert 0.935 < ((low <= 0) & (high >= 0)).mean() < 0.965


def test_the_interval_is_the_wider_of_the_bootstraps_and_students():
    skewed = np.random.default_rng(0).exponential(size=40) ** 3
    student = stats.ttest_1samp(skewed, 0).confidence_interval()
    bootstrap = stats.bootstrap([skewed], np.mean, method="percentile", rng=0).confidence_interval
    _, low, high = mean_interval(skewed)
    assert low == pytest.approx(student.low)
    assert high == pytest.approx(bootstrap.high, rel=0.05)
    assert high > student.high


def test_an_interval_stays_within_its_metrics_range():
    samples = [1.0, 1.0, 0.95]
    unbounded = mean_interval(samples, metric_bounds("eval/reward"))
    assert unbounded.high > 1
    for name in ("eval/pass@4", "eval/aime/greedy_accuracy", "tied_groups"):
        assert mean_interval(samples, metric_bounds(name)) == (unbounded.value, unbounded.low, 1)
