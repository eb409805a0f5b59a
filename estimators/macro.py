"""One number for each segment: from a critic, or from a reward model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import discounted_sums, last_true, returns_to_go
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal
from credit.core.stages import Output, RewardStage
from credit.estimators.returns import Discounted
from credit.estimators.utils.segments import (
    Segmented,
    Segmenter,
    changes,
    following,
    last_of_each,
    number,
    to_tokens,
    totals_by,
)


@dataclass(frozen=True)
class MacroGAE(Segmented, Discounted, name="macro_gae"):
    """GAE over segments, whose values and rewards are means over their tokens: MA-RLHF's macro actions.

    The last token is a segment of its own. `weights` "position" weighs a segment's tokens by 1, 1/2, 1/3 and so on.
    Each token takes its segment's advantage, and its value learns that segment's return. Detail: `segment`.
    """

    paper = "2410.02743"
    evidence = "matches the authors' code, without its empty segment"

    segments: Segmenter = "tokens"
    every: int = 5
    lam: float = 0.95
    weights: Literal["equal", "position"] = "equal"

    def check(self) -> None:
        super().check()
        require(0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "macro_gae: gamma and lam must be between 0 and 1.")

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (*super().needs, "values")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask = rollouts.action_mask
        places = mask.cumsum(-1)
        ids, weights = number(self.starts(rollouts) | last_true(mask), mask), mask.double()
        if self.weights == "position":
            weights = 1 / (1 + places - to_tokens(ids, totals_by(ids, places * changes(ids, mask))))
        sizes = totals_by(ids, weights)
        values, rewards = (
            totals_by(ids, weights * each) / sizes.clamp(min=1e-9)
            for each in (rollouts.signals["values"], so_far.token_rewards)
        )
        deltas = rewards + self.gamma * following(values, sizes > 0) - values
        advantages = discounted_sums(deltas, self.gamma * self.lam)
        targets = to_tokens(ids, advantages + values)
        return Output(to_tokens(ids, advantages), value_targets=targets, details={"segment": ids})


@dataclass(frozen=True)
class SegmentReward(Segmented, RewardStage, name="segment_reward"):
    """Pays each segment the reward's score of the text up to its end, divided among its tokens.

    For segment k of n, with L = ln(k / n): z = (score - mean_slope L - mean_intercept) / (std_slope L + std_intercept).
    A token gets z over the segment's length, cut to +-10. The last token is in no segment. The paper's reward model is
    trained for this, and its four constants are fitted beforehand. Detail: `segment`.
    """

    paper = "2501.02790"
    evidence = "matches the authors' code; training such a model is not included"
    redistributes = True

    segments: Segmenter = "ref_entropy"
    mean_slope: float = 0.0
    mean_intercept: float = 0.0
    std_slope: float = 0.0
    std_intercept: float = 1.0

    @property
    def needs_models(self) -> Sequence[str]:
        return ("reward",)

    @property
    def instead_of_models(self) -> Sequence[str]:
        return ("prefix_score",)

    def apply(self, rollouts: Rollouts, so_far: Credit, reward: Any = None) -> Output:
        mask = rollouts.action_mask & ~last_true(rollouts.action_mask)
        ids = number(self.starts(rollouts), mask)
        ends = last_of_each(ids)
        scores = rollouts.signals["prefix_score"] if reward is None else _prefix_scores(reward, rollouts, ends)
        location = ((ids + 1).double() / (ids.amax(-1, keepdim=True) + 1)).where(mask, 1).log()
        scale = self.std_slope * location + self.std_intercept
        require(
            (scale > 0).all(), "segment_reward: std_slope makes the deviation negative on early segments. Refit it."
        )
        scores = to_tokens(ids, totals_by(ids, scores.where(ends, 0)))
        standard = (scores - self.mean_slope * location - self.mean_intercept) / scale
        rewards = (standard / to_tokens(ids, totals_by(ids, mask))).clamp(-10, 10).where(mask, 0)
        return Output(rewards, details={"segment": ids})


def _prefix_scores(reward: Any, rollouts: Rollouts, ends: Tensor) -> Tensor:
    """[B, T]: at each of `ends`, the reward of the text up to and with that token."""
    if causal := reward.causal_model():
        gains = causal[1] * causal[0].prefix_gains(rollouts).to(rollouts.device)
        return rollouts.rewards[:, None] - returns_to_go(gains, rollouts.action_mask, 1.0) + gains
    rescore, scores = reward.rescorer(rollouts), torch.zeros_like(ends, dtype=torch.float64)
    for row, ids in enumerate(rollouts.unpad(rollouts.response_ids)):
        prefixes = [ids[: end + 1] for end in ends[row].nonzero()[:, 0].tolist()]
        scores[row, ends[row]] = scores.new_tensor(rescore(row, prefixes))
    return scores
