"""The GPU tests, a short training run and the head benchmark, from a bare checkout with no network.

    python -m experiments.gpu_check --out gpu.json

It needs torch, triton, transformers, peft, pyarrow, scipy, pytest and pytest-xdist.
Without a GPU it runs at small sizes.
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

TESTS = ["kernels/test_head.py", "estimators", "models", "training/test_gradients.py", "training/test_loop.py"]


def run(arguments: list[Any], seconds: float, scratch: Path) -> dict[str, Any]:
    start = time.perf_counter()
    environment = os.environ | {"CREDIT_CACHE": str(scratch), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:  # a pipe would stay open as long as any child of the child
        try:
            command = [sys.executable, "-m", *map(str, arguments)]
            status = subprocess.call(command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=seconds)
        except subprocess.TimeoutExpired:
            status = None
        log.seek(0)
        output = log.read()
    print(output[-4000:], flush=True)
    ending = output.strip().splitlines()[-1 if status == 0 else -40 :]
    return {
        "passed": status == 0,
        "timed_out": status is None,
        "seconds": time.perf_counter() - start,
        "output": ending,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=470, help="the time limit, which the three parts share")
    args = parser.parse_args()
    out, limit, deadline = args.out, args.seconds, time.perf_counter() + args.seconds
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workers = min(6, os.cpu_count() or 1)
        results["tests"] = run(
            ["pytest", "-q", "-n", workers, *(f"tests/{path}" for path in TESTS)], limit / 2, scratch
        )
        write(results, out)

        settings = ["estimator=tempo", "steps=60", "precision=auto", "progress=false"]
        training = results["training"] = run(
            ["credit", "train", "chain", *settings, "--out", scratch / "run"], limit / 5, scratch
        )
        if training["passed"]:
            rewards = [json.loads(line)["reward"] for line in (scratch / "run/eval.jsonl").read_text().splitlines()]
            about = yaml.safe_load((scratch / "run/config.yaml").read_text())["about"]
            expected_path = about["kernels"] == "triton" or DEVICE == "cpu"
            training |= {"held_out_rewards": rewards, "about": about, "passed": expected_path and rewards[-1] > 0.8}
        write(results, out)

        head, size = scratch / "head.json", "gpu" if DEVICE == "cuda" else "small"
        arguments = ["experiments.head_benchmark", "--size", size, "--out", head]
        results["benchmark"] = run(arguments, deadline - time.perf_counter(), scratch)
        results["benchmark"]["results"] = json.loads(head.read_text()) if head.exists() else None
        write(results, out)
    print({name: "passed" if part["passed"] else "FAILED" for name, part in results.items()}, "->", out)
    return 0 if all(part["passed"] for part in results.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
