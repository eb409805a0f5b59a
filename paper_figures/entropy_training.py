"""Training on the highest-entropy share of the tokens, and on the rest."""

from typing import Any

from paper_figures.common import Data, Finding, above_zero, paired_difference, training_curves

METRICS = {"eval/reward": "held-out reward", "entropy": "entropy (nats a token)"}


def compute(source: Any) -> Data:
    return source.train("entropy", list(METRICS))


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    measured = []
    verdicts = []
    for condition, methods in data["curves"].items():
        over_all = paired_difference(methods, "top 20%", "all")
        over_bottom = paired_difference(methods, "top 20%", "bottom 80%")
        measured.append(
            f"With {condition}, the top 20% leads all tokens by {over_all:+.3f} "
            f"and the bottom 80% by {over_bottom:+.3f}."
        )
        verdicts.append(
            f"with {condition}, beating all tokens {above_zero(over_all)} "
            f"and beating the bottom {above_zero(over_bottom)}"
        )
    return Finding(
        "the top 20% beats all tokens, by 4.1 points at 32B and 0.5 at 8B, and the bottom 80% is much worse.",
        f"chain, {data['scale']}. With three fillers, the fillers hold the entropy and do not matter.",
        " ".join(measured),
        "; ".join(verdicts),
    )
