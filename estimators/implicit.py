"""Token rewards that are the log-ratio of a trained language model to its reference. Both are read at temperature 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import centre, group_reduce, group_sizes, on_last_token, returns_to_go, whiten
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal
from credit.core.stages import Baseline, Output, RewardStage
from credit.estimators.utils.shaping import unit_sums
from credit.text.units import number_units

DPO = (
    Signal("dpo_logprobs", model="dpo", temperature=1.0),
    Signal("dpo_ref_logprobs", model="dpo_reference", temperature=1.0, otherwise="reference"),
)
PRM = (
    Signal("prm_logprobs", model="prm", temperature=1.0),
    Signal("prm_ref_logprobs", model="reference", temperature=1.0),
)


def log_ratio(rollouts: Rollouts, pair: Sequence[Signal]) -> Tensor:
    trained, reference = (rollouts.signals[signal.name].double() for signal in pair)
    return (trained - reference).where(rollouts.action_mask, 0)


@dataclass(frozen=True)
class DPOReward(RewardStage, name="dpo_reward"):
    """Adds a DPO model's implicit reward to each token.

    r[t] = beta (log dpo(token) - log reference(token)), cut to +-`clip`. For the optimal policy it is the true reward
    shaped by the value function, and sums to R - V(prompt). `placement` gathers it on the last token of each
    sentence or of the response, as in RTO's ablations, or of each run of so many tokens. Detail: `dpo_reward`.
    """

    paper = "2404.12358"
    evidence = "matches the code of RTO's authors"

    beta: float = 0.1
    clip: float | None = None
    placement: Literal["token", "sentence", "last"] | int = "token"

    def check(self) -> None:
        require(self.beta >= 0, "dpo_reward: beta must be at least 0.")
        require(self.clip is None or self.clip > 0, "dpo_reward: clip must be above 0. For no clipping, use none.")
        require(isinstance(self.placement, str) or self.placement >= 1, "dpo_reward: placement must be 1 or more.")

    @property
    def needs(self) -> Sequence[Signal]:
        return DPO

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        rewards = self.beta * log_ratio(rollouts, DPO)
        if self.clip is not None:
            rewards = rewards.clamp(-self.clip, self.clip)
        if self.placement == "last":
            rewards = on_last_token(rewards.sum(-1), rollouts.action_mask)
        elif self.placement != "token":
            if self.placement == "sentence":
                units = number_units(rollouts, "sentences")
            else:
                units = ((rollouts.action_mask.cumsum(-1) - 1) // self.placement).where(rollouts.action_mask, -1)
            later = F.pad(units.where(units >= 0, units.shape[1])[:, 1:], (0, 1), value=units.shape[1])
            rewards = unit_sums(rewards, units).where(later.flip(1).cummin(1).values.flip(1) != units, 0)
        return Output(rewards, details={"dpo_reward": rewards})


@dataclass(frozen=True)
class PRIME(Baseline, name="prime"):
    """RLOO plus process rewards from a language model that learns the outcomes as training goes.

    q is that model's log-ratio to the reference, and a group has K responses.

        p = q / (1e-6 + the batch's largest |sum over s >= t of q[s]|)          if batch_norm
        c[i, t] = (K p[i, t] - sum_j mean(p[j])) / (K - 1)
        A = whiten(returns of c by process_gamma + returns of the RLOO outcome by outcome_gamma)

    After estimating, the model takes one step at `lr` (by default twice the policy's) on the cross-entropy of
    sigmoid(beta sum q) against R. Groups of one, and those whose mean outcome is outside `min_accuracy` to
    `max_accuracy`, stay out of all this and of the loss. Details: `process_reward` (p) and `returns`.
    """

    paper = "2502.01456"
    evidence = "matches the authors' code"

    beta: float = 0.05
    batch_norm: bool = True
    granularity: Literal["token", "whole"] = "token"
    process_gamma: float = 1.0
    outcome_gamma: float = 1.0
    min_accuracy: float | None = None
    max_accuracy: float | None = None
    lr: float | None = None
    _learnt: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check(self) -> None:
        for key in ("process_gamma", "outcome_gamma"):
            require(0 <= getattr(self, key) <= 1, f"prime: {key} must be between 0 and 1.")
        require(self.beta > 0 and (self.lr or 0) >= 0, "prime: beta must be above 0, and lr at least 0.")
        require((self.min_accuracy or 0) <= (self.max_accuracy or 1), "prime: min_accuracy exceeds max_accuracy.")

    @property
    def needs(self) -> Sequence[Signal]:
        return PRM

    @property
    def makes_models(self) -> Sequence[str]:
        return ("prm",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        groups, sizes = rollouts.groups, group_sizes(rollouts.groups)[:, None]
        mask = rollouts.action_mask & self._kept(so_far.outcomes, groups)[:, None]
        process = log_ratio(rollouts, PRM).where(mask, 0)
        if self.granularity == "whole":
            process = on_last_token(process.sum(-1), mask)
        if self.batch_norm:
            process = process / (returns_to_go(process, mask, 1.0).abs().max() + 1e-6)
        means = group_reduce(process.sum(-1) / mask.sum(-1).clamp(min=1), groups, "sum")[:, None]
        others = (sizes - 1).clamp(min=1)
        outcomes = on_last_token(centre(so_far.totals, groups), mask) * sizes / others
        returns = returns_to_go((sizes * process - means) / others, mask, self.process_gamma)
        returns = returns + returns_to_go(outcomes, mask, self.outcome_gamma)
        return Output(whiten(returns, mask), loss_mask=mask, details={"process_reward": process, "returns": returns})

    def loss(self, log_ratios: Tensor, outcomes: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.beta * log_ratios.sum(-1), outcomes.to(log_ratios.dtype))

    def start(self, models: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        require(settings["group_size"] >= 2, "prime compares a response with its group's others. Raise group_size.")
        self._learnt["prm"] = models["policy"].trainable_copy(
            2 * settings["lr"] if self.lr is None else self.lr,
            gradient_checkpointing=settings["gradient_checkpointing"],
        )
        return self._learnt

    def update(self, credit: Credit) -> None:
        scored = credit[~credit.outcomes.isnan()]
        require(
            ((scored.outcomes >= 0) & (scored.outcomes <= 1)).all(),
            "prime learns outcomes as probabilities, but some are outside 0 to 1. Rescale the reward.",
        )
        kept = scored[self._kept(scored.outcomes, scored.rollouts.groups)]
        rollouts = kept.rollouts
        if rollouts.action_mask.any():
            own, reference = (rollouts.signals[signal.name] for signal in PRM)
            self._learnt["prm"].step(
                rollouts,
                {"logprobs": own},
                lambda now: self.loss((now["logprobs"] - reference).where(rollouts.action_mask, 0), kept.outcomes),
            )

    def state_dict(self) -> Mapping[str, Tensor]:
        return self._learnt["prm"].state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._learnt["prm"].load_state_dict(state)

    def _kept(self, outcomes: Tensor, groups: Tensor) -> Tensor:
        accuracy = group_reduce(outcomes, groups, "mean")
        lowest, highest = self.min_accuracy, self.max_accuracy
        kept = (group_sizes(groups) > 1) & (accuracy >= (-torch.inf if lowest is None else lowest - 1e-9))
        return kept & (accuracy <= (torch.inf if highest is None else highest + 1e-9))
