"""On a CPU, multiplies a decoding step's few rows by weights that are laid out for oneDNN, up to twice as fast."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from credit.models.capabilities import LinearHead

# Each packed weight is a copy. Of a model with more weights than this, only the head is packed.
MAX_PACKED_WEIGHTS = 2**29
_SMALLEST_LAYER = 2**16  # below it, the call costs more than the product
_USUAL_ROWS = 16


@contextmanager
def packed_weights(model: Any, head: LinearHead | None, *, head_only: bool = False) -> Iterator[LinearHead | None]:
    """Within it the model's linear layers use packed copies, and have no gradient. Yields the head to use."""
    layers = []
    if not head_only and model.num_parameters() <= MAX_PACKED_WEIGHTS:
        layers = [layer for layer in model.modules() if _can_pack(layer) and not (head and layer is head.layer)]
    if head and _can_pack(head.layer):
        head = dataclasses.replace(head, fp32_layer=partial(_multiply, *_pack(head.layer, torch.float32)))
    try:
        for layer in layers:
            layer.forward = partial(_forward, *_pack(layer, _fastest_dtype(layer.weight.dtype)))
        yield head
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _can_pack(layer: Any) -> bool:
    if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer) or not torch.backends.mkldnn.is_available():
        return False
    weight = layer.weight
    is_plain = weight.device.type == "cpu" and weight.dtype in (torch.float32, torch.bfloat16)
    return is_plain and weight.numel() >= _SMALLEST_LAYER


def _fastest_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without instructions for bf16, PyTorch would widen the weight again for each product."""
    return dtype if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _pack(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), _USUAL_ROWS)
    return packed, None if layer.bias is None else layer.bias.detach().to(dtype)


def _multiply(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.to(packed.dtype), packed, bias, "none", [], "")


def _forward(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Rounded as the layer's own product would be."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype
    return _multiply(packed, bias, inputs.to(dtype)).to(dtype)
