"""Responses' final answers, for stages that count how far a group agrees."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from credit.core.errors import wrap_errors
from credit.core.rollouts import Rollouts

BOX_OR_NUMBER = r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|(?<![\w.])(-?\d[\d,]*(?:\.\d+)?)"
_NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?")


@dataclass(frozen=True)
class Answers:
    """An answer is the last match of `pattern` in the completion, or else the value of `column`. None is no answer.

    By default that is the last box or number. Answers are compared as text, once 1,000.0 has become 1000.
    """

    pattern: str = BOX_OR_NUMBER
    column: str | None = None

    def check(self) -> None:
        with wrap_errors("The setting pattern is not a regular expression"):
            re.compile(self.pattern)

    @property
    def needs_columns(self) -> Sequence[str]:
        return (self.column or "completion",)

    def answers(self, rollouts: Rollouts) -> list[str | None]:
        if self.column:
            return [None if each is None else str(each) for each in rollouts.columns[self.column]]
        return [self._last_match(text) for text in rollouts.columns["completion"]]

    def _last_match(self, text: str) -> str | None:
        for match in list(re.finditer(self.pattern, text))[-1:]:
            found = match[match.lastindex or 0].strip()
            return re.sub(r"\.0*$|(\.\d*?)0+$", r"\1", found.replace(",", "")) if _NUMBER.fullmatch(found) else found
        return None


def agreement(answers: Sequence[Hashable], groups: Tensor) -> Tensor:
    """[B]: the share of its group that gave each response's answer."""
    labels = groups.tolist()
    sizes, counts = Counter(labels), Counter(pairs := list(zip(labels, answers, strict=True)))
    return torch.tensor([counts[pair] / sizes[pair[0]] for pair in pairs], dtype=torch.float64, device=groups.device)
