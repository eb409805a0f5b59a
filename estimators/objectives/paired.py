"""The clipped objective, as the papers on token weights change it to go with their estimators."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.objective import Tokens
from credit.core.ppo import Clip
from credit.core.signals import Signal
from credit.estimators.utils.selection import kth_highest, row_quantiles


@dataclass(frozen=True)
class HAPO(Clip, name="hapo"):
    """Lets a token's entropy widen its clip range and scale its advantage (arXiv 2509.16591).

    h is log entropy less its `entropy_pivot` quantile over the step's tokens, scaled on each side to reach -1 and 1.

        low = eps_low (1 + clip_alpha max(-h, 0))          high = eps_high (1 + clip_alpha max(h, 0))

    A <- (1 + hapo_beta h) A where h <= 0 and the ratio is within half of those bounds, or h > 0 and it is not. The
    authors' code loses the sign of h, so that at ratio 1 it does nothing; it also works per micro-batch.
    """

    entropy_pivot: float = 0.8
    clip_alpha: float = 1.0
    hapo_beta: float = 1.0

    def check(self) -> None:
        super().check()
        within = 0 <= self.entropy_pivot <= 1 and 0 <= self.hapo_beta <= 1
        require(
            within and self.clip_alpha >= 0, "entropy_pivot and hapo_beta must be from 0 to 1, and clip_alpha >= 0."
        )

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (*super().needs, "entropy")

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        mask, h = credit.loss_mask, credit.rollouts.signals["entropy"].clamp(min=1e-8).log()
        if count := int(mask.sum()):
            h = (h - kth_highest(h, mask, count - round(self.entropy_pivot * (count - 1)))).where(mask, 0)
            h = h / h.max().where(h > 0, -h.min()).clamp(min=1e-12)
        return {**super().constants(credit), "h": h}

    def bounds(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        h = self.clip_alpha * tokens.constants["h"]
        return self.eps_low * (1 - h.clamp(max=0)), self.eps_high * (1 + h.clamp(min=0))

    def advantages(self, tokens: Tokens) -> Tensor:
        (low, high), h = self.bounds(tokens), tokens.constants["h"]
        neutral = (tokens.ratio > 1 - low / 2) & (tokens.ratio < 1 + high / 2)
        return tokens.advantages * (1 + self.hapo_beta * h).where(neutral != (h > 0), 1)

    def policy_loss(self, tokens: Tokens) -> Tensor:
        return super().policy_loss(dataclasses.replace(tokens, advantages=self.advantages(tokens)))


@dataclass(frozen=True)
class Lopti(Clip, name="lopti"):
    """Updates twice on each batch: on the tokens sampled with a chance below `eta`, and then on the others.

    Denominators count all the tokens both times (arXiv 2505.12929).
    """

    several_passes = True

    eta: float = 0.5

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (*super().needs, "logprobs")

    def passes(self, credit: Credit) -> Sequence[Credit]:
        unlikely = credit.rollouts.signals["logprobs"].exp() < self.eta
        return [
            dataclasses.replace(credit, details={**credit.details, "in_pass": own}) for own in (unlikely, ~unlikely)
        ]

    def active(self, credit: Credit) -> Tensor:
        return super().active(credit) & credit.details.get("in_pass", True)

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        return {**super().constants(credit), "in_pass": credit.details.get("in_pass", credit.loss_mask)}

    def token_loss(self, tokens: Tokens) -> Tensor:
        return super().token_loss(tokens) * tokens.constants["in_pass"]


@dataclass(frozen=True)
class EntropyBand(Clip, name="entropy_band"):
    """Adds band_coef times how far a token's entropy lies outside a band, as in SPINE (arXiv 2511.17938).

    The band runs between two quantiles of the entropies, at sampling, of the response's tokens in the loss mask. Our
    source gives no coefficient, so the default is a guess.
    """

    band_low: float = 0.1
    band_high: float = 0.5
    band_coef: float = 0.05

    def check(self) -> None:
        super().check()
        require(0 <= self.band_low <= self.band_high <= 1, "It takes 0 <= band_low <= band_high <= 1.")

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (*super().needs, "entropy")

    def active(self, credit: Credit) -> Tensor:
        return credit.loss_mask

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        entropy, shares = credit.rollouts.signals["entropy"], {"low": self.band_low, "high": self.band_high}
        ends = {end: row_quantiles(entropy, credit.loss_mask, share) for end, share in shares.items()}
        return {**super().constants(credit), **ends}

    def token_loss(self, tokens: Tokens) -> Tensor:
        # A token that is itself an end of the band must not be pushed by the rounding of two passes.
        below, above = tokens.constants["low"] - tokens.entropy, tokens.entropy - tokens.constants["high"]
        return super().token_loss(tokens) + self.band_coef * ((below - 1e-4).relu() + (above - 1e-4).relu())


@dataclass(frozen=True)
class SplitClip(Clip, name="split_clip"):
    """Clips the estimator's detail `clipped_apart` and the rest of the advantage each on its own, as COPO does."""

    def active(self, credit: Credit) -> Tensor:
        return super().active(credit) | (credit.loss_mask & (self.constants(credit)["apart"] != 0))

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        known = "clipped_apart" in credit.details or not credit.loss_mask.any()
        require(known, "split_clip needs an estimator with the detail clipped_apart. Use copo, or objective=clip.")
        return {**super().constants(credit), "apart": credit.details.get("clipped_apart", credit.advantages)}

    def policy_loss(self, tokens: Tokens) -> Tensor:
        apart = dataclasses.replace(tokens, advantages=tokens.constants["apart"])
        rest = dataclasses.replace(tokens, advantages=tokens.advantages - apart.advantages)
        return super().policy_loss(rest) + super().policy_loss(apart)
