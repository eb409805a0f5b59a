"""A gain is how many times fewer responses, or FLOPs, a method needs than a baseline to reach a target reward."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from credit.core.errors import require
from credit.sweeps.intervals import Interval, difference_interval, mean_interval, with_ends

TO_TARGET = "responses_to_target"


def responses_needed(runs: Any) -> Any:
    """Return the responses to the target for rows of `Sweep.to_frame`. A run that missed it counts with its budget."""
    require(not (runs[TO_TARGET] == 0).any(), "The held-out reward is at the target before any training. Raise target.")
    return runs[TO_TARGET].fillna(runs["max_responses"])


def geometric_mean(values: Any) -> Interval:
    return Interval(*np.exp(mean_interval(np.log(values))))


def gain(responses: Any, baseline_responses: Any) -> dict[str, float]:
    """Return the geometric mean of the baseline's responses over a method's. Both have one value per seed."""
    log_ratios = np.log(baseline_responses / responses)
    return with_ends("gain", np.exp(difference_interval(log_ratios[~np.isnan(log_ratios)])))


def gain_per_flop(row: Mapping[str, Any], flops: float, baseline_flops: float) -> dict[str, float]:
    """Return a row's gain, divided by how many times the baseline's FLOPs each of its responses takes."""
    return {f"gain_per_flop{end}": row[f"gain{end}"] * baseline_flops / flops for end in ("", "_low", "_high")}
