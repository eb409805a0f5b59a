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
from collections.abc import Callable
from functools import partial
from itertools import accumulate, combinations, pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import credit

LANGUAGE_MODEL = "distilbert/distilgpt2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GROUP_ESTIMATORS = {"grpo": "grpo", "tempo": "tempo", "ktae": "ktae(threshold=0.5)"}
# The first answer's share of a comparison, by its `preference`: a tie, the first wins, or the second wins.
FIRST_SHARE = {0: 0.5, 1: 1.0, 2: 0.0}

Spans = list[tuple[int, int]]  # ranges of characters


def on_labelled(
    rollouts: credit.Rollouts, errors: list[Spans | None], compute: Callable[[credit.Rollouts], torch.Tensor]
) -> torch.Tensor:
    """[B, T] from `compute`, which is run on the labelled responses alone."""
    labelled = [row for row, spans in enumerate(errors) if spans is not None]
    values = torch.zeros(rollouts.action_mask.shape)
    values[labelled] = compute(rollouts[labelled]).float()
    return values


def reward_blind(rollouts: credit.Rollouts) -> torch.Tensor:
    return credit.estimate(rollouts, "reward_blind", policy=LANGUAGE_MODEL).advantages


def sentence_rewards(rollouts: credit.Rollouts, estimator: str, reward: Callable[..., list[float]]) -> torch.Tensor:
    return credit.estimate(rollouts, f"{estimator}(players=sentences)", reward=reward).token_rewards


def win_rates(preferences: list[int]) -> list[float]:
    """For each of four answers, from the comparisons of their six pairs."""
    rates = [0.0] * 4
    for (first, second), preference in zip(combinations(range(4), 2), preferences, strict=True):
        rates[first] += FIRST_SHARE[preference] / 3
        rates[second] += (1 - FIRST_SHARE[preference]) / 3
    return rates


def audit_spans(files: list[Path], tokenizer: Any) -> Any:
    prompts = []
    answers = []
    rewards = []
    errors: list[Spans | None] = []
    for record in json.loads(files[0].read_text(encoding="utf-8")):
        prompts += [f"{record['question']}\n"] * 4
        answers += [record[f"prediction {number}"] for number in range(1, 5)]
        rewards += win_rates(record["preference"])
        marked = [(error["start"], error["end"]) for error in record["feedback"]["errors"]]
        errors += [marked, None, None, None]
    rollouts = credit.Rollouts.from_texts(tokenizer, prompts, answers, rewards)
    reranker = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    reranker_tokenizer = AutoTokenizer.from_pretrained(RERANKER)

    def relevance(prompts: list[str], completions: list[str]) -> list[float]:
        inputs = reranker_tokenizer(prompts, completions, padding=True, return_tensors="pt")
        return reranker(**inputs).logits[:, 0].tolist()

    estimators = GROUP_ESTIMATORS | {"reward_blind": on_labelled(rollouts, errors, reward_blind)}
    for name in ("leave_one_out", "red"):
        explain = partial(sentence_rewards, estimator=name, reward=relevance)
        estimators[f"{name}, by sentence"] = on_labelled(rollouts, errors, explain)
    return credit.audit_labels(rollouts, estimators, errors)


def in_gsm8k_layout(step: str) -> str:
    """With two layouts, an estimator would find that a way of writing steps or answers predicts the reward."""
    step = re.sub(r"^Step \d+:\s*", "", step)
    return re.sub("^(####|The answer is:)", "A:", step) + "\n"


def audit_steps(files: list[Path], tokenizer: Any) -> Any:
    records = json.loads(files[0].read_text(encoding="utf-8"))
    graded_rows = map(json.loads, files[1].read_text(encoding="utf-8").splitlines())
    graded_by_question = {row["question"]: row for row in graded_rows}

    prompts = []
    solutions = []
    rewards = []
    groups = []
    errors: list[Spans | None] = []
    steps: list[Spans | None] = []
    for group, record in enumerate(records):
        lines = [in_gsm8k_layout(step) for step in record["model_output_steps"]]
        step_spans = list(pairwise(accumulate(map(len, lines), initial=0)))
        first_error = int(record["model_output_solution_first_error_step"]) - 1
        solutions.append("".join(lines))
        rewards.append(record["model_output_answer_correctness"] == "correct")
        errors.append([step_spans[first_error]])
        steps.append(step_spans)

        row = graded_by_question[record["question"]]
        unlabelled = [{"solution": row["ground_truth"], "is_correct": True}]
        unlabelled += [graded for graded in row.values() if isinstance(graded, dict)]
        for graded in unlabelled:
            solutions.append(re.sub("<<.*?>>", "", graded["solution"]) + "\n")  # without the calculator's notes
            rewards.append(graded["is_correct"])
            errors.append(None)
            steps.append(None)

        group_size = 1 + len(unlabelled)
        prompts += [f"{record['question']}\n"] * group_size
        groups += [group] * group_size
    rollouts = credit.Rollouts.from_texts(tokenizer, prompts, solutions, rewards, groups)
    estimators = GROUP_ESTIMATORS | {"reward_blind": on_labelled(rollouts, errors, reward_blind)}
    return credit.audit_labels(rollouts, estimators, errors, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("spans", "steps"))
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    audit_function = audit_spans if args.kind == "spans" else audit_steps
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    with torch.no_grad():
        audit = audit_function(args.files, tokenizer)
    print(audit.markdown())
    audit.table.round(4).to_csv(args.out, index=False)


if __name__ == "__main__":
    main()
