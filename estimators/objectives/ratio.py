"""Objectives that differ in how the ratio r = exp(logprobs - old_logprobs) sets a token's weight.

In each, d loss / d logprob = -A weight. docs/objectives.md draws them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.objective import Aggregation, Tokens
from credit.core.ops import group_reduce
from credit.core.ppo import Clip, Weighted
from credit.core.settings import setting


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
