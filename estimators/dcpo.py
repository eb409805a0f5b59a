"""DCPO's baseline, which remembers how each prompt has gone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.ops import centre, group_std
from credit.core.rollouts import Rollouts
from credit.core.row_values import stable_number
from credit.core.stages import Baseline


@dataclass(frozen=True)
class DCPO(Baseline, name="dcpo"):
    """Blends a response's z-score in its group with that among all the visits to its prompt.

    On visit i, with a the first z-score and b the second, this visit included, A is whichever is nearer to 0 of

        ((i - 1) a + b) / i          (a + (i - 1) b) / i

    The first visit is GRPO. On later ones, a tied group gets credit for doing better or worse than before.
    """

    paper = "2509.02333"
    evidence = "matches the authors' code"

    # By prompt: visits, and the running mean and variance.
    _seen: dict[int, list[float]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        rewards, groups = so_far.totals, rollouts.groups
        visits, mean, variance = self._after(so_far).unbind(1)
        now = _divide(centre(rewards, groups), group_std(rewards, groups))
        overall = _divide(rewards - mean, variance.sqrt())
        first, second = ((visits - 1) * now + overall) / visits, (now + (visits - 1) * overall) / visits
        return first.where(first.abs() < second.abs(), second)

    def start(self, models: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        self._seen.clear()
        return {}

    def update(self, credit: Credit) -> None:
        scored = credit[~credit.outcomes.isnan()]
        for group in scored.rollouts.groups.unique():  # one at a time, since two may share a prompt
            own = scored[scored.rollouts.groups == group]
            self._seen[stable_number(own.rollouts.prompt_keys[0])] = self._after(own)[0].tolist()

    def state_dict(self) -> Mapping[str, Tensor]:
        moments = torch.tensor(list(self._seen.values()), dtype=torch.float64)
        return {"prompts": torch.tensor(list(self._seen), dtype=torch.long), "moments": moments}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._seen.clear()
        self._seen.update(zip(state["prompts"].tolist(), state["moments"].tolist(), strict=True))

    def _after(self, credit: Credit) -> Tensor:
        """[B, 3]: each row's entry of `_seen`, with its group added."""
        rewards, groups = credit.totals, credit.rollouts.groups
        held = [self._seen.get(stable_number(key), [0, 0, 0]) for key in credit.rollouts.prompt_keys]
        before, mean, variance = rewards.new_tensor(held).unbind(1)
        shift, visits = rewards - centre(rewards, groups) - mean, before + 1
        variance = (before * variance + group_std(rewards, groups).square() + before / visits * shift.square()) / visits
        return torch.stack([visits, mean + shift / visits, variance], 1)


def _divide(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale).where(scale > 0, 0)
