"""Compares the memory plan with the peak resident memory of `credit train` on real models, on a CPU. For Linux.

    python -m experiments.memory_check --data gsm8k/train.jsonl --out memory.json [CASE ...]

Each case is a whole command in a new process, from loading the model to saving and checking the result.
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

import credit
from experiments.measuring import ROOT, write

# Two steps, since AdamW has no state until the first one ends.
SHARED = {"steps": 2, "reward": f"{__file__}:parity", "device": "cpu", "max_prompt_tokens": 128, "progress": False}
LARGE_LORA = {
    "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "precision": "bf16",
    "lora_rank": 16,
    "prompts_per_step": 1,
    "group_size": 4,
    "max_new_tokens": 32,
}
CASES: dict[str, dict[str, Any]] = {
    "distilgpt2, fp32, a critic": {
        "model": "distilbert/distilgpt2",
        "estimator": "kl_penalty | gae",
        "max_new_tokens": 64,
    },
    "135M, fp32": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompts_per_step": 4, "max_new_tokens": 64},
    "360M, bf16, checkpointing": {
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "precision": "bf16",
        "gradient_checkpointing": True,
        "prompts_per_step": 2,
        "max_new_tokens": 48,
    },
    "1.7B, bf16, LoRA, one step": LARGE_LORA | {"steps": 1},
    "1.7B, bf16, LoRA, three steps": LARGE_LORA | {"steps": 3},
}


def parity(completion_ids: list[list[int]]) -> list[float]:
    """Mixed within nearly every group, so that no response is skipped in the update."""
    return [float(sum(ids) % 7) for ids in completion_ids]


def measure(settings: dict[str, Any]) -> dict[str, Any]:
    planned_gib = credit.dry_run("gsm8k", **settings).peak_gib
    words = [f"{key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "credit", "train", "gsm8k", *words, "--out", folder], cwd=ROOT
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{words} failed.")
        peak_gib = usage.ru_maxrss / 2**20
        return {
            "planned_gib": planned_gib,
            "peak_gib": peak_gib,
            "plan_over_peak": planned_gib / peak_gib,
            "seconds": time.perf_counter() - started,
            "folder_gib": sum(file.stat().st_size for file in folder.rglob("*")) / 2**30,
            "grad_norms": [row["grad_norm"] for row in credit.load_run(folder).metrics],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's training questions")
    parser.add_argument("--out", type=Path, required=True, help="cases that it holds already are kept")
    args = parser.parse_args()
    results = json.loads(args.out.read_text())["cases"] if args.out.exists() else {}
    for name in args.cases:
        results[name] = measure(SHARED | CASES[name] | {"data": args.data.resolve()})
        print(name, results[name], flush=True)
        write({"cases": results}, args.out)


if __name__ == "__main__":
    main()
