"""Reward and value loss with each explanation as the dense reward."""

from typing import Any

from paper_figures.common import NO_CONDITION, Data, Finding, above_zero, paired_difference, training_curves

METRICS = {"reward": "reward model's score", "value_loss": "value loss"}


def compute(source: Any) -> Data:
    return source.train("explained", list(METRICS))


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    methods = data["curves"][NO_CONDITION]
    shap_gain = paired_difference(methods, "SHAP", "sparse", "reward")
    lime_gain = paired_difference(methods, "LIME", "sparse", "reward")
    shap_loss_drop = paired_difference(methods, "sparse", "SHAP", "value_loss")
    lime_loss_drop = paired_difference(methods, "sparse", "LIME", "value_loss")
    return Finding(
        "dense explained rewards learn faster, with a steadier critic (about 1B; we could obtain no numbers).",
        f"PPO on chain with its tiny reward model, {data['scale']}, with the softmax shaping at beta 0.8. A "
        "softmax of values between -1 and 1 is nearly even, so the three dense curves lie on one another.",
        f"in mean training reward, SHAP leads sparse by {shap_gain:+.3f} and LIME by {lime_gain:+.3f}. Value loss "
        f"is lower by {shap_loss_drop:+.4f} and {lime_loss_drop:+.4f}, partly since less reward is left to come.",
        f"faster learning {above_zero(shap_gain, lime_gain)}; "
        f"a lower value loss {above_zero(shap_loss_drop, lime_loss_drop)}",
    )
