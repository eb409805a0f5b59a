"""The per-response values of a batch as `Rollouts` keeps them: prompt keys, rewards and group ids."""

import hashlib
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from credit.core.errors import CreditError, require
from credit.core.padding import as_array


def prompt_key(ids: Sequence[int]) -> str:
    """Return a string that identifies a prompt across batches."""
    return hashlib.blake2b(as_array(ids).astype("<i8").tobytes(), digest_size=8).hexdigest()


def stable_number(text: str) -> int:
    """Return a hash that fits int64, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def reward_tensor(rewards: Sequence[float | None]) -> Tensor:
    """Return [B] float64, with NaN for None."""
    values = []
    for row, reward in enumerate(rewards):
        if isinstance(reward, Tensor | np.generic | np.ndarray) and reward.ndim == 0:
            reward = reward.item()
        is_number = isinstance(reward, numbers.Real) and not math.isinf(reward)
        if reward is not None and not is_number:
            raise CreditError(
                f"The reward of response {row} is {reward!r}. Give a finite number, or None to leave it unscored."
            )
        values.append(math.nan if reward is None else float(reward))
    return torch.tensor(values, dtype=torch.float64)


def weighted_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """Return [B] sums of [B, functions] scores, in which NaN stands for a `None` reward.

    A function of weight 0 counts as having given `None`.
    """
    counted = scores[:, weights != 0] if weights.any() else scores
    return (scores * weights).nansum(1).masked_fill(counted.isnan().all(1), torch.nan)


def number_groups(labels: list[Any]) -> Tensor:
    """Return [B] integer group ids. Labels that are integers already stay as they are."""
    if all(isinstance(label, numbers.Integral) and abs(int(label)) < 2**63 for label in labels):
        return torch.tensor([int(label) for label in labels])
    require(
        all(isinstance(label, Hashable) and label is not None and label == label for label in labels),
        "Every response needs a group: an integer, a string or another hashable value, and not None or NaN.",
    )
    # Numbered in sorted order, so that the order of the rows changes nothing.
    number = {label: index for index, label in enumerate(sorted(set(labels), key=repr))}
    return torch.tensor([number[label] for label in labels])
