"""Objectives: how advantages become a loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from credit.core.errors import require
from credit.core.registry import Named, Registry
from credit.core.result import Credit
from credit.core.signals import Signal

KLEstimator = Literal["k1", "k2", "k3"]


@dataclass(frozen=True)
class Tokens:
    """N tokens of one optimiser step, flat. Only `logprobs` and `entropy` carry a gradient.

    Attributes:
        logprobs, entropy: [N], under the weights being trained.
        old_logprobs: [N], under the weights that sampled the batch.
        advantages: [N].
        rows: [N], the response that each token belongs to.
        constants: these tokens' part of what `Objective.constants` returned.
    """

    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    rows: Tensor
    constants: Mapping[str, Tensor]

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-20, 20).exp()


@dataclass(frozen=True)
class Objective(Named):
    """loss = sum over tokens of `weights` * `token_loss`. Subclass it as a frozen dataclass and define `token_loss`.

    `weights`, `active` and `constants` see a whole optimiser step, so micro-batching cannot change the gradient.

    Attributes:
        aggregation: what the sum of token losses is divided by. "token_mean": the step's tokens. "sequence_mean":
            each response's own tokens, then the responses. "constant": responses * `max_length`. "sequence_sum":
            responses. A response with no token in the loss mask is not counted by "sequence_mean".
        max_length: for "constant". The trainer sets it to `max_new_tokens` if it is left out.
    """

    registry = Registry("objective", "credit.estimators", "credit.objectives")
    # False if a token's loss reads other tokens. It is then given whole responses, and the head takes four matmuls.
    local: ClassVar[bool] = True
    several_passes: ClassVar[bool] = False  # true if `passes` gives more than one

    aggregation: Literal["token_mean", "sequence_mean", "constant", "sequence_sum"] = "token_mean"
    max_length: int | None = None

    @property
    def needs(self) -> Sequence[str | Signal]:
        return ()

    def passes(self, credit: Credit) -> Sequence[Credit]:
        """What to train on, in turn. Each gets all of a batch's epochs and minibatches."""
        return [credit]

    def weights(self, mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """[B, T]: each token's share of the loss, given the step's loss mask."""
        counted = mask.to(dtype)
        if self.aggregation == "token_mean":
            return counted / mask.sum().clamp(min=1)
        if self.aggregation == "sequence_mean":
            return counted / (mask.sum(-1, keepdim=True) * mask.any(-1).sum()).clamp(min=1)
        if self.aggregation == "sequence_sum":
            return counted / len(mask)
        require(self.max_length and self.max_length > 0, "aggregation='constant' needs a positive max_length.")
        return counted / (len(mask) * (self.max_length or 1))

    def active(self, credit: Credit) -> Tensor:
        """[B, T]: the tokens whose loss or gradient can be non-zero. The rest are never computed."""
        return credit.loss_mask

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        """Further [B, T] tensors that `token_loss` reads."""
        return {}

    def token_loss(self, tokens: Tokens) -> Tensor:
        """[N] losses, to be minimised."""
        raise NotImplementedError(f"{self.name} must define token_loss(self, tokens).")

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        """[N] values to log, each averaged over the tokens that were computed."""
        return {}


@dataclass(frozen=True)
class Clip(Objective, name="clip"):
    """PPO's clipped objective (arXiv 1707.06347), with the dual clip of arXiv 1912.09729.

    With r = exp(logprobs - old_logprobs):

        loss = max(-A r, -A clip(r, 1 - eps_low, 1 + eps_high)), at most -A dual_clip where A < 0,
               + kl_coef * KL(policy || reference) - entropy_coef * entropy
    """

    eps_low: float = 0.2
    eps_high: float = 0.2
    dual_clip: float | None = None
    kl_coef: float = 0.0
    kl_estimator: KLEstimator = "k3"
    kl_clamp: float | None = 10.0
    entropy_coef: float = 0.0

    def check(self) -> None:
        require(min(self.eps_low, self.eps_high, self.kl_coef) >= 0, "eps_low, eps_high and kl_coef must be >= 0.")
        require(self.dual_clip is None or self.dual_clip > 1, "dual_clip must be above 1, or none.")
        require(self.kl_clamp is None or self.kl_clamp > 0, "kl_clamp must be positive, or none.")

    @property
    def needs(self) -> Sequence[str | Signal]:
        return ("ref_logprobs",) if self.kl_coef else ()

    def active(self, credit: Credit) -> Tensor:
        return credit.loss_mask if self.kl_coef or self.entropy_coef else credit.loss_mask & (credit.advantages != 0)

    def constants(self, credit: Credit) -> Mapping[str, Tensor]:
        return {"ref_logprobs": credit.rollouts.signals["ref_logprobs"]} if self.kl_coef else {}

    def token_loss(self, tokens: Tokens) -> Tensor:
        loss = -tokens.advantages * self.clipped_ratio(tokens)
        if self.kl_coef:
            log_ratio = tokens.logprobs - tokens.constants["ref_logprobs"]
            loss = loss + self.kl_coef * kl_estimate(log_ratio, self.kl_estimator, self.kl_clamp)
        return loss - self.entropy_coef * tokens.entropy if self.entropy_coef else loss

    def metrics(self, tokens: Tokens) -> Mapping[str, Tensor]:
        return {"clipped": (self.clipped_ratio(tokens) != tokens.ratio) & (tokens.advantages != 0)}

    def bounds(self, tokens: Tokens) -> tuple[Any, Any]:
        """How far the ratio may fall and rise: two numbers, or two [N] tensors."""
        return self.eps_low, self.eps_high

    def clipped_ratio(self, tokens: Tokens) -> Tensor:
        ratio, (low, high) = tokens.ratio, self.bounds(tokens)
        rewarded, punished = ratio.clamp(max=1 + high), ratio.clamp(min=1 - low).clamp(max=self.dual_clip or torch.inf)
        return rewarded.where(tokens.advantages > 0, punished)


def kl_estimate(log_ratio: Tensor, estimator: KLEstimator, clamp: float | None = None) -> Tensor:
    """One-sample estimates of KL(policy || reference) from d = log policy - log reference.

    k1 = d, k2 = d^2 / 2, k3 = exp(-d) + d - 1. `clamp` caps k3, which grows exponentially.
    """
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    if clamp is None:
        return torch.expm1(-log_ratio) + log_ratio
    log_ratio = log_ratio.clamp(-20, 20)
    return (torch.expm1(-log_ratio) + log_ratio).clamp(max=clamp)


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """PPO's value loss for each token: max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2."""
    error = (values - targets).square()
    if clip is not None:
        error = error.maximum((values.clamp(old_values - clip, old_values + clip) - targets).square())
    return error / 2
