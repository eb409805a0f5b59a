"""TEMPO beside GRPO and PPO."""

from typing import Any

from paper_figures.common import Data, Finding, above_zero, lead, training_curves

METRICS = {"eval/reward": "held-out reward"}


def compute(source: Any) -> Data:
    return source.train("tempo", list(METRICS))


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    leads = {task: [lead(each, "TEMPO", other) for other in ("GRPO", "PPO")] for task, each in data["curves"].items()}
    return Finding(
        "TEMPO learns faster and ends higher than GRPO and PPO (Qwen3-1.7B and 4B, on MATH and MedQA).",
        f"chain and lookup, {data['scale']}.",
        " ".join(f"On {task} it leads GRPO by {a:+.3f} and PPO by {b:+.3f}." for task, (a, b) in leads.items()),
        "; ".join(
            f"on {task}, beating GRPO {above_zero(a)} and beating PPO {above_zero(b)}" for task, (a, b) in leads.items()
        ),
    )
