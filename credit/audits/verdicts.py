"""Turns an estimator's lead over GRPO into a verdict."""

import math

from credit.sweeps.intervals import Interval

MARGIN = 0.1  # a lead within this share of GRPO's own figure is no difference
MIN_MIXED_GROUPS = 5  # with fewer groups whose rewards differ, an interval means little


def verdict(lead: Interval, grpo: float, batches: int, mixed_groups: int) -> dict[str, str | float]:
    """The columns `verdict` and, for an inconclusive one, `more_batches`.

    An interval narrows with the square root of the batches. It decides once it excludes 0 or fits within the margin,
    whichever comes first if the lead stays as it is.
    """
    margin = MARGIN * abs(grpo)
    if mixed_groups < MIN_MIXED_GROUPS or not math.isfinite(lead.high - lead.low):
        needed = batches * max(2, MIN_MIXED_GROUPS / max(1, mixed_groups))
    elif -margin <= lead.low and lead.high <= margin:
        return {"verdict": "equivalent"}
    elif lead.low > 0:
        return {"verdict": "better"}
    elif lead.high < 0:
        return {"verdict": "worse"}
    else:
        half_width = (lead.high - lead.low) / 2
        deciding_half_width = max(abs(lead.value), margin - abs(lead.value), 1e-3)
        needed = batches * (half_width / deciding_half_width) ** 2
    return {"verdict": "inconclusive", "more_batches": max(1, math.ceil(needed) - batches)}
