"""Intervals for a mean over seeds."""

from typing import Any

import numpy as np

LEVEL, _RESAMPLES = 0.95, 2000


def mean_interval(samples: Any) -> tuple[Any, Any, Any]:
    """The mean over the first axis, and the ends of its 95% interval; NaN for fewer than two samples.

    It is the percentile bootstrap, widened to Student's t wherever that is wider. Alone, the bootstrap never leaves
    the range of its samples, so with three seeds it would call a quarter of all ties a win or a loss.
    """
    from scipy.stats import t

    samples = np.asarray(samples, dtype=float)
    count = len(samples)
    mean = samples.mean(0) if count else np.nan
    if count < 2:
        return mean, mean * np.nan, mean * np.nan
    draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
    low, high = np.quantile(draws @ samples / count, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    reach = t.ppf((1 + LEVEL) / 2, count - 1) * samples.std(0, ddof=1) / np.sqrt(count)
    return mean, np.minimum(low, mean - reach), np.maximum(high, mean + reach)


def with_ends(name: str, interval: Any) -> dict[str, float]:
    """A value and its interval as three columns."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), map(float, interval), strict=True))
