"""Looks for the place where a response's value jumps, by continuing it from a few uncertain tokens.

K is the continuations per fork. The search runs on the CPU, and each round samples for the whole batch at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from credit.core.errors import require
from credit.core.ops import centre
from credit.core.protocols import PolicyLike, RewardLike
from credit.core.rollouts import Rollouts
from credit.estimators.utils.rescoring import RescoringBaseline
from credit.estimators.utils.rng import random_keys

_LEAST_SURPRISE = 0.05  # the sum of 1 - p that each side of a fork must have

# Given the [B, T] tokens before which to fork, at most one per row, it returns their [forks, K] rewards.
Continue = Callable[[Tensor], Tensor]


def bisected_credit(rollouts: Rollouts, logprobs: Tensor, rounds: int, continue_at: Continue) -> Tensor:
    """Return [B, T] on the CPU: each segment's change of value, divided among its tokens in proportion to 1 - p."""
    is_action = rollouts.action_mask.cpu()
    surprise = -logprobs.cpu().double().expm1().where(is_action, 0)
    rewards = rollouts.rewards.cpu()
    require(not rewards.isnan().any(), "Bisection needs a reward for every response.")
    group_means = rewards - centre(rewards, rollouts.groups.cpu())
    ends = zip(group_means.tolist(), rollouts.response_lengths.tolist(), rewards.tolist(), strict=True)
    values = [{0: mean, length: reward} for mean, length, reward in ends]

    for _ in range(rounds):
        forks = torch.zeros_like(surprise, dtype=torch.bool)
        for row, known in enumerate(values):
            if position := _next_fork(known, surprise[row], is_action[row]):
                forks[row, position] = True
        if not forks.any():
            break
        for (row, position), continued in zip(forks.nonzero().tolist(), continue_at(forks), strict=True):
            values[row][position] = float(torch.cat([continued, rewards[row, None]]).nanmean())

    advantages = torch.zeros_like(surprise)
    for row, known in enumerate(values):
        for start, end in pairwise(sorted(known)):
            advantages[row, start:end] = (known[end] - known[start]) * shares_of(surprise[row, start:end])
    return advantages


def _next_fork(values: dict[int, float], surprise: Tensor, is_action: Tensor) -> int | None:
    """Return the position before which to fork, or None if no segment whose value changes can be cut."""
    best_position = None
    best_jump = 0.0
    for start, end in pairwise(sorted(values)):
        jump = abs(values[end] - values[start])
        if jump <= best_jump or end - start < 2:
            continue
        before = surprise[start : end - 1].cumsum(0)
        smaller_side = torch.minimum(before, surprise[start:end].sum() - before) * is_action[start + 1 : end]
        if smaller_side.max() >= _LEAST_SURPRISE:
            best_position = start + 1 + int(smaller_side.argmax())
            best_jump = jump
    return best_position


def shares_of(surprise: Tensor) -> Tensor:
    """Return each token's share of a segment's sum of 1 - p."""
    return (surprise / surprise.sum()).nan_to_num(0)


@dataclass(frozen=True)
class Bisection(RescoringBaseline, name="bisection"):
    """Finds where a response's value changes, from a few continuations that bisect towards that place.

    A response starts as one segment, whose value goes from its group's mean to its reward. Each of `rounds` cuts the
    segment whose value changes most, where half of its sum of 1 - p has passed. The value there is the mean reward of
    the response and `samples` continuations. Then, in each segment,

        A[t] = (the value after it - the value before it) (1 - p[t]) / its sum of (1 - p)

    With no rounds it is `surprise_share`. A zero-variance group is not continued, and gets 0. It is biased: where it
    forks depends on the reward, and a segment's tokens share their credit in proportion to 1 - p.
    """

    evidence = "our own"

    rounds: int = 2
    samples: int = 2
    seed: int = 0
    max_new_tokens: int | None = None

    @property
    def needs(self) -> Sequence[str]:
        return ("logprobs",)

    def check(self) -> None:
        require(self.rounds >= 0 and self.samples >= 1, "bisection: rounds must be at least 0, and samples at least 1.")

    def from_models(self, rollouts: Rollouts, policy: PolicyLike, reward: RewardLike) -> Tensor:
        # Seeded by the batch, so that a prompt does not meet the same noise on every visit.
        seed = int(random_keys(rollouts, self.seed)[:, 0].sum()) % 2**32

        def continue_at(forks: Tensor) -> Tensor:
            wanted = forks.to(rollouts.device)
            rewards = policy.continued_rewards(reward, rollouts, wanted, self.samples, seed, self.max_new_tokens)
            return rewards[forks].double()

        return bisected_credit(rollouts, rollouts.signals["logprobs"], self.rounds, continue_at).to(rollouts.device)
