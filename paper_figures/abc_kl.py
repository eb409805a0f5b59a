"""Reward against the distance travelled from the starting model."""

from typing import Any

import numpy as np

from paper_figures import abc_reward
from paper_figures.common import COLOURS, Data, Estimate, Finding, above_zero, legend, mean_interval, panels

WINDOWS = 6


def compute(source: Any) -> Data:
    data, points = abc_reward.compute(source, ("reward", "kl", "length")), {}
    for method, curves in data["curves"][""].items():
        reward, kl, length = (np.array(curves[name]["seeds"]) for name in ("reward", "kl", "length"))
        windows = np.array_split(np.stack([kl * length, reward]), min(WINDOWS, reward.shape[1]), -1)
        points[method] = np.stack([window.mean(-1) for window in windows], -1)  # [2, seeds, windows]
    return {"scale": data["scale"], "points": points}


def draw(data: Data) -> Any:
    figure, ((axes,),) = panels(1, 1, 2.4)
    for colour, (method, points) in zip(COLOURS, data["points"].items(), strict=False):
        (x, left, right), (y, low, high) = map(mean_interval, points)
        axes.errorbar(
            x, y, (y - low, high - y), (x - left, right - x), "o-", color=colour, elinewidth=0.5, label=method
        )
    axes.set(xlabel="KL from the starting model (nats a response)", ylabel="reward model's score")
    return legend(figure)


def judge(data: Data) -> Finding:
    ours, sparse = (np.array(data["points"][name]).transpose(1, 0, 2) for name in ("ABC", "sparse"))

    def at(kl: float, seed: np.ndarray) -> float:
        return float(np.interp(kl, *seed[:, seed[0].argsort()]))

    shared = [min(a[0].max(), b[0].max()) for a, b in zip(ours, sparse, strict=True)]
    gap = Estimate.of([at(kl, a) - at(kl, b) for kl, a, b in zip(shared, ours, sparse, strict=True)])
    return Finding(
        "at a like KL of 16 to 17, ABC earns 9.4 and the sparse reward 8.1 (GPT-2 on IMDb).",
        f"PPO on chain with its tiny reward model, {data['scale']}. Each point is a sixth of training.",
        f"at the largest KL that both reach, ABC leads sparse by {gap:+.3f}.",
        above_zero(gap),
    )
