"""Do peaks of WAAD coincide with entropy and with peaks of FAI more than chance would have them?"""

from typing import Any

import numpy as np
from scipy.signal import find_peaks

import credit
from credit.paper_figures.claims import Claim, Estimate, Finding
from credit.paper_figures.common import COLOURS, Data, panels

READS_GSM8K = True
TAIL = 10  # the last tokens of a response, which have no FAI
MEASURES = {"entropy": "entropy at WAAD peaks (nats)", "anchors": "share of FAI peaks at or after one"}


def peaks(values: np.ndarray) -> np.ndarray:
    """True at the local maxima among the response's top 30%. The paper gives no definition."""
    positions, _ = find_peaks(values, height=np.quantile(values, 0.7))
    return np.isin(np.arange(len(values)), positions)


def compute(source: Any) -> Data:
    rollouts = source.gsm8k[source.gsm8k.response_lengths >= 30]
    rollouts = rollouts.with_rewards([0.0] * len(rollouts))  # no stage runs on unscored responses
    # With no limit on the horizon, as in the paper's analysis.
    details = credit.estimate(rollouts, "preplan_anchor(horizon_hi=10000)", policy=source.policy).details
    waads = rollouts.unpad(details["waad"])
    fais = rollouts.unpad(details["fai"])
    entropies = rollouts.unpad(rollouts.signals["entropy"])

    # For each response, each measure as chance would have it, and as observed.
    data: Data = {"model": source.model_name, "entropy": [], "anchors": []}
    for signals in zip(waads, fais, entropies, strict=True):
        waad, fai, entropy = np.array(signals)[:, :-TAIL]
        preplans = peaks(waad)
        anchors = peaks(fai)
        at_or_after_preplan = preplans | np.append(False, preplans[:-1])
        if preplans.any() and anchors.any():
            data["entropy"].append([entropy.mean(), entropy[preplans].mean()])
            data["anchors"].append([at_or_after_preplan.mean(), at_or_after_preplan[anchors].mean()])
    return data


def draw(data: Data) -> Any:
    figure, all_axes = panels(1, 2)
    for axes, (name, label) in zip(all_axes, MEASURES.items(), strict=True):
        by_chance, observed = map(Estimate.of, np.array(data[name]).T)
        axes.bar(("chance", "observed"), (by_chance.mean, observed.mean), width=0.55, color=("0.7", COLOURS[0]))
        axes.vlines((0, 1), (by_chance.low, observed.low), (by_chance.high, observed.high), color="0.2")
        axes.set_ylabel(label)
    return figure


def judge(data: Data) -> Finding:
    entropy = Claim("Entropy is higher at WAAD's peaks", 0.05, form="+.2f", samples="prompts")
    anchors = Claim("FAI's peaks follow WAAD's more than by chance", 0.05, form="+.0%", samples="prompts")
    return Finding(
        paper="entropy is 0.36 at WAAD peaks against 0.24 by chance, and 53% of FAI peaks are at or right after one "
        "against 37% (Qwen3-4B-Base, 70 GSM8K problems).",
        model=data["model"],
        scale=f"{len(data['entropy'])} GSM8K problems. A peak is a local maximum in a response's top 30%.",
        results=(
            entropy.judge([observed - by_chance for by_chance, observed in data["entropy"]]),
            anchors.judge([observed - by_chance for by_chance, observed in data["anchors"]]),
        ),
    )
