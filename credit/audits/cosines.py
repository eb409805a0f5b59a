"""How well the gradients of many batches point along the true one."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from credit.sweeps.intervals import LEVEL

SKETCH = 2**18
Interval = tuple[float, float, float]


def sketch(gradients: Sequence[Tensor]) -> Tensor:
    """One vector on the CPU. A longer one than SKETCH is folded with random signs, which moves a cosine by 0.002."""
    flat = torch.cat([gradient.flatten().float() for gradient in gradients])
    if len(flat) > SKETCH:
        flat = F.pad(flat * _signs(len(flat), flat.device), (0, -len(flat) % SKETCH)).view(-1, SKETCH).sum(0)
    return flat.cpu()


def batch_cosines(gradients: Tensor, halves: Tensor) -> np.ndarray:
    """[n], for [n, D] gradients and two independent estimates of the truth, [2, D]. No gradient counts as 0."""
    return F.cosine_similarity(gradients.double(), halves.double().sum(0), eps=1e-30).numpy()


def pooled_cosines(gradients: Tensor, halves: Tensor) -> tuple[Interval, Interval]:
    """The cosine of the mean gradient; and its limit with endless batches and a noiseless truth. Jackknife intervals.

    The limit takes squared lengths from products of different batches, and of the two halves, in which noise cancels.
    It is NaN where noise leaves those below 0.
    """
    from scipy.stats import t

    gradients, halves, count = gradients.double(), halves.double(), len(gradients)
    gram, along = (gradients @ gradients.T).numpy(), (gradients @ halves.mean(0)).numpy()
    weights = np.vstack([np.ones(count), 1 - np.eye(count)])  # all the batches, then all but one
    sizes, squares = weights.sum(1), ((weights @ gram) * weights).sum(1)
    crossed = (squares - weights @ gram.diagonal()) / (sizes * (sizes - 1))
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.where(squares > 0, weights @ along / np.sqrt(squares) / float(halves.mean(0).norm()), 0)
        limits = weights @ along / sizes / np.sqrt(crossed) / np.sqrt(float(halves[0] @ halves[1]))

    def interval(values: np.ndarray) -> Interval:
        reach = t.ppf((1 + LEVEL) / 2, count - 1) * values[1:].std() * np.sqrt(count - 1)
        middle, low, high = np.clip([values[0], values[0] - reach, values[0] + reach], -1, 1).tolist()
        return (middle, low, high) if np.isfinite(reach) else (np.nan,) * 3

    return interval(means), interval(limits)


@lru_cache(maxsize=1)
def _signs(count: int, device: torch.device) -> Tensor:
    return (2 * torch.randint(2, (count,), dtype=torch.int8, generator=torch.Generator().manual_seed(0)) - 1).to(device)
