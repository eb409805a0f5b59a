"""Checks the padded tensors that other trainers hold, and puts them in the form of `Rollouts`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from credit.core.errors import require
from credit.core.ops import compact, last_index_plus_one, length_mask, on_last_token
from credit.core.padding import require_rows
from credit.core.row_values import number_groups


def fields_from_tensors(
    responses: Tensor,
    mask: Tensor,
    rewards: Tensor,
    groups: Any,
    prompts: Tensor | None,
    prompt_mask: Tensor | None,
    signals: Mapping[str, Tensor],
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the fields of `Rollouts`, and its signals. The arguments are those of `Rollouts.from_tensors`."""
    given = {"responses": responses, "mask": mask, "rewards": rewards, "prompts": prompts, "prompt_mask": prompt_mask}
    for name, value in (given | dict(signals)).items():
        left_out = value is None and name.startswith("prompt")
        require(left_out or isinstance(value, Tensor), f"{name} must be a tensor. For lists, use Rollouts.from_lists.")
    shape = responses.shape
    require(
        len(shape) == 2 and shape[0] and not responses.is_floating_point(),
        f"responses must be token ids of shape [responses, tokens], not {responses.dtype} of {list(shape)}.",
    )
    mask = _as_mask("mask", mask, responses)
    outcomes, signals = _split_rewards(rewards, mask, dict(signals))
    group_ids = _as_group_ids(groups, len(responses))
    prompt_ids, prompt_lengths = _right_padded_prompts(prompts, prompt_mask, responses)

    lengths = last_index_plus_one(mask)
    response_ids = responses.long().where(length_mask(lengths, shape[1]), 0)
    require(
        not (response_ids < 0).any(), "responses has a negative id before the end of its mask. Give the sampled ids."
    )
    fields = {
        "prompt_ids": prompt_ids,
        "prompt_lengths": prompt_lengths,
        "response_ids": response_ids,
        "response_lengths": lengths,
        "action_mask": mask,
        "rewards": outcomes,
        "groups": group_ids.to(responses.device),
        "truncated": torch.zeros_like(lengths, dtype=torch.bool),
        "prompt_keys": tuple(map(str, group_ids.tolist())),
    }
    return fields, signals


def _split_rewards(rewards: Tensor, mask: Tensor, signals: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the [B] outcomes, and the signals.

    Of [B, T] rewards, the sum is the outcome. Where it sat, if not on the last token, is kept as the signal
    `token_rewards`, which sums to 0.
    """
    rewards = rewards.detach().to(mask.device, torch.float64)
    require(
        rewards.shape in (mask.shape[:1], mask.shape) and not rewards.isinf().any(),
        f"rewards must have shape {list(mask.shape[:1])} or {list(mask.shape)}, and be finite, or NaN where unscored.",
    )
    if rewards.ndim == 1:
        return rewards, signals
    on_actions = rewards.nan_to_num().where(mask, 0)
    moved = on_actions - on_last_token(on_actions.sum(-1), mask)
    if moved.any():
        require("token_rewards" not in signals, "Give rewards for each token, or token_rewards, and not both.")
        signals = signals | {"token_rewards": moved}
    return rewards.sum(-1), signals


def _as_group_ids(groups: Any, count: int) -> Tensor:
    require_rows("groups", groups, count)
    if not (isinstance(groups, Tensor) and groups.dtype == torch.long):
        groups = number_groups(groups.tolist() if hasattr(groups, "tolist") else list(groups))
    require(groups.ndim == 1, f"groups must have shape {[count]}, not {list(groups.shape)}.")
    return groups


def _right_padded_prompts(prompts: Tensor | None, mask: Tensor | None, responses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the prompts' ids and lengths. Without prompts, each has no tokens."""
    require((prompts is None) == (mask is None), "Give prompts and prompt_mask together.")
    prompts = responses[:, :0] if prompts is None else prompts.to(responses.device)
    mask = prompts.bool() if mask is None else _as_mask("prompt_mask", mask, prompts)
    return compact(prompts.long(), mask), mask.sum(-1)


def _as_mask(name: str, flags: Tensor, like: Tensor) -> Tensor:
    require(
        flags.shape == like.shape and ((flags == 0) | (flags == 1)).all(),
        f"{name} must hold only 0 and 1, in the shape {list(like.shape)}. It has the shape {list(flags.shape)}.",
    )
    return flags.to(like.device, torch.bool)
