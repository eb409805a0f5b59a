"""Reward by step under Attention Based Credit, an even spread and the sparse reward."""

from typing import Any

from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import TINY_MODEL, Data, only_condition, paired_differences, training_curves

METHODS = ("ABC", "uniform", "sparse")


def compute(source: Any) -> Data:
    return source.train("abc", ["reward"], METHODS)


def draw(data: Data) -> Any:
    return training_curves(data["curves"], {"reward": "reward model's score"})


def judge(data: Data) -> Finding:
    methods = only_condition(data)
    results = []
    for other in ("sparse", "uniform"):
        claim = reward_claim(f"ABC earns more in training than the {other} reward", data)
        results.append(claim.judge(paired_differences(methods, "ABC", other, "reward")))
    return Finding(
        paper="ABC's mean training reward is 8.3, against 7.2 for sparse and 6.6 for uniform (GPT-2 on IMDb, 10 runs).",
        model=TINY_MODEL,
        scale=f"PPO on chain with its tiny reward model, {data['scale']}.",
        results=tuple(results),
    )
