"""Training on the highest-entropy share of the tokens, and on the rest."""

from typing import Any

from paper_figures.common import Data, Finding, above_zero, lead, training_curves

METRICS = {"eval/reward": "held-out reward", "entropy": "entropy (nats a token)"}


def compute(source: Any) -> Data:
    return source.train("entropy", list(METRICS))


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    leads = {
        condition: [lead(methods, "top 20%", other) for other in ("all", "bottom 80%")]
        for condition, methods in data["curves"].items()
    }
    return Finding(
        "the top 20% beats all tokens, by 4.1 points at 32B and 0.5 at 8B, and the bottom 80% is much worse.",
        f"chain, {data['scale']}. With three fillers, the fillers hold the entropy and do not matter.",
        " ".join(
            f"With {condition}, the top 20% leads all tokens by {first:+.3f} and the bottom 80% by {second:+.3f}."
            for condition, (first, second) in leads.items()
        ),
        "; ".join(
            f"with {condition}, beating all tokens {above_zero(first)} and beating the bottom {above_zero(second)}"
            for condition, (first, second) in leads.items()
        ),
    )
