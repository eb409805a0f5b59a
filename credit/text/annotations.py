"""Scores on parts of a response, as a reward function returns them, and the tokens that each falls on."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from credit.core.columns import ANNOTATIONS
from credit.core.errors import CreditError, require, unknown
from credit.core.rollouts import Rollouts
from credit.text.offsets import TokenOffsets, token_offsets

FORMS = {"spans": "(start, end, score)", "phrases": "(text, score)", "steps": "a score", "tokens": "a score"}
Annotation = dict[str, list[Any]]
Mark = tuple[np.ndarray, float]  # the positions of some actions, and their score


def as_annotations(cell: Any, weight: float = 1.0) -> list[Annotation]:
    """A dict, a list of them or None, checked and as plain data with each score times `weight`."""
    parts = [] if cell is None else cell if isinstance(cell, list | tuple) else [cell]
    for part in parts:
        require(isinstance(part, Mapping), f"An annotation is a dict with some of {list(FORMS)}, not {part!r:.60}.")
        for key in part.keys() - {"reward", *FORMS}:
            raise unknown("key of an annotation:", key, ["reward", *FORMS])
    return [{key: _entries(key, part[key], weight) for key in FORMS if part.get(key) is not None} for part in parts]


def marks_of(
    rollouts: Rollouts, delimiter: str, repeated: Literal["first", "all"]
) -> Iterator[tuple[list[Mark], Counter[str]]]:
    """For each response: its marks; and how many of its annotations were `unplaced`, and phrases `repeated`."""
    cells = [as_annotations(cell) for cell in rollouts.columns[ANNOTATIONS]]
    textual = any(part.keys() - {"tokens"} for cell in cells for part in cell)
    everywhere = list(token_offsets(rollouts)) if textual else []
    for row, (cell, mask) in enumerate(zip(cells, rollouts.unpad(rollouts.action_mask), strict=True)):
        marks, counts, actions = list[Mark](), Counter[str](), np.array(mask, dtype=bool)
        for part in cell:
            scores = part.get("tokens")
            require(
                scores is None or len(scores) == len(mask),
                f"Response {row} has {len(mask)} tokens and {len(scores or ())} scores for them. Give one for each of "
                "its completion_ids, with None for no verdict.",
            )
            marks += [(np.array([t]), score) for t, score in enumerate(scores or ()) if score is not None and mask[t]]
            for start, end, score in _spans(part, everywhere[row], row, delimiter, repeated, counts) if textual else ():
                covered = np.flatnonzero(everywhere[row].covering(start, end) & actions)
                marks += [(covered, score)] if len(covered) else []
                counts["unplaced"] += not len(covered)
        yield marks, counts


def _spans(
    part: Annotation, places: TokenOffsets, row: int, delimiter: str, repeated: str, counts: Counter[str]
) -> Iterator[tuple[int, int, float]]:
    text = places.text
    for start, end, score in part.get("spans", ()):
        require(
            0 <= start <= end <= len(text),
            f"Response {row} has {len(text)} characters, so ({start}, {end}) is no span of it. Count from the start of "
            "the completion, with the end left out.",
        )
        yield start, end, score
    for phrase, score in part.get("phrases", ()):
        quoted = re.escape(phrase.strip())
        found = list(re.finditer(rf"(?<!\w){quoted}(?!\w)", text)) or list(re.finditer(quoted, text))
        counts.update(unplaced=not found, repeated=len(found) > 1)
        yield from ((*match.span(), score) for match in (found if repeated == "all" else found[:1]))
    if "steps" in part:
        steps, start, scores = [], 0, part["steps"]
        for piece in text.split(delimiter):
            steps.append((start, min(len(text), start + len(piece) + len(delimiter))))
            start = steps[-1][1]
        filled = [step for step, piece in zip(steps, text.split(delimiter), strict=True) if piece.strip()]
        require(
            len(scores) in (len(steps), len(filled)),
            f"Response {row} has {len(filled)} steps between the delimiters {delimiter!r}, and {len(scores)} scores. "
            "Give one for each, or set the stage's delimiter=.",
        )
        pairs = zip(steps if len(scores) == len(steps) else filled, scores, strict=True)
        yield from ((*step, score) for step, score in pairs if score is not None)


def _entries(key: str, given: Any, weight: float) -> list[Any]:
    def score(value: Any) -> float:
        value = value.item() if hasattr(value, "item") else value
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise ValueError
        return weight * float(value)

    def entry(value: Any) -> Any:
        if key == "spans":
            start, end, number = value
            return [start.__index__(), end.__index__(), score(number)]
        if key == "phrases":
            phrase, number = value
            if not phrase.strip():
                raise ValueError
            return [str(phrase), score(number)]
        return None if value is None else score(value)

    given = given.tolist() if hasattr(given, "tolist") else given
    entries: Sequence[Any] = list(given.items()) if key == "phrases" and isinstance(given, Mapping) else given
    try:
        return [entry(value) for value in entries]
    except (TypeError, ValueError, AttributeError):
        raise CreditError(
            f"{key} must be a list in which each item is {FORMS[key]}, with finite numbers. It is {given!r:.80}."
        ) from None
