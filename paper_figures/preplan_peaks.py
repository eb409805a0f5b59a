"""Do peaks of WAAD coincide with entropy and with peaks of FAI more than chance would have them?"""

from typing import Any

import numpy as np
import torch
from scipy.signal import find_peaks

from credit.estimators.preplan_anchor import Rhythm
from paper_figures.common import COLOURS, Data, Estimate, Finding, above_zero, panels

READS_GSM8K = True
MEASURES = {"entropy": "entropy at WAAD peaks (nats)", "anchors": "share of FAI peaks at or after one"}


def peaks(values: np.ndarray) -> np.ndarray:
    """Local maxima among the response's top 30%. The paper gives no definition."""
    return np.isin(np.arange(len(values)), find_peaks(values, height=np.quantile(values, 0.7))[0])


def compute(source: Any) -> Data:
    rollouts = source.gsm8k[::2]  # one response a prompt
    rollouts = rollouts[rollouts.response_lengths >= 30]
    with torch.no_grad():
        read = Rhythm(horizon_hi=10_000)(source.policy, rollouts, 1.0)  # as in the paper's analysis
    data: Data = {"model": source.model_name, "entropy": [], "anchors": []}
    for row in zip(*map(rollouts.unpad, (read["waad"], read["fai"], rollouts.signals["entropy"])), strict=True):
        waad, fai, entropy = np.array(row)[:, :-10]
        preplans, anchors = peaks(waad), peaks(fai)
        near = preplans | np.append(False, preplans[:-1])
        if preplans.any() and anchors.any():
            data["entropy"].append([entropy.mean(), entropy[preplans].mean()])
            data["anchors"].append([near.mean(), near[anchors].mean()])
    return data


def draw(data: Data) -> Any:
    figure, (row,) = panels(1, 2)
    for axes, (name, label) in zip(row, MEASURES.items(), strict=True):
        means, lows, highs = zip(*map(Estimate.of, np.array(data[name]).T), strict=True)
        axes.bar(("chance", "observed"), means, 0.55, color=("0.7", COLOURS[0]))
        axes.vlines((0, 1), lows, highs, color="0.2")
        axes.set_ylabel(label)
    return figure


def judge(data: Data) -> Finding:
    entropy, anchors = (Estimate.of(np.diff(data[name])[:, 0]) for name in MEASURES)
    return Finding(
        "entropy is 0.36 at WAAD peaks against 0.24 by chance, and 53% of FAI peaks are at or right after one against "
        "37% (Qwen3-4B-Base, 70 GSM8K problems).",
        f"{data['model']} on {len(data['entropy'])} GSM8K problems. A peak is a local maximum in a response's top 30%.",
        f"beyond chance, entropy is {entropy:+.2f} nats and the share of FAI peaks {anchors:+.2f}.",
        f"the link with entropy {above_zero(entropy)}; that with FAI {above_zero(anchors)}",
    )
