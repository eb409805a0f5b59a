"""`Credit`: what an estimator says about a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from credit.core.rollouts import Rollouts


@dataclass(frozen=True, eq=False, repr=False)
class Credit:
    """Per-token tensors are [B, T], and zero on padding, on text the policy did not write and on unscored responses.

    Attributes:
        rollouts: the batch, with the signals that the chain read.
        outcomes: [B] float64: the rewards after any outcome stages; NaN if unscored.
        totals: [B] float64: each outcome plus whatever reward stages added to it.
        token_rewards: where on the response those totals sit.
        advantages: what the policy gradient multiplies each token's log-probability by.
        loss_mask: false removes a token from every term of the objective and from its denominator.
        value_targets: a critic's targets, fixed before whitening and modifiers; None if the baseline has none.
        details: the stages' named by-products.
    """

    rollouts: Rollouts
    outcomes: Tensor
    totals: Tensor
    token_rewards: Tensor
    advantages: Tensor
    loss_mask: Tensor
    value_targets: Tensor | None = None
    details: Mapping[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "Credit":
        """The credit of the chosen responses."""
        index = self.rollouts.row_numbers(rows)
        tensors = {name: value[index] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return Credit(self.rollouts[index], **tensors, details={k: v[index] for k, v in self.details.items()})

    def __repr__(self) -> str:
        unscored = int(self.outcomes.isnan().sum())
        return f"Credit(advantages={list(self.advantages.shape)}, details={list(self.details)}, unscored={unscored})"
