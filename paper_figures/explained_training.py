"""Reward and value loss with each explanation as the dense reward."""

from typing import Any

from paper_figures.common import Data, Finding, above_zero, lead, training_curves

METRICS = {"reward": "reward model's score", "value_loss": "value loss"}


def compute(source: Any) -> Data:
    return source.train("explained", list(METRICS))


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    methods, signals = data["curves"][""], ("SHAP", "LIME")
    faster = [lead(methods, name, "sparse", "reward") for name in signals]
    steadier = [lead(methods, "sparse", name, "value_loss") for name in signals]
    return Finding(
        "dense explained rewards learn faster, with a steadier critic (about 1B; we could obtain no numbers).",
        f"PPO on chain with its tiny reward model, {data['scale']}, with the softmax shaping at beta 0.8. A "
        "softmax of values between -1 and 1 is nearly even, so the three dense curves lie on one another.",
        f"in mean training reward, SHAP leads sparse by {faster[0]:+.3f} and LIME by {faster[1]:+.3f}. Value loss "
        f"is lower by {steadier[0]:+.4f} and {steadier[1]:+.4f}, partly since less reward is left to come.",
        f"faster learning {above_zero(*faster)}; a lower value loss {above_zero(*steadier)}",
    )
