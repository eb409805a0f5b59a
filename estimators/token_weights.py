"""Modifiers that scale an advantage, or add a bonus tied to its size."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import row_means
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, read_by
from credit.core.stages import Modifier, Output

PLANNING = (
    *("wait", "but", "however", "alternatively", "maybe", "hold on", "let me", "let's", "another approach"),
    *("consider the case where", "note that", "recall that", "the key insight is", "the plan is to", "need to find"),
    *("check if", "therefore"),
)


@dataclass(frozen=True)
class AdvantageReweighting(Modifier, name="advantage_reweighting"):
    """Damps unlikely tokens, whose gradients are the largest.

    A <- (alpha p + 1 - alpha) A, with p the token's probability when it was sampled.
    """

    paper = "2505.12929"
    evidence = "matches the authors' code"

    alpha: float = 0.2

    def check(self) -> None:
        require(0 <= self.alpha <= 1, "advantage_reweighting: alpha must be between 0 and 1.")

    @property
    def needs(self) -> Sequence[str]:
        return ("logprobs",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        return (self.alpha * rollouts.signals["logprobs"].exp() + 1 - self.alpha) * so_far.advantages


@dataclass(frozen=True)
class HICRA(Modifier, name="hicra"):
    """More credit and less blame for the words that plan.

    A <- A + alpha |A| on each token that overlaps one of `phrases`, as whole words in any case. The default list is a
    sample of the paper's, which has about 200. Detail: `planning`.
    """

    paper = "2509.03646"
    evidence = "follows the paper, with a part of its phrases and our own way of matching them"

    alpha: float = 0.2
    phrases: tuple[str, ...] = PLANNING

    def check(self) -> None:
        require(
            self.phrases and all(map(str.strip, self.phrases)), "hicra: give at least one phrase, and no empty one."
        )

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        has_text = rollouts.spelling is not None or rollouts.tokenizer is not None
        require(has_text, "hicra reads the responses as text, but the rollouts have none. Pass tokenizer=.")
        phrases = (r"\s+".join(map(re.escape, _plain(each).split())) for each in sorted(self.phrases, key=len)[::-1])
        pattern, planning = (
            re.compile(rf"(?<!\w)(?=({'|'.join(phrases)})(?!\w))", re.I),
            np.zeros(so_far.advantages.shape),
        )
        for row, pieces in enumerate(rollouts.tokens()):
            ends = np.cumsum(list(map(len, pieces)))
            for match in pattern.finditer(_plain("".join(pieces))):
                first, last = np.searchsorted(ends, (match.start(1), match.end(1) - 1), side="right")
                planning[row, first : last + 1] = 1
        marked = so_far.advantages.new_tensor(planning)
        return Output(so_far.advantages + self.alpha * marked * so_far.advantages.abs(), details={"planning": marked})


@dataclass(frozen=True)
class RankGrowth:
    """Reads the effective rank of a response's hidden states, and how it grows. Each fills the response's row."""

    stride: int = 40

    def __call__(self, policy: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        hidden = policy.read_head(rollouts)[0].split(rollouts.action_mask.sum(-1).tolist())
        rows = torch.stack([self.statistics(each) for each in hidden]).float()
        return {name: own[:, None].expand_as(rollouts.action_mask) for name, own in zip(RANKS, rows.T, strict=True)}

    def statistics(self, hidden: Tensor) -> Tensor:
        """[3] from [T, d]."""
        ranks = [_effective_rank(hidden[: end + 1]) for end in range(self.stride, len(hidden), self.stride)]
        gains = np.array([ranks[place] - np.mean(ranks[:place]) for place in range(1, len(ranks))])
        return torch.tensor(
            [_effective_rank(hidden), *(each.mean() if len(each) else 0 for each in (gains, np.diff(gains)))]
        )


RANKS = ("rank", "rank_velocity", "rank_acceleration")


@dataclass(frozen=True)
class EffectiveRank(Modifier, name="effective_rank"):
    """A bonus for responses whose hidden states span more directions than has been usual.

    M0 is the effective rank of a response's last hidden states; M1 and M2 are the mean first and second differences of
    that rank over prefixes, `stride` tokens apart. With mu their running means and e = clip((M - mu) / |mu|, -5, 5):

        b = sigmoid(gain e2)          A <- A + clip(b tanh e0 + (1 - b) tanh e1, 0, |A| / kappa)

    Before any `update` there is no bonus. Every token gets it; the authors' code adds it to the last alone, and their
    script turns it off. Details: the three M, and `rank_bonus`.
    """

    paper = "2509.23808"
    evidence = "the ranks match the authors' code; the bonus follows it, but is spread over the tokens"

    stride: int = 40
    gain: float = 2.0
    kappa: float = 2.0
    _learnt: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check(self) -> None:
        require(self.stride >= 1 and self.kappa > 0, "effective_rank: stride must be at least 1, and kappa above 0.")

    @property
    def needs(self) -> Sequence[Signal]:
        return [read_by(RankGrowth(self.stride), name, "policy") for name in RANKS]

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        measures, bonus = self._measures(rollouts), torch.zeros_like(so_far.advantages)
        if (usual := self._learnt.get("means")) is not None:
            rank, velocity, acceleration = ((measures - usual) / (usual.abs() + 1e-8)).clamp(-5, 5).T[..., None]
            mixed = torch.lerp(velocity.tanh(), rank.tanh(), torch.sigmoid(self.gain * acceleration))
            bonus = mixed.clamp(min=0).minimum(so_far.advantages.abs() / self.kappa)
        return Output(
            so_far.advantages + bonus, details=dict(zip(RANKS, measures.T, strict=True)) | {"rank_bonus": bonus}
        )

    def start(self, models: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        self._learnt.clear()
        return {}

    def update(self, credit: Credit) -> None:
        if (counted := credit.rollouts.action_mask.any(-1) & ~credit.outcomes.isnan()).any():
            latest = self._measures(credit.rollouts)[counted].mean(0)
            self._learnt["means"] = 0.7 * self._learnt.get("means", 0) + 0.3 * latest

    def state_dict(self) -> Mapping[str, Tensor]:
        return self._learnt

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._learnt.update(state)

    def _measures(self, rollouts: Rollouts) -> Tensor:
        return torch.stack([row_means(rollouts.signals[need.name], rollouts.action_mask) for need in self.needs], 1)


def _effective_rank(hidden: Tensor) -> float:
    """exp(the entropy of the centred matrix's singular values, as shares of their sum)."""
    if len(hidden) < 2:
        return 0.0
    values = torch.linalg.svdvals(hidden.double() - hidden.double().mean(0))
    return float(torch.special.entr(values / values.sum()).sum().exp().nan_to_num(0))


def _plain(text: str) -> str:
    return text.replace("\u2019", "'")
