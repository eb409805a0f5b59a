"""Reads a model's attention weights one layer at a time, and leaves the model as it was."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from credit.core.errors import require
from credit.core.ops import last_index_plus_one
from credit.core.rollouts import Rollouts
from credit.models.capabilities import unwrapped
from credit.models.network import Network

# Rows x length^2 in one pass. Times the heads, that is the size of the one layer's maps that exist at a time.
_MAP_ELEMENTS = {"cpu": 2**19, "cuda": 2**23}
_PROBE_LENGTH = 7


class _SeenEnough(Exception):
    """Ends a forward pass after the last layer of interest."""


class Attention:
    """The attention layers of a model that is computing them eagerly. `eager_attention` makes one."""

    def __init__(self, model: Any) -> None:
        self._trunk = model.base_model
        self.layers = _find_layers(model)
        require(
            self.layers,
            f"{type(model).__name__} gives no attention weights. If it has attention, load it with "
            "attn_implementation='eager'; otherwise use an estimator that does not read attention.",
        )

    @torch.no_grad()
    def visit(self, inputs: Mapping[str, Any], layers: Collection[int], visitor: Callable[[Tensor], None]) -> None:
        """Call `visitor` with the [rows, heads, L, L] weights of each of `layers`, in order."""
        calls = iter(range(len(self.layers)))  # counted, since a model may run one module as several layers

        def hook(module: nn.Module, args: Any, output: Any) -> None:
            if (layer := next(calls)) in layers:
                visitor(_weights_in(output, inputs["input_ids"].shape[1]))
            if layer == max(layers):
                raise _SeenEnough

        with ExitStack() as stack, suppress(_SeenEnough):
            for module in set(self.layers):
                stack.enter_context(module.register_forward_hook(hook))
            self._trunk(**inputs)


@contextmanager
def eager_attention(model: Any) -> Iterator[Attention]:
    """Fused attention never forms the weights, so the model is switched to the plain kind and back."""
    model = unwrapped(model)
    config = model.config
    parts = {name: part for name in config.sub_configs if (part := getattr(config, name, None)) is not None}
    before = {name: part._attn_implementation for name, part in {"": config, **parts}.items()}
    switch = set(before.values()) != {"eager"}
    if switch:
        model.set_attn_implementation("eager")
    try:
        yield Attention(model)
    finally:
        if switch:
            model.set_attn_implementation(before)


def response_attention(
    network: Network,
    rollouts: Rollouts,
    choose_layers: Callable[[int], Collection[int]],
    reduce: Callable[[Tensor], Tensor],
) -> Iterator[tuple[int, Tensor]]:
    """For each response with an action, its row and `reduce` of each chosen layer's maps, joined along the heads.

    `reduce` gets [heads, T, P + T] in float32: what each response position attends to, with no padding.
    """
    prompts, lengths = rollouts.prompt_lengths.tolist(), rollouts.response_lengths.tolist()
    rows = sorted(
        last_index_plus_one(rollouts.action_mask).nonzero()[:, 0].tolist(), key=lambda row: -prompts[row] - lengths[row]
    )
    with eager_attention(network.model) as attention:
        layers = choose_layers(len(attention.layers))
        while rows:
            width = prompts[rows[0]] + lengths[rows[0]]
            size = max(1, _MAP_ELEMENTS.get(rollouts.device.type, 2**19) // width**2)
            reduced: dict[int, list[Tensor]] = {row: [] for row in rows[:size]}
            rows = rows[size:]
            sequences = [
                torch.cat([rollouts.prompt_ids[row, : prompts[row]], rollouts.response_ids[row, : lengths[row]]])
                for row in reduced
            ]
            ids = torch.stack([F.pad(sequence, (0, width - len(sequence))) for sequence in sequences])

            def visitor(maps: Tensor, reduced: dict[int, list[Tensor]] = reduced) -> None:
                for own, (row, parts) in zip(maps, reduced.items(), strict=True):
                    end = prompts[row] + lengths[row]
                    with torch.autocast(maps.device.type, enabled=False):
                        parts.append(reduce(own[:, prompts[row] : end, :end].float()))

            with network.autocast():  # padding comes last, where causal attention hides it
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
                attention.visit(inputs, layers, visitor)
            yield from ((row, torch.cat(parts)) for row, parts in reduced.items())


def probe_inputs(model: Any) -> dict[str, Tensor]:
    """A short row of ordinary tokens."""
    table = model.get_input_embeddings().weight
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    ids = [token for step in range(4, 6 + _PROBE_LENGTH) if (token := step % len(table)) != pad][:_PROBE_LENGTH]
    row = torch.tensor([ids], device=table.device)
    return {"input_ids": row, "attention_mask": torch.ones_like(row)}


@torch.no_grad()
def _find_layers(model: Any) -> list[nn.Module]:
    """The innermost modules that return attention weights, in the order in which they run."""
    found: list[tuple[nn.Module, Tensor]] = []
    inputs = probe_inputs(model)

    def hook(module: nn.Module, args: Any, output: Any) -> None:
        weights = _weights_in(output, inputs["input_ids"].shape[1])
        if weights is not None and all(weights is not seen for _, seen in found):
            sums = weights.float().sum(-1)
            if weights.min() >= 0 and sums.min() > 0 and sums.max() < 1.05:  # a sink may take part of a row
                found.append((module, weights))

    with ExitStack() as stack:
        for module in model.base_model.modules():
            stack.enter_context(module.register_forward_hook(hook))
        model.base_model(**inputs)
    return [module for module, _ in found]


def _weights_in(output: Any, length: int) -> Any:
    parts = output[1:] if isinstance(output, tuple) else ()
    return next((p for p in parts if isinstance(p, Tensor) and p.ndim == 4 and p.shape[2:] == (length, length)), None)
