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


@dataclass(frozen=True)
class CISPO(Weighted, name="cispo"):
    """weight = clip(r, 1 - eps_low, 1 + eps_high), so no token loses its gradient (arXiv 2506.13585).

    The defaults are TRL's: no lower bound, and a cap of 5.
    """

    same_on_policy = True

    eps_low: float = 1.0
    eps_high: float = 4.0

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
    tau_pos: float = 1.0
    tau_neg: float = 1.05

    def weight(self, tokens: Tokens) -> Tensor:
        gate = torch.sigmoid(self._tau(tokens) * (tokens.ratio - 1))
        return 4 * gate * (1 - gate) * tokens.ratio

    def value(self, tokens: Tokens) -> Tensor:
        return 4 / self._tau(tokens) * torch.sigmoid(self._tau(tokens) * (tokens.ratio - 1))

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
    beta1: float = 0.5
    beta2: float = 1.0

    def weight(self, tokens: Tokens) -> Tensor:
        return self.value(tokens).where((tokens.advantages > 0) | (tokens.ratio <= (self.dual_clip or torch.inf)), 0)

    def value(self, tokens: Tokens) -> Tensor:
        ratio, clipped = tokens.ratio, self.clipped_ratio(tokens)
        above = (tokens.advantages > 0) & (clipped < ratio)
        return (self.beta1 * clipped).where(clipped > ratio, (self.beta2 * clipped).where(above, clipped))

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
        room = 4 / tokens.old_logprobs.clamp(min=-50).exp()
        highest = ((1 + (1 + self.eps_high * room).sqrt()) / 2).clamp(max=max(self.dual_clip or 0, 10))
        return (1 - (1 - self.eps_low * room).clamp(min=0).sqrt()) / 2, highest - 1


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
    over: Literal["response", "segment"] = "response"

    def ratio(self, tokens: Tokens) -> Tensor:
        parts = tokens.rows * 2**32 + tokens.constants.get("segment", 0)
        return group_reduce(tokens.logprobs - tokens.old_logprobs, parts, "mean").clamp(max=10).exp()

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        if self.over == "response" or not credit.loss_mask.any():
            return super().constants(credit)
        require("segment" in credit.details, "over=segment needs an estimator with segments, such as rank_grpo.")
        return {**super().constants(credit), "segment": credit.details["segment"].long()}
