"""Random numbers that depend on a seed, a response and its group: not on the rows' order, the padding or the device."""

import torch
from torch import Tensor

from credit.core.ops import group_reduce, length_mask, reopen_gaps
from credit.core.rollouts import Rollouts


def random_keys(rollouts: Rollouts, seed: int, salt: int = 0) -> Tensor:
    """[B, T] int64, for each response's first action, its second, and so on. Each `salt` gives other keys."""
    mask = rollouts.action_mask
    prompts = _digest(rollouts.prompt_ids, length_mask(rollouts.prompt_lengths, rollouts.prompt_ids.shape[1]))
    own = _mix(_digest(rollouts.response_ids, mask) ^ _mix(prompts))
    content = _mix(own ^ _mix(group_reduce(own, rollouts.groups, "sum") + seed))
    return _mix(content[:, None] + torch.arange(mask.shape[1], device=mask.device) + (salt << 32))


def random_uniform(rollouts: Rollouts, seed: int, salt: int) -> Tensor:
    """[B, T] float32 in [0, 1), on the actions."""
    return reopen_gaps((random_keys(rollouts, seed, salt) & (2**24 - 1)).float() / 2**24, rollouts.action_mask)


def _digest(ids: Tensor, mask: Tensor) -> Tensor:
    return _mix(_mix(ids) + mask.cumsum(-1)).where(mask, 0).sum(-1)


def _mix(values: Tensor) -> Tensor:
    """SplitMix64's scrambling, in int64 that wraps around. Unlike a generator, it gives the same on every device."""
    values = values - 0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        values = (values ^ ((values >> shift) & (2 ** (64 - shift) - 1))) * factor
    return values
