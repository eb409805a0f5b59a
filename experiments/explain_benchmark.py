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

from transformers import AutoTokenizer

import credit
from experiments.measuring import median_seconds, write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    questions = map(json.loads, args.data.read_text(encoding="utf-8").splitlines()[:1000])
    graded = [(row["question"], each) for row in questions for each in row.values() if isinstance(each, dict)]
    tokenizer, results = AutoTokenizer.from_pretrained(args.model), {}
    with tempfile.TemporaryDirectory() as folder:

        def file_of(count: int) -> Path:
            path = Path(folder, f"{count}.jsonl")
            with path.open("w", encoding="utf-8") as file:
                for number, (question, each) in enumerate(islice(cycle(graded), count)):
                    row = {
                        "prompt": f"{number // 4}. {question}",
                        "response": each["solution"],
                        "reward": each["is_correct"],
                    }
                    file.write(json.dumps(row) + "\n")
            return path

        command = [
            sys.executable,
            "-m",
            "credit",
            "explain",
            file_of(4000),
            "--model",
            args.model,
            "--estimator",
            "ktae",
        ]
        for suffix in (".html", ".jsonl", ".parquet"):
            out = Path(folder, f"credit{suffix}")
            seconds = median_seconds(partial(subprocess.run, [*command, "--out", out], check=True), 3)
            results[f"explain to {suffix}"] = {"seconds": seconds, "mib": out.stat().st_size / 2**20}
        for count in (10_000, 100_000):
            results[f"load {count}"] = {
                "seconds": median_seconds(partial(credit.Rollouts.load, file_of(count), tokenizer), 3)
            }
    print(results)
    write(results, args.out)


if __name__ == "__main__":
    main()
