"""Gradient checkpointing in eval mode. Transformers' own needs train mode, which turns dropout on."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint


@contextmanager
def gradient_checkpointing(model: Any, *, enabled: bool) -> Iterator[None]:
    """A forward pass made inside it keeps only each layer's input, and the backward pass computes the rest again."""
    layers = checkpointable_layers(model) if enabled else []
    # A layer may already have a `forward` of its own, as accelerate's hooks give it.
    earlier_forwards = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer, forward in zip(layers, earlier_forwards, strict=True):
            del layer.forward
            if forward:
                layer.forward = forward


def checkpointable_layers(model: Any) -> list[Any]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
