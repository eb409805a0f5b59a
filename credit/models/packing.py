"""Lays a batch out for forward passes: prefix trees where they save work, padded rows elsewhere, cut by token count."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.errors import require
from credit.core.ops import last_index_plus_one, length_mask
from credit.core.prefix_tree import sort_by_prefix
from credit.core.rollouts import Rollouts

# What one more forward and backward pass costs, in tokens: padding beyond this is worth a new micro-batch.
_PASS_OVERHEAD = {"cpu": 128, "cuda": 4096}


@dataclass(frozen=True)
class MicroBatch:
    """R rows of L slots, from which N response tokens are predicted.

    Attributes:
        input_ids, position_ids: [R, L]. A packed row holds a prefix tree in depth-first order.
        subtree_ends: [R, L]: slot j is an ancestor of the slots j..subtree_ends[j]. None if no row branches.
        sources: [N]: the slot, among all R * L, whose output predicts each token.
        rows, positions: [N]: where each token is in the rollouts.
    """

    input_ids: Tensor
    position_ids: Tensor
    subtree_ends: Tensor | None
    sources: Tensor
    rows: Tensor
    positions: Tensor

    def pick(self, per_token: Tensor) -> Tensor:
        """[N]: these tokens' part of a [B, T] tensor."""
        return per_token[self.rows, self.positions]

    def model_inputs(self, dtype: torch.dtype) -> dict[str, Any]:
        inputs = {"input_ids": self.input_ids, "use_cache": False}
        if self.subtree_ends is None:  # padding comes last, where causal attention hides it
            return inputs | {"attention_mask": torch.ones_like(self.input_ids)}
        slots = torch.arange(self.input_ids.shape[1], device=self.input_ids.device)
        visible = (slots <= slots[:, None]) & (slots[:, None] <= self.subtree_ends[:, None, None, :])
        return inputs | {"attention_mask": additive_mask(visible, dtype), "position_ids": self.position_ids}


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The one form of a ready-made attention mask that eager and fused attention both take."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


@dataclass
class _Row:
    members: list[int]  # sequences, in sorted order
    size: int


def micro_batches(
    rollouts: Rollouts, wanted: Tensor, *, max_tokens: int, pack_limit: int, hidden_size: int
) -> Iterator[MicroBatch]:
    """Micro-batches that predict each `wanted` token ([B, T]) once. No response is split between two.

    Tokens after a response's last wanted one, and responses with none, are left out. The plan is made on the host,
    from one copy of the ids.

    Args:
        max_tokens: slots in a micro-batch. A longer sequence gets one to itself.
        pack_limit: the longest packed row that the model computes rightly; 0 for padded rows only.
    """
    wanted = wanted.cpu()
    kept = wanted.any(-1).nonzero()[:, 0]
    if not len(kept):
        return
    prompt_lengths = rollouts.prompt_lengths.cpu()[kept]
    require(prompt_lengths.min() > 0, "A model can only read responses that have prompts. Pass prompts= as well.")
    # The last wanted token is predicted but never read.
    lengths = prompt_lengths + last_index_plus_one(wanted[kept]) - 1
    tokens = F.pad(rollouts.prompt_ids.cpu()[kept], (0, wanted.shape[1]))
    tokens.scatter_(1, prompt_lengths[:, None] + torch.arange(wanted.shape[1]), rollouts.response_ids.cpu()[kept])
    order, shared = sort_by_prefix(tokens, lengths, torch.zeros_like(lengths))
    kept, tokens, lengths, prompt_lengths = kept[order], tokens[order], lengths[order], prompt_lengths[order]

    rows = _fill_rows(lengths.tolist(), shared.tolist(), min(pack_limit, max_tokens), hidden_size)
    shared[[row.members[0] for row in rows]] = 0
    for batch in _cut(rows, max_tokens, pack_limit, _PASS_OVERHEAD.get(rollouts.device.type, 128)):
        members = torch.tensor([member for row in batch for member in row.members])
        input_ids, position_ids, ends, slots = _lay_out(batch, tokens[members], lengths[members], shared[members])
        which, positions = wanted[kept[members]].nonzero(as_tuple=True)
        sources = slots[which, prompt_lengths[members][which] + positions - 1]
        device = rollouts.device
        yield MicroBatch(
            input_ids.to(device, non_blocking=True),
            position_ids.to(device, non_blocking=True),
            ends.to(device, non_blocking=True) if len(members) > len(batch) else None,
            *(index.to(device, non_blocking=True) for index in (sources, kept[members][which], positions)),
        )


def _fill_rows(lengths: list[int], shared: list[int], limit: int, hidden_size: int) -> list[_Row]:
    """Add each sorted sequence to the row before it if that is cheaper than a row of its own.

    A layer costs about 24 d^2 a token, and its attention 4 d a visible slot. A tree's mask is dense, so attention
    grows with the square of the row: long responses to a short prompt stay apart.
    """

    def cost(size: int, density: float) -> float:
        return size * (1 + density * size / (6 * hidden_size))

    rows: list[_Row] = []
    for member, (length, common) in enumerate(zip(lengths, shared, strict=True)):
        grown = rows[-1].size + length - common if common > 0 else limit + 1
        if grown <= limit and cost(grown, 1) - cost(rows[-1].size, 1) < cost(length, 0.5):
            rows[-1].members.append(member)
            rows[-1].size = grown
        else:
            rows.append(_Row([member], length))
    return rows


def _cut(rows: list[_Row], max_tokens: int, pack_limit: int, pass_overhead: int) -> list[list[_Row]]:
    """Longest rows first, so that each micro-batch holds rows of like size."""
    batches: list[list[_Row]] = []
    rows = sorted(rows, key=lambda row: -row.size)
    for index, row in enumerate(rows):
        width = batches[-1][0].size if batches else max_tokens + 1
        room = min(max_tokens // width - len(batches[-1]), len(rows) - index) if batches else 0
        # One tree gives the whole micro-batch a ready-made mask, which would be wrong for a row past the limit.
        fits = len(row.members) == 1 or width <= pack_limit
        if room > 0 and fits and (width - row.size) * room <= pass_overhead:
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches


def _lay_out(rows: list[_Row], tokens: Tensor, lengths: Tensor, shared: Tensor) -> tuple[Tensor, ...]:
    """Input ids, positions and subtree ends ([R, L]), and the slot of each sequence's each token ([S, longest])."""
    width, longest = rows[0].size, int(lengths.max())
    depth, real = torch.arange(longest).expand(len(tokens), -1), length_mask(lengths, longest)
    padding = torch.tensor([0] + [width - row.size for row in rows[:-1]]).cumsum(0)
    fresh = lengths - shared
    first = fresh.cumsum(0) - fresh + padding.repeat_interleave(torch.tensor([len(row.members) for row in rows]))
    # A sequence's own tokens take the next slots. Its shared ones sit where the sequence before it has them.
    slots = (first[:, None] + depth - shared[:, None]).where(real & (depth >= shared[:, None]), -1).cummax(0).values
    input_ids, position_ids = torch.zeros(2, len(rows) * width, dtype=torch.long)
    input_ids[slots[real]], position_ids[slots[real]] = tokens[:, :longest][real], depth[real]
    leaves = slots.gather(1, lengths[:, None] - 1).expand_as(slots)
    ends = torch.arange(len(input_ids)).scatter_reduce_(0, slots[real], leaves[real], "amax") % width
    return input_ids.view(-1, width), position_ids.view(-1, width), ends.view(-1, width), slots
