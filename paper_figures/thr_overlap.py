"""How far the tokens with the largest hidden reward are those with the most entropy."""

from typing import Any

import numpy as np

from paper_figures.common import Data, Estimate, Finding, above_zero, band, panels

SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


def compute(source: Any) -> Data:
    rollouts, overlaps = source.thr.rollouts, []
    for group in rollouts.groups.unique():
        mask = rollouts.action_mask & (rollouts.groups == group)[:, None]
        both = (source.thr.details["thr"].abs(), rollouts.signals["entropy"])
        first, second = (each[mask].argsort(descending=True).tolist() for each in both)
        counts = [max(1, round(share * len(first))) for share in SHARES]
        overlaps.append([len(set(first[:count]) & set(second[:count])) / count for count in counts])
    return {"model": source.model_name, "overlaps": overlaps}


def draw(data: Data) -> Any:
    figure, ((axes,),) = panels(1, 1)
    shares = 100 * np.array(SHARES)
    band(axes, shares, 100 * np.array(data["overlaps"]), 0, "observed")
    axes.plot(shares, shares, "--", color="0.5", label="chance")
    axes.set(xlabel="top share of a group's tokens, by each measure (%)", ylabel="overlap (%)", ylim=(0, 100))
    axes.legend()
    return figure


def judge(data: Data) -> Finding:
    overlaps = np.array(data["overlaps"])
    return Finding(
        "tokens with a large hidden reward are mostly high-entropy ones, with an overlap that peaks near 90%.",
        f"{data['model']} on the {len(overlaps)} word problems with mixed outcomes.",
        f"the top fifths overlap by {Estimate.of(overlaps[:, 2]):.0%}, against 20% by chance, and the top halves by "
        f"{Estimate.of(overlaps[:, 5]):.0%}. We ask that the top fifths share half.",
        above_zero(Estimate.of(overlaps[:, 2] - 0.5)),
    )
