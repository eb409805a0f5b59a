"""Objectives that treat some tokens apart, chosen by their entropy, their probability or their covariance with A.

Each chooses over the whole optimiser step, where the authors' code chooses within a micro-batch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.objective import Tokens
from credit.core.ppo import Bounded, Clip, KLEstimator, Weighted, kl_estimate
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, read_by
from credit.estimators.utils.logits import Head, on_actions
from credit.estimators.utils.rng import random_uniform
from credit.estimators.utils.selection import row_quantiles, top_tokens


@dataclass(frozen=True)
class EntropySplit(Bounded):
    """Clips at `eps_high_entropy` the tokens whose current entropy is above their response's `entropy_quantile`."""

    reads_current = True

    eps_low_entropy: float = 0.2
    eps_high_entropy: float = 0.5
    entropy_quantile: float = 0.8

    def uncertain(self, credit: Credit) -> Tensor:
        entropy, mask = credit.rollouts.signals["current_entropy"].double(), credit.loss_mask
        return mask & (entropy > row_quantiles(entropy, mask, self.entropy_quantile))

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        return {**super().constants(credit), "uncertain": self.uncertain(credit)}

    def bounds(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        eps = torch.full_like(tokens.logprobs, self.eps_high_entropy)
        return (eps.where(tokens.constants["uncertain"], self.eps_low_entropy),) * 2

    def check(self) -> None:
        super().check()
        require(min(self.eps_low_entropy, self.eps_high_entropy) >= 0, f"{self.name}: each eps must be 0 or more.")
        require(0 <= self.entropy_quantile <= 1, "entropy_quantile must be from 0 to 1.")


@dataclass(frozen=True)
class Archer(EntropySplit, name="archer"):
    """Gives each response's most uncertain tokens their own clip range and KL term (arXiv 2507.15778).

    loss = clip's + kl_coef (mean KL of the other tokens) + kl_coef_high_entropy (mean KL of the uncertain ones)
    """

    dual_clip: float | None = field(default=10.0, kw_only=True)
    kl_coef_high_entropy: float = 0.0

    @property
    def has_kl(self) -> bool:
        return self.kl_coef + self.kl_coef_high_entropy > 0

    def kl_coefs(self, credit: Credit) -> Tensor:
        uncertain, weights = self.uncertain(credit), self.weights(credit.loss_mask, credit.advantages.dtype)
        classes = ((uncertain, self.kl_coef_high_entropy), (credit.loss_mask & ~uncertain, self.kl_coef))
        shares = sum(coef * own.to(weights.dtype) / own.sum().clamp(min=1) for own, coef in classes)
        return (shares / weights).where(credit.loss_mask, 0)

    def check(self) -> None:
        super().check()
        require(self.kl_coef_high_entropy >= 0, "kl_coef_high_entropy must be 0 or more.")


@dataclass(frozen=True)
class ASPO(EntropySplit, name="aspo"):
    """weight = 1 / r where A > 0, and r where A < 0, at most `dual_clip`; 0 past Archer's bounds (arXiv 2510.06062)."""

    same_on_policy = True

    dual_clip: float | None = field(default=3.0, kw_only=True)
    eps_high_entropy: float = 0.4

    def weight(self, tokens: Tokens) -> Tensor:
        turned, floor = self._turned(tokens)
        return turned.clamp(max=self.dual_clip or torch.inf).where(turned >= floor, 0)

    def value(self, tokens: Tokens) -> Tensor:
        (turned, floor), cap = self._turned(tokens), self.dual_clip or torch.inf
        return turned.maximum(floor).where(turned <= cap, cap * tokens.logprobs)

    def _turned(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The ratio, inverted where A is positive; and the least that it may be."""
        rewarded, (low, high) = tokens.advantages >= 0, self.bounds(tokens)
        return (1 / tokens.ratio).where(rewarded, tokens.ratio), (1 / (1 + high)).where(rewarded, 1 - low)


@dataclass(frozen=True)
class Proxy:
    """Reads each token's log-probability among those at least `min_p` times as likely as the likeliest, or -10,000."""

    min_p: float = 0.02

    def __call__(self, policy: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        head, parts = Head(rollouts, policy, "lp_reg"), []
        for chunk, chances in head.chances():
            kept = chances.masked_fill_(chances < self.min_p * chances.amax(-1, keepdim=True), 0)
            parts.append((kept.gather(1, head.tokens[chunk, None])[:, 0] / kept.sum(-1)).log().clamp(min=-1e4))
        return {"proxy_logprobs": on_actions(torch.cat(parts), rollouts.action_mask)}


@dataclass(frozen=True)
class LpReg(Clip, name="lp_reg"):
    """Keeps unlikely but plausible tokens from being stamped out (arXiv 2510.03222).

    The proxy is the old policy without its tokens below `min_p` times the likeliest. Of the tokens with A < 0, take the
    least likely `fraction_negative`, rounded down. Those now less likely than under the proxy are not clipped, and pay
    proxy_coef min(k3(policy, proxy), 10). `fraction_positive` is the same for A > 0. Metric: `chosen`.
    """

    reads_current = True

    eps_low: float = 1.0
    eps_high: float = 9.0
    fraction_negative: float = 0.01
    fraction_positive: float = 0.0
    min_p: float = 0.02
    proxy_coef: float = 1.0

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (*super().needs, read_by(Proxy(self.min_p), "proxy_logprobs", "policy"))

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        rollouts, chosen = credit.rollouts, torch.zeros_like(credit.loss_mask)
        now = rollouts.signals["current_logprobs"]
        proxy = rollouts.signals[read_by(Proxy(self.min_p), "proxy_logprobs", "policy").name]
        for sign, share in ((-1, self.fraction_negative), (1, self.fraction_positive)):
            side = credit.loss_mask & (sign * credit.advantages > 0)
            chosen |= top_tokens(-now, side, int(share * int(side.sum())), rollouts)
        # Where the proxy removed nothing the two are equal but for rounding, which must not decide.
        return {**super().constants(credit), "proxy": proxy, "chosen": chosen & (now < proxy - 1e-5)}

    def clipped_ratio(self, tokens: Tokens) -> Tensor:
        return tokens.ratio.where(tokens.constants["chosen"], super().clipped_ratio(tokens))

    def policy_loss(self, tokens: Tokens) -> Tensor:
        kl = kl_estimate(tokens.logprobs - tokens.constants["proxy"], "k3", 10)
        return super().policy_loss(tokens) + self.proxy_coef * kl.where(tokens.constants["chosen"], 0)

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {**super().metrics(tokens), "chosen": tokens.constants["chosen"]}

    def check(self) -> None:
        super().check()
        for key in ("fraction_negative", "fraction_positive", "min_p"):
            require(0 <= getattr(self, key) <= 1, f"{key} must be from 0 to 1.")


@dataclass(frozen=True)
class ByCovariance(Weighted):
    """Chooses max(1, fraction N) of the N tokens by cov = (A - mean A) (logprob - mean logprob). Metric: `chosen`."""

    reads_current = True

    fraction: float = field(default=2e-4, kw_only=True)

    def choose(self, credit: Credit, covariances: Tensor, quota: int) -> Tensor:
        return top_tokens(covariances, credit.loss_mask, quota, credit.rollouts)

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        mask, count = credit.loss_mask, int(credit.loss_mask.sum())
        pair = (credit.advantages, credit.rollouts.signals["current_logprobs"])
        first, second = (values - values[mask].mean() for values in pair)
        chosen = self.choose(credit, first * second, min(count, max(1, int(self.fraction * count))))
        return {**super().constants(credit), "chosen": chosen}

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {**super().metrics(tokens), "chosen": tokens.constants["chosen"]}

    def check(self) -> None:
        super().check()
        require(0 <= self.fraction <= 1, "fraction must be from 0 to 1.")


@dataclass(frozen=True)
class KLCov(ByCovariance, name="kl_cov"):
    """Clips nothing. The tokens of largest covariance pay cov_coef |logprob - old_logprob| (arXiv 2505.22617)."""

    same_on_policy = True

    cov_coef: float = 0.1

    def active(self, credit: Credit) -> Tensor:
        return super().active(credit) | self.constants(credit)["chosen"]

    def policy_loss(self, tokens: Tokens) -> Tensor:
        drift = tokens.logprobs - tokens.old_logprobs
        # On policy the drift is rounding, whose sign would give a full-sized gradient.
        pays = tokens.constants["chosen"] & (drift.abs() > 1e-5)
        return super().policy_loss(tokens) + self.cov_coef * drift.abs().where(pays, 0)


@dataclass(frozen=True)
class ClipCov(ByCovariance, Clip, name="clip_cov"):
    """Drops tokens at random from those not yet clipped that have cov_low < cov < cov_high (arXiv 2505.22617).

    They stay in the denominator. The draw depends on the responses alone.
    """

    cov_low: float = 1.0
    cov_high: float = 5.0

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (*super().needs, "logprobs")

    def choose(self, credit: Credit, covariances: Tensor, quota: int) -> Tensor:
        rollouts, signals = credit.rollouts, credit.rollouts.signals
        now = signals["current_logprobs"]
        tokens = Tokens(now, signals["current_entropy"], signals["logprobs"], credit.advantages, rollouts.groups, {})
        free = (self.clipped_ratio(tokens) == tokens.ratio) | (credit.advantages == 0)
        eligible = credit.loss_mask & free & (covariances > self.cov_low) & (covariances < self.cov_high)
        return top_tokens(random_uniform(rollouts, 0, 7), eligible, min(quota, int(eligible.sum())), rollouts)

    def policy_loss(self, tokens: Tokens) -> Tensor:
        return super().policy_loss(tokens).where(~tokens.constants["chosen"], 0)


@dataclass(frozen=True)
class Certainty:
    """Reads 1 + log(the largest probability) / log V; or 1 - entropy / log V; or the largest probability."""

    measure: str = "log_max"
    temperature: float = 4.0

    def __call__(self, model: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        head, parts = Head(rollouts, model, "prioritized_kl"), []
        for _, logits in head.logits():
            chances = (logits / self.temperature).softmax(-1)
            doubt = torch.special.entr(chances).sum(-1) if self.measure == "entropy" else -chances.amax(-1).log()
            parts.append((-doubt).exp() if self.measure == "max" else (1 - doubt / math.log(head.words)).clamp(min=0))
        return {"certainty": on_actions(torch.cat(parts), rollouts.action_mask)}


@dataclass(frozen=True)
class PrioritizedKL(Clip, name="prioritized_kl"):
    """Scales each token's KL term by J^kl_priority, where J is the reference's certainty there (arXiv 2502.06533).

    `certainty` "log_max" is the authors' code, and "entropy" their paper. The defaults are nearly a hard gate, tuned
    on a vocabulary of characters: retune them. Metric: `kl_scale`, the mean of J^kl_priority.
    """

    kl_coef: float = field(default=5.0, kw_only=True)
    kl_estimator: KLEstimator = field(default="k2", kw_only=True)
    kl_priority: float = 150.0
    certainty: Literal["log_max", "entropy", "max"] = "log_max"
    certainty_temperature: float = 4.0

    @property
    def signal(self) -> Signal:
        return read_by(Certainty(self.certainty, self.certainty_temperature), "certainty", "reference")

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (*super().needs, self.signal)

    def kl_coefs(self, credit: Credit) -> Tensor:
        return self.kl_coef * credit.rollouts.signals[self.signal.name] ** self.kl_priority

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {**super().metrics(tokens), "kl_scale": tokens.constants["kl_coefs"] / self.kl_coef}

    def check(self) -> None:
        super().check()
        require(
            min(self.kl_coef, self.certainty_temperature) > 0 and self.kl_priority >= 0,
            "prioritized_kl: kl_coef and certainty_temperature must be above 0, and kl_priority 0 or more.",
        )
