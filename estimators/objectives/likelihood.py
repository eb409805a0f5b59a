"""Objectives for text that the policy did not sample, and so have no ratio."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.objective import Aggregation, DistributionObjective, Distributions, Tokens
from credit.core.ppo import Weighted
from credit.core.settings import setting


@dataclass(frozen=True)
class Likelihood(Weighted, name="likelihood"):
    """loss = -A logprob, with no ratio and no clip. With A = 1 it is supervised fine-tuning."""

    def weight(self, tokens: Tokens) -> Tensor:
        return torch.ones_like(tokens.logprobs)

    def value(self, tokens: Tokens) -> Tensor:
        return tokens.logprobs


@dataclass(frozen=True)
class OneTokenRollouts(Likelihood, DistributionObjective, name="otr"):
    """`likelihood` - other_reward sum over the other tokens v of q(v) log p(v) (arXiv 2509.26313).

    q is the policy at the temperature of the stage `otr`, without a gradient, and that stage's A is q(token). This is
    the expectation of the paper's loss, which draws 256 tokens from q.
    """

    aggregation: Aggregation = "sequence_mean"
    other_reward: float = setting(-0.1, "the reward of a drawn token that is not the given one")

    def active(self, credit: Credit) -> Tensor:
        return credit.loss_mask

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        has_temperature = "draw_temperature" in credit.details or not credit.loss_mask.any()
        require(has_temperature, "The objective otr goes with the estimator otr. Set that, or objective=likelihood.")
        draw_temperature = credit.details.get("draw_temperature", credit.advantages)
        return {**super().constants(credit), "sharpening": credit.rollouts.temperature / draw_temperature}

    def distribution_loss(self, tokens: Tokens, distributions: Distributions) -> Tensor:
        logprobs = distributions.logprobs
        draw_probs = (logprobs.detach() * tokens.constants["sharpening"][:, None]).softmax(-1)
        other_probs = draw_probs.scatter(1, distributions.token_ids[:, None], 0)
        return self.token_loss(tokens) - self.other_reward * (other_probs * logprobs).sum(-1)
