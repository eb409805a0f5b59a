"""The density of token hidden rewards, in right and in wrong responses."""

from typing import Any

import numpy as np

from paper_figures.common import COLOURS, Data, Estimate, Finding, above_zero, panels


def compute(source: Any) -> Data:
    rollouts, scores = source.thr.rollouts, source.thr.details["thr"]
    mask, right = rollouts.action_mask, (rollouts.rewards > 0)[:, None]
    edges = np.histogram_bin_edges(scores[mask], 60)
    sizes = [
        scores[mask & (rollouts.groups == group)[:, None]].abs().sort().values for group in rollouts.groups.unique()
    ]
    return {
        "model": source.model_name,
        "tokens": mask.sum(),
        "edges": edges,
        "right": np.histogram(scores[mask & right], edges, density=True)[0],
        "wrong": np.histogram(scores[mask & ~right], edges, density=True)[0],
        "top_fifth": [each[len(each) * 4 // 5 :].sum() / each.sum() for each in sizes],
    }


def draw(data: Data) -> Any:
    figure, ((axes,),) = panels(1, 1)
    for side, colour in zip(("right", "wrong"), COLOURS[1::-1], strict=True):
        axes.stairs(data[side], data["edges"], color=colour, label=f"{side} responses", linewidth=1.2)
    axes.set(xlabel="token hidden reward", ylabel="density", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()
    return figure


def judge(data: Data) -> Finding:
    return Finding(
        "scores mass near 0 in right and wrong responses alike, and a few tokens dominate (Qwen2.5, 1.5B to 7B).",
        f"{data['model']} on the {len(data['top_fifth'])} problems with mixed outcomes, {data['tokens']:,} tokens.",
        f"the top fifth of tokens hold {Estimate.of(data['top_fifth']):.0%} of the scores' size. We ask for half.",
        above_zero(Estimate.of(np.array(data["top_fifth"]) - 0.5)),
    )
