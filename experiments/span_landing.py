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


def is_misplaced(text: str, span: tuple[int, int], marked: list[bool], offsets: list[tuple[int, int]]) -> bool:
    """Whether the `marked` tokens differ from those in which the tokenizer puts the span's characters, spaces aside."""
    span_start, span_end = span
    for is_marked, (token_start, token_end) in zip(marked, offsets, strict=True):
        if not text[token_start:token_end].strip():
            continue
        overlap = text[max(token_start, span_start) : max(min(token_end, span_end), 0)]
        if is_marked != bool(overlap.strip()):
            return True
    return False


def count_misplaced(tokenizer_name: str, texts: list[str], spans: list[tuple[int, int]]) -> int:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    rollouts = credit.Rollouts.from_texts(tokenizer, ["Answer:"] * len(texts), texts, rewards=[0] * len(texts))
    rollouts = rollouts.with_columns(annotations=[{"spans": [(start, end, 1)]} for start, end in spans])
    marked_by_text = rollouts.unpad(credit.estimate(rollouts, "spans").details["score"] > 0)
    count = 0
    for text, span, marked in zip(texts, spans, marked_by_text, strict=True):
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        count += is_misplaced(text, span, marked, offsets)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    texts = []
    spans = []
    for record in json.loads(args.file.read_text(encoding="utf-8")):
        for error in record["feedback"]["errors"]:
            texts.append(record["prediction 1"])
            spans.append((error["start"], error["end"]))
    for name in TOKENIZERS:
        print(f"{name}: {count_misplaced(name, texts, spans)} of {len(spans)} spans misplaced")


if __name__ == "__main__":
    main()
