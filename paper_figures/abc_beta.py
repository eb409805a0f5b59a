"""Mean reward against the share of it that attention spreads."""

from typing import Any

import numpy as np

from paper_figures.common import COLOURS, NO_CONDITION, Data, Estimate, Finding, above_zero, by_seed, panels, plot_band


def compute(source: Any) -> Data:
    data = source.train("abc", ["reward"])
    betas = []
    rewards = []
    for method, curves in data["curves"][NO_CONDITION].items():
        if method != "uniform":  # the others are named by their beta
            betas.append(float(method))
            rewards.append(by_seed(curves, "reward"))
    return {"scale": data["scale"], "betas": betas, "rewards": np.array(rewards).T}


def draw(data: Data) -> Any:
    figure, (axes,) = panels(1, 1)
    plot_band(axes, data["betas"], data["rewards"], COLOURS[0])
    axes.set(xlabel="beta", ylabel="mean training reward")
    return figure


def judge(data: Data) -> Finding:
    slopes, _ = np.polyfit(data["betas"], np.array(data["rewards"]).T, deg=1)
    slope = Estimate.of(slopes)
    return Finding(
        "mean reward rises with beta, from 7.9 at 0 to 8.8 at 1 (GPT-2 on IMDb).",
        f"PPO on chain with its tiny reward model, {data['scale']}.",
        f"the slope of a line through each seed's points is {slope:+.3f}.",
        above_zero(slope),
    )
