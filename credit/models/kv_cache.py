"""Next-token logits for a batch of growing sequences, with a KV cache or without."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from credit.core.ops import length_mask
from credit.models.adapters import unwrapped
from credit.models.capabilities import LinearHead, accepts, agree, probe_ids
from credit.models.packing import additive_mask

_RESERVED_TOKENS = 128


class Decoder(Protocol):
    """`logits` is [rows, V]: those of each row's next token."""

    logits: Tensor

    def select(self, rows: Tensor) -> None:
        """Keep these rows only. A row may be named many times."""

    def append(self, tokens: Tensor) -> None: ...


class CachedDecoder:
    """Reads left-padded prompts once, then one token per row at each step.

    Args:
        head: applied to the trunk's output in place of the model's own.
        ready_masks: give the model finished masks. It otherwise inspects ours at each step, which waits for the GPU.
        reserve: write keys and values into reserved memory.
    """

    logits: Tensor

    def __init__(
        self, model: Any, head: LinearHead | None, ids: Tensor, lengths: Tensor, *, ready_masks: bool, reserve: bool
    ) -> None:
        model = unwrapped(model).base_model if head else model
        self.model = model
        self.head = head
        self.ready_masks = ready_masks
        self.positions = lengths  # of each row's next token
        self.dtype = model.dtype
        # Transformers has called this argument by three names.
        self.cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if accepts(model, name))
        self.takes_positions = accepts(model, "position_ids")
        self.options: dict[str, Any] = {"use_cache": True}
        if accepts(model, "logits_to_keep"):
            self.options["logits_to_keep"] = 1
        self.cache: Any = None

        positions = torch.arange(-ids.shape[1], 0, device=ids.device) + lengths[:, None]
        self.visible = positions >= 0  # the attention mask: false on the left padding
        positions = positions.clamp(min=0)
        self._forward(ids.gather(1, positions), positions, self.visible.long())
        if reserve:
            layers = getattr(self.cache, "layers", [])
            layers[:] = [_ReservedLayer(layer) if type(layer) is DynamicLayer else layer for layer in layers]

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.visible = self.visible[rows]
        self.positions = self.positions[rows]
        self.logits = self.logits[rows]

    def append(self, tokens: Tensor) -> None:
        self.extend(tokens[:, None])

    def extend(self, ids: Tensor) -> None:
        """Read [rows, k] tokens in one pass. Only with `ready_masks` is that known to be right for k > 1."""
        count = ids.shape[1]
        cached = self.visible.shape[1]
        self.visible = F.pad(self.visible, (0, count), value=True)
        if self.ready_masks:
            mask = additive_mask(self.visible[:, None, None].expand(-1, 1, count, -1).tril(cached), self.dtype)
        else:
            mask = self.visible.long()
        self._forward(ids, self.positions[:, None] + torch.arange(count, device=ids.device), mask)
        self.positions = self.positions + count

    def _forward(self, ids: Tensor, positions: Tensor, mask: Tensor) -> None:
        inputs = {self.cache_name: self.cache}
        if self.takes_positions:
            inputs["position_ids"] = positions
        output = self.model(input_ids=ids, attention_mask=mask, **inputs, **self.options)
        self.cache = output[self.cache_name]
        self.logits = self.head.precise_logits(output[0][:, -1]) if self.head else output.logits[:, -1]


class PlainDecoder:
    """Reads every sequence whole at each step: slow, but right for any causal model."""

    logits: Tensor

    def __init__(self, model: Any, ids: Tensor, lengths: Tensor) -> None:
        self.model = model
        self.ids = ids
        self.lengths = lengths
        self._forward()

    def select(self, rows: Tensor) -> None:
        self.ids = self.ids[rows]
        self.lengths = self.lengths[rows]
        self.logits = self.logits[rows]

    def append(self, tokens: Tensor) -> None:
        self.ids = F.pad(self.ids, (0, 1)).scatter_(1, self.lengths[:, None], tokens[:, None])
        self.lengths = self.lengths + 1
        self._forward()

    def _forward(self) -> None:
        mask = length_mask(self.lengths, self.ids.shape[1]).long()
        logits = self.model(input_ids=self.ids, attention_mask=mask, use_cache=False).logits
        self.logits = logits[torch.arange(len(logits)), self.lengths - 1]


def extend(decoder: Decoder, ids: Tensor) -> None:
    """Have any decoder read [rows, k] tokens."""
    if isinstance(decoder, CachedDecoder) and decoder.ready_masks:
        decoder.extend(ids)
    else:
        for tokens in ids.unbind(1):
            decoder.append(tokens)


@torch.no_grad()
def cache_works(model: Any, head: LinearHead | None) -> bool:
    """Whether cached decoding of padded, repeated and dropped rows gives the logits of the plain forward pass."""
    ids = probe_ids(model)
    lengths = ids.new_tensor([4, 2])
    rows = ids.new_tensor([1, 1, 0])

    def logits_of(decoder: Decoder) -> Tensor:
        decoder.select(rows)
        decoder.append(ids[1, 1:])
        decoder.select(rows[1:])
        decoder.append(ids[0, 2:])
        return decoder.logits

    expected = logits_of(PlainDecoder(model, ids, lengths))
    try:
        cached = logits_of(CachedDecoder(model, head, ids, lengths, ready_masks=False, reserve=True))
    except Exception:  # a model with a cache of its own design may fail in any way
        return False
    return agree(cached.to(model.dtype), expected.to(model.dtype))


class _ReservedLayer(DynamicLayer):
    """A layer of the cache whose keys and values are views of larger buffers, so a step copies one token, not all."""

    def __init__(self, layer: DynamicLayer) -> None:
        super().__init__()
        self.__dict__.update(layer.__dict__)
        self.key_buffer: Tensor | None = None
        self.value_buffer: Tensor | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start: int = self.get_seq_length()
        end = start + key_states.shape[-2]
        if self.key_buffer is None or self.value_buffer is None or end > self.key_buffer.shape[-2]:
            self.key_buffer = _with_capacity(self.keys, end + _RESERVED_TOKENS)
            self.value_buffer = _with_capacity(self.values, end + _RESERVED_TOKENS)
        self.key_buffer[:, :, start:end] = key_states
        self.value_buffer[:, :, start:end] = value_states
        self.keys: Tensor = self.key_buffer[:, :, :end]
        self.values: Tensor = self.value_buffer[:, :, :end]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self.key_buffer = None
        self.value_buffer = None


def _with_capacity(cached: Tensor, capacity: int) -> Tensor:
    """A copy of `cached` with room for `capacity` tokens."""
    rows, heads, length, head_dim = cached.shape
    buffer = cached.new_empty(rows, heads, capacity, head_dim)
    buffer[:, :, :length] = cached
    return buffer
