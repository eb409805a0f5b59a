"""Training on the highest-entropy share of the tokens, and on the rest."""

from typing import Any

from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import TINY_MODEL, Data, paired_differences, training_curves, under

METRICS = {"eval/reward": "held-out reward", "entropy": "entropy (nats per token)"}
METHODS = ("all", "top 20%", "bottom 80%")


def compute(source: Any) -> Data:
    return source.train("entropy", list(METRICS), METHODS)


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    results = []
    for other, name in (("all", "all tokens"), ("bottom 80%", "the bottom 80%")):
        for condition, methods in data["curves"].items():
            claim = reward_claim(under(condition, f"The top 20% by entropy train better than {name}"), data)
            results.append(claim.judge(paired_differences(methods, "top 20%", other)))
    return Finding(
        paper="the top 20% beats all tokens, by 4.1 points at 32B and 0.5 at 8B, and the bottom 80% is much worse.",
        model=TINY_MODEL,
        scale=f"chain, {data['scale']}. With three fillers, the fillers hold the entropy and do not matter.",
        results=tuple(results),
    )
