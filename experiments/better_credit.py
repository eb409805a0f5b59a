"""Asks whether better credit trains a pretrained model faster: the oracle's, and that of the best candidates.

    python -m experiments.better_credit word_problems lipogram --workers 11    # train what is not recorded yet
    python -m experiments.better_credit word_problems lipogram --flops         # count FLOPs, on a CPU

Every estimator runs at every learning rate on every seed. A seed is reported at the learning rate that was best on the
other seeds, so no run waits for another, and the seeds that have finished are a result at any time.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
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
# The smallest gain in responses that matters. If the oracle's is less, the task has too little to gain.
SMALLEST_GAIN = 1.5
LEAN = {"compile": False, "save_weights": False, "progress": False}
_COUNTED_STEPS = 4


@dataclass(frozen=True)
class Design:
    """What is trained on one task.

    Attributes:
        settings: those of `credit.train`.
        oracle, oracle_lrs: the oracle's estimator, and its learning rates.
        lrs: those of every other estimator.
    """

    settings: Mapping[str, Any]
    oracle: str
    oracle_lrs: tuple[float, ...]
    lrs: tuple[float, ...]
    seeds: range

    @property
    def estimators(self) -> dict[str, Record]:
        """The settings of each row, the slowest first."""
        plain = {name: {"estimator": name} for name in ("grpo", "probe", "surprise_share")}
        return {"oracle": {"estimator": self.oracle}} | plain | TRAINED

    def lrs_of(self, estimator: str) -> tuple[float, ...]:
        return self.oracle_lrs if estimator == "oracle" else self.lrs


# The learning rates lie around GRPO's best in `pretrained_training`, whose seeds are below 10.
DESIGNS = {
    "word_problems": Design(
        {**EXPERIMENTS["word_problems"].settings, "steps": 32},
        oracle="oracle(method=adaptive, samples=16)",
        oracle_lrs=(3e-5, 6e-5),
        lrs=(3e-5,),
        seeds=range(10, 18),
    ),
    "lipogram": Design(
        {**EXPERIMENTS["lipogram"].settings, "precision": "bf16"},
        oracle="oracle(method=adaptive, samples=32)",
        oracle_lrs=(1e-3, 2e-3),
        lrs=(1e-3, 2e-3),
        seeds=range(10, 26),
    ),
}


def planned_runs(tasks: Sequence[str], *, candidates_everywhere: bool) -> list[Record]:
    """Return the key of every run, in an order that takes each task through its seeds at the same pace."""
    keys = []
    for task in tasks:
        design = DESIGNS[task]
        has_candidates = candidates_everywhere or task == "lipogram"
        names = [name for name in design.estimators if has_candidates or name not in TRAINED]
        for seed, name in product(design.seeds, names):
            keys += [{"task": task, "estimator": name, "lr": lr, "seed": seed} for lr in design.lrs_of(name)]

    def progress(key: Record) -> float:
        seeds = DESIGNS[key["task"]].seeds
        return seeds.index(key["seed"]) / len(seeds)

    return sorted(keys, key=progress)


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
    parser.add_argument("tasks", nargs="+", choices=DESIGNS)
    parser.add_argument("--workers", type=int, default=1, help="runs at once, which share the GPUs")
    parser.add_argument("--memory-limit", type=float, default=6.0, help="the GiB that each plans for")
    parser.add_argument("--candidates", action="store_true", help="train the candidates on word problems too")
    parser.add_argument("--flops", action="store_true", help="count FLOPs, and train nothing")
    args = parser.parse_args()
    keys = planned_runs(args.tasks, candidates_everywhere=args.candidates)
    if args.flops:
        count_flops(FILE, keys, run_settings)
        return
    has_gpu = torch.cuda.is_available()
    settings = partial(run_settings, memory_limit=args.memory_limit if has_gpu else None)
    results = partial(run_results, device=torch.cuda.get_device_name() if has_gpu else "cpu")
    recorded_runs(FILE, keys, settings, results, workers=args.workers, threads=1)


if __name__ == "__main__":
    main()
