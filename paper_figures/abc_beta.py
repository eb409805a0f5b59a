"""Mean reward against the share of it that attention spreads."""

from typing import Any

import numpy as np

from paper_figures.common import Data, Estimate, Finding, above_zero, band, by_seed, panels


def compute(source: Any) -> Data:
    data = source.train("abc", ["reward"])
    means = {float(beta): by_seed(each, "reward") for beta, each in data["curves"][""].items() if beta != "uniform"}
    return {"scale": data["scale"], "betas": list(means), "rewards": np.array(list(means.values())).T}


def draw(data: Data) -> Any:
    figure, ((axes,),) = panels(1, 1)
    band(axes, data["betas"], data["rewards"], 0)
    axes.set(xlabel="beta", ylabel="mean training reward")
    return figure


def judge(data: Data) -> Finding:
    slope = Estimate.of(np.polyfit(data["betas"], np.array(data["rewards"]).T, 1)[0])
    return Finding(
        "mean reward rises with beta, from 7.9 at 0 to 8.8 at 1 (GPT-2 on IMDb).",
        f"PPO on chain with its tiny reward model, {data['scale']}.",
        f"the slope of a line through each seed's points is {slope:+.3f}.",
        above_zero(slope),
    )
