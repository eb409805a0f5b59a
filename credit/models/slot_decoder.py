"""`SlotDecoder`: decodes rows of any lengths side by side, and takes new ones as others end (continuous batching)."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.ops import length_mask
from credit.core.padding import pad_ids
from credit.kernels.self_check import find_attention_fault
from credit.kernels.tiles import backend
from credit.models.adapters import unwrapped
from credit.models.capabilities import LinearHead, agree, trial_tokens
from credit.models.cuda_graphs import CudaGraphs
from credit.models.decoding_step import Buffers, compiled_decoding_step, decoding_attention, decoding_step
from credit.models.kv_cache import CachedDecoder, PlainDecoder
from credit.models.packing import additive_mask

NEEDS_TRITON = "on a GPU it needs Triton"
_MAX_SHAPES = 16
_FIRST_RESERVE = 256  # tokens; the cache then grows by doubling


def padded_row_counts(most_rows: int) -> list[int]:
    """3, 4, 6, 8, 12 and so on, until one holds `most_rows`. Of more than 16, the smallest are left out."""
    counts = [3, 4]
    while counts[-1] < most_rows:
        counts.append(2 * counts[-2])
    return counts[-_MAX_SHAPES:]


@dataclass(frozen=True, kw_only=True)
class Slots:
    """How much a `SlotDecoder` holds.

    Attributes:
        count, length: the most rows, and the most tokens in each.
        row_counts: the numbers of rows to which a step is padded.
        prefill_tokens: the most prompt tokens that are read in one pass.
    """

    count: int
    length: int
    row_counts: Sequence[int]
    prefill_tokens: int


@dataclass(frozen=True)
class _Prefill:
    """Distinct prompts that the model has read. Each one's keys and values start at column 0."""

    prompts: list[list[int]]
    buffers: Buffers
    logits: Tensor

    def last(self) -> "_Prefill":
        buffers = [(keys[-1:].clone(), values[-1:].clone()) for keys, values in self.buffers]
        return _Prefill(self.prompts[-1:], buffers, self.logits[-1:].clone())


