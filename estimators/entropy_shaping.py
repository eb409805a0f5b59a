"""Baselines and rewards in which the policy's entropy sets the size of the credit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import centre, compact, group_reduce, length_mask, row_means, tied, token_zscores, uncompact
from credit.core.rollouts import Rollouts
from credit.core.stages import Baseline, OutcomeStage, Output
from credit.estimators.group import GRPO
from credit.estimators.utils.selection import right_answers

_LEAST_ENTROPY = 1e-6


@dataclass(frozen=True)
class RLZVP(GRPO, name="rl_zvp"):
    """GRPO, with entropy standing in for the advantage in a tied group.

    There A[t] = alpha H[t] if R > `threshold`, and otherwise -alpha (the response's largest H - H[t]). A group of one
    is tied. With a format bonus, raise `threshold`, or a group that is all wrong is reinforced.
    """

    paper = "2509.21880"
    evidence = "follows the paper"

    alpha: float = 0.1
    threshold: float = 0.0

    @property
    def needs(self) -> Sequence[str]:
        return ("entropy",)

    @property
    def standardizes(self) -> bool:
        return False

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        entropy, rewards = rollouts.signals["entropy"].where(rollouts.action_mask, 0), so_far.totals
        shaped = self.alpha * (entropy - entropy.amax(-1, keepdim=True) * (rewards <= self.threshold)[:, None])
        plain = self.scaled(centre(rewards, rollouts.groups), so_far)
        return shaped.where(tied(rewards, rollouts.groups)[:, None], plain[:, None])


@dataclass(frozen=True)
class EntropyGTPO(Baseline, name="entropy_gtpo"):
    """Pays a right response more where it hesitated, and charges a wrong one more where it was sure.

    With means over the group's responses of the same outcome that reach their t-th action:

        right:  r[t] = base + bonus H[t] / mean H          wrong:  r[t] = -(base + bonus (1 / H[t]) / mean (1 / H))

    A is the z-score of r over the group's tokens. Our source takes it over each outcome `apart`, which cancels both
    settings and the outcome's sign. `threshold` works as in `ktae`. Detail: `shaped_reward`.
    """

    paper = "2508.04349"
    evidence = "our reading of a summary"

    base: float = 1.0
    bonus: float = 0.1
    apart: bool = False
    threshold: float | None = None

    @property
    def needs(self) -> Sequence[str]:
        return ("entropy",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask, right = rollouts.action_mask, right_answers(so_far.outcomes, self.threshold, self.name)
        entropy, live = compact(rollouts.signals["entropy"], mask), length_mask(mask.sum(-1), mask.shape[1])
        rewards = uncompact(_shaped(entropy, live, right, rollouts.groups, self.base, self.bonus), mask)
        pools = _sides(rollouts.groups, right) if self.apart else rollouts.groups
        return Output(token_zscores(rewards, mask, pools), details={"shaped_reward": rewards})


@dataclass(frozen=True)
class GRPOS(OutcomeStage, name="grpo_s"):
    """The rewards of `entropy_gtpo`, with each response's mean entropy in place of a token's."""

    paper = "2508.04349"
    evidence = "our reading of a summary"

    base: float = 1.0
    bonus: float = 0.1
    threshold: float | None = None

    @property
    def needs(self) -> Sequence[str]:
        return ("entropy",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        scored, mask = ~so_far.outcomes.isnan(), rollouts.action_mask
        right = torch.zeros_like(scored).masked_scatter_(
            scored, right_answers(so_far.outcomes[scored], self.threshold, self.name)
        )
        entropy, live = row_means(rollouts.signals["entropy"], mask)[:, None], (scored & mask.any(-1))[:, None]
        return _shaped(entropy, live, right, rollouts.groups, self.base, self.bonus)[:, 0].where(scored, torch.nan)


@dataclass(frozen=True)
class GTPOConflict(Baseline, name="gtpo_conflict"):
    """Spares the opening and the ending that better and worse responses have in common.

    With A = R - mean, a token is contested if a response with A > 0 and one with A < 0 both have it at that position.
    A run is a response's longest prefix of contested tokens; or its longest suffix, counting positions from the end.
    Each run multiplies a token's weight by `conflict_weight` if A > 0, and by 0 if A < 0. With h the mean entropy:

        A[t] = weight[t] (A - entropy_scale h), or 0 if h > entropy_threshold

    `divide` also divides by the longer run's length, as the authors' code does and their objective does not. Details:
    `token_weights` and `n_conflict`.
    """

    paper = "2508.03772"
    evidence = "matches the authors' code"

    conflict_weight: float = 2.0
    entropy_scale: float = 0.1
    entropy_threshold: float | None = 0.7
    divide: bool = False

    def check(self) -> None:
        require(self.conflict_weight >= 0, "gtpo_conflict: conflict_weight must be at least 0.")

    @property
    def needs(self) -> Sequence[str]:
        return ("entropy",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask, centred = rollouts.action_mask, centre(so_far.totals, rollouts.groups)
        signs = centred.where(centred.abs() > 1e-9 * so_far.totals.abs().max(), 0).sign()  # a rounded mean is no side
        forward = _run(rollouts.response_ids, mask, signs, rollouts.groups)
        backward = _run(rollouts.response_ids.flip(1), mask.flip(1), signs, rollouts.groups).flip(1)
        weights = (self.conflict_weight * (signs > 0))[:, None] ** (forward.int() + backward.int())
        entropy, longest = row_means(rollouts.signals["entropy"], mask), forward.sum(-1).maximum(backward.sum(-1))
        calm = entropy <= (torch.inf if self.entropy_threshold is None else self.entropy_threshold)
        own = calm * (centred - self.entropy_scale * entropy) / (longest.clamp(min=1) if self.divide else 1)
        return Output(own[:, None] * weights, details={"token_weights": weights, "n_conflict": longest})


def _sides(groups: Tensor, right: Tensor) -> Tensor:
    return 2 * groups.unique(return_inverse=True)[1] + right


def _shaped(entropy: Tensor, live: Tensor, right: Tensor, groups: Tensor, base: float, bonus: float) -> Tensor:
    signs, sides = 2.0 * right[:, None] - 1, _sides(groups, right)
    sizes = (entropy.double().clamp(min=_LEAST_ENTROPY) ** signs).where(live, 0)
    means = group_reduce(sizes, sides, "sum") / group_reduce(live.double(), sides, "sum")
    return signs * (base + bonus * (sizes / means).where(live, 1))


def _run(ids: Tensor, mask: Tensor, signs: Tensor, groups: Tensor) -> Tensor:
    """[B, T]: each response's longest prefix of contested actions."""
    sided, width = length_mask(mask.sum(-1), mask.shape[1]) & (signs != 0)[:, None], mask.shape[1]
    places = groups.unique(return_inverse=True)[1][:, None] * width + torch.arange(width, device=ids.device)
    ids = compact(ids, mask)
    pairs, contested = (places * (ids.max() + 1) + ids)[sided], torch.zeros_like(mask)
    contested[sided] = ~tied(signs[:, None].expand_as(mask)[sided], pairs)
    return uncompact(contested.int().cummin(-1).values, mask) > 0
