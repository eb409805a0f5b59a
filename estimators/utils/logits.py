"""A policy's whole next-token distribution at each action, a chunk of tokens at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


class Head:
    """Over the N actions in the order of `action_mask`. Without a policy, it reads the signals hidden and logits.

    Attributes:
        hidden: [N, d], what enters the head.
        tokens: [N], on the same device.
        words: the size of the vocabulary.
    """

    def __init__(self, rollouts: Rollouts, policy: Any, reader: str) -> None:
        self._logits_of: Callable[[Tensor], Tensor]
        if policy is not None:
            self.hidden, head = policy.read_head(rollouts)
            self._logits_of = lambda chunk: head(self.hidden[chunk])
        else:
            hidden, logits = rollouts.signals["hidden"], rollouts.signals["logits"]
            vectors = hidden.ndim == logits.ndim == 3
            require(vectors, f"{reader}: the signals hidden and logits must hold a vector for each token.")
            rows, positions = rollouts.action_mask.nonzero(as_tuple=True)
            self.hidden = hidden[rows, positions]
            self._logits_of = lambda chunk: logits[rows[chunk], positions[chunk]]
        self.tokens = rollouts.response_ids[rollouts.action_mask].to(self.hidden.device)
        self.words, self._temperature = self._logits_of(self.tokens.new_zeros(1)).shape[1], rollouts.temperature
        require(
            self.tokens.max() < self.words,
            f"{reader}: the logits cover {self.words} ids, but the responses hold larger ones.",
        )

    def chances(self, actions: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """As `logits`, with probabilities at the sampling temperature."""
        for chunk in self._chunks(actions):
            yield chunk, self._logits_of(chunk).float().div_(self._temperature).softmax(-1)

    def logits(self, actions: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of `actions` by number, [n], and their fresh logits, [n, words]."""
        for chunk in self._chunks(actions):
            yield chunk, self._logits_of(chunk).float()

    def _chunks(self, actions: Tensor | None) -> tuple[Tensor, ...]:
        device = self.hidden.device
        actions = torch.arange(len(self.tokens), device=device) if actions is None else actions
        return actions.split(max(1, _CHUNK_LOGITS.get(device.type, 2**24) // self.words))


def on_actions(values: Tensor, mask: Tensor) -> Tensor:
    """[B, T, ...] from [N, ...], with zeros off the actions."""
    spread = torch.zeros(*mask.shape, *values.shape[1:], dtype=values.dtype, device=mask.device)
    spread[mask] = values.to(mask.device)
    return spread
