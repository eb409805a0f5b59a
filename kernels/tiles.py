"""What the fused head and the distillation loss share: logits a tile at a time, and the choice of row kernels."""

import math
import os
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Logits held at once. On a GPU, below some 2,000 rows the traffic to the weight gradient outweighs its matmul.
_TILE_ELEMENTS = {"cpu": 2**25, "cuda": 2**29}
_HAS_TRITON = find_spec("triton") is not None


class Shaping(NamedTuple):
    scale: float
    softcap: float | None
    temperature: float


def backend(tensor: Tensor) -> str:
    """Which row kernels run on this tensor: "triton" on CUDA or under TRITON_INTERPRET=1, otherwise "torch"."""
    can_launch = tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    return "triton" if can_launch and _HAS_TRITON and tensor.dtype != torch.float64 else "torch"


def disable_triton() -> None:
    """For the rest of the process, the PyTorch twin runs."""
    global _HAS_TRITON
    _HAS_TRITON = False


def tile_elements(device: torch.device) -> int:
    """The most logits that exist at once."""
    return _TILE_ELEMENTS.get(device.type, 2**25)


@torch.no_grad()
def whole_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """[N, V] in fp32, from half-precision `hidden` [N, d] and `weight` [V, d], rounded as the tiles are."""
    logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
    for vocab_slice in vocabulary_blocks(weight):
        _matmul(hidden, weight[vocab_slice].T, logits[:, vocab_slice], accumulate=False)
    return logits


