"""`Rollouts` from the padded tensors that other trainers hold, and from several batches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.errors import require
from credit.core.ops import compact, last_index_plus_one, length_mask, on_last_token
from credit.core.padding import require_rows
from credit.core.rollouts import Rollouts, number_groups


def from_tensors(
    responses: Tensor,
    mask: Tensor,
    rewards: Tensor,
    groups: Any,
    prompts: Tensor | None,
    prompt_mask: Tensor | None,
    temperature: float,
    signals: Mapping[str, Tensor],
) -> Rollouts:
    """See `Rollouts.from_tensors`."""
    given = {"responses": responses, "mask": mask, "rewards": rewards, "prompts": prompts, "prompt_mask": prompt_mask}
    for name, value in (given | dict(signals)).items():
        absent = value is None and name.startswith("prompt")
        require(absent or isinstance(value, Tensor), f"{name} must be a tensor. For lists, use Rollouts.from_lists.")
    shape, device = responses.shape, responses.device
    require(
        len(shape) == 2 and shape[0] and not responses.is_floating_point(),
        f"responses must be token ids of shape [responses, tokens], not {responses.dtype} of {list(shape)}.",
    )
    mask, rewards = _flags("mask", mask, responses), rewards.detach().to(device, torch.float64)
    require(
        rewards.shape in (shape[:1], shape) and not rewards.isinf().any(),
        f"rewards must have shape {list(shape[:1])} or {list(shape)}, and be finite, or NaN for no verdict.",
    )
    if rewards.ndim == 2:
        # The sum is the outcome. Where it sat, if not on the last token, is kept as token rewards that sum to 0.
        placed, rewards = rewards.nan_to_num().where(mask, 0), rewards.sum(-1)
        if (moved := placed - on_last_token(placed.sum(-1), mask)).any():
            require("token_rewards" not in signals, "Give rewards for each token, or token_rewards, and not both.")
            signals = {**signals, "token_rewards": moved}
    require_rows("groups", groups, shape[0])
    if not (isinstance(groups, Tensor) and groups.dtype == torch.long):
        groups = number_groups(groups.tolist() if hasattr(groups, "tolist") else list(groups))
    require(groups.ndim == 1, f"groups must have shape {list(shape[:1])}, not {list(groups.shape)}.")
    require((prompts is None) == (prompt_mask is None), "Give prompts and prompt_mask together.")
    prompts = responses[:, :0] if prompts is None else prompts.to(device)
    real = prompts.bool() if prompt_mask is None else _flags("prompt_mask", prompt_mask, prompts)
    lengths = last_index_plus_one(mask)
    ids = responses.long().where(length_mask(lengths, shape[1]), 0)
    require(not (ids < 0).any(), "responses has a negative id before the end of its mask. Give the sampled ids.")
    return Rollouts(
        prompt_ids=compact(prompts.long(), real),
        prompt_lengths=real.sum(-1),
        response_ids=ids,
        response_lengths=lengths,
        action_mask=mask,
        rewards=rewards,
        groups=groups.to(device),
        truncated=torch.zeros_like(lengths, dtype=torch.bool),
        prompt_keys=tuple(map(str, groups.tolist())),
        temperature=temperature,
    ).with_signals(**signals)


def concatenate(parts: Sequence[Rollouts]) -> Rollouts:
    """One batch of parts that have the same signals. Group ids stay as they are, and a missing column is None."""

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        if tensors[0].ndim > 1:
            width = max(tensor.shape[1] for tensor in tensors)
            tensors = [F.pad(each, (0, 0) * (each.ndim - 2) + (0, width - each.shape[1])) for each in tensors]
        return torch.cat(list(tensors))

    names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
    tensors: dict[str, Any] = {name: joined([getattr(part, name) for part in parts]) for name in names}
    columns = dict.fromkeys(name for part in parts for name in part.columns)
    return dataclasses.replace(
        parts[0],
        **tensors,
        prompt_keys=tuple(key for part in parts for key in part.prompt_keys),
        signals={name: joined([part.signals[name] for part in parts]) for name in parts[0].signals},
        columns={
            name: tuple(v for part in parts for v in part.columns.get(name, [None] * len(part))) for name in columns
        },
        spelling=None,
    )


def _flags(name: str, flags: Tensor, like: Tensor) -> Tensor:
    require(
        flags.shape == like.shape and ((flags == 0) | (flags == 1)).all(),
        f"{name} must hold only 0 and 1, in the shape {list(like.shape)}. It has the shape {list(flags.shape)}.",
    )
    return flags.to(like.device, torch.bool)
