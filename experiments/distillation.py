"""SmolLM2-135M on short word problems, taught by SmolLM2-360M or trained by GRPO with as many FLOPs.

    python -m experiments.distillation --out distillation.json

Each model is then measured on held-out problems: its accuracy, and its KL to the teacher over the whole vocabulary, on
its own responses. The same command again goes on where it stopped.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

import credit
from credit.kernels.distillation import Divergence, distillation_loss
from credit.sweeps.intervals import mean_interval
from experiments.measuring import write

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_NEW_TOKENS = 48
HELD_OUT = 128
SAMPLES = 2
# A token costs 2 FLOPs per weight to generate and 6 to train on, and 2 per weight of the teacher to read.
DISTILLATION_STEPS = 30
GRPO_STEPS = round(DISTILLATION_STEPS * (8 * 135 + 2 * 360) / (8 * 135))
METHODS: dict[str, dict[str, Any]] = {
    "opd": {"estimator": "opd", "teacher": TEACHER, "steps": DISTILLATION_STEPS},
    "gkd": {"recipe": "gkd", "teacher": TEACHER, "steps": DISTILLATION_STEPS},
    "grpo": {"estimator": "grpo", "steps": GRPO_STEPS},
}
SHARED = {"prompts_per_step": 4, "group_size": 4, "lr": 2e-5, "chat": True, "precision": "bf16", "save_every": 10}
NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo")
THINGS = ("apples", "stamps", "pencils", "shells", "marbles", "books")


def word_problems(count: int) -> list[dict[str, Any]]:
    """All differ in their kind or their numbers, so no held-out sum is trained on."""
    rng = random.Random(0)
    cases = [(kind, first, second) for kind in range(3) for first in range(10, 30) for second in range(2, 10)]
    problems = []
    for kind, first, second in rng.sample(cases, count):
        name = rng.choice(NAMES)
        things = rng.choice(THINGS)
        story, answer = [
            (f"{name} has {first} {things} and buys {second} more.", first + second),
            (f"{name} has {first} {things} and gives away {second}.", first - second),
            (f"{name} has {second} boxes with {first} {things} in each.", first * second),
        ][kind]
        problems.append(
            {"prompt": f"{story} How many {things} does {name} have? Answer in one sentence.", "answer": answer}
        )
    return problems


def last_number(completions: list[str], answer: list[int]) -> list[float]:
    numbers = [re.findall(r"\d+", completion) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


@torch.no_grad()
def measure(policy: credit.Policy, teacher: credit.Policy, problems: list[dict[str, Any]]) -> dict[str, list[float]]:
    """For each problem: the share of right responses, their mean length, and the mean KL per token."""
    rollouts = policy.sample(problems, SAMPLES, last_number, max_new_tokens=MAX_NEW_TOKENS, chat=True, seed=0)
    mask = rollouts.action_mask
    kls = torch.zeros_like(mask, dtype=torch.float32)
    if policy is not teacher:
        heads = [model.network.as_head(model.read_head(rollouts)[0]) for model in (policy, teacher)]
        tokens = rollouts.response_ids[mask]
        *_, kls[mask] = distillation_loss(*heads, tokens, lambda *outputs: outputs[-1], Divergence(alpha=1))
    lengths = mask.sum(-1).view(-1, SAMPLES).sum(-1)
    return {
        "accuracy": rollouts.rewards.view(-1, SAMPLES).mean(-1).tolist(),
        "kl": (kls.sum(-1).view(-1, SAMPLES).sum(-1) / lengths).tolist(),
        "length": (lengths / SAMPLES).tolist(),
    }


def summary(results: dict[str, Any]) -> str:
    """Intervals are over the held-out problems, and a change is paired by problem."""

    def cell(values: Any, form: str) -> str:
        mean, low, high = mean_interval(values)
        return f"{mean:{form}} [{low:{form}}, {high:{form}}]"

    lines = [
        "| Model | Steps | Seconds | Accuracy | Its change | KL to the teacher | Its change | Length |",
        "|---" * 8 + "|",
    ]
    for name, row in results.items():
        cells = [name, str(row.get("steps", "")), f"{row['seconds']:.0f}" if "seconds" in row else ""]
        for metric in ("accuracy", "kl"):
            change = np.subtract(row[metric], results["start"][metric])
            cells += [cell(row[metric], ".2f"), cell(change, "+.2f") if name in METHODS else ""]
        lines.append(f"| {' | '.join(cells)} | {np.mean(row['length']):.0f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", default=list(METHODS), help=", ".join(METHODS))
    parser.add_argument("--runs", type=Path, default=Path("runs/distillation"))
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    problems = word_problems(480)
    held_out = problems[:HELD_OUT]
    results = json.loads(args.out.read_text())["models"] if args.out.exists() else {}
    teacher = credit.Policy.load(TEACHER)

    for name in ("start", "teacher", *args.methods):
        if name in results:
            continue
        costs = {}
        if name in METHODS:
            settings = {"model": STUDENT, "data": problems[HELD_OUT:], "reward": last_number, **SHARED, **METHODS[name]}
            run = credit.train(
                **settings, max_new_tokens=MAX_NEW_TOKENS, progress=False, out=args.runs / name, resume=True
            )
            costs = {"steps": len(run.metrics), "seconds": sum(row["seconds"] for row in run.metrics)}
            policy = credit.Policy.load(run.folder)
        else:
            policy = teacher if name == "teacher" else credit.Policy.load(STUDENT)
        results[name] = costs | measure(policy, teacher, held_out)
        write({"models": results}, args.out)
        print(summary(results), flush=True)


if __name__ == "__main__":
    main()
