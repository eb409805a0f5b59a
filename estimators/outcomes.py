"""Stages that turn one score a response into another."""

from dataclasses import dataclass

from torch import Tensor

from credit.core.errors import require
from credit.core.result import Credit
from credit.core.rollouts import Rollouts
from credit.core.stages import OutcomeStage


@dataclass(frozen=True)
class ClipOutcome(OutcomeStage, name="clip_outcome"):
    """Cuts each outcome to plus or minus `limit`."""

    evidence = "matches the code of RTO's authors"

    limit: float = 10.0

    def check(self) -> None:
        require(self.limit > 0, "clip_outcome: limit must be above 0.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        return so_far.outcomes.clamp(-self.limit, self.limit)
