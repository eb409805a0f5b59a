"""Attention of one new token per row over a KV cache, reading only as much of each row as is filled.

A row is cut into parts that run side by side, so that a few long rows still fill a GPU (Dao et al., Flash-Decoding).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PARTS = 8
_SMALLEST_TILE = 16  # of tl.dot
_FLOOR = tl.constexpr(-1e30)  # stands in for -inf, so that an empty part gives no NaN


@triton.jit(do_not_specialize=["capacity"])
def attention_kernel(  # type: ignore[no-untyped-def]
    queries,
    keys,
    values,
    lengths,
    outputs,
    log_totals,
    capacity,
    scale,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)  # a layer's cache may pass 2^31 values
    kv_head = row * tl.num_programs(1) + tl.program_id(1)
    part = tl.program_id(2)
    length = tl.load(lengths + row).to(tl.int32)
    part_length = tl.cdiv(length, PARTS * BLOCK_TOKENS) * BLOCK_TOKENS
    end = tl.minimum(length, (part + 1) * part_length)

    members = tl.arange(0, BLOCK_GROUP)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    heads = kv_head * GROUP + members
    in_query = (members[:, None] < GROUP) & (dims < HEAD_DIM)
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims, mask=in_query, other=0)
    keys += kv_head * capacity * HEAD_DIM
    values += kv_head * capacity * HEAD_DIM

    peak = tl.full((BLOCK_GROUP,), _FLOOR, tl.float32)
    total = tl.zeros((BLOCK_GROUP,), tl.float32)
    output = tl.zeros((BLOCK_GROUP, BLOCK_DIM), tl.float32)
    for start in range(part * part_length, end, BLOCK_TOKENS):
        tokens = start + tl.arange(0, BLOCK_TOKENS)
        offsets = tokens[:, None] * HEAD_DIM + dims
        is_filled = (tokens[:, None] < end) & (dims < HEAD_DIM)
        key = tl.load(keys + offsets, mask=is_filled, other=0)
        scores = scale * tl.dot(query, tl.trans(key), input_precision="ieee")
        scores = tl.where(tokens[None, :] < end, scores, _FLOOR)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        kept = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        value = tl.load(values + offsets, mask=is_filled, other=0)
        output = kept[:, None] * output + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = kept * total + tl.sum(weights, 1)
        peak = new_peak

    total = tl.maximum(total, 1.0)  # which it is already, unless the part is empty
    tl.store(log_totals + heads * PARTS + part, peak + tl.log(total), mask=members < GROUP)
    tl.store(outputs + (heads[:, None] * PARTS + part) * HEAD_DIM + dims, output / total[:, None], mask=in_query)


def launch_settings(group: int, head_dim: int, value_bytes: int) -> dict[str, Any]:
    block_dim = max(_SMALLEST_TILE, triton.next_power_of_2(head_dim))
    return {
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "PARTS": _PARTS,
        "BLOCK_GROUP": max(_SMALLEST_TILE, triton.next_power_of_2(group)),
        "BLOCK_DIM": block_dim,
        "BLOCK_TOKENS": 64 if value_bytes == 2 and block_dim <= 128 else _SMALLEST_TILE,
        "num_warps": 4 if value_bytes == 2 else 8,
        "num_stages": 2,
    }


def attend(queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """softmax(scale * q K^T) V over the first `lengths` tokens of each row; zeros for a row of length 0.

    Args:
        queries: [R, KV heads, query heads per KV head, d]. The result has this shape.
        keys, values: [S, KV heads, capacity, d].
        lengths: [R], and 0 from row S on.
    """
    if keys.shape != values.shape or keys.shape[1::2] != queries.shape[1::2] or len(lengths) != len(queries):
        raise ValueError(f"Queries {queries.shape} do not fit the keys {keys.shape} and the values {values.shape}.")
    outputs, log_totals = _attend_in_parts(queries.to(keys.dtype), keys, values, lengths, scale)
    return (log_totals.softmax(-1)[..., None] * outputs).sum(-2).to(queries.dtype)


@torch.library.custom_op("credit::attend_in_parts", mutates_args=())
def _attend_in_parts(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    rows, kv_heads, group, head_dim = queries.shape
    outputs, log_totals = _empty_parts(queries)
    inputs = [tensor.contiguous() for tensor in (queries, keys, values, lengths)]
    settings = launch_settings(group, head_dim, keys.element_size())
    with torch.cuda.device_of(queries):
        attention_kernel[rows, kv_heads, _PARTS](*inputs, outputs, log_totals, keys.shape[2], scale, **settings)
    return outputs, log_totals


def _empty_parts(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *heads, head_dim = queries.shape
    outputs = queries.new_empty(*heads, _PARTS, head_dim, dtype=torch.float32)
    return outputs, queries.new_empty(*heads, _PARTS, dtype=torch.float32)


_attend_in_parts.register_fake(_empty_parts)
