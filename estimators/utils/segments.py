"""Cutting responses into segments, and moving numbers between tokens and segments.

`ids` is [B, T]: each action's segment, counting from 0 in each response, and -1 elsewhere.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.errors import require
from credit.core.ops import compact, uncompact
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal
from credit.core.stages import Stage
from credit.text.offsets import token_offsets
from credit.text.units import SENTENCE_END

Segmenter = Literal["tokens", "delimiter", "sentences", "entropy", "ref_entropy", "probability", "turns"]
_READS: dict[str, str | Signal] = {
    "entropy": "entropy",
    "ref_entropy": Signal("ref_entropy", "entropy", "reference", temperature=1.0),
    "probability": "logprobs",
}


@dataclass(frozen=True)
class Segmented(Stage):
    """A segment begins at each `every`-th of the places that `segments` names.

    Those are: each token; the token after a `delimiter` or a sentence; a token whose entropy, under the policy or the
    reference, is above `threshold` (1.75), or whose probability is below it (0.9); or the start of a turn.
    """

    segments: Segmenter = "delimiter"
    every: int = 1
    delimiter: str = "\n"
    threshold: float | None = None

    def check(self) -> None:
        require(self.every >= 1 and self.delimiter, f"{self.name}: every must be at least 1, and delimiter not empty.")
        for key, read in (("threshold", self.segments in _READS), ("delimiter", self.segments == "delimiter")):
            unset = getattr(self, key) == getattr(Segmented, key)
            require(read or unset, f"{self.name}: segments={self.segments} has no {key}. Drop one of them.")

    @property
    def needs(self) -> Sequence[str | Signal]:
        return [_READS[self.segments]] if self.segments in _READS else []

    def openings(self, rollouts: Rollouts) -> Tensor:
        """[B, T]: every place where a segment may begin."""
        mask, signals = rollouts.action_mask, rollouts.signals
        if self.segments == "probability":
            return mask & (signals["logprobs"].exp() < (0.9 if self.threshold is None else self.threshold))
        if self.segments in _READS:
            return mask & (signals[self.segments] > (1.75 if self.threshold is None else self.threshold))
        if self.segments == "tokens":
            return mask
        if self.segments == "turns":
            return changes(turn_numbers(rollouts), mask)
        counts, visible = count_before(rollouts, SENTENCE_END if self.segments == "sentences" else self.delimiter)
        return changes(counts.where(visible, 0).cummax(-1).values, mask)  # a stop token joins the last segment

    def starts(self, rollouts: Rollouts) -> Tensor:
        openings, mask = self.openings(rollouts), rollouts.action_mask
        if self.segments == "delimiter" and not (openings.sum(-1) > 1).any() and mask.sum(-1).max() > 1:
            warnings.warn(
                f"{self.name} found no {self.delimiter!r} inside any response of a batch, so each is one segment. Set "
                "delimiter=, or segments=tokens with every=N.",
                stacklevel=1,
            )
        return openings & ((openings.cumsum(-1) - 1) % self.every == 0)


def number(starts: Tensor, mask: Tensor) -> Tensor:
    """`ids`. A response's first action always begins a segment."""
    return ((mask & (starts | (mask.cumsum(-1) == 1))).cumsum(-1) - 1).where(mask, -1)


def changes(labels: Tensor, mask: Tensor) -> Tensor:
    """[B, T]: each first action, and each whose label is not that of the action before it."""
    close = compact(labels, mask)
    return uncompact(F.pad(close[:, 1:] != close[:, :-1], (1, 0), value=True).int(), mask) > 0


def last_of_each(ids: Tensor) -> Tensor:
    """[B, T]: each segment's last token."""
    return changes(ids.flip(1), ids.flip(1) >= 0).flip(1)


def turn_numbers(rollouts: Rollouts) -> Tensor:
    """`ids` by the signal `turn`. Without it, a turn is a run of actions."""
    mask = rollouts.action_mask
    return number(changes(rollouts.signals.get("turn", (~mask).cumsum(-1)), mask), mask)


def count_before(rollouts: Rollouts, boundary: str | re.Pattern[str]) -> tuple[Tensor, Tensor]:
    """[B, T] each: how many times the text or pattern has occurred before a token, and whether it has characters."""
    pattern = re.compile(re.escape(boundary)) if isinstance(boundary, str) else boundary
    counts, visible = np.zeros((2, *rollouts.action_mask.shape), dtype=np.int64)
    for row, (text, starts, ends) in enumerate(token_offsets(rollouts)):
        counts[row, : len(starts)] = np.searchsorted([match.end() for match in pattern.finditer(text)], starts, "right")
        visible[row, : len(starts)] = ends > starts
    return torch.from_numpy(counts).to(rollouts.device), torch.from_numpy(visible > 0).to(rollouts.device)


def totals_by(ids: Tensor, values: Tensor, width: int | None = None) -> Tensor:
    """[B, T or width] float64: column k has the sum over segment k, and 0 past a response's last."""
    totals = torch.zeros(len(ids), width or ids.shape[1], dtype=torch.float64, device=ids.device)
    return totals.scatter_add_(1, ids.clamp(min=0), values.double().where(ids >= 0, 0))


def to_tokens(ids: Tensor, by_segment: Tensor) -> Tensor:
    """[B, T]: each segment's number, copied to its tokens."""
    return by_segment.gather(1, ids.clamp(min=0)).where(ids >= 0, 0)


def following(values: Tensor, present: Tensor, final: Tensor | float = 0.0) -> Tensor:
    """[B, T]: column k has values[k + 1], or `final` ([B, 1]) if that is not `present`. It is 0 where k is not."""
    return F.pad(values[:, 1:], (0, 1)).where(F.pad(present[:, 1:], (0, 1)), final).where(present, 0)
