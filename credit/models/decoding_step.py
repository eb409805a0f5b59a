"""One decoding step of a transformers model over our own KV cache, eager or compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, Cache

_ATTENTION = "credit_decoding"
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")

# Each layer's keys and values, each [slots, KV heads, capacity, d]
Buffers = list[tuple[Tensor, Tensor]]


class _StepCache(Cache):
    """Writes each row's new token at its own place, and gives attention the whole buffers."""

    def __init__(self, buffers: Buffers, lengths: Tensor) -> None:
        super().__init__(layers=[])
        self._buffers = buffers
        # Idle rows all write to the last column of slot 0, which is kept spare.
        self._slots = torch.arange(len(lengths), device=lengths.device) * (lengths > 0)
        self._columns = lengths - 1

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        keys, values = self._buffers[layer_idx]
        keys[self._slots, :, self._columns] = key_states[:, :, 0].to(keys.dtype)
        values[self._slots, :, self._columns] = value_states[:, :, 0].to(values.dtype)
        return keys, values


def decoding_step(
    model: Any, cache_name: str, buffers: Buffers, tokens: Tensor, lengths: Tensor, visible: Tensor
) -> Tensor:
    """[R, width]: the model's output for one more token in each row. Call it within `decoding_attention`.

    Args:
        cache_name: the model's argument for its cache.
        tokens, lengths: [R]. A length counts the new token, and is 0 for an idle row.
        visible: for the Triton kernel, `lengths` as [R, 1, 1, 1]. For PyTorch's attention, an additive mask
            [rows, 1, 1, columns] over the part of the buffers that is in use.
    """
    if torch.compiler.is_compiling():
        _share_sizes(buffers)
    positions = (lengths - 1).clamp(min=0)
    inputs = {"input_ids": tokens[:, None], "position_ids": positions[:, None], "attention_mask": visible}
    kv_cache = {cache_name: _StepCache(buffers, lengths)}
    return model(**inputs, **kv_cache, use_cache=True)[0][:, 0]


def _share_sizes(buffers: Buffers) -> None:
    """Tell the compiler that all buffers have the same slots and columns, or it passes each one's at every step."""
    slots, _, columns, _ = buffers[0][0].shape
    for layer in buffers:
        for buffer in layer:
            torch._check(buffer.shape[0] == slots)
            torch._check(buffer.shape[2] == columns)


@cache
def compiled_decoding_step() -> Callable[..., Tensor]:
    """Sizes that are marked as dynamic may change without compiling again."""
    # Its asserts repeat, for every weight at every step, what was checked on entering.
    return torch.compile(decoding_step, fullgraph=True, options={"size_asserts": False})


@contextmanager
def decoding_attention(model: Any) -> Iterator[None]:
    config = model.config.get_text_config()
    own_attention = config._attn_implementation
    config._attn_implementation = _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = own_attention


def _attend(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The query heads that share a KV head are taken as its several queries, so that the cache is never copied."""
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise NotImplementedError(f"attention with {name}")
    rows, heads, _, head_dim = query.shape
    queries = query.reshape(rows, keys.shape[1], -1, head_dim)
    scale = options.get("scaling") or head_dim**-0.5
    if attention_mask.is_floating_point():
        used_rows, _, _, columns = attention_mask.shape
        keys = keys[:used_rows, :, :columns]
        values = values[:used_rows, :, :columns]
        output = _masked_attention(queries[:used_rows], keys, values, attention_mask, scale)
        output = F.pad(output, (0, 0, 0, 0, 0, 0, 0, rows - used_rows))
    else:
        from credit.kernels.decode_attention import attend

        output = attend(queries, keys, values, attention_mask.flatten(), scale)
    return output.reshape(rows, 1, heads, -1), None


def _masked_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For a few queries in half precision, a CPU's fused attention takes twice as long as plain products in fp32."""
    if keys.element_size() >= 4:
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    with torch.autocast(keys.device.type, enabled=False):
        scores = scale * queries.float() @ keys.float().mT + mask
        return (scores.softmax(-1) @ values.float()).to(keys.dtype)


AttentionInterface.register(_ATTENTION, _attend)
