"""How far the tokens with the largest hidden reward are those with the most entropy."""

from typing import Any

import numpy as np

from paper_figures.common import COLOURS, Data, Estimate, Finding, above_zero, panels, plot_band

SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


def overlap(first_ranking: list[int], second_ranking: list[int], share: float) -> float:
    """How much the top `share` of two rankings have in common, from 0 to 1."""
    count = max(1, round(share * len(first_ranking)))
    return len(set(first_ranking[:count]) & set(second_ranking[:count])) / count


def compute(source: Any) -> Data:
    rollouts = source.thr.rollouts
    magnitudes = source.thr.details["thr"].abs()
    overlaps = []
    for group in rollouts.groups.unique():
        in_group = rollouts.action_mask & (rollouts.groups == group)[:, None]
        by_thr = magnitudes[in_group].argsort(descending=True).tolist()
        by_entropy = rollouts.signals["entropy"][in_group].argsort(descending=True).tolist()
        overlaps.append([overlap(by_thr, by_entropy, share) for share in SHARES])
    return {"model": source.model_name, "overlaps": overlaps}


def draw(data: Data) -> Any:
    figure, (axes,) = panels(1, 1)
    shares = 100 * np.array(SHARES)
    plot_band(axes, shares, 100 * np.array(data["overlaps"]), COLOURS[0], label="observed")
    axes.plot(shares, shares, "--", color="0.5", label="chance")
    axes.set(xlabel="top share of a group's tokens, by each measure (%)", ylabel="overlap (%)", ylim=(0, 100))
    axes.legend()
    return figure


def judge(data: Data) -> Finding:
    overlaps = np.array(data["overlaps"])
    by_share = dict(zip(SHARES, overlaps.T, strict=True))
    return Finding(
        "tokens with a large hidden reward are mostly high-entropy ones, with an overlap that peaks near 90%.",
        f"{data['model']} on the {len(overlaps)} word problems with mixed outcomes.",
        f"the top fifths overlap by {Estimate.of(by_share[0.2]):.0%}, against 20% by chance, and the top halves by "
        f"{Estimate.of(by_share[0.5]):.0%}. We count the claim as holding if the top fifths share half.",
        above_zero(Estimate.of(by_share[0.2] - 0.5)),
    )
