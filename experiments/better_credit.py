"""Asks whether better credit trains a pretrained model faster: the oracle's, and that of the best candidates.

    python -m experiments.better_credit --workers 2    # train what is not recorded yet
    python -m experiments.better_credit --flops        # count FLOPs, on a CPU

The task is word problems. Every estimator takes GRPO's learning rate, and the oracle also takes twice that.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import credit
from credit.sweeps.results import summarise
from experiments.candidates import TRAINED
from experiments.measuring import ROOT
from experiments.pretrained_training import EXPERIMENTS
from experiments.records import Record, recorded_runs

RESULTS = ROOT / "experiments/results/better_credit"
FILE = RESULTS / "pretrained.jsonl"
TASK = "word_problems"
SETTINGS = {**EXPERIMENTS[TASK].settings, "steps": 32}
GRPO_LR = 3e-5  # its best in `pretrained_training`, whose seeds are below 10
SEEDS = range(10, 18)
ESTIMATORS: dict[str, Record] = {
    "grpo": {"estimator": "grpo"},
    "surprise_share": {"estimator": "surprise_share"},
    "probe": {"estimator": "probe"},
    **TRAINED,
    "oracle": {"estimator": "oracle(method=adaptive, samples=16)"},
}
# Each row's estimator and learning rate.
ROWS = [*((name, GRPO_LR) for name in ESTIMATORS), ("oracle", 2 * GRPO_LR)]
LEAN = {"compile": False, "save_weights": False, "progress": False}
_COUNTED_STEPS = 4


def run_settings(task: str, estimator: str, lr: float, seed: int, **others: Any) -> Record:
    return {**SETTINGS, **ESTIMATORS[estimator], **LEAN, "task": task, "lr": lr, "seed": seed, **others}


def run_results(run: credit.Run, device: str) -> Record:
    if not run.has_ended:  # it diverged
        return {"responses": None, "last_reward": 0.0, "device": device}
    return {
        "responses": run.responses_to_target and round(run.responses_to_target, 2),
        "first_reward": round(run.evaluations[0]["reward"], 4),
        "last_reward": round(run.evaluations[-1]["reward"], 4),
        "steps": len(run.metrics),
        "seconds": round(sum(step["seconds"] for step in run.metrics), 1),
        "continuations": sum(step.get("continuations", 0) for step in run.metrics),
        "device": device,
    }


def count_flops(file: Path, runs: Sequence[Record], settings: Callable[..., Record]) -> None:
    """Record the FLOPs per fresh response at the starting policy, for each task and estimator but the oracle."""
    pairs = dict.fromkeys((run["task"], run["estimator"]) for run in runs)
    keys = [{"task": task, "estimator": name, "kind": "cost"} for task, name in pairs if name != "oracle"]
    brief = {"steps": _COUNTED_STEPS, "target": None, "eval_prompts": 1, "eval_samples": 1, "device": "cpu"}

    def counted_settings(task: str, estimator: str, kind: str) -> Record:
        return settings(task, estimator, lr=0.0, seed=0) | brief

    def flops(run: credit.Run) -> Record:
        return {"flops": summarise(run.folder.name, run)["flops_per_response"]}

    recorded_runs(file, keys, counted_settings, flops, count_flops=True, workers=1, threads=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=1, help="runs at once, which share the GPUs")
    parser.add_argument("--memory-limit", type=float, default=6.0, help="the GiB of a GPU that each plans for")
    parser.add_argument("--flops", action="store_true", help="count FLOPs, and train nothing")
    args = parser.parse_args()
    keys = [{"task": TASK, "estimator": name, "lr": lr, "seed": seed} for seed in SEEDS for name, lr in ROWS]
    if args.flops:
        count_flops(FILE, keys, run_settings)
        return
    has_gpu = torch.cuda.is_available()
    settings = partial(run_settings, memory_limit=args.memory_limit if has_gpu else None)
    results = partial(run_results, device=torch.cuda.get_device_name() if has_gpu else "cpu")
    recorded_runs(FILE, keys, settings, results, workers=args.workers, threads=1)


if __name__ == "__main__":
    main()
