"""Reward, length and entropy under KTAE, and with each of its parts removed."""

from typing import Any

from paper_figures.common import NO_CONDITION, Data, Finding, above_zero, paired_difference, training_curves

METRICS = {"eval/reward": "held-out reward", "length": "length (tokens)", "entropy": "entropy (nats a token)"}


def compute(source: Any) -> Data:
    return source.train("ktae", list(METRICS))


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    methods = data["curves"][NO_CONDITION]
    over_grpo = paired_difference(methods, "KTAE", "GRPO")
    ablations = {name: paired_difference(methods, "KTAE", name) for name in methods if name.startswith("no ")}
    over_ablations = "; ".join(f"{name} by {difference:+.3f}" for name, difference in ablations.items())
    return Finding(
        "KTAE adds 1 to 2 points to GRPO and DAPO with shorter responses, and needs each part (1.5B and 7B, on maths).",
        f"chain, {data['scale']}. A right response always has 13 tokens, so length can tell nothing.",
        f"it leads GRPO by {over_grpo:+.3f}; {over_ablations}.",
        f"the gain {above_zero(over_grpo)}; the need for each part {above_zero(*ablations.values())}",
    )
