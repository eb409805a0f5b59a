"""Objectives that are one weight a token, PPO's clip among them; and the KL estimates that they add."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.objective import Objective, Tokens
from credit.core.signals import Signal

KLEstimator = Literal["k1", "k2", "k3"]
_LARGEST_RATIO = 4.85e8  # just below e^20, where the ratio is capped and so has no gradient


@dataclass(frozen=True, kw_only=True)
class Weighted(Objective):
    """An objective that is one `weight` a token: d loss / d logprob = -A weight. Most papers differ in nothing else.

        loss = m (-A value) + kl_coef * KL(policy || reference) - entropy_coef * entropy

    m corrects for a sampler that rounds differently from the trainer. With k = exp(old_logprobs - sampler_logprobs),
    `mismatch` "token" is min(k, mismatch_cap); "sequence" is the same of a response's product of k; and "band" is k
    from `mismatch_floor` to `mismatch_cap`, and otherwise 0. `mismatch_normalize` divides m by its mean.
    """

    kl_coef: float = 0.0
    kl_estimator: KLEstimator = "k3"
    kl_clamp: float | None = 10.0
    entropy_coef: float = 0.0
    mismatch: Literal["token", "sequence", "band"] | None = None
    mismatch_cap: float = 2.0
    mismatch_floor: float = 0.5
    mismatch_normalize: bool = False

    def weight(self, tokens: Tokens) -> Tensor:
        """[N]. It is given tokens without gradients."""
        return tokens.ratio

    def value(self, tokens: Tokens) -> Tensor:
        """[N]: what the logged loss is -A times. It has no effect on training."""
        return self.weight(tokens)

    def kl_coefs(self, credit: Credit) -> Tensor | None:
        """[B, T], where tokens differ in their `kl_coef`."""
        return None

    def check(self) -> None:
        require(self.kl_coef >= 0, "kl_coef must be 0 or more.")
        require(self.kl_clamp is None or self.kl_clamp > 0, "kl_clamp must be positive, or none.")
        require(0 < self.mismatch_floor <= 1 <= self.mismatch_cap, "It takes 0 < mismatch_floor <= 1 <= mismatch_cap.")

    @property
    def has_kl(self) -> bool:
        return self.kl_coef > 0

    @property
    def needs(self) -> Sequence[str | Signal]:
        return ["ref_logprobs"] * self.has_kl + ["logprobs", "sampler_logprobs"] * bool(self.mismatch)

    def active(self, credit: Credit) -> Tensor:
        return credit.loss_mask if self.has_kl or self.entropy_coef else credit.loss_mask & (credit.advantages != 0)

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        constants = {"mismatch": self._mismatch(credit)} if self.mismatch else {}
        if self.has_kl:
            constants["ref_logprobs"] = credit.rollouts.signals["ref_logprobs"]
            constants |= {} if (coefs := self.kl_coefs(credit)) is None else {"kl_coefs": coefs}
        return constants

    def token_loss(self, tokens: Tokens) -> Tensor:
        loss = self.policy_loss(tokens) * tokens.constants.get("mismatch", 1)
        if self.has_kl:
            kl = kl_estimate(tokens.logprobs - tokens.constants["ref_logprobs"], self.kl_estimator, self.kl_clamp)
            loss = loss + tokens.constants.get("kl_coefs", self.kl_coef) * kl
        return loss - self.entropy_coef * tokens.entropy if self.entropy_coef else loss

    def policy_loss(self, tokens: Tokens) -> Tensor:
        still = dataclasses.replace(tokens, logprobs=tokens.logprobs.detach())
        return -tokens.advantages * (self.value(still) + self.weight(still) * (tokens.logprobs - still.logprobs))

    def _mismatch(self, credit: Credit) -> Tensor:
        signals, counted = credit.rollouts.signals, credit.loss_mask
        gaps = (signals["logprobs"] - signals["sampler_logprobs"]).where(credit.rollouts.action_mask, 0)
        if self.mismatch == "sequence":
            gaps, counted = gaps.sum(-1, keepdim=True), counted.any(-1, keepdim=True)
        ratios = gaps.clamp(-20, 20).exp()
        within = (ratios >= self.mismatch_floor) & (ratios <= self.mismatch_cap)
        ratios = ratios.where(within, 0) if self.mismatch == "band" else ratios.clamp(max=self.mismatch_cap)
        if self.mismatch_normalize:
            ratios = ratios / (ratios.where(counted, 0).sum() / counted.sum().clamp(min=1)).clamp(min=1e-8)
        return ratios.expand_as(credit.loss_mask)


@dataclass(frozen=True)
class Bounded(Weighted):
    """weight = the ratio r, or 0 once r has passed `bounds` in the direction of A, or `dual_clip` against it."""

    dual_clip: float | None = field(default=None, kw_only=True)

    def bounds(self, tokens: Tokens) -> tuple[Any, Any]:
        """How far the ratio may fall and rise: two numbers, or two [N] tensors."""
        raise NotImplementedError

    def ratio(self, tokens: Tokens) -> Tensor:
        return tokens.ratio

    def weight(self, tokens: Tokens) -> Tensor:
        ratio = self.ratio(tokens)
        return ratio.where((self.clipped_ratio(tokens) == ratio) & (ratio < _LARGEST_RATIO), 0)

    def value(self, tokens: Tokens) -> Tensor:
        return self.clipped_ratio(tokens)

    def clipped_ratio(self, tokens: Tokens) -> Tensor:
        ratio, (low, high) = self.ratio(tokens), self.bounds(tokens)
        rewarded, punished = ratio.clamp(max=1 + high), ratio.clamp(min=1 - low).clamp(max=self.dual_clip or torch.inf)
        return rewarded.where(tokens.advantages > 0, punished)

    def check(self) -> None:
        super().check()
        require(self.dual_clip is None or self.dual_clip > 1, "dual_clip must be above 1, or none.")

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {"clipped": (self.clipped_ratio(tokens) != self.ratio(tokens)) & (tokens.advantages != 0)}


@dataclass(frozen=True)
class Clip(Bounded, name="clip"):
    """PPO's clipped objective (arXiv 1707.06347), with the dual clip of arXiv 1912.09729.

    With r = exp(logprobs - old_logprobs), and before the terms of `Weighted`:

        loss = max(-A r, -A clip(r, 1 - eps_low, 1 + eps_high)), at most -A dual_clip where A < 0
    """

    eps_low: float = 0.2
    eps_high: float = 0.2

    def bounds(self, tokens: Tokens) -> tuple[Any, Any]:
        return self.eps_low, self.eps_high

    def check(self) -> None:
        super().check()
        require(min(self.eps_low, self.eps_high) >= 0, "eps_low and eps_high must be 0 or more.")


def kl_estimate(log_ratio: Tensor, estimator: KLEstimator, clamp: float | None = None) -> Tensor:
    """One-sample estimates of KL(policy || reference) from d = log policy - log reference.

    k1 = d, k2 = d^2 / 2, k3 = exp(-d) + d - 1. `clamp` caps k3, which grows exponentially.
    """
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    if clamp is None:
        return torch.expm1(-log_ratio) + log_ratio
    log_ratio = log_ratio.clamp(-20, 20)
    return (torch.expm1(-log_ratio) + log_ratio).clamp(max=clamp)
