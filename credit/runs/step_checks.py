"""Checks for faults that spoil single steps, anywhere in a run. `Finding` gives the thresholds."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from credit.runs.findings import Finding, History, mean, pooled
from credit.runs.responses import Responses, TokenCredit

_DOMINANT_SHARE = 1 / 3
_DOMINANT_ODDS = 8  # times what a response of the usual length can have
_MIN_CREDITED = 4
_MIN_REPEATS = 20
_REPEATED_SHARE_OF_RESPONSE = 0.3
_DIGIT_SHARE_OF_RESPONSE = 0.7  # and of white space: large numbers and indented code have many
_REPEATED_SHARE_OF_STEP = 0.2
# How many responses of a step are tokenised: at first, and once those show a repeated token.
_FIRST_SAMPLE = 8
_SECOND_SAMPLE = 256
_UNSCORED_IN_RUN = 0.01
_UNSCORED_IN_STEP = 0.1


class _Repeat(NamedTuple):
    """A token, the share of a step's credit that its repeats hold, and the rows that repeat it."""

    token: str
    share: float
    rows: list[int]


def dominant_response(history: History) -> Finding | None:
    """Find a step in which one response holds much of the credit, and far more than its reward explains."""
    shares = {step.step: step.credit.max() / step.credit.sum() for step in history.steps if step.credit.any()}
    dominated = [step for step in history.steps if shares.get(step.step, 0) >= _dominant_share(step)]
    if not dominated:
        return None
    step = max(dominated, key=lambda step: shares[step.step])
    row = int(step.credit.argmax())
    message = (
        f"One response holds {shares[step.step]:.0%} of the credit of step {step.step}. It has {step.lengths[row]:,} "
        f"{step.unit}, and the median is {np.median(step.lengths):,.0f}.{_how_often(len(dominated), history)}"
    )
    advice = "Under a mean over tokens it steers the whole update. Try a length limit, or a mean over each response."
    return Finding("dominant_response", message, advice, shares[step.step], shares, step.step, (row,))


def repeated_token(history: History) -> Finding | None:
    """Find a step in which much of the credit falls on one token that responses repeat over and over."""
    screened = {step.step: _top_repeat(step, _FIRST_SAMPLE) for step in history.steps}
    suspects = sorted(history.steps, key=lambda step: screened[step.step].share)[-_FIRST_SAMPLE:]
    measured = {step.step: _top_repeat(step, _SECOND_SAMPLE) for step in suspects if screened[step.step].share}
    if not measured:
        return None
    step = max(measured, key=lambda step: measured[step].share)
    repeat = measured[step]
    if repeat.share < _REPEATED_SHARE_OF_STEP:
        return None
    shares = {step: each.share for step, each in (screened | measured).items()}
    message = f"Repeats of the token {repeat.token!r} hold {repeat.share:.0%} of the credit of step {step}."
    advice = "If the policy loops, try a lower length limit, or a penalty on repetition."
    return Finding("repeated_token", message, advice, repeat.share, shares, step, (*repeat.rows,))


def unscored(history: History) -> Finding | None:
    """Find a reward that is often None."""
    is_unscored = pooled(history.steps, lambda step: step.unscored)
    step = max(history.steps, key=lambda step: mean(step.unscored))
    if mean(is_unscored) < _UNSCORED_IN_RUN and mean(step.unscored) < _UNSCORED_IN_STEP:
        return None
    message = (
        f"{is_unscored.sum():,} of {len(is_unscored):,} responses ({mean(is_unscored):.1%}) are unscored, and "
        f"{mean(step.unscored):.0%} at step {step.step}."
    )
    advice = "See why the reward gave None or NaN for them."
    by_step = history.means_by_step(lambda step: step.unscored)
    rows = np.flatnonzero(step.unscored)
    return Finding("unscored", message, advice, mean(is_unscored), by_step, step.step, (*rows,))


def _dominant_share(step: Responses) -> float:
    """Return the share of the credit from which one response counts as dominant.

    With k untied groups of equal weight and responses of equal length, one can hold 1 / 2k: half of its group's.
    """
    credited = np.count_nonzero(step.credit)
    if credited < _MIN_CREDITED:
        return np.inf
    untied = max(int((~step.is_tied).sum()), 1) if len(step.is_tied) else credited
    odds = _DOMINANT_ODDS / (min(2 * untied, credited) - 1)
    return max(odds / (1 + odds), _DOMINANT_SHARE)


def _how_often(count: int, history: History) -> str:
    return f" {count} of the {len(history.steps)} steps examined have such a response." if count > 1 else ""


def _top_repeat(step: Responses, sample_size: int) -> _Repeat:
    """Return the token whose repeats hold the most credit. Of many responses, it reads a sample, drawn by credit."""
    if step.tokens is None or not step.credit.any():
        return _Repeat("", 0.0, [])
    shares = step.credit / step.credit.sum()
    if np.count_nonzero(shares) > sample_size:
        marks = (np.arange(sample_size) + 0.5) / sample_size
        shares = np.bincount(np.searchsorted(shares.cumsum(), marks), minlength=len(shares)) / sample_size
    repeats: dict[str, _Repeat] = {}
    for row in np.flatnonzero((shares > 0) & (step.lengths >= _MIN_REPEATS)).tolist():
        for token, share_of_response in _repeats_in(step.tokens(row)).items():
            known = repeats.get(token, _Repeat(token, 0.0, []))
            repeats[token] = _Repeat(token, known.share + shares[row] * share_of_response, [*known.rows, row])
    return max(repeats.values(), key=lambda repeat: repeat.share, default=_Repeat("", 0.0, []))


def _repeats_in(response: TokenCredit) -> dict[str, float]:
    """Return the tokens that make up much of a response, each with its share of the response's credit."""
    # The later tokens of a character that takes several have no text.
    has_text = np.array([bool(text) for text in response.texts], dtype=bool)
    counts = Counter(filter(None, response.texts))
    total = response.credit[has_text].sum()
    repeated = []
    for token, count in counts.items():
        least_share = _DIGIT_SHARE_OF_RESPONSE if token.isdigit() or token.isspace() else _REPEATED_SHARE_OF_RESPONSE
        if total > 0 and count >= _MIN_REPEATS and count >= least_share * has_text.sum():
            repeated.append(token)
    return {token: response.credit[[text == token for text in response.texts]].sum() / total for token in repeated}
