"""Losses on pairs of a chosen and a rejected response."""

import torch.nn.functional as F
from torch import Tensor


def dpo_losses(margins: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """[pairs]: -(1 - e) log sigmoid(h) - e log sigmoid(-h), for margins h and smoothing e (arXiv 2305.18290)."""
    return (1 - label_smoothing) * F.softplus(-margins) + label_smoothing * F.softplus(margins)


def dpo_rewards(logprobs: Tensor, ref_logprobs: Tensor, mask: Tensor, beta: float) -> Tensor:
    """[B]: beta times the sum of each response's log-ratios. A pair's margin is the chosen one's less the other's."""
    return beta * (logprobs - ref_logprobs).where(mask, 0).sum(-1)
