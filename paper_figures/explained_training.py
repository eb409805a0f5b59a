"""Reward and value loss with each explanation as the dense reward."""

from typing import Any

from credit.paper_figures.claims import Claim, Finding, reward_claim
from credit.paper_figures.common import TINY_MODEL, Data, by_seed, only_condition, paired_differences, training_curves

METRICS = {"reward": "reward model's score", "value_loss": "value loss"}
METHODS = ("sparse", "SHAP", "LIME")


def compute(source: Any) -> Data:
    return source.train("explained", list(METRICS), METHODS)


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    methods = only_condition(data)
    results = []
    for name in ("SHAP", "LIME"):
        claim = reward_claim(f"{name} shaping earns more in training than the sparse reward", data)
        results.append(claim.judge(paired_differences(methods, name, "sparse", "reward")))
    for name in ("SHAP", "LIME"):
        claim = Claim(f"{name} shaping lowers the value loss, as a share of it", 0.1, form="+.0%")
        drops = paired_differences(methods, "sparse", name, "value_loss")
        results.append(claim.judge(drops / by_seed(methods["sparse"], "value_loss")))
    return Finding(
        paper="dense explained rewards learn faster, with a steadier critic (about 1B; we could obtain no numbers).",
        model=TINY_MODEL,
        scale=f"PPO on chain with its tiny reward model, {data['scale']}, with the softmax shaping at beta 0.8. A "
        "softmax of values between -1 and 1 is nearly even, so the three dense curves lie on one another.",
        results=tuple(results),
        remark="A dense reward lowers the value loss partly since less reward is left to come. The critic's learning "
        "rate is a multiple of the policy's, so where those differ, the value loss also compares step sizes.",
    )
