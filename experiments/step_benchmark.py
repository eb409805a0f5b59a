"""Seconds and peak memory of a training step, beside TRL's GRPOTrainer, and what each speed-up contributes.

    python -m experiments.step_benchmark --out step.json [WORKLOAD ...]
    python -m experiments.step_benchmark --speedups --out speedups.json
    python -m experiments.step_benchmark --against ../before --out change.json [WORKLOAD ...]

Each measurement is a fresh process with the same threads and allocator settings: one step to warm up, then the median
of --steps more. TRL's time is that of its fastest split into micro-batches, and its memory that of four.

With --against, our trainer is compared with that of another checkout. Each round measures both, and they take turns to
go first. The ratio is this checkout's time over the other's, so below 1 is faster: the geometric mean of the rounds'
ratios, with its 95% interval.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

from credit.models.speedups import SPEEDUPS
from credit.sweeps.intervals import mean_interval
from experiments.measuring import DEVICE, ROOT, TUNED_ALLOCATOR, write
from experiments.step_workloads import Workload

DISTILGPT2 = Workload("distilbert/distilgpt2")
CPU_WORKLOADS = {
    "distilgpt2": DISTILGPT2,
    "smollm2": Workload("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "unequal": replace(DISTILGPT2, ragged=True),
    "sparse": replace(DISTILGPT2, sparse=True),
}
WORKLOADS = CPU_WORKLOADS | {
    "long": replace(DISTILGPT2, prompt_tokens=32, new_tokens=256),  # little to share, nothing to skip
    "levers": replace(DISTILGPT2, ragged=True, sparse=True),  # gives every speed-up something to do
    "gpu": Workload("qwen3-0.6b-shape", prompts=8, prompt_tokens=256, new_tokens=256, ragged=True),
    "tiny": Workload("tiny-shape", prompt_tokens=12, new_tokens=8, ragged=True, sparse=True),
}
TRL_MEMORY_SPLIT = 4  # the number of micro-batches at which TRL's memory is reported


def measure(
    args: argparse.Namespace, side: str, workload: Workload, checkout: Path = ROOT, **options: Any
) -> dict[str, Any]:
    """Time one side, "ours" or "trl", in a fresh process that imports `credit` from `checkout`."""
    checkout = checkout.resolve()
    job = {"side": side, "workload": asdict(workload), "steps": args.steps, **options}
    variables = {
        "PYTHONPATH": str(checkout),
        "OMP_NUM_THREADS": str(args.threads),
        "MKL_NUM_THREADS": str(args.threads),
        "TOKENIZERS_PARALLELISM": "false",
    }
    environment = os.environ | TUNED_ALLOCATOR | variables
    # Always this checkout's script, so that both checkouts do the same work. -P keeps its folder off the import path.
    command = [sys.executable, "-P", ROOT.resolve() / "experiments/step_workloads.py", json.dumps(job)]
    process = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(f"{job} failed in {checkout}:\n{process.stderr[-3000:]}")

    result = json.loads(process.stdout.splitlines()[-1])
    imported_from = Path(result.pop("checkout"))
    if imported_from != checkout:
        raise SystemExit(f"credit was imported from {imported_from}, and not from {checkout}.")
    result = {"seconds": median(result["each_step"]), **result}
    print(checkout.name, side, options, result, flush=True)
    return result


def against_trl(args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    ours = measure(args, "ours", workload, disable=[])
    splits = sorted({*args.trl_splits, TRL_MEMORY_SPLIT})
    trl = {count: measure(args, "trl", workload, micro_batches=count) for count in splits}
    trl_seconds = min(result["seconds"] for result in trl.values())
    return {
        "speed_up": trl_seconds / ours["seconds"],
        "memory_ratio": ours["peak_mib"] / trl[TRL_MEMORY_SPLIT]["peak_mib"],
        "ours": ours,
        "trl_by_micro_batches": trl,
    }


def against_checkout(args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    checkouts = {"now": ROOT, "other": args.against}
    rounds = []
    for index in range(args.rounds):
        # Alternating, so that a drift in the machine's speed favours neither.
        order = ("now", "other") if index % 2 == 0 else ("other", "now")
        rounds.append({name: measure(args, "ours", workload, checkouts[name], disable=[]) for name in order})

    now_seconds = median(pair["now"]["seconds"] for pair in rounds)
    other_seconds = median(pair["other"]["seconds"] for pair in rounds)
    log_ratios = [math.log(pair["now"]["seconds"] / pair["other"]["seconds"]) for pair in rounds]
    ratio, low, high = map(math.exp, mean_interval(log_ratios))
    print(f"now {now_seconds:.3g} s, other {other_seconds:.3g} s, now/other {ratio:.3f} [{low:.3f}, {high:.3f}]")
    return {
        "now_seconds": now_seconds,
        "other_seconds": other_seconds,
        "ratio": ratio,
        "ratio_interval": [low, high],
        "rounds": rounds,
    }


def each_speedup(args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    disabled_by_case = {"all": [], "none": SPEEDUPS}
    for speedup in SPEEDUPS:
        disabled_by_case[f"only {speedup}"] = [other for other in SPEEDUPS if other != speedup]
        disabled_by_case[f"without {speedup}"] = [speedup]
    return {case: measure(args, "ours", workload, disable=disabled) for case, disabled in disabled_by_case.items()}


def default_workloads(args: argparse.Namespace) -> list[str]:
    if DEVICE == "cuda":
        return ["gpu"]
    return ["levers"] if args.speedups else list(CPU_WORKLOADS)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--speedups", "--levers", action="store_true", help="turn each speed-up on and off")
    mode.add_argument("--against", type=Path, metavar="CHECKOUT", help="compare with our trainer in another checkout")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="of --against (default: 5)")
    parser.add_argument("--trl-splits", type=int, nargs="+", default=[2, 4], metavar="N")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    unknown = [name for name in args.workloads if name not in WORKLOADS]
    if unknown:
        parser.error(f"unknown workload {unknown[0]}")
    if args.against and not (args.against / "credit/__init__.py").is_file():
        parser.error(f"{args.against} is not a checkout of this project: it has no credit/__init__.py")
    if args.rounds < 2:
        parser.error("an interval needs --rounds 2 or more")
    return args


def main() -> None:
    args = parse_arguments()
    results: dict[str, Any] = {"threads": args.threads}
    if args.against:
        compare = against_checkout
        results["against"] = str(args.against)
    elif args.speedups:
        compare = each_speedup
    else:
        compare = against_trl
    for name in args.workloads or default_workloads(args):
        print(name, flush=True)
        results[name] = {"workload": asdict(WORKLOADS[name]), **compare(args, WORKLOADS[name])}
        write(results, args.out)


if __name__ == "__main__":
    main()
