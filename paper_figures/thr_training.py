"""Greedy accuracy and pass@k, for each sign of p."""

from typing import Any

import numpy as np

from credit.sweeps.intervals import SHARE
from paper_figures.common import (
    COLOURS,
    NO_CONDITION,
    Data,
    Finding,
    above_zero,
    add_legend,
    by_seed,
    paired_difference,
    panels,
    plot_band,
)

KS = (1, 2, 4, 8, 16)


def compute(source: Any) -> Data:
    return source.train("thr", ["eval/greedy_accuracy", *(f"eval/pass@{k}" for k in KS)])


def draw(data: Data) -> Any:
    figure, (left, right) = panels(1, 2)
    for index, (method, curves) in enumerate(data["curves"][NO_CONDITION].items()):
        greedy = curves["eval/greedy_accuracy"]
        plot_band(left, greedy["step"], greedy["seeds"], COLOURS[index], label=method, bounds=SHARE)
        pass_at_k = np.array([by_seed(curves, f"eval/pass@{k}", last=True) for k in KS])
        plot_band(right, KS, pass_at_k.T, COLOURS[index], bounds=SHARE)
    left.set(xlabel="step", ylabel="held-out greedy accuracy")
    right.set(xlabel="k", ylabel="held-out pass@k at the end", xscale="log")
    right.set_xticks(KS, map(str, KS))
    right.minorticks_off()
    return add_legend(figure)


def judge(data: Data) -> Finding:
    methods = data["curves"][NO_CONDITION]
    greedy = paired_difference(methods, "p = 0.1", "GRPO", "eval/greedy_accuracy")
    passing = paired_difference(methods, "p = -0.1", "GRPO", "eval/pass@4", last=True)
    return Finding(
        "p > 0 raises greedy accuracy over GRPO (34.8 to 36.3 at 1.5B), and p < 0 raises pass@k (72.5 to 76.7 at 256).",
        f"chain, {data['scale']}. Greedy accuracy and pass@4 soon reach 1, which leaves no room to differ.",
        f"p = 0.1 leads in greedy accuracy by {greedy:+.3f}, and p = -0.1 in the final pass@4 by {passing:+.3f}.",
        f"the greedy gain {above_zero(greedy)}; the pass@k gain {above_zero(passing)}",
    )
