"""Trains distilgpt2 by PPO against a sentiment classifier, for the figures of ABC, SHAP and LIME shaping, and RTO.

    python -m experiments.sentiment_training [--methods NAME ...]

Each method's learning rate is the one with the highest mean training reward on the tuning seeds. Every finished run
is a line of experiments/results/pretrained/sentiment.jsonl, and is not made again.
"""

import argparse
import tempfile
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import credit
from credit.paper_figures import recorded_runs
from experiments.measuring import ROOT
from experiments.tuned_training import QUIET, TUNING_SEEDS, Record, best_lr, recorded

FILE = ROOT / recorded_runs.FILE
DPO_FOLDER = Path("runs", "sentiment-dpo")
FIRST_LR = 2e-4
SETTINGS = {"task": "sentiment", "steps": 16, "prompts_per_step": 16, "group_size": 1}
METRICS = ("reward", "kl", "length", "value_loss")
PPO = "kl_penalty(kl_coef=0.01) | gae(lam=0.95)"
# Only RTO's figure draws the held-out reward.
EVALUATED = {"eval_every": 4, "eval_prompts": 16, "eval_samples": 2}


def _rto(placement: str) -> dict[str, Any]:
    estimator = f"dpo_reward(beta=0.05, clip=0.05, placement={placement}) | {PPO}"
    return {"estimator": estimator, "dpo": DPO_FOLDER, **EVALUATED}


METHODS: dict[str, dict[str, Any]] = {
    "sparse": {"estimator": PPO, **EVALUATED},
    "ABC": {"estimator": f"abc(beta=0.8) | {PPO}"},
    "uniform": {"estimator": f"uniform | {PPO}"},
    "token": _rto("token"),
    "sentence": _rto("sentence"),
    "last token": _rto("last"),
    "SHAP": {"estimator": f"mix(shap=0.8, budget=27) | {PPO}"},
    "LIME": {"estimator": f"mix(lime=0.8, budget=27) | {PPO}"},
}


@cache
def train_dpo_model() -> None:
    """On the best and worst of four responses to each of 256 prompts."""
    credit.train_dpo("sentiment", out=DPO_FOLDER, resume=True, groups=256, group_size=4, progress=False)


def train(method: str, lr: float, seed: int) -> Record:
    settings = SETTINGS | QUIET | {"eval_prompts": 0} | METHODS[method]
    if "dpo" in settings:
        train_dpo_model()
    with tempfile.TemporaryDirectory() as scratch:
        run = credit.train(out=Path(scratch, "run"), lr=lr, seed=seed, **settings)
        record: Record = {"seconds": round(sum(step["seconds"] for step in run.metrics))}
        record["curves"] = {metric: [round(step[metric], 4) for step in run.metrics] for metric in METRICS}
        record["held_out"] = {row["step"]: round(row["reward"], 4) for row in run.evaluations}
        return record


def runs_at(method: str, lr: float, seeds: Iterable[int]) -> list[Record]:
    runs = []
    for seed in seeds:
        key = {"estimator": method, "lr": lr, "seed": seed}
        runs.append(recorded(FILE, key, partial(train, method, lr, seed)))
    return runs


def tuned_lr(method: str) -> float:
    def badness(lr: float) -> float:
        runs = runs_at(method, lr, TUNING_SEEDS)
        return -fmean(fmean(run["curves"]["reward"]) for run in runs)

    return best_lr(FIRST_LR, badness)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    for method in args.methods:
        runs_at(method, tuned_lr(method), recorded_runs.SEEDS)


if __name__ == "__main__":
    main()
