"""Choosing tokens by a score, and responses by their outcome."""

import torch
from torch import Tensor

from credit.core.errors import CreditError
from credit.core.ops import lexical_ranks
from credit.core.rollouts import Rollouts


def kth_highest(scores: Tensor, mask: Tensor, k: int) -> Tensor:
    """The k-th highest unmasked score, counting from 1. Unlike `torch.quantile`, it takes any number of values."""
    candidates = scores[mask]
    return candidates.kthvalue(len(candidates) - k + 1).values


def row_quantiles(scores: Tensor, mask: Tensor, share: float) -> Tensor:
    """[B, T]: on every position, the quantile of its row's unmasked scores, linearly interpolated."""
    quantiles = scores.double().where(mask, torch.nan).nanquantile(share, -1, keepdim=True)
    return quantiles.nan_to_num().to(scores.dtype).expand_as(scores)


def top_tokens(scores: Tensor, mask: Tensor, k: int, rollouts: Rollouts) -> Tensor:
    """[B, T]: exactly the k unmasked tokens of the batch with the highest scores.

    Ties go to the earlier position, then to the response whose ids sort first, so row order does not matter.
    """
    if k == 0:
        return torch.zeros_like(mask)
    cut = kth_highest(scores, mask, k)
    chosen = mask & (scores > cut)
    rows, positions = (mask & (scores == cut)).nonzero(as_tuple=True)
    room = k - int(chosen.sum())
    if len(rows) > room:
        involved, which = rows.unique(return_inverse=True)
        ranks = content_ranks(rollouts[involved])[which]
        first = (positions * len(involved) + ranks).argsort(stable=True)[:room]
        rows, positions = rows[first], positions[first]
    chosen[rows, positions] = True
    return chosen


def top_of_each_row(scores: Tensor, eligible: Tensor, share: float, lengths: Tensor) -> Tensor:
    """[B, T]: the ceil(share * lengths[b]) highest eligible scores of row b. Ties go to the earlier position."""
    ranks = scores.where(eligible, -torch.inf).argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return eligible & (ranks < (share * lengths.double() - 1e-9).ceil()[:, None])


def content_ranks(rollouts: Rollouts) -> Tensor:
    written = rollouts.response_ids.where(rollouts.action_mask, -1)
    # Rewards come last: they separate only responses that are the same in every other way.
    groups, rewards = (key.unique(return_inverse=True)[1] for key in (rollouts.groups, rollouts.rewards.nan_to_num()))
    return lexical_ranks(written, groups, rewards)


def right_answers(outcomes: Tensor, threshold: float | None, stage: str) -> Tensor:
    """[B]: which outcomes count as right: those above `threshold`, or without one, the higher of two values."""
    if threshold is not None:
        return outcomes > threshold
    distinct = torch.unique(outcomes)
    if len(distinct) > 2:
        raise CreditError(
            f"{stage} splits each group into right and wrong, but the rewards take {len(distinct)} values, from "
            f"{distinct[0]:g} to {distinct[-1]:g}. Say above which a response is right, as in {stage}(threshold=0.5)."
        )
    return outcomes > distinct[0] if len(distinct) == 2 else outcomes > 0
