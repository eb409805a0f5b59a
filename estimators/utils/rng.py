"""Random numbers that depend on a seed, a response and its group: not on the rows' order, the padding or the device."""

import torch
from torch import Tensor

from credit.core.ops import group_reduce, length_mask, uncompact
from credit.core.rollouts import Rollouts


def random_keys(rollouts: Rollouts, seed: int, salt: int = 0) -> Tensor:
    """[B, T] int64, for each response's first action, its second, and so on. Each `salt` gives other keys."""
    return _keys(_content(rollouts, seed), rollouts.action_mask.shape[1], salt)


def random_uniform(rollouts: Rollouts, seed: int, salt: int) -> Tensor:
    """[B, T] float32 in [0, 1), on the actions."""
    return uncompact((random_keys(rollouts, seed, salt) & (2**24 - 1)).float() / 2**24, rollouts.action_mask)


def response_uniform(rollouts: Rollouts, seed: int, salt: int, count: int) -> Tensor:
    """[B, count] float64 in (0, 1)."""
    return ((_keys(_content(rollouts, seed), count, salt) & (2**48 - 1)).double() + 0.5) / 2**48


def prompt_uniform(rollouts: Rollouts, seed: int) -> Tensor:
    """[B, P] in [0, 1), the same for every response to a prompt."""
    return (_keys(_mix(_prompts(rollouts) + seed), rollouts.prompt_ids.shape[1], 0) & (2**24 - 1)).float() / 2**24


def _prompts(rollouts: Rollouts) -> Tensor:
    return _digest(rollouts.prompt_ids, length_mask(rollouts.prompt_lengths, rollouts.prompt_ids.shape[1]))


def _content(rollouts: Rollouts, seed: int) -> Tensor:
    own = _mix(_digest(rollouts.response_ids, rollouts.action_mask) ^ _mix(_prompts(rollouts)))
    return _mix(own ^ _mix(group_reduce(own, rollouts.groups, "sum") + seed))


def _keys(content: Tensor, count: int, salt: int) -> Tensor:
    return _mix(content[:, None] + torch.arange(count, device=content.device) + (salt << 32))


def _digest(ids: Tensor, mask: Tensor) -> Tensor:
    return _mix(_mix(ids) + mask.cumsum(-1)).where(mask, 0).sum(-1)


def _mix(values: Tensor) -> Tensor:
    """SplitMix64's scrambling, in int64 that wraps around. Unlike a generator, it gives the same on every device."""
    values = values - 0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        values = (values ^ ((values >> shift) & (2 ** (64 - shift) - 1))) * factor
    return values
