"""What every newly sampled batch carries, whether of responses or of episodes."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from credit.core.errors import require
from credit.core.origin import Origin
from credit.core.rollouts import Rollouts
from credit.text.prompts import Example

if TYPE_CHECKING:
    from credit.policy import Policy


def random_numbers(count: int, group_size: int, tokens: int, part: range, generator: torch.Generator | None) -> Tensor:
    """[len(part) * group_size, tokens]. They are drawn for all `count` prompts, so that no split changes a sample."""
    return torch.rand(count, group_size, tokens, generator=generator)[list(part)].flatten(0, 1)


def require_finite(logprobs: Tensor) -> None:
    require(logprobs.isfinite().all(), "The model's probabilities are not finite. If it was training, lower lr.")


def as_sampled(
    rollouts: Rollouts, policy: "Policy", examples: Sequence[Example], logprobs: Tensor, entropy: Tensor, limit: int
) -> Rollouts:
    """With the signals recorded while sampling, each row's data and text, and the knowledge of who sampled it."""
    signals = {"sampler_logprobs": logprobs}
    if "recorded_signals" not in policy.network.disabled:
        exact = policy.network.precision == "fp32" and policy.model.dtype in (torch.float32, torch.float64)
        # In lower precision, decoding and a whole-sequence pass round differently: two signals, not one.
        signals |= {"entropy": entropy} | ({"logprobs": logprobs} if exact else {})
    columns = {"data_completion" if key == "completion" else key: [row[key] for row in examples] for key in examples[0]}
    ids, tokenizer, weights = rollouts.unpad(rollouts.response_ids), policy.tokenizer, policy.weight_sample().cpu()
    columns["completion"] = ids if tokenizer is None else tokenizer.batch_decode(ids, skip_special_tokens=True)

    def while_unchanged() -> "Policy | None":
        return policy if torch.equal(weights, policy.weight_sample().cpu()) else None

    rollouts = dataclasses.replace(
        rollouts.to(policy.device), origin=Origin(tokenizer, {"policy": while_unchanged}, limit)
    )
    return rollouts.with_signals(**signals).with_columns(**columns)
