"""A paper's claim, and the verdict that our samples give on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import t

from credit.sweeps.intervals import LEVEL, SHARE, UNBOUNDED, Bounds, difference_interval, mean_interval
from credit.sweeps.verdicts import Decision, decide

HOLDS = "holds"
FAILS = "does not hold"
NO_EFFECT = "no effect of that size"
POWER = 0.8
MAX_SAMPLES = 100_000
RULES = """\
Each claim says that some effect is above 0, or above a stated level, and has a *smallest effect* that would matter.
Brackets and bands are 95% intervals: over seeds for training, and otherwise over prompts.

- **holds:** the interval is above that level, and reaches the smallest effect.
- **does not hold:** it is below that level, and reaches the smallest effect in the other direction.
- **no effect of that size:** otherwise, if it stays short of the smallest effect.
- **undecided:** it includes both. The number of samples that is given would decide four times in five,
  if the mean and the spread stayed as they are.

Intervals are not corrected for their number, so one or two verdicts may be due to chance.
"""


class Estimate(NamedTuple):
    """A mean with its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Any, bounds: Bounds = UNBOUNDED) -> "Estimate":
        mean, low, high = mean_interval(samples, bounds)
        return cls(float(mean), float(low), float(high))

    def __format__(self, form: str) -> str:
        if math.isnan(self.mean):
            return "not measured"
        if math.isnan(self.low):
            return f"{self.mean:{form}}"
        return f"{self.mean:{form}} [{self.low:{form}}, {self.high:{form}}]"


class Result(NamedTuple):
    """A row of the gallery's tables."""

    claim: str
    effect: str
    smallest_effect: str
    verdict: str


@dataclass(frozen=True)
class Claim:
    """A claim says that the mean of some samples is above `level`, by an amount that matters.

    Attributes:
        smallest_effect: the least distance from `level` that would matter.
        form: the format of the samples' mean.
        samples: what one sample is, in the plural.
        bounds: the values that the mean can take.
    """

    text: str
    smallest_effect: float
    level: float = 0.0
    form: str = "+.3f"
    samples: str = "seeds"
    bounds: Bounds = UNBOUNDED

    def judge(self, values: Any) -> Result:
        effects = np.asarray(values, dtype=float) - self.level
        estimate = Estimate.of(values, self.bounds)
        if math.isnan(difference_interval(effects).low):
            estimate = estimate._replace(low=math.nan, high=math.nan)
        smallest = format(self.level + self.smallest_effect, self.form)
        return Result(self.text, format(estimate, self.form), smallest, self._verdict(effects))

    def _verdict(self, effects: np.ndarray) -> str:
        if len(effects) < 2:
            return f"undecided: an interval needs two {self.samples}"
        interval = difference_interval(effects)
        if math.isnan(interval.low):
            return f"undecided: too few {self.samples}, all with the same effect"
        # An interval that ends exactly at the smallest effect has reached it.
        decision = decide(interval, margin=math.nextafter(self.smallest_effect, 0))
        if decision in (Decision.ABOVE, Decision.BELOW):
            return HOLDS if decision is Decision.ABOVE else FAILS
        if interval.high < self.smallest_effect:  # a claim is one-sided
            return NO_EFFECT
        # The interval decides once it excludes either 0 or the smallest effect.
        distance = max(interval.value, self.smallest_effect - interval.value)
        needed = max(samples_to_detect(distance, effects.std(ddof=1)), len(effects) + 1)
        return f"undecided: about {float(f'{needed:.2g}'):,.0f} {self.samples} would decide"


def samples_to_detect(effect: float, sd: float) -> int:
    """Return the least n with (t_0.975 + t_0.8) sd / sqrt(n) <= effect, at which a t-test has 80% power."""
    counts = np.arange(2, MAX_SAMPLES + 1)
    quantiles = t.ppf((1 + LEVEL) / 2, counts - 1) + t.ppf(POWER, counts - 1)
    is_enough = quantiles * sd / np.sqrt(counts) <= effect
    return int(counts[is_enough][0]) if is_enough.any() else MAX_SAMPLES


def share_claim(text: str, above: float) -> Claim:
    """Return a claim that a share, measured on each prompt, is above some level by ten points."""
    return Claim(text, smallest_effect=0.1, level=above, form=".0%", samples="prompts", bounds=SHARE)


def reward_claim(text: str, data: Mapping[str, Any]) -> Claim:
    """Return a claim on a reward from 0 to 1. The smallest effect is the figure's own, or the papers' usual gain."""
    return Claim(text, data.get("smallest_effect", 0.02))


class Finding(NamedTuple):
    """A figure's entry in the gallery. One example has no `results`.

    Attributes:
        paper: what the paper reports.
        model, scale: what we measured on, in a word and in full.
        remark: any other measurement.
        main_results: how many of the first results the gallery's opening table shows.
    """

    paper: str
    model: str
    scale: str
    results: tuple[Result, ...] = ()
    remark: str = ""
    main_results: int = 1
