"""The 80/20 rule: train only on the tokens where the policy's entropy was highest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.core.stages import Modifier, Output
from credit.estimators.utils.selection import kth_highest, top_per_response, top_tokens


@dataclass(frozen=True)
class EntropyForks(Modifier, name="entropy_forks"):
    """Keeps the highest-entropy share of the batch's tokens.

    Of the n tokens still in the loss mask, over the whole batch, `rule="topk"` (the authors') keeps exactly
    max(1, floor(n top_ratio + 0.9999)); `rule="quantile"` (TRL's) keeps all at or above the interpolated
    1 - top_ratio quantile, ties included. The others leave the loss and its denominator.
    `rule="per_response"` keeps that share of each response, rounded up. `invert` keeps the others instead.
    """

    paper = "2506.01939"
    evidence = "matches the authors' code; the quantile rule matches TRL"
    reads_so_far = ("advantages",)

    top_ratio: float = 0.2
    rule: Literal["topk", "quantile", "per_response"] = "topk"
    invert: bool = False

    def check(self) -> None:
        require(0 <= self.top_ratio <= 1, "entropy_forks: top_ratio must be between 0 and 1.")

    @property
    def needs(self) -> Sequence[str]:
        return ("entropy",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        entropy = rollouts.signals["entropy"]
        mask = so_far.loss_mask
        num_tokens = int(mask.sum())
        if num_tokens == 0:
            kept = mask
        elif self.rule == "per_response":
            kept = top_per_response(entropy, mask, self.top_ratio, mask.sum(-1))
        elif self.rule == "topk":
            k = max(1, math.floor(num_tokens * self.top_ratio + 0.9999))
            kept = top_tokens(entropy, mask, k, rollouts)
        else:
            # The quantile lies between two neighbours in sorted order, so the upper one makes the same cut.
            k = math.floor((num_tokens - 1) * self.top_ratio + 1e-9) + 1
            kept = entropy >= kth_highest(entropy, mask, k)
        return Output(so_far.advantages, loss_mask=~kept if self.invert else kept)
