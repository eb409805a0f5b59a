"""A real model as the annotator: the SST-2 classifier scores each clause that distilgpt2 writes.

    python -m experiments.sentence_annotator [--steps 20] [--out runs/clauses]

The policy is trained on those scores alone. The logged reward is the classifier's for the whole text.
"""

import argparse
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import credit

CLAUSE = re.compile(r"[^.,;!?\n]*\w[^.,;!?\n]*[.,;!?]*")


@cache
def classifier() -> credit.RewardModel:
    return credit.RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def clauses(prompts: Sequence[str], completions: Sequence[str]) -> list[dict[str, Any]]:
    """Each clause scores from -1 to 1."""
    rewards = classifier()(prompts, completions)
    results = []
    for text, reward in zip(completions, rewards, strict=True):
        matches = list(CLAUSE.finditer(text))
        clause_texts = [match.group() for match in matches]
        probs = classifier()([""] * len(matches), clause_texts) if matches else []
        spans = [(match.start(), match.end(), 2 * prob - 1) for match, prob in zip(matches, probs, strict=True)]
        results.append({"reward": reward, "spans": spans})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out")
    args = parser.parse_args()
    estimator = "spans(outcome=0) | group_returns(gamma=0)"
    run = credit.train("sentiment", reward=clauses, estimator=estimator, steps=args.steps, out=args.out)
    print(run.credit(1).show("score").only(range(4)))
    print(f"Held-out reward: {run.evaluations[0]['reward']:.2f} -> {run.evaluations[-1]['reward']:.2f}")


if __name__ == "__main__":
    main()
