"""Mean reward against the share of it that attention spreads."""

from typing import Any

import numpy as np

from credit.core.errors import wrap_errors
from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import COLOURS, TINY_MODEL, Data, by_seed, only_condition, panels, plot_band

METHODS = ("0", "1")  # every method is named by its beta


def compute(source: Any) -> Data:
    data = source.train("abc_beta", ["reward"], METHODS)
    methods = only_condition(data)
    with wrap_errors("This figure's methods are named by their beta", "Give each a number, as in --method 0.5 DIR."):
        names = sorted(methods, key=float)
    rewards = [by_seed(methods[name], "reward") for name in names]
    del data["curves"]
    return data | {"betas": [float(name) for name in names], "rewards": np.array(rewards).T}


def draw(data: Data) -> Any:
    figure, (axes,) = panels(1, 1)
    plot_band(axes, data["betas"], data["rewards"], COLOURS[0])
    axes.set(xlabel="beta", ylabel="mean training reward")
    return figure


def judge(data: Data) -> Finding:
    slopes, _ = np.polyfit(data["betas"], np.array(data["rewards"]).T, deg=1)
    return Finding(
        paper="mean reward rises with beta, from 7.9 at 0 to 8.8 at 1 (GPT-2 on IMDb).",
        model=TINY_MODEL,
        scale=f"PPO on chain with its tiny reward model, {data['scale']}. The effect is the slope of a line through "
        "each seed's points.",
        results=(reward_claim("ABC's reward rises with beta", data).judge(slopes),),
    )
