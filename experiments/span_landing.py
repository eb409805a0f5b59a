"""Do people's error spans land on the tokens that cover them? Checked against each tokenizer's own offsets.

    python -m experiments.span_landing dev_feedback.json

The file is tasks/qa_feedback/data/dev_feedback.json of github.com/allenai/FineGrainedRLHF (arXiv 2306.01693).
"""

import argparse
import json
from pathlib import Path

from transformers import AutoTokenizer

import credit

TOKENIZERS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2")


def misplaced(tokenizer_name: str, texts: list[str], spans: list[tuple[int, int]]) -> int:
    """How many spans have other tokens than those in which the tokenizer puts their characters, spaces aside."""
    tokenizer, wrong = AutoTokenizer.from_pretrained(tokenizer_name), 0
    rollouts = credit.Rollouts.from_texts(tokenizer, ["Answer:"] * len(texts), texts, [0] * len(texts))
    rollouts = rollouts.with_columns(annotations=[{"spans": [(*span, 1)]} for span in spans])
    marked = rollouts.unpad(credit.estimate(rollouts, "spans").details["score"] > 0)
    for text, (start, end), ours in zip(texts, spans, marked, strict=True):
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        pairs = [(own, text[max(a, start) : max(min(b, end), 0)]) for own, (a, b) in zip(ours, offsets, strict=True)]
        blank = [not text[a:b].strip() for a, b in offsets]
        wrong += any(own != bool(shared.strip()) for (own, shared), skip in zip(pairs, blank, strict=True) if not skip)
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    records = json.loads(parser.parse_args().file.read_text(encoding="utf-8"))
    errors = [(record["prediction 1"], error) for record in records for error in record["feedback"]["errors"]]
    texts, spans = [text for text, _ in errors], [(error["start"], error["end"]) for _, error in errors]
    for name in TOKENIZERS:
        print(f"{name}: {misplaced(name, texts, spans)} of {len(spans)} spans misplaced")


if __name__ == "__main__":
    main()
