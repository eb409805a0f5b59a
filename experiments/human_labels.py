"""Does an estimator's blame fall where people said that an answer went wrong?

    python -m experiments.human_labels spans dev_feedback.json --out spans.csv
    python -m experiments.human_labels steps first_errors.json example_model_solutions.jsonl --out steps.csv

spans: tasks/qa_feedback/data/dev_feedback.json of github.com/allenai/FineGrainedRLHF (arXiv 2306.01693). People marked
the errors in the first of four answers, and compared each pair. An answer's reward is its share of wins. The
estimators that explain a reward are given a reranker's score for the answer's relevance instead.

steps: a JSON list of records of github.com/dvlab-research/MR-GSM8K (arXiv 2312.17080), in which people marked a
solution's first wrong step. Its group is the reference solution and the four graded ones of
github.com/openai/grade-school-math.
"""

import argparse
import json
import re
from itertools import accumulate, combinations
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import credit

LANGUAGE_MODEL, RERANKER = "distilbert/distilgpt2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FROM_THE_GROUP = {"grpo": "grpo", "tempo": "tempo", "ktae": "ktae(threshold=0.5)"}


def on_labelled(rollouts: credit.Rollouts, errors: list[Any], make: Any) -> torch.Tensor:
    """[B, T] from `make(rollouts)`, computed for the labelled responses alone."""
    rows, values = (
        [row for row, spans in enumerate(errors) if spans is not None],
        torch.zeros(rollouts.action_mask.shape),
    )
    values[rows] = make(rollouts[rows]).float()
    return values


def reward_blind(rollouts: credit.Rollouts) -> torch.Tensor:
    return credit.estimate(rollouts, "reward_blind", policy=LANGUAGE_MODEL).advantages


def spans(files: list[Path], tokenizer: Any) -> Any:
    prompts, answers, rewards, errors = [], [], [], []
    for record in json.loads(files[0].read_text(encoding="utf-8")):
        wins = [0.0] * 4
        for (first, second), verdict in zip(combinations(range(4), 2), record["preference"], strict=True):
            wins[first] += (0.5, 1, 0)[verdict] / 3
            wins[second] += (0.5, 0, 1)[verdict] / 3
        prompts += [f"{record['question']}\n"] * 4
        answers += [record[f"prediction {number}"] for number in range(1, 5)]
        rewards += wins
        errors += [[(error["start"], error["end"]) for error in record["feedback"]["errors"]], None, None, None]
    rollouts = credit.Rollouts.from_texts(tokenizer, prompts, answers, rewards)
    reranker, pairs = (
        AutoModelForSequenceClassification.from_pretrained(RERANKER),
        AutoTokenizer.from_pretrained(RERANKER),
    )

    def relevance(prompts: list[str], completions: list[str]) -> list[float]:
        return reranker(**pairs(prompts, completions, padding=True, return_tensors="pt")).logits[:, 0].tolist()

    estimators = FROM_THE_GROUP | {"reward_blind": on_labelled(rollouts, errors, reward_blind)}
    for name in ("leave_one_out", "red"):
        estimators[f"{name}, by sentence"] = on_labelled(
            rollouts,
            errors,
            lambda part, name=name: credit.estimate(part, f"{name}(players=sentences)", reward=relevance).token_rewards,
        )
    return credit.audit_labels(rollouts, estimators, errors)


def steps(files: list[Path], tokenizer: Any) -> Any:
    graded = {row["question"]: row for row in map(json.loads, files[1].read_text(encoding="utf-8").splitlines())}
    prompts, solutions, rewards, groups, errors, all_steps = [], [], [], [], [], []
    for group, record in enumerate(json.loads(files[0].read_text(encoding="utf-8"))):
        # One layout for all, or an estimator would find that a way of writing steps or answers predicts the reward.
        lines = [re.sub(r"^Step \d+:\s*", "", step) + "\n" for step in record["model_output_steps"]]
        lines = [re.sub("^(####|The answer is:)", "A:", line) for line in lines]
        ends, row = list(accumulate(map(len, lines))), graded[record["question"]]
        own = list(zip([0, *ends], ends, strict=False))
        others = [
            {"solution": row["ground_truth"], "is_correct": True},
            *(v for v in row.values() if isinstance(v, dict)),
        ]
        prompts += [f"{record['question']}\n"] * (1 + len(others))
        solutions += ["".join(lines), *(re.sub("<<.*?>>", "", other["solution"]) + "\n" for other in others)]
        rewards += [record["model_output_answer_correctness"] == "correct", *(other["is_correct"] for other in others)]
        groups += [group] * (1 + len(others))
        errors += [[own[int(record["model_output_solution_first_error_step"]) - 1]], *[None] * len(others)]
        all_steps += [own, *[None] * len(others)]
    rollouts = credit.Rollouts.from_texts(tokenizer, prompts, solutions, rewards, groups)
    estimators = FROM_THE_GROUP | {"reward_blind": on_labelled(rollouts, errors, reward_blind)}
    return credit.audit_labels(rollouts, estimators, errors, all_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("spans", "steps"))
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    with torch.no_grad():
        audit = {"spans": spans, "steps": steps}[args.kind](args.files, AutoTokenizer.from_pretrained(LANGUAGE_MODEL))
    print(audit.markdown())
    audit.table.round(4).to_csv(args.out, index=False)


if __name__ == "__main__":
    main()
