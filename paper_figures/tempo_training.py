"""TEMPO beside GRPO and PPO."""

from typing import Any

from paper_figures.common import Data, Finding, above_zero, paired_difference, training_curves

METRICS = {"eval/reward": "held-out reward"}


def compute(source: Any) -> Data:
    return source.train("tempo", list(METRICS))


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    measured = []
    verdicts = []
    for task, methods in data["curves"].items():
        over_grpo = paired_difference(methods, "TEMPO", "GRPO")
        over_ppo = paired_difference(methods, "TEMPO", "PPO")
        measured.append(f"On {task} it leads GRPO by {over_grpo:+.3f} and PPO by {over_ppo:+.3f}.")
        verdicts.append(f"on {task}, beating GRPO {above_zero(over_grpo)} and beating PPO {above_zero(over_ppo)}")
    return Finding(
        "TEMPO learns faster and ends higher than GRPO and PPO (Qwen3-1.7B and 4B, on MATH and MedQA).",
        f"chain and lookup, {data['scale']}.",
        " ".join(measured),
        "; ".join(verdicts),
    )
