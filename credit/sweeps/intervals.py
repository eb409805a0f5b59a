"""Confidence intervals for a mean over seeds."""

from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.95
_RESAMPLES = 2000


class Interval(NamedTuple):
    """An estimate and the ends of its interval: three numbers, or three arrays of one shape."""

    value: Any
    low: Any
    high: Any


def mean_interval(samples: Any) -> Interval:
    """The mean over the first axis, and the ends of its 95% interval, which are NaN for fewer than two samples.

    It is the percentile bootstrap, widened to Student's t wherever that is wider. Alone, the bootstrap never leaves
    the range of its samples, so with three seeds it would call a quarter of all ties a win or a loss.
    """
    from scipy.stats import t

    samples = np.asarray(samples, dtype=float)
    count = len(samples)
    mean = samples.mean(0) if count else np.nan
    if count < 2:
        return Interval(mean, low=mean * np.nan, high=mean * np.nan)

    # [resamples, count]: how many times each resample draws each sample.
    multiplicities = np.random.default_rng(0).multinomial(count, [1 / count] * count, size=_RESAMPLES)
    resampled_means = multiplicities @ samples / count
    bootstrap_low, bootstrap_high = np.quantile(resampled_means, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)

    t_quantile = t.ppf((1 + LEVEL) / 2, df=count - 1)
    half_width = t_quantile * samples.std(0, ddof=1) / np.sqrt(count)
    low = np.minimum(bootstrap_low, mean - half_width)
    high = np.maximum(bootstrap_high, mean + half_width)
    return Interval(mean, low, high)


def with_ends(name: str, interval: Any) -> dict[str, float]:
    """A value and its interval as three columns: NAME, NAME_low and NAME_high."""
    value, low, high = interval
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}
