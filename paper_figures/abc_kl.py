"""Reward against the distance travelled from the starting model."""

from typing import Any

import numpy as np

from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import COLOURS, TINY_MODEL, Data, add_legend, only_condition, panels
from credit.sweeps.intervals import mean_interval

WINDOWS = 6
METHODS = ("ABC", "sparse")


def compute(source: Any) -> Data:
    data = source.train("abc", ["reward", "kl", "length"], METHODS)
    points = {}
    for method, curves in only_condition(data).items():
        reward = np.array(curves["reward"]["seeds"])  # [seeds, steps]
        kl_per_response = np.array(curves["kl"]["seeds"]) * np.array(curves["length"]["seeds"])
        num_windows = min(WINDOWS, reward.shape[1])
        windows = np.array_split(np.stack([kl_per_response, reward]), num_windows, axis=-1)
        points[method] = np.stack([window.mean(-1) for window in windows], -1)  # [KL and reward, seeds, windows]
    del data["curves"]
    return data | {"points": points}


def draw(data: Data) -> Any:
    figure, (axes,) = panels(1, 1, height=2.4)
    for colour, (method, (kls, rewards)) in zip(COLOURS, data["points"].items(), strict=False):
        kl, kl_low, kl_high = mean_interval(kls)
        reward, reward_low, reward_high = mean_interval(rewards)
        xerr = (kl - kl_low, kl_high - kl)
        yerr = (reward - reward_low, reward_high - reward)
        axes.errorbar(kl, reward, yerr=yerr, xerr=xerr, fmt="o-", color=colour, elinewidth=0.5, label=method)
    axes.set(xlabel="KL from the starting model (nats per response)", ylabel="reward model's score")
    return add_legend(figure)


def reward_at(kl: float, kls: np.ndarray, rewards: np.ndarray) -> float:
    """Interpolated between one seed's points."""
    order = kls.argsort()
    return float(np.interp(kl, kls[order], rewards[order]))


def judge(data: Data) -> Finding:
    abc_kls, abc_rewards = np.array(data["points"]["ABC"])
    sparse_kls, sparse_rewards = np.array(data["points"]["sparse"])
    gaps = []
    for seed in range(len(abc_kls)):
        kl = min(abc_kls[seed].max(), sparse_kls[seed].max())
        abc = reward_at(kl, abc_kls[seed], abc_rewards[seed])
        sparse = reward_at(kl, sparse_kls[seed], sparse_rewards[seed])
        gaps.append(abc - sparse)
    return Finding(
        paper="at a similar KL of 16 to 17, ABC scores 9.4 and the sparse reward 8.1 (GPT-2 on IMDb).",
        model=TINY_MODEL,
        scale=f"PPO on chain with its tiny reward model, {data['scale']}.",
        results=(reward_claim("At the same KL, ABC earns more than the sparse reward", data).judge(gaps),),
        remark="Each point is a sixth of training. The effect is at the largest KL that both reach.",
    )
