"""How long `credit explain` takes on GSM8K's graded solutions, and how loading grows with the file.

    python -m experiments.explain_benchmark example_model_solutions.jsonl --out explain.json

The file is grade_school_math/data/example_model_solutions.jsonl of github.com/openai/grade-school-math. Its first
1,000 lines have four solutions each, which become one row each. Larger files repeat them under further prompts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer

import credit
from experiments.measuring import median_seconds, write

REPEATS = 3


class Solution(NamedTuple):
    question: str
    text: str
    is_correct: bool


def read_solutions(path: Path) -> list[Solution]:
    solutions = []
    for line in path.read_text(encoding="utf-8").splitlines()[:1000]:
        row = json.loads(line)
        for graded in row.values():
            if isinstance(graded, dict):
                solutions.append(Solution(row["question"], graded["solution"], graded["is_correct"]))
    return solutions


def write_rollouts(solutions: list[Solution], count: int, folder: str) -> Path:
    """A file of `count` rows. The prompts are numbered, so that a repeated question is a new group."""
    path = Path(folder, f"{count}.jsonl")
    with path.open("w", encoding="utf-8") as file:
        for index, solution in enumerate(islice(cycle(solutions), count)):
            prompt = f"{index // 4}. {solution.question}"
            file.write(json.dumps({"prompt": prompt, "response": solution.text, "reward": solution.is_correct}) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    solutions = read_solutions(args.data)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        file = write_rollouts(solutions, 4000, folder)
        command = [sys.executable, "-m", "credit", "explain", file, "--model", args.model, "--estimator", "ktae"]
        for suffix in (".html", ".jsonl", ".parquet"):
            out = Path(folder, f"credit{suffix}")
            explain = partial(subprocess.run, [*command, "--out", out], check=True)
            seconds = median_seconds(explain, REPEATS)
            results[f"explain to {suffix}"] = {"seconds": seconds, "mib": out.stat().st_size / 2**20}
        for count in (10_000, 100_000):
            load = partial(credit.Rollouts.load, write_rollouts(solutions, count, folder), tokenizer)
            results[f"load {count}"] = {"seconds": median_seconds(load, REPEATS)}
    print(results)
    write(results, args.out)


if __name__ == "__main__":
    main()
