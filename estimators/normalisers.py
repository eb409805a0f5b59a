"""Baselines that replace GRPO's z-score, which would undo whatever they correct."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import centre, divide_by_std, group_reduce, token_zscores
from credit.core.rollouts import Rollouts
from credit.core.stages import Baseline, Output
from credit.estimators.group import GRPO
from credit.estimators.utils.answers import Answers, agreement


@dataclass(frozen=True)
class BNPO(Baseline, name="bnpo"):
    """Divides centred rewards by a Beta density fitted to the batch's success rates.

    With R mapped to [0, 1], p a group's mean, and m and v the mean and the variance of p over the groups:

        k = m (1 - m) / v - 1          alpha = max(1, 1 + k m / 3)          beta = max(1, 1 + k (1 - m) / 3)
        A = (R - p) min(1e6, 1 / Beta(p; alpha, beta))

    With one group, or v = 0, alpha = beta = 1; the authors' code fails at v = 0. Details: `alpha` and `beta`.
    """

    paper = "2506.02864"
    evidence = "matches the authors' code"

    reward_min: float = 0.0
    reward_max: float = 1.0

    def check(self) -> None:
        require(self.reward_min < self.reward_max, "bnpo: reward_min must be below reward_max.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        rewards = (so_far.totals - self.reward_min) / (self.reward_max - self.reward_min)
        require(
            ((rewards > -1e-6) & (rewards < 1 + 1e-6)).all(),
            f"bnpo needs the rewards' bounds, and they run from {so_far.totals.min():g} to {so_far.totals.max():g}. "
            "Set reward_min and reward_max.",
        )
        rates, index = group_means(rewards.clamp(0, 1), rollouts.groups)
        mean, variance = rates.mean(), rates.var() if len(rates) > 1 else 0
        k = mean * (1 - mean) / variance - 1 if variance > 1e-12 else 0
        alpha, beta = (1 + k * torch.stack([mean, 1 - mean]) / 3).clamp(min=1)
        weights = (-torch.distributions.Beta(alpha, beta).log_prob(rates)).exp().clamp(max=1e6)
        details = {"alpha": alpha.expand_as(rewards), "beta": beta.expand_as(rewards)}
        return Output(centre(rewards, rollouts.groups) * weights[index], details=details)


@dataclass(frozen=True)
class COPO(Answers, Baseline, name="copo"):
    """Blends GRPO with how the group did among the batch's groups, more so the more its answers agree.

    With E the entropy in bits of the group's answers, and w = sigmoid(k (E - b)):

        A = w GRPO + (1 - w) (the z-score of the group's mean reward among the groups)

    "soft-with-forced" sets w = 0 where GRPO gives 0, and "soft-with-zero" where the reward is 0. With one group the
    second term is 0, where the authors' is NaN. Details: `local_weight`, and the second term as `clipped_apart`.
    """

    paper = "2508.04138"
    evidence = "matches the authors' code, as retyped; k and b are as we recall the paper's"

    mode: Literal["only-soft", "soft-with-forced", "soft-with-zero"] = "only-soft"
    k: float = 20.0
    b: float = 1.5

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        rewards, groups = so_far.totals, rollouts.groups
        local = divide_by_std(centre(rewards, groups), rewards, groups, 1e-6)
        means, index = group_means(rewards, groups)
        everyone = torch.zeros_like(means, dtype=torch.long)
        overall = divide_by_std(centre(means, everyone), means, everyone, 1e-6)[index]
        bits = group_reduce(-agreement(self.answers(rollouts), groups).log2(), groups, "mean")
        forced = {"soft-with-forced": local == 0, "soft-with-zero": rewards == 0}.get(self.mode)
        weights = torch.sigmoid(self.k * (bits - self.b)) * (1 if forced is None else ~forced)
        apart = (1 - weights) * overall
        return Output(weights * local + apart, details={"local_weight": weights, "clipped_apart": apart})


@dataclass(frozen=True)
class TokenGRPO(GRPO, name="token_grpo"):
    """GRPO whose mean and deviation count each token, so that a group's advantages sum to 0: HAPO's baseline.

    A group in which some |A| would reach `limit` gets GRPO's instead.
    """

    paper = "2509.16591"
    evidence = "matches the authors' code"

    limit: float = 5.0

    def check(self) -> None:
        super().check()
        require(self.normalize_std, "token_grpo always divides by the deviation. Drop normalize_std.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        mask, groups = rollouts.action_mask, rollouts.groups
        scores = token_zscores(so_far.totals[:, None].expand_as(mask), mask, groups, self.eps)
        wild = group_reduce(scores.abs().amax(-1), groups, "amax") >= self.limit
        return scores.where(~wild[:, None], self.scaled(centre(so_far.totals, groups), so_far)[:, None])


@dataclass(frozen=True)
class NoisyForward(Baseline, name="noisy_forward"):
    """Corrects for a verifier that rejects a right answer with the chance `fn`, whatever it wrongly accepts.

    A = R - (1 - fn), for rewards of 0 and 1. The expected gradient is (1 - fp - fn) times the true one.
    """

    paper = "2510.00915"
    evidence = "follows the paper"

    fn: float = 0.0

    def check(self) -> None:
        require(0 <= self.fn < 1, f"{self.name}: fn must be from 0 to below 1.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        require(
            ((so_far.outcomes == 0) | (so_far.outcomes == 1)).all(),
            f"{self.name} corrects a verifier's verdicts, but some rewards are neither 0 nor 1. Give it those alone.",
        )
        return self.corrected(so_far.totals)

    def corrected(self, rewards: Tensor) -> Tensor:
        return rewards - (1 - self.fn)


@dataclass(frozen=True)
class NoisyBackward(NoisyForward, name="noisy_backward"):
    """Corrects for a verifier that accepts a wrong answer with the chance `fp`, and rejects a right one with `fn`.

    A = (R - fp) / (1 - fp - fn), which is unbiased for the true reward. Nothing is subtracted, so it is noisy.
    """

    fp: float = 0.0

    def check(self) -> None:
        require(
            min(self.fp, self.fn) >= 0 and self.fp + self.fn < 1, "noisy_backward: it takes 0 <= fp, fn; fp + fn < 1."
        )

    def corrected(self, rewards: Tensor) -> Tensor:
        return (rewards - self.fp) / (1 - self.fp - self.fn)


def group_means(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """A mean for each group, and each row's place among them."""
    labels, index = groups.unique(return_inverse=True)
    return values.new_zeros(len(labels)).scatter_reduce_(0, index, values, "mean", include_self=False), index
