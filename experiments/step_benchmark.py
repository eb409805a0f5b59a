"""Seconds and peak memory of a training step, beside TRL's GRPOTrainer, and what each speed-up contributes.

    python -m experiments.step_benchmark --out step.json [WORKLOAD ...]
    python -m experiments.step_benchmark --levers --out levers.json

Each measurement is a fresh process with the same threads and allocator settings: one step to warm up, then the median
of --steps more. TRL's time is that of its fastest split into micro-batches, and its memory that of four.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

from credit.models.speedups import SPEEDUPS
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
    "levers": replace(DISTILGPT2, ragged=True, sparse=True),  # gives every lever something to do
    "gpu": Workload("qwen3-0.6b-shape", prompts=8, prompt_tokens=256, new_tokens=256, ragged=True),
    "tiny": Workload("tiny-shape", prompt_tokens=12, new_tokens=8, ragged=True, sparse=True),
}


def measure(args: argparse.Namespace, side: str, workload: Workload, **options: Any) -> dict[str, Any]:
    job = {"side": side, "workload": asdict(workload), "steps": args.steps, **options}
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(args.threads))
    environment = os.environ | TUNED_ALLOCATOR | threads | {"TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, "-m", "experiments.step_workloads", json.dumps(job)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{job} failed:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    result = {"seconds": median(result["each_step"]), **result}
    print(side, options, result, flush=True)
    return result


def against_trl(args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    ours = measure(args, "ours", workload, disable=[])
    trl = {count: measure(args, "trl", workload, micro_batches=count) for count in sorted({*args.trl_splits, 4})}
    return {
        "speed_up": min(result["seconds"] for result in trl.values()) / ours["seconds"],
        "memory_ratio": ours["peak_mib"] / trl[4]["peak_mib"],
        "ours": ours,
        "trl_by_micro_batches": trl,
    }


def each_lever(args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    disabled = {"all": [], "none": SPEEDUPS}
    for lever in SPEEDUPS:
        disabled |= {f"only {lever}": [other for other in SPEEDUPS if other != lever], f"without {lever}": [lever]}
    return {name: measure(args, "ours", workload, disable=levers) for name, levers in disabled.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--levers", action="store_true", help="compare our trainer with itself, lever by lever")
    parser.add_argument("--trl-splits", type=int, nargs="+", default=[2, 4], metavar="N")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    names = args.workloads or (["gpu"] if DEVICE == "cuda" else ["levers"] if args.levers else list(CPU_WORKLOADS))
    for name in set(names) - set(WORKLOADS):
        parser.error(f"unknown workload {name}")
    results: dict[str, Any] = {"threads": args.threads}
    for name in names:
        print(name, flush=True)
        compare = each_lever if args.levers else against_trl
        results[name] = {"workload": asdict(WORKLOADS[name]), **compare(args, WORKLOADS[name])}
        write(results, args.out)


if __name__ == "__main__":
    main()
