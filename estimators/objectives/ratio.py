"""Objectives that differ in how the ratio r = exp(logprobs - old_logprobs) sets a token's weight.

In each, d loss / d logprob = -A weight. docs/objectives.md draws them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.objective import Aggregation, Tokens
from credit.core.ops import discounted_sums, group_reduce
from credit.core.ppo import Clip, Weighted
from credit.core.settings import setting
from credit.core.signals import Signal
from credit.estimators.utils.shaping import scaled_to_unit


@dataclass(frozen=True)
class CISPO(Weighted, name="cispo"):
    """weight = clip(r, 1 - eps_low, 1 + eps_high), so no token loses its gradient (arXiv 2506.13585).

    The defaults are TRL's: no lower bound, and a cap of 5.
    """

    same_on_policy = True

    eps_low: float = setting(1.0, "how far the probability ratio may fall before it is clipped")
    eps_high: float = setting(4.0, "how far the probability ratio may rise before it is clipped")

    def weight(self, tokens: Tokens) -> Tensor:
        return tokens.ratio.clamp(1 - self.eps_low, 1 + self.eps_high)

    def value(self, tokens: Tokens) -> Tensor:
        return self.weight(tokens) * tokens.logprobs

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {"clipped": (self.weight(tokens) != tokens.ratio) & (tokens.advantages != 0)}

    def check(self) -> None:
        super().check()
        require(min(self.eps_low, self.eps_high) >= 0, "eps_low and eps_high must be 0 or more.")


@dataclass(frozen=True)
class SAPO(Weighted, name="sapo"):
    """weight = 4 p (1 - p) r, with p = sigmoid(tau (r - 1)) and tau by the sign of A (arXiv 2511.20347)."""

    same_on_policy = True

    aggregation: Aggregation = "sequence_mean"
    tau_pos: float = setting(1.0, "the sharpness of the gate where the advantage is positive")
    tau_neg: float = setting(1.05, "the sharpness of the gate where the advantage is negative")

    def weight(self, tokens: Tokens) -> Tensor:
        gate = self._gate(tokens)
        return 4 * gate * (1 - gate) * tokens.ratio

    def value(self, tokens: Tokens) -> Tensor:
        return 4 / self._tau(tokens) * self._gate(tokens)

    def _gate(self, tokens: Tokens) -> Tensor:
        return torch.sigmoid(self._tau(tokens) * (tokens.ratio - 1))

    def _tau(self, tokens: Tokens) -> Tensor:
        return torch.full_like(tokens.logprobs, self.tau_pos).where(tokens.advantages > 0, self.tau_neg)

    def check(self) -> None:
        super().check()
        require(min(self.tau_pos, self.tau_neg) > 0, "tau_pos and tau_neg must be above 0.")


@dataclass(frozen=True)
class CEGPPO(Clip, name="ce_gppo"):
    """Where `clip` gives 0: weight = beta1 (1 - eps_low) below, and beta2 (1 + eps_high) above (arXiv 2509.20712).

    Past the dual clip it is still 0. With both at 1 it is GPPO (arXiv 2508.07629).
    """

    same_on_policy = True

    dual_clip: float | None = field(default=10.0, kw_only=True)
    beta1: float = setting(0.5, "scales the gradient of tokens clipped at the lower bound")
    beta2: float = setting(1.0, "scales the gradient of tokens clipped at the upper bound")

    def weight(self, tokens: Tokens) -> Tensor:
        within_dual_clip = (tokens.advantages > 0) | (tokens.ratio <= (self.dual_clip or torch.inf))
        return self.value(tokens).where(within_dual_clip, 0)

    def value(self, tokens: Tokens) -> Tensor:
        ratio = tokens.ratio
        clipped = self.clipped_ratio(tokens)
        below_range = ratio < clipped
        above_range = (tokens.advantages > 0) & (ratio > clipped)
        scaled_above = torch.where(above_range, self.beta2 * clipped, clipped)
        return torch.where(below_range, self.beta1 * clipped, scaled_above)

    def check(self) -> None:
        super().check()
        require(min(self.beta1, self.beta2) >= 0, "beta1 and beta2 must be 0 or more.")


@dataclass(frozen=True)
class DynamicClip(Clip, name="dcpo"):
    """`clip` with bounds that widen as the old probability q falls (arXiv 2509.02333).

    r runs from (1 + sqrt(max(1 - 4 eps_low / q, 0))) / 2 to (1 + sqrt(1 + 4 eps_high / q)) / 2, and at most to 10 or
    `dual_clip`. The defaults are those of the authors' README; their script has 0.2 and 0.28.
    """

    same_on_policy = True

    dual_clip: float | None = field(default=10.0, kw_only=True)
    eps_low: float = 0.16

    def bounds(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        four_over_q = 4 / tokens.old_logprobs.clamp(min=-50).exp()
        low = (1 - (1 - self.eps_low * four_over_q).clamp(min=0).sqrt()) / 2  # 1 - the smallest ratio
        largest_ratio = (1 + (1 + self.eps_high * four_over_q).sqrt()) / 2
        high = largest_ratio.clamp(max=max(self.dual_clip or 0, 10)) - 1
        return low, high


@dataclass(frozen=True)
class GSPOToken(Clip, name="gspo_token"):
    """`clip`, with r the geometric mean of the ratios `over` a response or a segment of it (arXiv 2507.18071).

    Each token keeps its own advantage. Plain GSPO is the same where a response has one advantage, and otherwise
    averages the credit away, so it is not offered. Segments are the estimator's detail `segment`.
    """

    local = False
    same_on_policy = True

    aggregation: Aggregation = "sequence_mean"
    eps_low: float = 3e-4
    eps_high: float = 4e-4
    over: Literal["response", "segment"] = setting("response", "what the probability ratio is averaged over")

    def ratio(self, tokens: Tokens) -> Tensor:
        # One label for each response, or for each segment of each.
        labels = tokens.rows * 2**32 + tokens.constants.get("segment", 0)
        mean_log_ratio = group_reduce(tokens.logprobs - tokens.old_logprobs, labels, "mean")
        return mean_log_ratio.clamp(max=10).exp()

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        if self.over == "response" or not credit.loss_mask.any():
            return super().constants(credit)
        require("segment" in credit.details, "over=segment needs an estimator with segments, such as rank_grpo.")
        return {**super().constants(credit), "segment": credit.details["segment"].long()}


@dataclass(frozen=True)
class DHPO(Clip, name="dhpo"):
    """`clip` on a mixture of the token's ratio and its response's, each clipped by itself (arXiv 2601.05607).

        m = w r + (1 - w) s          m' = w clip(r) + (1 - w) clip(s)          loss = max(-A m, -A m')

    s is the ratio of `gspo_token`. w is `token_share`; or, with none, the token's entropy at sampling, scaled to
    [0, 1] within its response. That scaling and the clip ranges are guesses.
    """

    local = False
    same_on_policy = True

    aggregation: Aggregation = "sequence_mean"
    eps_high: float = 0.28
    token_share: float | None = setting(0.5, "the token's own share of the mixed ratio; none sets it by the entropy")
    response_eps_low: float = setting(0.2, "how far the response's ratio may fall before it is clipped")
    response_eps_high: float = setting(0.28, "how far the response's ratio may rise before it is clipped")

    def check(self) -> None:
        super().check()
        require(self.token_share is None or 0 <= self.token_share <= 1, "token_share must be from 0 to 1, or none.")
        require(min(self.response_eps_low, self.response_eps_high) >= 0, "The clip ranges must be 0 or more.")
        require(self.dual_clip is None, "dhpo has no dual clip. Drop dual_clip.")

    @property
    def needs(self) -> Sequence[str | Signal]:
        return [*super().needs, "entropy"] if self.token_share is None else super().needs

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        if self.token_share is not None:
            return super().constants(credit)
        shares = scaled_to_unit(credit.rollouts.signals["entropy"], credit.loss_mask, if_equal=0.5)
        return {**super().constants(credit), "token_share": shares}

    def policy_loss(self, tokens: Tokens) -> Tensor:
        logprobs = tokens.logprobs
        mean_log_ratio = group_reduce(logprobs.detach() - tokens.old_logprobs, tokens.rows, "mean").clamp(max=10)
        response_ratio = (mean_log_ratio + logprobs - logprobs.detach()).exp()
        share: Any = tokens.constants.get("token_share", self.token_share)
        mixed = share * tokens.ratio + (1 - share) * response_ratio
        token_clipped = tokens.ratio.clamp(1 - self.eps_low, 1 + self.eps_high)
        response_clipped = response_ratio.clamp(1 - self.response_eps_low, 1 + self.response_eps_high)
        clipped = share * token_clipped + (1 - share) * response_clipped
        return torch.maximum(-tokens.advantages * mixed, -tokens.advantages * clipped)


@dataclass(frozen=True)
class GMPOToken(Weighted, name="gmpo_token"):
    """weight = exp(the response's mean of x'), or 0 where x' is clipped (arXiv 2507.20673).

    With x = log r, x' is min(x, eps) where A > 0, and otherwise max(x, -eps). Each token keeps its own advantage. Plain
    GMPO is the same where a response has one advantage, and otherwise averages the credit away, so it is not offered.
    """

    local = False
    same_on_policy = True

    aggregation: Aggregation = "sequence_mean"
    eps: float = setting(0.4, "how far the log of the probability ratio may move before it is clipped")

    def weight(self, tokens: Tokens) -> Tensor:
        return self.value(tokens).where(self._clipped_log_ratio(tokens) == tokens.logprobs - tokens.old_logprobs, 0)

    def value(self, tokens: Tokens) -> Tensor:
        return group_reduce(self._clipped_log_ratio(tokens), tokens.rows, "mean").clamp(max=10).exp()

    def _clipped_log_ratio(self, tokens: Tokens) -> Tensor:
        log_ratio = tokens.logprobs - tokens.old_logprobs
        return log_ratio.clamp(max=self.eps).where(tokens.advantages > 0, log_ratio.clamp(min=-self.eps))

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {"clipped": (self.weight(tokens) == 0) & (tokens.advantages != 0)}

    def check(self) -> None:
        super().check()
        require(self.eps >= 0, "eps must be 0 or more.")


@dataclass(frozen=True)
class DPPO(Weighted, name="dppo"):
    """weight = min(r, ratio_cap), or 0 once the probability has moved by over `delta` in the direction of A.

    With p and q the token's probability now and before, the move is |p - q| ("tv"), or the KL from (q, 1 - q) to
    (p, 1 - p) ("kl", for which verl's example has delta=0.05). arXiv 2602.04879.
    """

    same_on_policy = True

    divergence: Literal["tv", "kl"] = setting("tv", "how the change of a token's probability is measured")
    delta: float = setting(0.15, "the change past which a token is masked")
    ratio_cap: float = setting(20.0, "the largest weight")

    def weight(self, tokens: Tokens) -> Tensor:
        p = tokens.logprobs.exp()
        q = tokens.old_logprobs.exp()
        if self.divergence == "tv":
            moved = (p - q).abs()
        else:
            moved = q * (tokens.old_logprobs - tokens.logprobs) + (1 - q) * ((1 - q + 1e-8) / (1 - p + 1e-8)).log()
        is_masked = (moved > self.delta) & (tokens.advantages * (p - q) > 0)
        return tokens.ratio.clamp(max=self.ratio_cap).masked_fill(is_masked, 0)

    def value(self, tokens: Tokens) -> Tensor:
        return self.weight(tokens) * tokens.logprobs

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {"clipped": self.weight(tokens) == 0}

    def check(self) -> None:
        super().check()
        require(self.delta >= 0 and self.ratio_cap >= 1, "delta must be 0 or more, and ratio_cap 1 or more.")


@dataclass(frozen=True)
class FIPO(Clip, name="fipo"):
    """`clip`, times f: how much likelier the rest of the response has become (arXiv 2603.19835).

        f[t] = clip(exp(sum over u >= t of 2^(-(u - t) / half_life) log r[u] [r[u] <= dual_clip]), low, 1 + weight_clip)

    low is 1 if `high_only`, and otherwise 1 - weight_clip. Where A < 0 and r > `safety`, f is kept from 0.8 to 1. A
    response with two tokens past the dual clip leaves this term and its denominator. On policy f is 1.
    """

    reads_current = True
    same_on_policy = True

    dual_clip: float | None = field(default=10.0, kw_only=True)
    eps_high: float = 0.28
    half_life: float = setting(32.0, "the distance, in tokens, at which a later token counts half")
    weight_clip: float = setting(0.2, "how far the weight may move from 1")
    high_only: bool = setting(True, "never lower a weight below 1")
    safety: float = setting(10.0, "the ratio above which a penalised token's weight is kept from 0.8 to 1")

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        signals = credit.rollouts.signals
        mask = credit.loss_mask
        log_ratios = (signals["current_logprobs"] - signals["logprobs"]).where(mask, 0)
        ratios = log_ratios.clamp(max=20).exp()
        is_penalised = credit.advantages < 0
        past_dual_clip = ratios > (self.dual_clip or torch.inf)

        future = discounted_sums(log_ratios.masked_fill(past_dual_clip, 0), 2 ** (-1 / self.half_life))
        factors = future.exp().clamp(1 if self.high_only else 1 - self.weight_clip, 1 + self.weight_clip)
        factors = factors.clamp(0.8, 1).where(is_penalised & (ratios > self.safety), factors)

        kept = mask & ((is_penalised & past_dual_clip).sum(-1, keepdim=True) < 2)
        if self.aggregation in ("token_mean", "sequence_mean"):
            factors = factors * self.weights(kept, factors.dtype) / self.weights(mask, factors.dtype)
        return {**super().constants(credit), "future_weight": factors.where(kept, 0)}

    @property
    def needs(self) -> Sequence[str | Signal]:
        return [*super().needs, "logprobs"]

    def policy_loss(self, tokens: Tokens) -> Tensor:
        return tokens.constants["future_weight"] * super().policy_loss(tokens)

    def check(self) -> None:
        super().check()
        require(
            self.half_life > 0 and 0 <= self.weight_clip < 1,
            "half_life must be above 0, and weight_clip from 0 to below 1.",
        )
