"""Modifiers that end a chain, to show whether its gain comes from where the credit went."""

from dataclasses import dataclass

import torch
from torch import Tensor

from credit.core.ops import centre, close_gaps, divide_by_std, group_reduce, length_mask, reopen_gaps
from credit.core.result import Credit
from credit.core.rollouts import Rollouts
from credit.core.stages import Modifier, Output


@dataclass(frozen=True)
class Shuffle(Modifier, name="shuffle"):
    """Moves each response's advantages to other tokens of that response, at random.

    The loss mask moves with them. The order depends on `seed`, the response and its group, and not on the rows' order.
    """

    evidence = "our own control"
    moves_loss_mask = True

    seed: int = 0

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask = rollouts.action_mask
        prompts = _digest(rollouts.prompt_ids, length_mask(rollouts.prompt_lengths, rollouts.prompt_ids.shape[1]))
        own = _mix(_digest(rollouts.response_ids, mask) ^ _mix(prompts))
        content = _mix(own ^ _mix(group_reduce(own, rollouts.groups, "sum") + self.seed))
        keys = _mix(content[:, None] + torch.arange(mask.shape[1], device=mask.device))
        order = keys.where(length_mask(mask.sum(-1), mask.shape[1]), torch.iinfo(torch.int64).max).argsort(stable=True)

        def moved(values: Tensor) -> Tensor:
            return reopen_gaps(close_gaps(values, mask).gather(1, order), mask)

        return Output(moved(so_far.advantages), loss_mask=moved(so_far.loss_mask.int()) > 0)


@dataclass(frozen=True)
class MatchNorm(Modifier, name="match_norm"):
    """Rescales the batch's advantages to the size of GRPO's.

    A <- A rms(GRPO's advantages of the outcomes) / rms(A): the first over all actions, the second over the loss mask.
    """

    evidence = "our own control"

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        grpo = divide_by_std(centre(so_far.outcomes, rollouts.groups), so_far.outcomes, rollouts.groups, 1e-6)
        lengths = rollouts.action_mask.sum(-1)
        wanted = (grpo.square() * lengths).sum() / lengths.sum()
        own = so_far.advantages.double().square().sum() / so_far.loss_mask.sum().clamp(min=1)
        return so_far.advantages * (wanted / own).sqrt().where(own > 0, 0)


def _digest(ids: Tensor, mask: Tensor) -> Tensor:
    return _mix(_mix(ids) + mask.cumsum(-1)).where(mask, 0).sum(-1)


def _mix(values: Tensor) -> Tensor:
    """SplitMix64's scrambling, in int64 that wraps around. Unlike a generator, it gives the same on every device."""
    values = values - 0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        values = (values ^ ((values >> shift) & (2 ** (64 - shift) - 1))) * factor
    return values
