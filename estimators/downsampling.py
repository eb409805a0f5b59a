"""Modifiers that choose which responses train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import group_reduce, group_sizes, row_means
from credit.core.rollouts import Rollouts
from credit.core.stages import Modifier, Output
from credit.estimators.utils.rng import response_uniform
from credit.estimators.utils.selection import top_tokens


@dataclass(frozen=True)
class D3S(Modifier, name="d3s"):
    """Keeps the responses whose advantages vary most, and of those the tokens with the largest |A| H.

    The responses are the k highest and the N - k lowest of the batch, for the best k. The shares of responses and of
    their tokens move in a line from the first values to the final ones over the run's steps. Outside training they are
    the first. The rest leave the loss and its denominator.
    """

    paper = "2509.22115"
    evidence = "our reading of a summary"

    responses: float = 0.25
    final_responses: float = 1.0
    tokens: float = 0.05
    final_tokens: float = 0.2
    _run: dict[str, int] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check(self) -> None:
        require(
            all(0 < share <= 1 for share in self.settings().values()), "d3s: each share must be above 0, and at most 1."
        )

    @property
    def needs(self) -> Sequence[str]:
        return ("entropy",)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        progress = min(1, self._run["done"] / max(1, self._run["steps"] - 1)) if self._run else 0
        responses, tokens = (
            first + progress * (final - first)
            for first, final in ((self.responses, self.final_responses), (self.tokens, self.final_tokens))
        )
        rows, kept = so_far.loss_mask.any(-1), torch.zeros_like(so_far.loss_mask)
        if rows.any():
            advantages = row_means(so_far.advantages, so_far.loss_mask)
            order = _ranked(advantages, rollouts, 0)
            order, count = order[rows[order]], max(1, round(responses * int(rows.sum())))
            chosen = order[_most_varied(advantages[order], count)]
            kept[chosen] = so_far.loss_mask[chosen]
            scores = so_far.advantages.abs() * rollouts.signals["entropy"]
            kept = top_tokens(scores, kept, max(1, round(tokens * int(kept.sum()))), rollouts)
        return Output(so_far.advantages, loss_mask=kept)

    def start(self, models: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        require(settings["steps"] > 0, "d3s follows a schedule over the run's steps. Set max_steps.")
        self._run.update(done=0, steps=settings["steps"])
        return {}

    def update(self, credit: Credit) -> None:
        self._run["done"] += 1

    def state_dict(self) -> Mapping[str, Tensor]:
        return {name: torch.tensor(value) for name, value in self._run.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._run.update(done=int(state["done"]))


@dataclass(frozen=True)
class PolicyFilter(Modifier, name="policy_filter"):
    """Trains on responses drawn by their rewards, for a reward model that is best trusted at its extremes.

    The paper's methods make `draws` draws from each group, by rank: "best" always takes the first, "best_worst" the
    first or the last, and "best_random" the first half of the time. verl's draw the batch's size from the whole batch:
    "pow" by |R|^power, "max_min" its highest and lowest, "max_random" the highest four times as often as others.
    A <- A times the number of draws, and a response never drawn leaves the loss. Detail: `draw_weight`.
    """

    paper = "2409.06957"
    evidence = "follows the paper; verl's variants match verl"

    method: Literal["best_random", "best_worst", "best", "pow", "max_min", "max_random"] = "best_random"
    draws: int = 2
    power: float = 2.0
    seed: int = 0

    def check(self) -> None:
        require(self.draws >= 1 and self.power >= 0, "policy_filter: draws must be at least 1, and power at least 0.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        by_rank, weights = self.method.startswith("best"), self._weights(rollouts, so_far.outcomes)
        pools = rollouts.groups if by_rank else torch.zeros_like(rollouts.groups)
        uniform = response_uniform(rollouts, self.seed, 5, self.draws if by_rank else len(rollouts))
        races = (weights + (0 if by_rank else 1e-8))[
            :, None
        ] / -uniform.log()  # the highest wins, with its weight's share
        counts = (races == group_reduce(races, pools, "amax")).sum(-1, keepdim=True)
        return Output(
            counts * so_far.advantages, (counts > 0).expand_as(so_far.loss_mask), None, {"draw_weight": weights}
        )

    def _weights(self, rollouts: Rollouts, rewards: Tensor) -> Tensor:
        highest, lowest = rewards == rewards.max(), rewards == rewards.min()
        if not self.method.startswith("best"):
            weights = {
                "pow": rewards.abs() ** self.power,
                "max_min": highest | lowest,
                "max_random": 0.1 + 0.3 * highest,
            }
            return weights[self.method].double()
        places = _ranked(rewards, rollouts, self.seed).argsort()
        best, worst = (places == group_reduce(places, rollouts.groups, end) for end in ("amax", "amin"))
        others = {
            "best": best,
            "best_worst": worst,
            "best_random": ~best / (group_sizes(rollouts.groups) - 1).clamp(min=1),
        }
        return (best.double() + others[self.method]) / 2


def _ranked(values: Tensor, rollouts: Rollouts, seed: int) -> Tensor:
    """The rows from the lowest value up. Ties fall at random, by content."""
    order = response_uniform(rollouts, seed, 4, 1)[:, 0].argsort(stable=True)
    return order[values[order].argsort(stable=True)]


def _most_varied(rising: Tensor, count: int) -> Tensor:
    """The places of the `count` values with the largest variance."""
    powers = torch.stack([rising, rising.square()]).double()
    lows, highs = (F.pad(each[:, :count].cumsum(-1), (1, 0)) for each in (powers, powers.flip(1)))
    means, squares = (lows + highs.flip(1)) / count
    low = int((squares - means.square()).round(decimals=9).argmax())
    places = torch.arange(len(rising), device=rising.device)
    return torch.cat([places[:low], places[len(rising) - count + low :]])
