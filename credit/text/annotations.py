"""Scores on parts of a response, as a reward function returns them, and the tokens that each falls on."""

import math
import numbers
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from credit.core.columns import ANNOTATIONS
from credit.core.errors import CreditError, require, require_known
from credit.core.rollouts import Rollouts
from credit.text.offsets import token_offsets

FORMS = {"spans": "(start, end, score)", "phrases": "(text, score)", "steps": "a score", "tokens": "a score"}
Annotation = dict[str, list[Any]]
ScoredSpan = tuple[int, int, float]  # start and end in characters, and the score
Mark = tuple[np.ndarray, float]  # the positions of some actions, and their score


def as_annotations(cell: Any, weight: float = 1.0) -> list[Annotation]:
    """Return a dict, a list of them or None, checked and as plain data with each score times `weight`."""
    if cell is None:
        return []
    annotations = cell if isinstance(cell, list | tuple) else [cell]
    checked = []
    for annotation in annotations:
        require(
            isinstance(annotation, Mapping),
            f"An annotation is a dict with some of {list(FORMS)}, not {annotation!r:.60}.",
        )
        require_known("key of an annotation:", annotation, ["reward", *FORMS])
        forms = [form for form in FORMS if annotation.get(form) is not None]
        checked.append({form: _checked_entries(form, annotation[form], weight) for form in forms})
    return checked


def marks_of(
    rollouts: Rollouts, delimiter: str, repeated: Literal["first", "all"]
) -> Iterator[tuple[list[Mark], Counter[str]]]:
    """Yield, for each response, its marks; and how many of its annotations were `unplaced`, and phrases `repeated`."""
    cells = [as_annotations(cell) for cell in rollouts.columns[ANNOTATIONS]]
    reads_text = any(annotation.keys() - {"tokens"} for cell in cells for annotation in cell)
    offsets = list(token_offsets(rollouts)) if reads_text else []
    for row, mask in enumerate(rollouts.unpad(rollouts.action_mask)):
        is_action = np.array(mask, dtype=bool)
        marks: list[Mark] = []
        counts: Counter[str] = Counter()
        for annotation in cells[row]:
            if "tokens" in annotation:
                marks += _token_marks(annotation["tokens"], is_action, row)
            if not reads_text:
                continue
            text = offsets[row].text
            spans = _given_spans(annotation.get("spans", ()), text, row)
            spans += _phrase_spans(annotation.get("phrases", ()), text, repeated, counts)
            if "steps" in annotation:
                spans += _step_spans(annotation["steps"], text, delimiter, row)
            for start, end, score in spans:
                covered = np.flatnonzero(offsets[row].covering(start, end) & is_action)
                counts["unplaced"] += len(covered) == 0
                if len(covered):
                    marks.append((covered, score))
        yield marks, counts


def _token_marks(scores: Sequence[float | None], is_action: np.ndarray, row: int) -> list[Mark]:
    require(
        len(scores) == len(is_action),
        f"Response {row} has {len(is_action)} tokens and {len(scores)} scores for them. Give one for each of "
        "its completion_ids, with None for a token that has no score.",
    )
    marks = []
    for position, score in enumerate(scores):
        if score is not None and is_action[position]:
            marks.append((np.array([position]), score))
    return marks


def _given_spans(spans: Sequence[ScoredSpan], text: str, row: int) -> list[ScoredSpan]:
    for start, end, _ in spans:
        require(
            0 <= start <= end <= len(text),
            f"Response {row} has {len(text)} characters, so ({start}, {end}) is no span of it. Count from the start of "
            "the completion, with the end left out.",
        )
    return list(spans)


def _phrase_spans(
    phrases: Sequence[tuple[str, float]], text: str, repeated: str, counts: Counter[str]
) -> list[ScoredSpan]:
    """Whole words are matched if possible. Adds to `counts` the phrases found never, or more than once."""
    spans = []
    for phrase, score in phrases:
        pattern = re.escape(phrase.strip())
        matches = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", text)) or list(re.finditer(pattern, text))
        counts.update(unplaced=not matches, repeated=len(matches) > 1)
        if repeated != "all":
            matches = matches[:1]
        spans += [(match.start(), match.end(), score) for match in matches]
    return spans


def _step_spans(scores: Sequence[float | None], text: str, delimiter: str, row: int) -> list[ScoredSpan]:
    """Return the span and score of each step. There is a score for every step, or for every step that is not blank."""
    all_steps = []
    nonblank_steps = []
    start = 0
    for piece in text.split(delimiter):
        end = min(len(text), start + len(piece) + len(delimiter))
        all_steps.append((start, end))
        if piece.strip():
            nonblank_steps.append((start, end))
        start = end
    require(
        len(scores) in (len(all_steps), len(nonblank_steps)),
        f"Response {row} has {len(nonblank_steps)} steps between the delimiters {delimiter!r}, and {len(scores)} "
        "scores. Give one for each, or set the stage's delimiter=.",
    )
    steps = all_steps if len(scores) == len(all_steps) else nonblank_steps
    return [(start, end, score) for (start, end), score in zip(steps, scores, strict=True) if score is not None]


def _checked_entries(form: str, given: Any, weight: float) -> list[Any]:
    if hasattr(given, "tolist"):
        given = given.tolist()
    entries = given.items() if form == "phrases" and isinstance(given, Mapping) else given
    try:
        return [_checked_entry(form, entry, weight) for entry in entries]
    except (TypeError, ValueError, AttributeError):
        raise CreditError(
            f"{form} must be a list in which each item is {FORMS[form]}, with finite numbers. It is {given!r:.80}."
        ) from None


def _checked_entry(form: str, entry: Any, weight: float) -> Any:
    if form == "spans":
        start, end, score = entry
        return [operator.index(start), operator.index(end), weight * _checked_score(score)]
    if form == "phrases":
        phrase, score = entry
        if not phrase.strip():
            raise ValueError(phrase)
        return [str(phrase), weight * _checked_score(score)]
    return None if entry is None else weight * _checked_score(entry)


def _checked_score(score: Any) -> float:
    if hasattr(score, "item"):
        score = score.item()
    if not (isinstance(score, numbers.Real) and math.isfinite(score)):
        raise ValueError(score)
    return float(score)
