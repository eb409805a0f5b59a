"""Greedy accuracy and pass@k, for each sign of p."""

from typing import Any

import numpy as np

from paper_figures.common import Data, Finding, above_zero, band, by_seed, lead, legend, panels

KS = (1, 2, 4, 8, 16)


def compute(source: Any) -> Data:
    return source.train("thr", ["eval/greedy_accuracy", *(f"eval/pass@{k}" for k in KS)])


def draw(data: Data) -> Any:
    figure, ((left, right),) = panels(1, 2)
    for number, (method, curves) in enumerate(data["curves"][""].items()):
        greedy = curves["eval/greedy_accuracy"]
        band(left, greedy["step"], greedy["seeds"], number, method)
        band(right, KS, np.array([by_seed(curves, f"eval/pass@{k}", last=True) for k in KS]).T, number)
    left.set(xlabel="step", ylabel="held-out greedy accuracy")
    right.set(xlabel="k", ylabel="held-out pass@k at the end", xscale="log")
    right.set_xticks(KS, map(str, KS))
    right.minorticks_off()
    return legend(figure)


def judge(data: Data) -> Finding:
    greedy = lead(data["curves"][""], "p = 0.1", "GRPO", "eval/greedy_accuracy")
    passing = lead(data["curves"][""], "p = -0.1", "GRPO", "eval/pass@4", last=True)
    return Finding(
        "p > 0 raises greedy accuracy over GRPO (34.8 to 36.3 at 1.5B), and p < 0 raises pass@k (72.5 to 76.7 at 256).",
        f"chain, {data['scale']}. Greedy accuracy and pass@4 soon reach 1, which leaves no room to differ.",
        f"p = 0.1 leads in greedy accuracy by {greedy:+.3f}, and p = -0.1 in the final pass@4 by {passing:+.3f}.",
        f"the greedy gain {above_zero(greedy)}; the pass@k gain {above_zero(passing)}",
    )
