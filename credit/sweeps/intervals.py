"""Confidence intervals for a mean over seeds."""

import re
from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.95
ROUNDING_ERROR = 1e-9
_FEWEST_FOR_A_SIGN_TEST = 6
_RESAMPLES = 2000
_MOST_RESAMPLED = 10_000  # with more samples, the bootstrap would take gigabytes to agree with t
# The values that a measure can take.
Bounds = tuple[float, float]
UNBOUNDED = (-np.inf, np.inf)
SHARE = (0.0, 1.0)
SIGNED_UNIT = (-1.0, 1.0)  # a cosine, a correlation, or a difference of two shares
_SHARE_METRIC = re.compile(r"pass@\d+|(greedy_)?accuracy|tied_groups|truncated|differs_from_grpo|clipped")


class Interval(NamedTuple):
    """An estimate and the ends of its interval: three numbers, or three arrays of one shape."""

    value: Any
    low: Any
    high: Any


def metric_bounds(name: str) -> Bounds:
    """Return the range of a logged metric, such as "eval/pass@4". A reward has no known bounds."""
    is_share = _SHARE_METRIC.fullmatch(name.rpartition("/")[2])
    return SHARE if is_share else UNBOUNDED


def mean_interval(samples: Any, bounds: Bounds = UNBOUNDED) -> Interval:
    """Return the mean over the first axis and its 95% interval, whose ends are NaN for fewer than two samples.

    It is the percentile bootstrap, widened to Student's t wherever that is wider. Alone, the bootstrap never leaves
    the range of its samples, so with three seeds it would call a quarter of all ties a win or a loss.
    Its ends stay within `bounds`.
    """
    from scipy.stats import t

    samples = np.asarray(samples, dtype=float)
    count = len(samples)
    mean = samples.mean(0) if count else np.nan
    if count < 2:
        return Interval(mean, low=mean * np.nan, high=mean * np.nan)

    t_quantile = t.ppf((1 + LEVEL) / 2, df=count - 1)
    half_width = t_quantile * samples.std(0, ddof=1) / np.sqrt(count)
    if count > _MOST_RESAMPLED:
        return Interval(mean, np.clip(mean - half_width, *bounds), np.clip(mean + half_width, *bounds))

    # [resamples, count]: how many times each resample draws each sample.
    multiplicities = np.random.default_rng(0).multinomial(count, [1 / count] * count, size=_RESAMPLES)
    resampled_means = multiplicities @ samples / count
    bootstrap_low, bootstrap_high = np.quantile(resampled_means, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    low = np.minimum(bootstrap_low, mean - half_width)
    high = np.maximum(bootstrap_high, mean + half_width)
    return Interval(mean, np.clip(low, *bounds), np.clip(high, *bounds))


def difference_interval(differences: Any, bounds: Bounds = UNBOUNDED) -> Interval:
    """Return `mean_interval` of paired differences, with NaN ends if too few of them agree exactly on a lead.

    Rewards and step counts are discrete, so a few differences can be equal by chance, and their interval would have no
    width. Only their sign is then evidence, and a sign test needs six of them to reach 95%.
    """
    differences = np.asarray(differences, dtype=float)
    interval = mean_interval(differences, bounds)
    is_few = 0 < len(differences) < _FEWEST_FOR_A_SIGN_TEST
    if is_few and np.ptp(differences) < ROUNDING_ERROR < abs(interval.value):
        return Interval(interval.value, np.nan, np.nan)
    return interval


def with_ends(name: str, interval: Any) -> dict[str, float]:
    """Return a value and its interval as three columns: NAME, NAME_low and NAME_high."""
    value, low, high = interval
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}
