"""Reward, length and entropy under KTAE, and with each of its parts removed."""

from typing import Any

from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import TINY_MODEL, Data, only_condition, paired_differences, training_curves

METRICS = {"eval/reward": "held-out reward", "length": "length (tokens)", "entropy": "entropy (nats per token)"}
METHODS = ("GRPO", "KTAE")


def compute(source: Any) -> Data:
    return source.train("ktae", list(METRICS), METHODS)


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    methods = only_condition(data)
    results = [reward_claim("KTAE trains better than GRPO", data).judge(paired_differences(methods, "KTAE", "GRPO"))]
    for name in methods:
        if name.startswith("no "):
            claim = reward_claim(f"KTAE trains better than with {name}", data)
            results.append(claim.judge(paired_differences(methods, "KTAE", name)))
    return Finding(
        paper="KTAE adds 1 to 2 points to GRPO and DAPO with shorter responses, and needs each part (1.5B and 7B, on "
        "maths).",
        model=TINY_MODEL,
        scale=f"chain, {data['scale']}. A right response always has 13 tokens, so length can tell nothing.",
        results=tuple(results),
    )