class Tiles:
    """Walks over the logits a tile of rows at a time, in one buffer, and gathers statistics and gradients."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        shaping: Shaping,
        dtype: torch.dtype,
        fp32_logits: bool,
        needs_grad: tuple[bool, ...],
        tiles_at_once: int = 1,
    ) -> None:
        """`dtype` is that of the matmuls. `needs_grad` is for `hidden`, `weight` and `bias`, in that order."""
        self.hidden = hidden.to(dtype)
        self.weight = weight.to(dtype)
        self.bias = bias
        self.tokens = tokens
        self.shaping = shaping
        self.kernels = row_kernels(self.hidden)

        count = len(hidden)
        vocab_size = len(weight)
        wide_dtype = torch.promote_types(dtype, torch.float32)
        self.logprobs = hidden.new_empty(count, dtype=wide_dtype)
        self.entropy = hidden.new_empty(count, dtype=wide_dtype)
        self.normalizer = hidden.new_empty(count, 2, dtype=wide_dtype)
        self.grads = [
            tensor.new_zeros(tensor.shape, dtype=wide_dtype) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), needs_grad, strict=True)
        ]
        self.tile_rows = _tile_rows(count, tiles_at_once * vocab_size, hidden.device)

        def buffer(dtype: torch.dtype) -> Tensor:  # rows aligned for vector loads, whatever the vocabulary
            return hidden.new_empty(self.tile_rows, _round_up(vocab_size, 16), dtype=dtype)[:, :vocab_size]

        self.logits = buffer(wide_dtype if fp32_logits else dtype)
        self.grad_logits = buffer(dtype) if any(needs_grad) and self.logits.dtype != dtype else self.logits

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(self.hidden), self.tile_rows):
            rows = slice(start, min(start + self.tile_rows, len(self.hidden)))
            logits = self.logits[: rows.stop - start]
            for vocab_slice in vocabulary_blocks(self.weight):
                _matmul(self.hidden[rows], self.weight[vocab_slice].T, logits[:, vocab_slice], accumulate=False)
            yield rows, logits if self.bias is None else logits.add_(self.bias)

    def record_statistics(self, rows: slice, logits: Tensor) -> None:
        statistics = self.kernels.statistics(logits, self.tokens[rows], *self.shaping)
        self.logprobs[rows], self.entropy[rows], self.normalizer[rows] = statistics

    def backpropagate(self, rows: slice, logits: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> None:
        self.accumulate(rows, self.logit_gradient(rows, logits, grad_logprobs, grad_entropy))

    def logit_gradient(self, rows: slice, logits: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> Tensor:
        """It may overwrite `logits`."""
        grad = self.grad_logits[: len(logits)]
        tokens = self.tokens[rows]
        normalizer = self.normalizer[rows]
        entropy = self.entropy[rows]
        self.kernels.gradient(logits, tokens, normalizer, entropy, grad_logprobs, grad_entropy, grad, *self.shaping)
        return grad

    def accumulate(self, rows: slice, grad: Tensor) -> None:
        """Add to the gradients of the inputs, from that of a tile of logits."""
        grad_hidden, grad_weight, grad_bias = self.grads
        if grad_hidden is not None:
            # A CPU multiplies half-precision inputs as fp32 copies, which for the whole weight would be large.
            is_widened = grad.is_cpu and grad.dtype != grad_hidden.dtype
            for vocab_slice in vocabulary_blocks(self.weight) if is_widened else [slice(None)]:
                _matmul(grad[:, vocab_slice], self.weight[vocab_slice], grad_hidden[rows], accumulate=is_widened)
        if grad_weight is not None:
            _matmul(grad.T, self.hidden[rows], grad_weight, accumulate=True)
        if grad_bias is not None:
            grad_bias += grad.sum(0, dtype=grad_bias.dtype)


def _tile_rows(count: int, vocab_size: int, device: torch.device) -> int:
    """How many of the `count` rows of logits go in one tile."""
    most_rows = max(1, tile_elements(device) // vocab_size)
    num_tiles = max(1, math.ceil(count / most_rows))
    rows = max(1, math.ceil(count / num_tiles))  # equal tiles: no thin last one
    if device.type == "cuda" and rows > 128:
        return _round_up(rows, 128)  # whole tensor-core tiles
    return rows


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def vocabulary_blocks(weight: Tensor) -> list[slice]:
    """A CPU multiplies few rows by a wide head faster in blocks that fit its cache."""
    size = 512 * torch.get_num_threads() if weight.is_cpu else len(weight)
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def _matmul(a: Tensor, b: Tensor, out: Tensor, *, accumulate: bool) -> None:
    """out = a @ b, or out += a @ b, without first rounding the product to the dtype of the inputs."""
    if a.dtype == out.dtype:
        out.addmm_(a, b, beta=int(accumulate))
    elif a.is_cuda and accumulate:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    elif a.is_cuda:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(accumulate))


def matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    device = hidden.device.type
    if dtype != torch.float64 and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    # A logit's gradient is about 1 / (tokens * vocab_size), which fp16 rounds to zero.
    return torch.float32 if dtype == torch.float16 else dtype


def row_kernels(tensor: Tensor) -> Any:
    name = backend(tensor) if len(tensor) else "torch"
    return import_module(f"credit.kernels.{name}_rows")


def checked_shaping(
    inputs: Tensor, tokens: Tensor, vocab_size: int, scale: float, softcap: float | None, temperature: float
) -> Shaping:
    if inputs.shape[:-1] != tokens.shape or tokens.is_floating_point() or tokens.device != inputs.device:
        raise ValueError(f"tokens must be integers of shape {list(inputs.shape[:-1])} on {inputs.device}.")
    if not (scale > 0 and temperature > 0 and (softcap is None or softcap > 0)):
        raise ValueError(f"scale, softcap and temperature must be positive, not {scale}, {softcap}, {temperature}.")
    in_range = ((tokens >= 0) & (tokens < vocab_size)).all()
    message = f"tokens must lie between 0 and {vocab_size - 1}. Leave out ignored positions such as -100."
    if not tokens.is_cpu:
        torch._assert_async(in_range, message)  # checked on the device: the host does not wait
    elif not in_range:
        raise ValueError(message)
    return Shaping(float(scale), softcap, float(temperature))


def hand_over_gradients(ctx: Any, grad_loss: Tensor) -> list[Tensor | None]:
    """Those that the forward pass made. They are not copied: the weight's is as large as the head."""
    grads = ctx.grads
    ctx.grads = None
    if grads is None:
        raise RuntimeError("fused_loss can be backpropagated only once. Use token_stats to keep the graph.")
    return [None if grad is None else grad.mul_(grad_loss) for grad in grads]


def or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if grad is None else grad
