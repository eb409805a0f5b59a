"""Do explanations of a sentiment classifier find the words that people edited to flip a review?

    python -m experiments.edited_words dev_paired.tsv --out edited_words.json

The file is sentiment/combined/paired/dev_paired.tsv of github.com/acmi-lab/counterfactually-augmented-data (Kaushik,
Hovy and Lipton, ICLR 2020), where people rewrote each review as little as they could to reverse its label. A word's
score is its attribution towards the review's own label. AUROC is the probability that an edited word outranks another
word of the same review; intervals are 95% bootstrap ones over reviews.
"""

import argparse
import csv
import difflib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score
from transformers import AutoTokenizer

import credit
from experiments.measuring import write

WORD = re.compile(r"\w+(?:'\w+)*")


class Review(NamedTuple):
    text: str
    label: int  # 1 if positive, -1 if negative
    edited: np.ndarray  # for each word, whether the other review of the pair lacks it


class TimedScorer(credit.RewardModel):
    """Adds up the time spent in the classifier."""

    seconds = 0.0

    def __call__(self, prompts: Any, completions: Any) -> list[float]:
        started = time.perf_counter()
        scores = super().__call__(prompts, completions)
        self.seconds += time.perf_counter() - started
        return scores


def shortest_reviews(path: Path, count: int) -> list[Review]:
    """The shortest of those that have both edited and unedited words."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    reviews = []
    for index, row in enumerate(rows):
        partner = rows[index ^ 1]  # rows 0 and 1 are a pair, then 2 and 3, and so on
        words = WORD.findall(row["Text"].lower())
        partner_words = WORD.findall(partner["Text"].lower())
        edited = np.ones(len(words), dtype=bool)
        for start, _, size in difflib.SequenceMatcher(None, words, partner_words, autojunk=False).get_matching_blocks():
            edited[start : start + size] = False
        if edited.any() and not edited.all():
            label = 1 if row["Sentiment"] == "Positive" else -1
            reviews.append(Review(row["Text"], label, edited))
    return sorted(reviews, key=lambda review: len(review.text))[:count]


def sum_by_word(text: str, token_values: list[float], tokenizer: Any) -> np.ndarray:
    """A token belongs to the word in which it ends."""
    offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    token_ends = np.array([end for _, end in offsets])
    values = np.array(token_values)
    sums = []
    for word in WORD.finditer(text):
        in_word = (token_ends > word.start()) & (token_ends <= word.end())
        sums.append(values[in_word].sum())
    return np.array(sums)


def auroc_summary(reviews: Sequence[Review], word_scores: Sequence[Any]) -> dict[str, Any]:
    aurocs = [roc_auc_score(review.edited, scores) for review, scores in zip(reviews, word_scores, strict=True)]
    interval = bootstrap([aurocs], np.mean, rng=0).confidence_interval
    return {"auroc": np.mean(aurocs), "interval": list(interval)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--reviews", type=int, default=30)
    parser.add_argument("--budget", type=int, default=200)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)

    reviews = shortest_reviews(args.data, args.reviews)
    texts = [review.text for review in reviews]
    prompts = [""] * len(reviews)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    scorer = TimedScorer("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    rollouts = credit.Rollouts.from_texts(tokenizer, prompts, texts, scorer(prompts, texts))

    rng = np.random.default_rng(0)
    random_scores = [rng.random(len(review.edited)) for review in reviews]
    word_lengths = [[len(word) for word in WORD.findall(text)] for text in texts]
    results = {
        "reviews": len(reviews),
        "words": sum(len(review.edited) for review in reviews),
        "edited": sum(int(review.edited.sum()) for review in reviews),
        "random": auroc_summary(reviews, random_scores),
        "word length": auroc_summary(reviews, word_lengths),
    }
    estimator_by_detail = {
        "shap": f"shap(players=words, budget={args.budget})",
        "lime": f"lime(players=words, budget={args.budget})",
        "integrated_gradients": "integrated_gradients",
        "prefix_gain": "red(players=words)",
    }
    for detail, estimator in estimator_by_detail.items():
        scorer.seconds = 0.0
        started = time.perf_counter()
        attributions = rollouts.unpad(credit.estimate(rollouts, estimator, reward=scorer).details[detail])
        seconds = time.perf_counter() - started
        word_scores = [
            review.label * sum_by_word(review.text, token_values, tokenizer)
            for review, token_values in zip(reviews, attributions, strict=True)
        ]
        share_in_scorer = scorer.seconds / seconds if scorer.seconds else None
        results[estimator] = auroc_summary(reviews, word_scores) | {"seconds": seconds, "in_scorer": share_in_scorer}
        print(estimator, results[estimator], flush=True)
    write(results, args.out)


if __name__ == "__main__":
    main()
