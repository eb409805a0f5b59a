"""Asks whether better credit trains a pretrained model faster: the oracle's, and that of the best candidates.

    python -m experiments.better_credit word_problems --workers 2    # train what is not recorded yet
    python -m experiments.better_credit word_problems --flops        # count FLOPs, on a CPU

Each estimator tries both learning rates on the first seeds, and is reported at the better one on the other seeds.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import credit
from credit.sweeps.gains import TO_TARGET
from credit.sweeps.results import summarise
from credit.sweeps.tuning import rank_lrs
from experiments.candidates import TRAINED
from experiments.measuring import ROOT
from experiments.pretrained_training import EXPERIMENTS
from experiments.records import Record, recorded_runs
from experiments.tuned_training import runs_frame

RESULTS = ROOT / "experiments/results/better_credit"
FILE = RESULTS / "pretrained.jsonl"
# The smallest gain in responses that matters. If the oracle's is less, the task has too little to gain.
SMALLEST_GAIN = 1.5
LEAN = {"compile": False, "save_weights": False, "progress": False}
_COUNTED_STEPS = 4


@dataclass(frozen=True)
class Design:
    """What is trained on one task. `settings` are those of `credit.train`, and `oracle` is the oracle's estimator."""

    settings: Mapping[str, Any]
    oracle: str
    lrs: tuple[float, ...]
    tuning_seeds: range
    seeds: range

    @property
    def estimators(self) -> dict[str, Record]:
        """The settings of each row."""
        plain = {name: {"estimator": name} for name in ("surprise_share", "probe")}
        return {"grpo": {"estimator": "grpo"}, "oracle": {"estimator": self.oracle}} | plain | TRAINED

    def best_lr(self, records: Sequence[Record]) -> float:
        """Return the learning rate that was best on the tuning seeds, from one estimator's runs."""
        return rank_lrs(runs_frame(list(records), self.settings), self.tuning_seeds, TO_TARGET)[0]


# The learning rates lie around GRPO's best in `pretrained_training`, whose seeds are below 10.
DESIGNS = {
    "word_problems": Design(
        {**EXPERIMENTS["word_problems"].settings, "steps": 32},
        oracle="oracle(method=adaptive, samples=16)",
        lrs=(3e-5, 6e-5),
        tuning_seeds=range(10, 11),
        seeds=range(11, 18),
    ),
    "lipogram": Design(
        {**EXPERIMENTS["lipogram"].settings, "precision": "bf16"},
        oracle="oracle(method=adaptive, samples=32)",
        lrs=(1e-3, 2e-3),
        tuning_seeds=range(10, 12),
        seeds=range(12, 26),
    ),
}


def run_settings(task: str, estimator: str, lr: float, seed: int, **others: Any) -> Record:
    design = DESIGNS[task]
    return {**design.settings, **design.estimators[estimator], **LEAN, "lr": lr, "seed": seed, **others}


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


def train(task: str, estimators: Sequence[str], workers: int, memory_limit: float) -> None:
    """Make the runs that are not recorded yet: those that tune, and then those that are reported."""
    design = DESIGNS[task]
    has_gpu = torch.cuda.is_available()
    settings = partial(run_settings, memory_limit=memory_limit if has_gpu else None)
    results = partial(run_results, device=torch.cuda.get_device_name() if has_gpu else "cpu")

    def runs_at(lrs: Mapping[str, Sequence[float]], seeds: range) -> list[Record]:
        keys = [
            {"task": task, "estimator": name, "lr": lr, "seed": seed}
            for seed in seeds
            for name in estimators
            for lr in lrs[name]
        ]
        return recorded_runs(FILE, keys, settings, results, workers=workers, threads=1)

    tuning = runs_at(dict.fromkeys(estimators, design.lrs), design.tuning_seeds)
    best = {name: [design.best_lr([run for run in tuning if run["estimator"] == name])] for name in estimators}
    runs_at(best, design.seeds)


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
    parser.add_argument("task", choices=DESIGNS)
    parser.add_argument("--estimators", nargs="+", choices=DESIGNS["word_problems"].estimators)
    parser.add_argument("--workers", type=int, default=1, help="runs at once, which share the GPUs")
    parser.add_argument("--memory-limit", type=float, default=6.0, help="the GiB of a GPU that each plans for")
    parser.add_argument("--flops", action="store_true", help="count FLOPs, and train nothing")
    args = parser.parse_args()
    estimators = args.estimators or list(DESIGNS[args.task].estimators)
    if args.flops:
        count_flops(FILE, [{"task": args.task, "estimator": name} for name in estimators], run_settings)
    else:
        train(args.task, estimators, args.workers, args.memory_limit)


if __name__ == "__main__":
    main()
