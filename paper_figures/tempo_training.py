"""TEMPO beside GRPO and PPO."""

from typing import Any

from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import TINY_MODEL, Data, paired_differences, training_curves, under

METRICS = {"eval/reward": "held-out reward"}
METHODS = ("TEMPO", "GRPO", "PPO")


def compute(source: Any) -> Data:
    return source.train("tempo", list(METRICS), METHODS)


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    results = []
    for other in ("GRPO", "PPO"):
        for condition, methods in data["curves"].items():
            claim = reward_claim(under(condition, f"TEMPO trains better than {other}"), data)
            results.append(claim.judge(paired_differences(methods, "TEMPO", other)))
    return Finding(
        paper="TEMPO learns faster and ends higher than GRPO and PPO (Qwen3-1.7B and 4B, on MATH and MedQA).",
        model=TINY_MODEL,
        scale=f"chain and lookup, {data['scale']}.",
        results=tuple(results),
    )
