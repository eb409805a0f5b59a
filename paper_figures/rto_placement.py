"""DPO's reward on each token, at the end of each step, or on the last token."""

from typing import Any

from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import TINY_MODEL, Data, only_condition, paired_differences, training_curves

METRICS = {"eval/reward": "reward model's score, held out"}
METHODS = ("token", "sentence", "last token", "PPO")


def compute(source: Any) -> Data:
    return source.train("rto", list(METRICS), METHODS)


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    methods = only_condition(data)
    claims = {
        ("token", "PPO"): "RTO trains better than PPO",
        ("token", "sentence"): "DPO's reward does better per token than per sentence",
        ("sentence", "last token"): "DPO's reward does better per sentence than on the last token",
    }
    return Finding(
        paper="on AlpacaEval 2, token rewards score 27.0, sentences 23.8, the last token 21.1 and PPO 19.5 "
        "(Llama-3-8B).",
        model=TINY_MODEL,
        scale=f"chain with its tiny reward model, {data['scale']}. A sentence is a step of three tokens.",
        results=tuple(
            reward_claim(text, data).judge(paired_differences(methods, *pair)) for pair, text in claims.items()
        ),
    )
