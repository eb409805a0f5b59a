"""Trains pretrained models with each estimator, at its own learning rate, until the held-out reward reaches a target.

    python -m experiments.pretrained_training lipogram [--estimators NAME ...]

Every finished run is a line of experiments/results/pretrained/TASK.jsonl, and is not made again. The learning rate is
chosen on the tuning seeds, and the results come from other seeds.
"""

import argparse
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import credit
from credit.audits.compute import flops_per_response
from credit.audits.sample_efficiency import is_divergence
from credit.sweeps.intervals import mean_interval
from credit.training.data import load_examples
from credit.training.plan import make_plan
from credit.views.tables import format_interval, markdown
from experiments.measuring import ROOT

RESULTS = ROOT / "experiments/results/pretrained"
TUNING_SEEDS = (0, 1)
REPORTED_SEEDS = (2, 3, 4, 5, 6)
MAX_DOUBLINGS = 4  # of the learning rate, up or down
KL_PROMPTS = 16
Record = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    """`settings` hold the first learning rate to try, the target, and the most steps."""

    settings: dict[str, Any]
    estimators: dict[str, str]


def _estimators(threshold: float | None) -> dict[str, str]:
    split = "" if threshold is None else f"(threshold={threshold})"
    plain = {name: name for name in ("grpo", "counterfactual", "tempo", "entropy_forks", "gae")}
    return plain | {"ktae": f"ktae{split}", "thr": f"thr{split}"}


EXPERIMENTS = {
    # The threshold is half-way from the starting reward to the target.
    "lipogram": Experiment({"lr": 4e-4, "target": 0.6, "steps": 40}, _estimators(threshold=0.5)),
    "word_problems": Experiment(
        {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "depth": 1, "lr": 2e-5, "target": 0.3, "steps": 80},
        _estimators(threshold=None),
    ),
}


def read_records(task: str) -> list[Record]:
    path = RESULTS / f"{task}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def recorded(task: str, key: Record, make: Any) -> Record:
    """The record with these fields. If there is none, `make()` gives its other fields."""
    for record in read_records(task):
        if key.items() <= record.items():
            return record
    record = key | make()
    RESULTS.mkdir(parents=True, exist_ok=True)
    with (RESULTS / f"{task}.jsonl").open("a") as file:
        print(json.dumps(record), file=file)
    print(record, flush=True)
    return record


def kl_to_start(policy: credit.Policy, task: str, settings: dict[str, Any]) -> float:
    """In nats per token, over the whole vocabulary, on the trained policy's own held-out responses."""
    plan = make_plan(task, settings)
    config = plan.config
    _, held_out = load_examples(plan)
    sampling = {"max_new_tokens": config.max_new_tokens, "temperature": config.temperature, "chat": bool(config.chat)}
    rollouts = policy.sample(held_out[:KL_PROMPTS], 2, seed=0, **sampling)
    log_probs = []
    for model in (policy, credit.Policy.load(config.model)):
        hidden, head = model.read_head(rollouts)
        with torch.no_grad():
            log_probs.append((head(hidden) / config.temperature).log_softmax(-1))
    trained, start = log_probs
    return float((trained.exp() * (trained - start)).sum(-1).mean())


def train(task: str, settings: dict[str, Any]) -> Record:
    """A run that diverges did not reach the target."""
    quiet = {"eval_every": 0, "save_every": 0, "rollouts_every": 0, "progress": False}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run = credit.train(task, out=Path(scratch, "run"), **settings, **quiet)
        except credit.CreditError as error:
            if not is_divergence(str(error)):
                raise
            return {"responses": None, "last_reward": 0.0, "kl": None}
        return {
            "responses": run.responses_to_target,
            "first_reward": round(run.evaluations[0]["reward"], 4),
            "last_reward": round(run.evaluations[-1]["reward"], 4),
            "kl": round(kl_to_start(run.policy, task, settings), 4),
            "steps": len(run.metrics),
            "seconds": round(sum(step["seconds"] for step in run.metrics)),
        }


def runs_at(task: str, name: str, lr: float, seeds: tuple[int, ...]) -> list[Record]:
    experiment = EXPERIMENTS[task]
    records = []
    for seed in seeds:
        settings = experiment.settings | {"estimator": experiment.estimators[name], "lr": lr, "seed": seed}
        key = {"estimator": name, "lr": lr, "seed": seed}
        records.append(recorded(task, key, lambda settings=settings: train(task, settings)))
    return records


def log_responses(task: str, runs: list[Record]) -> np.ndarray:
    """A run that missed the target counts with all that it was allowed, which flatters it."""
    config = make_plan(task, EXPERIMENTS[task].settings).config
    most = config.steps * config.prompts_per_step * config.group_size
    return np.log([run["responses"] or most for run in runs])


def tuned_lr(task: str, name: str) -> float:
    """Doubles or halves the rate until the best has a worse one on each side. Ties go to the higher last reward."""
    first_lr = EXPERIMENTS[task].settings["lr"]

    def badness(doublings: int) -> tuple[float, float]:
        runs = runs_at(task, name, first_lr * 2**doublings, TUNING_SEEDS)
        return log_responses(task, runs).mean(), -np.mean([run["last_reward"] for run in runs])

    best = 0
    while abs(best) < MAX_DOUBLINGS:
        neighbour = min((best - 1, best + 1), key=badness)
        if badness(neighbour) >= badness(best):
            break
        best = neighbour
    return first_lr * 2**best


def table(task: str) -> str:
    """Of the estimators that are finished. Gains are geometric means, paired by seed."""
    records = read_records(task)
    flops = {record["estimator"]: record["flops"] for record in records if "flops" in record}
    reported = {name: [] for name in flops}
    for record in sorted(records, key=lambda record: record.get("seed", 0)):
        if record["estimator"] in flops and record.get("seed") in REPORTED_SEEDS:
            reported[record["estimator"]].append(record)
    rows = [["estimator", "lr", "reached", "responses", "gain", "FLOPs / GRPO's", "gain per FLOP", "KL to the start"]]
    for name, runs in sorted(reported.items(), key=lambda item: log_responses(task, item[1]).mean()):
        logs = log_responses(task, runs)
        gain = np.exp(mean_interval(log_responses(task, reported["grpo"]) - logs))
        cost = flops[name] / flops["grpo"]
        kls = [run["kl"] for run in runs if run["kl"] is not None]
        rows.append(
            [
                name,
                f"{runs[0]['lr']:g}",
                f"{sum(run['responses'] is not None for run in runs)} of {len(runs)}",
                format_interval(*np.exp(mean_interval(logs)), ".0f"),
                format_interval(*gain, ".2f"),
                f"{cost:.2f}",
                format_interval(*gain / cost, ".2f"),
                format_interval(*mean_interval(kls, (0, math.inf)), ".2f"),
            ]
        )
    return markdown(rows, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=EXPERIMENTS)
    parser.add_argument("--estimators", nargs="*")
    args = parser.parse_args()
    task = args.task
    experiment = EXPERIMENTS[task]
    for name in args.estimators or experiment.estimators:
        runs_at(task, name, tuned_lr(task, name), REPORTED_SEEDS)
        settings = {"task": task, **experiment.settings, "estimator": experiment.estimators[name], "progress": False}
        # Last, so that this record also says that the estimator is finished.
        recorded(
            task, {"estimator": name, "kind": "cost"}, lambda settings=settings: {"flops": flops_per_response(settings)}
        )
    print(table(task))


if __name__ == "__main__":
    main()
