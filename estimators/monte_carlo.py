"""A segment's credit is the value after it less the value before it, with values from fresh continuations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import whiten
from credit.core.rollouts import Rollouts
from credit.core.stages import Output
from credit.estimators.oracle import RescoringBaseline
from credit.estimators.utils.rng import random_keys
from credit.estimators.utils.segments import Segmented, Segmenter, changes, following, number, to_tokens, totals_by


@dataclass(frozen=True)
class VinePPO(Segmented, RescoringBaseline, name="vineppo"):
    """Values each step's prefix by the mean reward of `samples` continuations.

    A = V[k + 1] - V[k] on the tokens of segment k, with R as the value after the last and after the first
    `max_values`; then whitened. Prefixes of one prompt share their random numbers, which steadies the differences.
    The signal `value_before` can stand in for the sampling. Details: `segment` and `value_before`.
    """

    paper = "2410.01679"
    evidence = "matches the authors' code"

    samples: int = 9
    max_values: int | None = 25
    whiten: bool = True
    seed: int = 0
    max_new_tokens: int | None = None

    def check(self) -> None:
        super().check()
        counts = [count for count in (self.samples, self.max_values) if count is not None]
        require(min(counts) >= 1, f"{self.name}: samples and max_values must be at least 1.")

    @property
    def instead_of_models(self) -> Sequence[str]:
        return ("value_before",)

    def credited(self, rollouts: Rollouts) -> tuple[Tensor, Tensor]:
        """The segments' ids, and the tokens that stay in the loss."""
        return number(self.starts(rollouts), rollouts.action_mask), rollouts.action_mask

    def apply(self, rollouts: Rollouts, so_far: Credit, policy: Any = None, reward: Any = None) -> Output:
        self.require_plain_rewards(so_far)
        ids, counted = self.credited(rollouts)
        wanted = changes(ids, ids >= 0) & (ids < (self.max_values or torch.inf))
        if policy is None:
            before = rollouts.signals["value_before"]
        else:
            # Seeded by the batch, so that a prompt does not meet the same noise on every visit.
            seed = int(random_keys(rollouts, self.seed)[:, 0].sum()) % 2**32
            drawn = policy.continued_rewards(reward, rollouts, wanted, self.samples, seed, self.max_new_tokens)
            before = drawn.mean(-1).to(rollouts.device)
        values, known, final = (
            totals_by(ids, before.where(wanted, 0)),
            totals_by(ids, wanted) > 0,
            so_far.totals[:, None],
        )
        advantages = to_tokens(ids, following(values, known, final) - values)
        details = {"segment": ids, "value_before": to_tokens(ids, values.where(known, final))}
        return Output(whiten(advantages, counted) if self.whiten else advantages, loss_mask=counted, details=details)


@dataclass(frozen=True)
class SPOChain(VinePPO, name="spo_chain"):
    """`vineppo` with a segment from every fifth unlikely token, which keeps only the unlikely tokens in the loss.

    Unlikely means a probability below `threshold` (0.9). The value is taken just before such a token.
    """

    paper = "2505.23564"

    segments: Segmenter = "probability"
    every: int = 5
    max_values: int | None = None

    def credited(self, rollouts: Rollouts) -> tuple[Tensor, Tensor]:
        return (self.starts(rollouts).cumsum(-1) - 1).where(rollouts.action_mask, -1), self.openings(rollouts)
