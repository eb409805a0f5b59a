"""Reward by step under Attention Based Credit, an even spread and the sparse reward."""

from typing import Any

from paper_figures.common import NO_CONDITION, Data, Finding, above_zero, paired_difference, training_curves

# Our name for each, and its name in the sweep, which is its beta.
METHODS = {"ABC": "0.8", "uniform": "uniform", "sparse": "0"}


def compute(source: Any, metrics: tuple[str, ...] = ("reward",)) -> Data:
    data = source.train("abc", metrics)
    methods = data["curves"][NO_CONDITION]
    renamed = {name: methods[name_in_sweep] for name, name_in_sweep in METHODS.items()}
    return data | {"curves": {NO_CONDITION: renamed}}


def draw(data: Data) -> Any:
    return training_curves(data["curves"], {"reward": "reward model's score"})


def judge(data: Data) -> Finding:
    methods = data["curves"][NO_CONDITION]
    sparse = paired_difference(methods, "ABC", "sparse", "reward")
    uniform = paired_difference(methods, "ABC", "uniform", "reward")
    return Finding(
        "ABC's mean training reward is 8.3, against 7.2 for sparse and 6.6 for uniform (GPT-2 on IMDb, 10 runs).",
        f"PPO on chain with its tiny reward model, {data['scale']}.",
        f"in mean training reward, ABC leads sparse by {sparse:+.3f} and uniform by {uniform:+.3f}.",
        above_zero(sparse, uniform),
    )
