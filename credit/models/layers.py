"""Reads the hidden states of one layer, or the gradient in them."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.models.adapters import unwrapped
from credit.models.network import Network
from credit.models.packing import MicroBatch, micro_batches


def read_layer(network: Network, rollouts: Rollouts, layer: int, *, gradient: bool, at_token: bool) -> Tensor:
    """See `PolicyLike.read_layer`. Rows are never packed, since a shared prefix would sum its responses' gradients."""
    layers = network.model.config.get_text_config().num_hidden_layers
    require(-layers - 1 <= layer <= layers, f"The model has {layers} layers, so there is no layer {layer}.")
    # A layout ends before its last wanted token, so one more position is asked for.
    longer = _with_one_more_token(rollouts)
    width = network.model.get_input_embeddings().weight.shape[1]

    def read() -> Tensor:
        result = None
        wanted = longer.action_mask
        for batch in micro_batches(
            longer, wanted, max_tokens=network.micro_batch_tokens, pack_limit=0, hidden_size=width
        ):
            is_action = batch.positions < rollouts.response_lengths[batch.rows]
            states = _states(network, longer, batch, layer, is_action if gradient else None)
            values = states.flatten(0, 1)[batch.sources[is_action] + at_token].float()
            if result is None:
                result = values.new_zeros(*rollouts.action_mask.shape, values.shape[1])
            result[batch.rows[is_action], batch.positions[is_action]] = values
        return torch.zeros(*rollouts.action_mask.shape, width, device=rollouts.device) if result is None else result

    with _frozen(network.model):
        return network.retrying(read, rollouts)


def _states(network: Network, rollouts: Rollouts, batch: MicroBatch, layer: int, counted: Tensor | None) -> Tensor:
    """[R, L, d]. With `counted`, [N], the gradient of those tokens' summed log-probabilities."""
    model = unwrapped(network.model)
    module = model.base_model if network.head else model
    start_graph = model.get_input_embeddings().register_forward_hook(
        lambda _, __, embeddings: embeddings.requires_grad_().clone()
    )
    with start_graph, torch.set_grad_enabled(counted is not None):
        with network.autocast():
            output = module(**batch.model_inputs(model.dtype), output_hidden_states=True)
        states = output.hidden_states[layer]
        if counted is None:
            return states.detach()
        head_inputs = output[0].flatten(0, 1)[batch.sources[counted]]
        logprobs, _ = network.token_stats(head_inputs, batch.pick(rollouts.response_ids)[counted], rollouts.temperature)
        return torch.autograd.grad(logprobs.sum(), states)[0]


def _with_one_more_token(rollouts: Rollouts) -> Rollouts:
    mask = F.pad(rollouts.action_mask, (0, 1))
    mask[torch.arange(len(mask), device=mask.device), rollouts.response_lengths] = mask.any(-1)
    ids = F.pad(rollouts.response_ids, (0, 1))
    lengths = rollouts.response_lengths + 1
    return dataclasses.replace(
        rollouts, response_ids=ids, response_lengths=lengths, action_mask=mask, signals={}, spelling=None
    )


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    """Or the head would make its weight's gradient, which nobody reads."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_()