class SlotDecoder:
    """A `Decoder` that starts with no rows. Row i has slot i of the KV cache, and is not padded to another's length.

    Args:
        head: applied to the trunk's output in place of the model's own.
        compiled: run each step through torch.compile, and on a GPU as a CUDA graph.
    """

    def __init__(self, model: Any, head: LinearHead | None, slots: Slots, *, compiled: bool = False) -> None:
        self.slots = slots
        self.logits = torch.empty(0, device=model.device)
        self._whole_model = model
        self._model = unwrapped(model).base_model if head else unwrapped(model)
        self._head = head
        self._compiled = compiled
        self._uses_triton = backend(model.get_input_embeddings().weight) == "triton"
        self._cache_name = ""
        self._buffers: Buffers = []
        self._lengths = torch.empty(0, dtype=torch.long, device=model.device)
        self._longest = 0  # on the host, which so never waits for a GPU in `append`
        self._last_prefill: _Prefill | None = None
        self._graphs: CudaGraphs | None = None
        self._checked_shape = (0, 0)  # the rows and the reserved columns of the last compiled step

    def add(self, prompts: Sequence[list[int]]) -> None:
        """One more row for each prompt. Equal prompts that follow each other are read once, also across calls."""
        runs = [(prompt, len(list(copies))) for prompt, copies in groupby(prompts)]
        if self._last_prefill and self._last_prefill.prompts == [prompts[0]]:
            _, copies = runs.pop(0)
            self._place(self._last_prefill, [copies])
        prompts_per_pass = max(1, self.slots.prefill_tokens // max(map(len, prompts)))
        for first in range(0, len(runs), prompts_per_pass):
            distinct, counts = zip(*runs[first : first + prompts_per_pass], strict=True)
            prefill = self._prefill(list(distinct))
            self._place(prefill, counts)
            self._last_prefill = prefill.last()

    def select(self, rows: Tensor) -> None:
        """Only the rows that get another place are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        sources = rows[moved]
        if len(moved):
            columns = int(self._lengths[sources].max())
            for layer in self._buffers:
                for buffer in layer:
                    buffer[moved, :, :columns] = buffer[sources, :, :columns]
        self._lengths = self._lengths[rows]
        self._longest = int(self._lengths.max()) if len(rows) else 0
        self.logits = self.logits[rows]

    def append(self, tokens: Tensor) -> None:
        rows = len(tokens)
        self._lengths = self._lengths + 1
        self._longest += 1
        self._reserve(self._longest)
        padding = (0, next(count for count in self.slots.row_counts if count >= rows) - rows)
        tokens = F.pad(tokens, padding)
        lengths = F.pad(self._lengths, padding)
        with decoding_attention(self._model):
            output = self._graphs(tokens, lengths) if self._graphs else self._step(tokens, lengths)
        self.logits = self._head.precise_logits(output[:rows]) if self._head else output[:rows].clone()

    def close(self) -> None:
        """Give the memory back at once: the graphs and this object refer to each other."""
        self._graphs = None
        self._buffers = []

    def _step(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        if self._uses_triton:
            visible = lengths[:, None, None, None].clone()
        else:
            # A size of 1 would be compiled anew.
            used_rows = len(tokens) if self._compiled else len(self._lengths)
            is_filled = length_mask(lengths[:used_rows].clamp(min=1), self._longest)
            visible = additive_mask(is_filled[:, None, None], self._buffers[0][0].dtype)
        if not self._compiled:
            return decoding_step(self._model, self._cache_name, self._buffers, tokens, lengths, visible)
        for tensor in (tokens, lengths, visible):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        torch._dynamo.maybe_mark_dynamic(visible, 3)
        # Checking that the compiled code still fits the model takes a quarter of a step, so it is done once per shape.
        shape = (len(tokens), self._buffers[0][0].shape[2])
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True) if shape == self._checked_shape else nullcontext():
            output = compiled_decoding_step()(self._model, self._cache_name, self._buffers, tokens, lengths, visible)
        self._checked_shape = shape
        return output

    def _prefill(self, prompts: list[list[int]]) -> _Prefill:
        ids, lengths = (tensor.to(self._lengths.device) for tensor in pad_ids("prompts", prompts))
        reader = CachedDecoder(self._whole_model, self._head, ids, lengths, ready_masks=False, reserve=False)
        self._cache_name = reader.cache_name
        width = ids.shape[1]
        columns = (torch.arange(width, device=ids.device) - lengths[:, None]) % width  # its padding is on the left

        def from_column_0(cached: Tensor) -> Tensor:
            return cached.gather(2, columns[:, None, :, None].expand_as(cached)).to(self._model.dtype)

        buffers = [(from_column_0(layer.keys), from_column_0(layer.values)) for layer in reader.cache.layers]
        return _Prefill(prompts, buffers, reader.logits)

    def _place(self, prefill: _Prefill, counts: Sequence[int]) -> None:
        """Give each of its prompts so many new rows."""
        prompt_of_row = [index for index, count in enumerate(counts) for _ in range(count)]
        lengths = [len(prefill.prompts[index]) for index in prompt_of_row]
        width = max(lengths)
        if not self._buffers:
            self._allocate_like(prefill.buffers)
        self._reserve(width)

        sources = self._lengths.new_tensor(prompt_of_row)
        new_rows = slice(len(self._lengths), len(self._lengths) + len(sources))
        for layer, prefilled_layer in zip(self._buffers, prefill.buffers, strict=True):
            for buffer, prefilled in zip(layer, prefilled_layer, strict=True):
                buffer[new_rows, :, :width] = prefilled[sources, :, :width]
        self._lengths = torch.cat([self._lengths, self._lengths.new_tensor(lengths)])
        self._longest = max(self._longest, width)
        self.logits = torch.cat([self.logits, prefill.logits[sources]])

    def _allocate_like(self, buffers: Buffers) -> None:
        """Without columns, as yet."""
        count = self.slots.count
        if self._compiled:  # for which a size of 1 is special, and PyTorch's attention reads the padded rows too
            count = max(2, count) if self._uses_triton else next(n for n in self.slots.row_counts if n >= count)
        for layer in buffers:
            keys, values = (like.new_zeros(count, like.shape[1], 0, like.shape[3]) for like in layer)
            self._buffers.append((keys, values))

    def _reserve(self, length: int) -> None:
        """Make room for rows of `length` tokens, and for the spare column. A CUDA graph needs all of it at once."""
        capacity = self._buffers[0][0].shape[2]
        if length < capacity:
            return
        uses_graphs = self._compiled and self._lengths.is_cuda
        wanted = self.slots.length if uses_graphs else min(self.slots.length, max(2 * length, length + _FIRST_RESERVE))
        grow = partial(F.pad, pad=(0, 0, 0, wanted + 1 - capacity))
        for index, (keys, values) in enumerate(self._buffers):
            self._buffers[index] = (grow(keys), grow(values))
            for buffer in self._buffers[index] if self._compiled else ():
                torch._dynamo.maybe_mark_dynamic(buffer, [0, 2])
        self._graphs = CudaGraphs(self._step) if uses_graphs else None


def lacks_triton(model: Any) -> bool:
    weight = model.get_input_embeddings().weight
    return weight.is_cuda and backend(weight) != "triton"


@torch.no_grad()
def find_slots_fault(model: Any, head: LinearHead | None) -> str | None:
    """Why a `SlotDecoder` does not give the logits of the model's plain forward pass; None if it does."""
    weight = model.get_input_embeddings().weight
    if lacks_triton(model):
        return NEEDS_TRITON
    try:
        fault = find_attention_fault(weight.dtype, weight.device) if backend(weight) == "triton" else None
        logits, texts = trial_logits(model, head)
        ids, lengths = (tensor.to(model.device) for tensor in pad_ids("texts", texts))
        expected = PlainDecoder(model, ids, lengths).logits
    except Exception as error:  # a model with a cache or attention of its own design may fail in any way
        return f"it raised {type(error).__name__}: {error}"
    return fault or (None if agree(logits.to(model.dtype), expected.to(model.dtype)) else "its logits differ")


@torch.no_grad()
def trial_logits(model: Any, head: LinearHead | None, *, compiled: bool = False) -> tuple[Tensor, list[list[int]]]:
    """The last logits of rows that are added, moved and padded; and the texts that those rows then hold."""
    a, b, c, d, e = trial_tokens(model, 5)
    as_tensor: Callable[[list[int]], Tensor] = partial(torch.tensor, device=model.device)
    slots = Slots(count=7, length=9, row_counts=[6, 8], prefill_tokens=64)
    decoder = SlotDecoder(model, head, slots, compiled=compiled)
    decoder.add([[a, b, c], [d], [d], [e, a]])
    decoder.append(as_tensor([d, a, b, c]))
    decoder.select(as_tensor([3, 1, 0]))
    decoder.add([[e, a], [b]])
    decoder.append(as_tensor([e, e, a, d, c]))
    decoder.close()
    return decoder.logits, [[e, a, c, e], [d, a, e], [a, b, c, d, a], [e, a, d], [b, c]]
