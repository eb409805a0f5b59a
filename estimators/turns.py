"""Credit across the turns of an episode. Turns are the signal `turn`, or else the runs of actions."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import (
    centre,
    compact,
    discounted_sums,
    divide_by_std,
    group_reduce,
    last_index_plus_one,
    lexical_ranks,
    row_means,
    uncompact,
    whiten,
)
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, read_by
from credit.core.stages import Baseline, Output
from credit.estimators.returns import Discounted
from credit.estimators.utils.logits import on_actions
from credit.estimators.utils.segments import changes, following, last_of_each, to_tokens, totals_by, turn_numbers


@dataclass(frozen=True)
class GiGPO(Discounted, name="gigpo"):
    """An episode against its group, plus each turn against the group's turns from the same state.

    With G the discounted return from a turn, and norm(x) = x - mean, over the deviation if `divide_by_std`:

        A = norm(R in the group) + step_weight norm(G among turns with this turn's `state`)

    A state seen once adds 0. `episode_stats` "turns" counts an episode once for each turn, as the authors' code does.
    Details: `episode_advantage` and `step_advantage`.
    """

    paper = "2505.10978"
    evidence = "matches a copy of the authors' code"

    gamma: float = 0.95
    step_weight: float = 1.0
    divide_by_std: bool = False
    episode_stats: Literal["episodes", "turns"] = "episodes"

    @property
    def needs(self) -> Sequence[str]:
        return ("state",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        ids, first, present = _turns(rollouts)
        rows, groups = present.nonzero()[:, 0], rollouts.groups
        returns = discounted_sums(totals_by(ids, so_far.token_rewards), self.gamma)[present]
        labels = (each.unique(return_inverse=True)[1] for each in (groups[rows], rollouts.signals["state"][first]))
        steps = self._norm(returns, lexical_ranks(*labels))
        by_turn = self.episode_stats == "turns"
        episodes = self._norm(so_far.totals[rows], groups[rows]) if by_turn else self._norm(so_far.totals, groups)[rows]
        episodes, steps = (to_tokens(ids, on_actions(each, present)) for each in (episodes, steps))
        details = {"episode_advantage": episodes, "step_advantage": steps}
        return Output(episodes + self.step_weight * steps, details=details)

    def _norm(self, values: Tensor, pools: Tensor) -> Tensor:
        centred = centre(values, pools)
        return divide_by_std(centred, values, pools, 1e-6) if self.divide_by_std else centred


@dataclass(frozen=True)
class AnswerLogprobs:
    """Reads, at each turn's first token, the mean log-probability of the true answer if the turn gave it there."""

    column: str = "answer"
    opening: str = ""

    def __call__(self, policy: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        require(rollouts.tokenizer is not None, "igpo encodes the answer, so it needs the policy's tokenizer=.")
        first, lead, parts = _turns(rollouts)[1], self.opening.rstrip(" "), []
        for row, cut in first.nonzero().tolist():
            answer = rollouts.columns[self.column][row]
            texts = [lead, self.opening[len(lead) :] + str(answer)]
            before, own = rollouts.tokenizer(texts, add_special_tokens=False)["input_ids"]
            require(answer is not None and own, f"igpo: episode {row} has no answer in the column {self.column!r}.")
            prompt = rollouts.prompt_ids[row, : rollouts.prompt_lengths[row]].tolist()
            parts.append((prompt + rollouts.response_ids[row, :cut].tolist() + before, own))
        values = torch.zeros(0)
        if parts:
            histories, answers = zip(*parts, strict=True)
            asked = Rollouts.from_lists(answers, [0] * len(parts), [0] * len(parts), histories)
            values = row_means(policy.read(asked, 1.0)["logprobs"], asked.action_mask).float()
        return {"answer_logprob": on_actions(values, first)}


@dataclass(frozen=True)
class IGPO(Baseline, name="igpo"):
    """Pays a turn for how much likelier it made the true answer, and the last turn the outcome.

    L[t] is the answer's mean log-probability after the history before turn t, and then `opening`. Turn t gains
    L[t + 1] - L[t], or with "prob_diff" the same of exp L. Gains and outcomes are z-scored over the group's turns,
    together or each kind apart, and A is their discounted sum from that turn on. Detail: `gain`.
    """

    paper = "2510.14967"
    evidence = "matches a copy of the authors' revised code"

    gain: Literal["log_prob_diff", "prob_diff"] = "log_prob_diff"
    normalization: Literal["separate", "joint"] = "separate"
    gamma: float = 1.0
    divide_by_std: bool = True
    column: str = "answer"
    opening: str = ""

    def check(self) -> None:
        require(0 <= self.gamma <= 1, "igpo: gamma must be between 0 and 1.")

    @property
    def needs(self) -> Sequence[Signal]:
        return (read_by(AnswerLogprobs(self.column, self.opening), "answer_logprob", "policy"),)

    @property
    def needs_columns(self) -> Sequence[str]:
        return (self.column,)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        ids, first, present = _turns(rollouts)
        beliefs = totals_by(ids, rollouts.signals[self.needs[0].name].where(first, 0))
        beliefs, last = beliefs.exp() if self.gain == "prob_diff" else beliefs, ~F.pad(present[:, 1:], (0, 1))
        gains = (following(beliefs, present) - beliefs).where(~last, so_far.totals[:, None])
        pools = 2 * rollouts.groups.unique(return_inverse=True)[1][:, None] + last * (self.normalization == "separate")
        scores = centre(gains[present], pools[present])
        if self.divide_by_std:
            scores = scores / ((group_reduce(scores.square(), pools[present], "mean") + 1e-8).sqrt() + 1e-6)
        advantages = discounted_sums(on_actions(scores, present), self.gamma)
        return Output(to_tokens(ids, advantages), details={"gain": to_tokens(ids, gains)})


@dataclass(frozen=True)
class FinalValue:
    """Reads the critic's value after the last observation, on every token of a response that ends with one."""

    def __call__(self, critic: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        lengths, ids = rollouts.response_lengths, F.pad(rollouts.response_ids, (0, 1))
        coming = (torch.arange(ids.shape[1], device=ids.device) == lengths[:, None]) & _goes_on(rollouts)[:, None]
        longer = dataclasses.replace(
            rollouts, response_ids=ids, response_lengths=lengths + 1, action_mask=coming, signals={}
        )
        values = critic.read(longer, temperature)["values"].sum(-1, keepdim=True)
        return {"final_value": values.expand_as(rollouts.action_mask)}


@dataclass(frozen=True)
class TurnCritic(Discounted):
    """With `bootstrap`, an episode that was cut off after an observation ends on the critic's value there, not on 0."""

    lam: float = 0.95
    whiten: bool = True
    bootstrap: bool = True

    def check(self) -> None:
        super().check()
        require(0 <= self.lam <= 1, f"{self.name}: lam must be between 0 and 1.")

    @property
    def needs(self) -> Sequence[str | Signal]:
        return ("values", read_by(FinalValue(), "final_value", "critic")) if self.bootstrap else ("values",)

    def final_values(self, rollouts: Rollouts) -> Tensor | float:
        if not self.bootstrap:
            return 0.0
        return row_means(rollouts.signals["final_value"], rollouts.action_mask).where(_goes_on(rollouts), 0)[:, None]


@dataclass(frozen=True)
class POAD(TurnCritic, name="poad"):
    """GAE over tokens that discounts between turns and not inside them, so a long action is not punished.

    With g = gamma on a turn's last token, and otherwise 1:

        delta[t] = r[t] + g V[t + 1] - V[t]          A[t] = delta[t] + g lam A[t + 1]
    """

    paper = "2405.15821"
    evidence = "matches the authors' code"

    gamma: float = 0.95

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask, ids = rollouts.action_mask, turn_numbers(rollouts)
        ends, present = compact(last_of_each(ids).int(), mask), compact(mask.int(), mask)
        values = compact(rollouts.signals["values"].double(), mask)
        discounts, later = self.gamma ** ends.double(), following(values, present > 0, self.final_values(rollouts))
        sums, factors = compact(so_far.token_rewards, mask) + discounts * later - values, self.lam * discounts
        for shift in (2**power for power in range((mask.shape[1] - 1).bit_length())):  # each round doubles the reach
            sums = sums + factors * F.pad(sums[:, shift:], (0, shift))
            factors = factors * F.pad(factors[:, shift:], (0, shift))
        advantages, targets = uncompact(sums, mask), uncompact(sums + values, mask)
        return Output(whiten(advantages, mask) if self.whiten else advantages, value_targets=targets)


@dataclass(frozen=True)
class TurnGAE(TurnCritic, name="turn_gae"):
    """GAE over turns, each valued before its first token and paid its tokens' rewards, as in VL-DAC.

    A is whitened over the batch's turns, and copied to their tokens. Every token's value learns its turn's return.
    """

    paper = "2508.04280"
    evidence = "matches the authors' code"

    gamma: float = 0.9

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        ids, first, present = _turns(rollouts)
        values = totals_by(ids, rollouts.signals["values"].where(first, 0))
        later = following(values, present, self.final_values(rollouts))
        deltas = totals_by(ids, so_far.token_rewards) + self.gamma * later - values
        advantages = discounted_sums(deltas, self.gamma * self.lam)
        targets = to_tokens(ids, advantages + values)
        return Output(to_tokens(ids, whiten(advantages, present) if self.whiten else advantages), value_targets=targets)


def _turns(rollouts: Rollouts) -> tuple[Tensor, Tensor, Tensor]:
    """[B, T] each: the actions' turns; each turn's first token; and in column k, whether there is a turn k."""
    ids = turn_numbers(rollouts)
    first = changes(ids, rollouts.action_mask)
    return ids, first, totals_by(ids, first) > 0


def _goes_on(rollouts: Rollouts) -> Tensor:
    return rollouts.truncated & (last_index_plus_one(rollouts.action_mask) < rollouts.response_lengths)
