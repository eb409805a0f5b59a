"""What the learner needs for an objective that is any function of whole next-token distributions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from credit.core.errors import require
from credit.core.objective import Distributions
from credit.core.rollouts import Rollouts
from credit.models.capabilities import vocab_size
from credit.models.network import Network
from credit.models.packing import MicroBatch
from credit.policy import Policy
from credit.training.teaching import states_for

_LOGITS_AT_ONCE = {"cpu": 2**22, "cuda": 2**25}  # an objective may hold a dozen tensors of this size
_SMALLEST_LOGPROB = -1e4  # in place of minus infinity, whose product with a probability of 0 is NaN
# (logprobs, entropy, the tokens' slice, their distributions) -> their weighted losses
ChunkLoss = Callable[[Tensor, Tensor, slice, Distributions], Tensor]


def require_comparable(policy: Policy, others: Mapping[str, Any]) -> None:
    for role, other in others.items():
        if isinstance(other, Policy):
            require(
                other.network.head and vocab_size(other.model) == vocab_size(policy.model),
                f"The {role} model must have a linear head with a logit for each of the policy's ids. Use one that was "
                "trained from the policy.",
            )
            require(other.device == policy.device, f"The {role} model must be on {policy.device}. Give its name.")


def distribution_loss(
    network: Network,
    head_inputs: Tensor,
    others: Mapping[str, Policy],
    rollouts: Rollouts,
    batch: MicroBatch,
    chunk_loss: ChunkLoss,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Network.loss`. Each chunk's logits are computed again in the backward pass, so that none are kept."""
    token_ids = batch.pick(rollouts.response_ids)
    other_states = {role: states_for(other, rollouts, batch) for role, other in others.items()}

    def log_distribution(model: Network, states: Tensor) -> Tensor:
        return (model.logits(states) / rollouts.temperature).log_softmax(-1).clamp(min=_SMALLEST_LOGPROB)

    def of_chunk(states: Tensor, chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
        all_logprobs = log_distribution(network, states)
        with torch.no_grad():
            of_others = {role: log_distribution(others[role].network, other_states[role][chunk]) for role in others}
        logprobs = all_logprobs.gather(1, token_ids[chunk, None])[:, 0]
        entropy = -(all_logprobs.exp() * all_logprobs).sum(-1)
        losses = chunk_loss(logprobs, entropy, chunk, Distributions(all_logprobs, of_others, token_ids[chunk]))
        return losses.sum(), logprobs.detach(), entropy.detach()

    size = max(1, _LOGITS_AT_ONCE.get(head_inputs.device.type, _LOGITS_AT_ONCE["cpu"]) // vocab_size(network.model))
    results = []
    for number, states in enumerate(head_inputs.split(size)):
        results.append(checkpoint(of_chunk, states, slice(number * size, (number + 1) * size), use_reentrant=False))
    losses, logprobs, entropies = zip(*results, strict=True)
    return torch.stack(losses).sum(), torch.cat(logprobs), torch.cat(entropies)
