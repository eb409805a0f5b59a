"""Attention Based Credit: share the outcome out by where a model looked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal
from credit.core.stages import Output, RewardStage
from credit.estimators.utils.shaping import proportions, with_remainder


def read_reward_attention(reward: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
    return {"reward_attention": reward.model("Attention Based Credit")[0].attention(rollouts)}


def read_policy_attention(policy: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
    received = torch.zeros(2, *rollouts.response_ids.shape)

    def reduce(maps: Tensor) -> Tensor:
        return attention_received(maps[:, :, -maps.shape[1] :].mean(0))

    for row, values in policy.read_attention(rollouts, lambda count: [count - 1], reduce).items():
        received[:, row, : values.shape[1]] = values
    return {"policy_attention": received[0], "policy_last_attention": received[1]}


def attention_received(maps: Tensor) -> Tensor:
    """[2, T]: the attention on each token while writing the later ones, on average; and while writing the last.

    `maps[t, j]` is from position t, which writes token t + 1. Nothing is written after the last token, so it gets 0.
    """
    writing = maps[:-1].tril()
    later = torch.arange(len(writing), -1, -1, device=maps.device)
    return torch.stack([writing.sum(0) / later.clamp(min=1), writing[-1:].sum(0)])


ATTENTION = {
    "reward": Signal("reward_attention", "reward_attention", "reward", reader=read_reward_attention),
    "policy": Signal("policy_attention", "policy_attention", reader=read_policy_attention),
    "policy_last": Signal("policy_last_attention", "policy_last_attention", reader=read_policy_attention),
}


def attention_weights(rollouts: Rollouts, name: str) -> Tensor:
    attention, mask = rollouts.signals[name], rollouts.action_mask
    require((attention[mask] >= -1e-6).all(), f"The signal {name!r} is negative somewhere. Give weights, not logits.")
    return proportions(attention.clamp(min=0), mask)


@dataclass(frozen=True)
class ABC(RewardStage, name="abc"):
    """Shares the outcome among the tokens by the reward model's attention.

    a is the last layer's attention on the response, averaged over heads, from the position that the score is read at.

        w[t] = a[t] / sum(a)
        r[t] = beta R w[t] + (1 - beta) R [t is last]

    `attention="policy"` (the paper's ABC-D) takes the policy's mean attention on each token while it wrote the later
    ones, and "policy_last" (ABC-D2) that while it wrote the last. Detail: `attention_weights`.
    """

    paper = "2402.00782"
    evidence = "matches the authors' code, but for its shift of the policy's attention by one token"
    redistributes = True

    beta: float = 0.8
    attention: Literal["reward", "policy", "policy_last"] = "reward"

    def check(self) -> None:
        require(0 <= self.beta <= 1, "abc: beta must be between 0 and 1.")

    @property
    def needs(self) -> Sequence[Signal]:
        return (ATTENTION[self.attention],)

    def start(self, models: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.attention == "reward":
            models["reward"].model(self.name)
        return {}

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        weights = attention_weights(rollouts, ATTENTION[self.attention].name)
        rewards = with_remainder(self.beta * so_far.outcomes[:, None] * weights, so_far)
        return Output(rewards, details={"attention_weights": weights})


@dataclass(frozen=True)
class Uniform(RewardStage, name="uniform"):
    """Shares the outcome evenly among the tokens: the control in the ABC paper.

    r[t] = R / T.
    """

    paper = "2402.00782"
    evidence = "follows the authors' code; equals abc(beta=1) under flat attention"
    redistributes = True

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        return so_far.outcomes[:, None] * proportions(rollouts.action_mask, rollouts.action_mask)
