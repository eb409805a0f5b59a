"""DECS: a charge on the tokens that a right response wrote after it had its answer."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import centre, group_std
from credit.core.rollouts import Rollouts
from credit.core.stages import Baseline, Output
from credit.estimators.utils.selection import right_answers

COLUMN = "necessary_prefix_lengths"


@dataclass(frozen=True)
class DECS(Baseline, name="decs"):
    """Compares token rewards across the group at each position, having lowered those past the necessary prefix.

    r[t] = R (1 + beta), also after the response has ended. In a right response of length L, with K necessary tokens:

        r[t] = R + beta (1 - L / max_length) for K <= t < L          A[t] = the z-score of r[t] in the group

    K is the column `necessary_prefix_lengths`, with None for nothing redundant. The paper gets it from a judge. With
    `chunk`, it is instead the first multiple of that at which the reward accepts the prefix. `max_length` defaults to
    the sampler's limit, and `threshold` works as in `ktae`. Detail: `shaped_reward`.
    """

    paper = "2509.25827"
    evidence = "matches the authors' code; finding the prefix with the reward is our own"

    beta: float = 0.1
    max_length: int | None = None
    chunk: int | None = None
    threshold: float | None = None

    def check(self) -> None:
        require(
            all(each is None or each >= 1 for each in (self.max_length, self.chunk)),
            "decs: lengths must be at least 1.",
        )

    @property
    def needs_columns(self) -> Sequence[str]:
        return () if self.chunk else (COLUMN,)

    @property
    def needs_models(self) -> Sequence[str]:
        return ("reward",) if self.chunk else ()

    def apply(self, rollouts: Rollouts, so_far: Credit, reward: Any = None) -> Output:
        limit, lengths = self.max_length or rollouts.origin.max_new_tokens or 0, rollouts.response_lengths[:, None]
        written = rollouts.action_mask.sum(-1, keepdim=True)
        require(limit >= written.max(), "decs: set max_length, to at least the longest response's length.")
        right = right_answers(so_far.outcomes, self.threshold, self.name)
        given = self._search(rollouts, right.tolist(), reward) if self.chunk else rollouts.columns[COLUMN]
        for row, each in enumerate(given):
            whole = isinstance(each, numbers.Real) and not each < 0  # NaN is a table's None
            require(each is None or whole, f"decs: {COLUMN}[{row}] is {each!r}. Give a number of tokens, or None.")
        needed = so_far.totals.new_tensor([torch.nan if each is None else each for each in given])[:, None]
        places, totals = torch.arange(rollouts.action_mask.shape[1], device=rollouts.device), so_far.totals[:, None]
        redundant = right[:, None] & (places >= needed) & (places < lengths)
        rewards = (totals + self.beta * (1 - written.double() / limit)).where(redundant, totals * (1 + self.beta))
        scores = centre(rewards, rollouts.groups) / (group_std(rewards, rollouts.groups) + 1e-6)
        return Output(scores, details={"shaped_reward": rewards})

    def _search(self, rollouts: Rollouts, right: Sequence[bool], reward: Any) -> list[int | None]:
        rescore, found = reward.rescorer(rollouts), list[int | None]()
        for row, ids in enumerate(rollouts.unpad(rollouts.response_ids)):
            cuts = range(self.chunk or 1, len(ids) if right[row] else 0, self.chunk or 1)
            bar = float(rollouts.rewards[row]) - 1e-9 if self.threshold is None else self.threshold
            scores = rescore(row, [ids[:cut] for cut in cuts])
            found.append(next((cut for cut, score in zip(cuts, scores, strict=True) if score > bar), None))
        return found
