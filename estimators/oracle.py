"""Credit that comes from asking the reward about responses that were not sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.core.stages import Baseline, Output
from credit.estimators.utils.attributions import progress
from credit.estimators.utils.logits import Head, on_actions
from credit.estimators.utils.rng import random_uniform


@dataclass(frozen=True)
class RescoringBaseline(Baseline):
    """Reads the policy and the reward, unless the rollouts hold the answer as a signal of the stage's name."""

    @property
    def needs_models(self) -> Sequence[str]:
        return ("policy", "reward")

    @property
    def instead_of_models(self) -> Sequence[str]:
        return (self.name,)

    def ask(self, rollouts: Rollouts, policy: Any, reward: Any) -> Tensor | Output:
        raise NotImplementedError

    def apply(self, rollouts: Rollouts, so_far: Credit, policy: Any = None, reward: Any = None) -> Tensor | Output:
        self.require_plain_rewards(so_far)
        return rollouts.signals[self.name] if policy is None else self.ask(rollouts, policy, reward)

    def require_plain_rewards(self, so_far: Credit) -> None:
        require(
            torch.equal(so_far.totals, so_far.rollouts.rewards),
            f"{self.name} asks the reward itself, so it would ignore what earlier stages or supplied token rewards "
            "did to it. Remove those.",
        )


@dataclass(frozen=True)
class Oracle(RescoringBaseline, name="oracle"):
    """The true credit: how far each token moved the reward that the policy can expect.

    A[t] = V(prefix + token) - V(prefix). On the built-in synthetic tasks, "exact" lists every prefix that can still
    earn, and "states" lets one prefix stand for all that the task holds alike. "monte_carlo" takes V from `samples`
    endings of each prefix, for any model and reward, and adds the detail `standard_error`. "auto" is "states" where
    it applies, and otherwise "monte_carlo".
    """

    evidence = "the definition; the exact and the sampled values agree"

    method: Literal["auto", "exact", "states", "monte_carlo"] = "auto"
    samples: int = 256
    seed: int = 0
    max_new_tokens: int | None = None

    def check(self) -> None:
        require(self.samples >= 2 and self.seed >= 0, "oracle: samples must be at least 2, and seed at least 0.")

    def ask(self, rollouts: Rollouts, policy: Any, reward: Any) -> Output:
        credit, errors = policy.true_credit(reward, rollouts, self.method, self.samples, self.seed, self.max_new_tokens)
        details: Mapping[str, Tensor] = {} if errors is None else {"standard_error": errors.to(rollouts.device)}
        return Output(credit.to(rollouts.device), details=details)


@dataclass(frozen=True)
class Counterfactual(RescoringBaseline, name="counterfactual"):
    """Redraws one token from the policy, keeps the rest of the response, and scores it again.

    With w = 1 - p(token), a token is edited with the chance q = min(1, c w), to another drawn from the policy:

        A[t] = (w / q) (R - R with that token edited - m), or 0 if it was not

    With m = 0 that is on average R - E[R with token t redrawn], and at c = 1 it is just that draw. c is `effort`, or
    less where a response would have more than `edits` edits. With `centre`, m makes the batch's advantages sum to 0,
    as true ones do on average: the rest of a response suits the token that was sampled, so any edit tends to hurt.
    A stop token drawn in ends the response. It misses what a token does through those after it. Detail: `edited`.
    """

    evidence = "our own"

    effort: float = 2.0
    edits: int | None = None
    centre: bool = True
    seed: int = 0

    def check(self) -> None:
        require(self.effort > 0, "counterfactual: effort must be above 0.")
        require(self.edits is None or self.edits >= 1, "counterfactual: edits must be at least 1, or none.")

    def ask(self, rollouts: Rollouts, policy: Any, reward: Any) -> Output:
        others, doubt = self._redraw(rollouts, policy)
        effort = ((self.edits or torch.inf) / doubt.sum(-1, keepdim=True)).clamp(max=self.effort)
        chances = (effort * doubt).clamp(max=1)
        # Systematic sampling: each token has its chance, and a response's count is within 1 of their sum.
        start = random_uniform(rollouts, self.seed, 3).sum(-1, keepdim=True).double().frac()
        edited = (start + chances.cumsum(-1)).floor().diff(prepend=torch.zeros_like(start)) > 0

        rescore, stops = reward.rescorer(rollouts), set(policy.stop_ids.tolist())
        scores, responses = torch.zeros_like(doubt), rollouts.unpad(rollouts.response_ids)
        for row in progress(edited.any(-1).nonzero()[:, 0].tolist(), self.name, reward):
            ids, places = responses[row], edited[row].nonzero()[:, 0]
            swaps = zip(places.tolist(), others[row, places].tolist(), strict=True)
            edits = [[*ids[:place], token, *([] if token in stops else ids[place + 1 :])] for place, token in swaps]
            scores[row, places] = scores.new_tensor(rescore(row, edits))
        weights, losses = (doubt / chances).where(edited, 0), rollouts.rewards[:, None] - scores
        usual = (weights * losses).sum() / weights.sum() if self.centre and edited.any() else 0
        return Output(weights * (losses - usual), details={"edited": edited})

    def _redraw(self, rollouts: Rollouts, policy: Any) -> tuple[Tensor, Tensor]:
        """For each action, another token drawn from the policy; and the chance of any other."""
        mask, head = rollouts.action_mask, Head(rollouts, policy, self.name)
        uniform, others, doubt = random_uniform(rollouts, self.seed, 2)[mask].to(head.tokens.device), [], []
        for chunk, chances in head.chances():
            cdf = chances.scatter_(1, head.tokens[chunk, None], 0).cumsum_(-1)
            drawn = torch.searchsorted(cdf, uniform[chunk, None] * cdf[:, -1:], right=True)
            others.append(drawn[:, 0].clamp(max=head.words - 1))
            doubt.append(cdf[:, -1].double())
        return on_actions(torch.cat(others), mask), on_actions(torch.cat(doubt), mask)
