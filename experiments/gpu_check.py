"""The GPU tests, a short training run, a step of a 1.7B model and two benchmarks, with no network.

    make gpu-check        or        python -m experiments.gpu_check --out gpu.json

It runs from a bare checkout, and needs torch, triton, transformers, peft, pyarrow, scipy, pytest and pytest-xdist.
Each part's result is written as it ends, and none depends on another. Without a GPU it runs at small sizes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from experiments.measuring import DEVICE, ROOT, write

TESTS = [
    "tests/kernels/test_head.py",
    "tests/kernels/test_decode_attention.py",
    "tests/kernels/test_distillation.py",
    "tests/estimators",
    "tests/models",
    "tests/envs",
    "tests/rewards",
    "tests/test_policy.py",
    "tests/sampling",
    "tests/training/test_learner.py",
    "tests/training/test_precision.py",
    "tests/training/test_loop.py",
]


def run_module(arguments: list[Any], seconds: float, scratch: Path) -> dict[str, Any]:
    """Run `python -m ARGUMENTS` for at most `seconds`, and say how it went."""
    start = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {
        "CREDIT_CACHE": str(scratch),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),
    }
    with tempfile.TemporaryFile("w+") as log:  # a pipe would stay open as long as any child of the child
        try:
            status = subprocess.call(command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=seconds)
        except subprocess.TimeoutExpired:
            status = None
        log.seek(0)
        output = log.read()
    print(output[-4000:], flush=True)
    lines_kept = 1 if status == 0 else 40
    return {
        "passed": status == 0,
        "timed_out": status is None,
        "seconds": time.perf_counter() - start,
        "output": output.strip().splitlines()[-lines_kept:],
    }


def check_tests(seconds: float, scratch: Path) -> dict[str, Any]:
    workers = min(6, os.cpu_count() or 1)
    return run_module(["pytest", "-q", "-n", workers, *TESTS], seconds, scratch)


def check_training(seconds: float, scratch: Path) -> dict[str, Any]:
    """It passes if the model learns, and on a GPU does so with the Triton kernels."""
    folder = scratch / "run"
    settings = ["estimator=tempo", "steps=60", "precision=auto", "progress=false"]
    result = run_module(["credit", "train", "chain", *settings, "--out", folder], seconds, scratch)
    if not result["passed"]:
        return result
    rewards = [json.loads(line)["reward"] for line in (folder / "eval.jsonl").read_text().splitlines()]
    about = yaml.safe_load((folder / "config.yaml").read_text())["about"]
    expected_kernels = about["kernels"] == "triton" or DEVICE == "cpu"
    return result | {"held_out_rewards": rewards, "about": about, "passed": expected_kernels and rewards[-1] > 0.8}


def check_large_step(seconds: float, scratch: Path) -> dict[str, Any]:
    """It passes if the step was taken and had a gradient. Saving may run out of time."""
    file = scratch / "step.json"
    result = run_module(["experiments.large_step", "--out", file], seconds, scratch)
    step = json.loads(file.read_text()) if file.exists() else None
    has_stepped = step is not None and step["metrics"]["grad_norm"] > 0
    return result | {"results": step, "passed": has_stepped and (result["passed"] or result["timed_out"])}


def check_benchmark(seconds: float, scratch: Path) -> dict[str, Any]:
    file = scratch / "head.json"
    size = "gpu" if DEVICE == "cuda" else "small"
    result = run_module(["experiments.head_benchmark", "--size", size, "--out", file], seconds, scratch)
    result["results"] = json.loads(file.read_text()) if file.exists() else None
    return result


def check_generation(seconds: float, scratch: Path) -> dict[str, Any]:
    file = scratch / "generation.json"
    size = "gpu" if DEVICE == "cuda" else "small"
    arguments = ["experiments.generation_benchmark", "--size", size, "--rounds", 1, "--out", file]
    result = run_module(arguments, seconds, scratch)
    result["results"] = json.loads(file.read_text()) if file.exists() else None
    return result


# With each one's share of the time.
PARTS = {
    "large_step": (check_large_step, 0.2),
    "training": (check_training, 0.1),
    "tests": (check_tests, 0.2),
    "benchmark": (check_benchmark, 0.15),
    "generation": (check_generation, 0.35),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=510, help="the time limit, which the parts share")
    args = parser.parse_args()
    deadline = time.perf_counter() + args.seconds
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        remaining_share = 1.0
        for name, (check, share) in PARTS.items():
            # A part that ends early leaves its time to the later ones.
            seconds = max(1.0, (deadline - time.perf_counter()) * share / remaining_share)
            remaining_share -= share
            results[name] = check(seconds, Path(folder))
            write(results, args.out)
    print({name: "passed" if result["passed"] else "FAILED" for name, result in results.items()}, "->", args.out)
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
