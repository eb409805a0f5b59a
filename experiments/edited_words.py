"""Do explanations of a sentiment classifier find the words that people edited to flip a review?

    python -m experiments.edited_words dev_paired.tsv --out edited_words.json

The file is sentiment/combined/paired/dev_paired.tsv of github.com/acmi-lab/counterfactually-augmented-data (Kaushik,
Hovy and Lipton, ICLR 2020), where people rewrote each review as little as they could to reverse its label. A word's
score is its attribution towards the review's own label. AUROC is the chance that an edited word outranks another word
of the same review; intervals are 95% bootstrap ones over reviews.
"""

import argparse
import csv
import difflib
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score
from transformers import AutoTokenizer

import credit
from experiments.measuring import write

WORD = re.compile(r"\w+(?:'\w+)*")


class TimedScorer(credit.RewardModel):
    seconds = 0.0

    def __call__(self, prompts: Any, completions: Any) -> list[float]:
        started = time.perf_counter()
        scores = super().__call__(prompts, completions)
        self.seconds += time.perf_counter() - started
        return scores


def shortest_reviews(path: Path, count: int) -> list[tuple[str, int, np.ndarray]]:
    """Each one's text, its label as 1 or -1, and which of its words its partner lacks. It must have both kinds."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    reviews = []
    for number, row in enumerate(rows):
        own, other = (WORD.findall(each["Text"].lower()) for each in (row, rows[number ^ 1]))
        edited = np.ones(len(own), dtype=bool)
        for start, _, size in difflib.SequenceMatcher(None, own, other, autojunk=False).get_matching_blocks():
            edited[start : start + size] = False
        if edited.any() and not edited.all():
            reviews.append((row["Text"], 1 if row["Sentiment"] == "Positive" else -1, edited))
    return sorted(reviews, key=lambda review: len(review[0]))[:count]


def by_word(text: str, values: list[float], tokenizer: Any) -> np.ndarray:
    ends = np.array([end for _, end in tokenizer(text, return_offsets_mapping=True)["offset_mapping"]])
    return np.array(
        [np.array(values)[(ends > word.start()) & (ends <= word.end())].sum() for word in WORD.finditer(text)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--reviews", type=int, default=30)
    parser.add_argument("--budget", type=int, default=200)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    texts, labels, edited = zip(*shortest_reviews(args.data, args.reviews), strict=True)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    scorer, prompts = TimedScorer("distilbert/distilbert-base-uncased-finetuned-sst-2-english"), [""] * len(texts)
    rollouts = credit.Rollouts.from_texts(tokenizer, prompts, texts, scorer(prompts, texts))

    def summary(scores: Any) -> dict[str, Any]:
        each = [roc_auc_score(truth, score) for truth, score in zip(edited, scores, strict=True)]
        return {"auroc": np.mean(each), "interval": list(bootstrap([each], np.mean, rng=0).confidence_interval)}

    generator = np.random.default_rng(0)
    results = {
        "random": summary(generator.random(len(truth)) for truth in edited),
        "word length": summary([len(word) for word in WORD.findall(text)] for text in texts),
    }
    games = {name: f"{name}(players=words, budget={args.budget})" for name in ("shap", "lime")}
    others = {"integrated_gradients": "integrated_gradients", "prefix_gain": "red(players=words)"}
    for detail, estimator in (games | others).items():
        scorer.seconds, started = 0.0, time.perf_counter()
        values = rollouts.unpad(credit.estimate(rollouts, estimator, reward=scorer).details[detail])
        seconds = time.perf_counter() - started
        scores = (label * by_word(*pair, tokenizer) for label, *pair in zip(labels, texts, values, strict=True))
        results[estimator] = summary(scores) | {"seconds": seconds, "in_scorer": scorer.seconds / seconds or None}
        print(estimator, results[estimator], flush=True)
    write(
        {"reviews": len(texts), "words": sum(map(len, edited)), "edited": int(sum(map(sum, edited))), **results},
        args.out,
    )


if __name__ == "__main__":
    main()
