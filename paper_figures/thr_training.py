"""Greedy accuracy and pass@k, for each sign of p."""

from itertools import cycle
from typing import Any

import numpy as np

from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import (
    COLOURS,
    TINY_MODEL,
    Data,
    add_legend,
    by_seed,
    only_condition,
    paired_differences,
    panels,
    plot_band,
)
from credit.sweeps.intervals import SHARE

KS = (1, 2, 4, 8, 16)
METHODS = ("GRPO", "p = 0.1", "p = -0.1")


def compute(source: Any) -> Data:
    return source.train("thr", ["eval/greedy_accuracy", *(f"eval/pass@{k}" for k in KS)], METHODS)


def draw(data: Data) -> Any:
    figure, (left, right) = panels(1, 2)
    for colour, (method, curves) in zip(cycle(COLOURS), only_condition(data).items()):
        greedy = curves["eval/greedy_accuracy"]
        plot_band(left, greedy["step"], greedy["seeds"], colour, label=method, bounds=SHARE)
        pass_at_k = np.array([by_seed(curves, f"eval/pass@{k}", last=True) for k in KS])
        plot_band(right, KS, pass_at_k.T, colour, bounds=SHARE)
    left.set(xlabel="step", ylabel="held-out greedy accuracy")
    right.set(xlabel="k", ylabel="held-out pass@k at the end", xscale="log")
    right.set_xticks(KS, map(str, KS))
    right.minorticks_off()
    return add_legend(figure)


def judge(data: Data) -> Finding:
    methods = only_condition(data)
    greedy = paired_differences(methods, "p = 0.1", "GRPO", "eval/greedy_accuracy")
    passing = paired_differences(methods, "p = -0.1", "GRPO", "eval/pass@4", last=True)
    return Finding(
        paper="p > 0 raises greedy accuracy over GRPO (34.8 to 36.3 at 1.5B), and p < 0 raises pass@k (72.5 to 76.7 "
        "at 256).",
        model=TINY_MODEL,
        scale=f"chain, {data['scale']}. Greedy accuracy and pass@4 soon reach 1, which leaves no room to differ.",
        results=(
            reward_claim("THR with p = 0.1 raises greedy accuracy", data).judge(greedy),
            reward_claim("THR with p = -0.1 raises the final pass@4", data).judge(passing),
        ),
    )
