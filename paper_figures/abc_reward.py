"""Reward by step under Attention Based Credit, an even spread and the sparse reward."""

from typing import Any

from paper_figures.common import Data, Finding, above_zero, lead, training_curves

METHODS = {"ABC": "0.8", "uniform": "uniform", "sparse": "0"}


def compute(source: Any, metrics: tuple[str, ...] = ("reward",)) -> Data:
    data = source.train("abc", metrics)
    return data | {"curves": {"": {name: data["curves"][""][method] for name, method in METHODS.items()}}}


def draw(data: Data) -> Any:
    return training_curves(data["curves"], {"reward": "reward model's score"})


def judge(data: Data) -> Finding:
    sparse, uniform = (lead(data["curves"][""], "ABC", other, "reward") for other in ("sparse", "uniform"))
    return Finding(
        "ABC's mean training reward is 8.3, against 7.2 for sparse and 6.6 for uniform (GPT-2 on IMDb, 10 runs).",
        f"PPO on chain with its tiny reward model, {data['scale']}.",
        f"in mean training reward, ABC leads sparse by {sparse:+.3f} and uniform by {uniform:+.3f}.",
        above_zero(sparse, uniform),
    )
