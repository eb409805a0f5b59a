"""Models that are made of the policy in training. Any role may name one in place of a model. See docs/teachers.md."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.chain import under_prefix
from credit.core.errors import require
from credit.core.parsing import parse
from credit.policy import Policy

_COPY = re.compile(r"policy|reference|(copy|ema)\(.*\)")


@dataclass(frozen=True)
class PolicyCopy:
    """The live `policy`, the starting one (`reference`), `copy(every=N)` or `ema(rate=R)`.

    After every `every` steps, the last two take teacher <- (1 - rate) teacher + rate policy.
    """

    kind: Literal["policy", "reference", "copy", "ema"]
    every: int = 1
    rate: float = 1.0

    @classmethod
    def named(cls, source: Any) -> "PolicyCopy | None":
        """None if `source` names no such thing."""
        if not (isinstance(source, str) and _COPY.fullmatch(source)):
            return None
        ((kind, settings),) = parse(source)
        if kind == "copy":
            is_valid = settings.keys() == {"every"} and type(settings["every"]) is int and settings["every"] >= 1
            require(is_valid, f"Cannot read {source}. Write the steps between copies, as in copy(every=20).")
        if kind == "ema":
            is_valid = (
                settings.keys() == {"rate"} and type(settings["rate"]) in (int, float) and 0 < settings["rate"] <= 1
            )
            require(
                is_valid, f"Cannot read {source}. Write the policy's share, above 0 and up to 1, as in ema(rate=0.05)."
            )
        return cls(kind, **settings)  # type: ignore[arg-type]

    def make(self, models: Mapping[str, Any]) -> Policy:
        policy = models["policy"]
        if self.kind == "policy":
            return policy
        if self.kind == "reference":
            return models.get("reference") or policy.frozen_copy()
        return Follower(policy, self.every, self.rate)


class Follower(Policy):
    """A copy of the policy that follows it. It shares the weights that do not train."""

    def __init__(self, policy: Policy, every: int, rate: float) -> None:
        frozen = policy.frozen_copy()
        super().__init__(frozen.model, frozen.tokenizer)
        self.network = frozen.network
        self.cost_meter = policy.cost_meter
        self._every = every
        self._rate = rate
        self._steps_followed = 0
        self._leaders = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
        own = dict(self.model.named_parameters())
        self._weights = {name: own[name].detach() for name in self._leaders}
        # In half precision, a small share of a small difference would be rounded away.
        self._averages = {name: weight if rate == 1 else weight.float() for name, weight in self._weights.items()}

    @torch.no_grad()
    def follow(self, steps_done: int) -> None:
        """Call it before each step. A second call with the same number does nothing."""
        if steps_done > self._steps_followed and steps_done % self._every == 0:
            for name, average in self._averages.items():
                average.lerp_(self._leaders[name].to(average.dtype), self._rate)
                self._weights[name].copy_(average)
        self._steps_followed = steps_done

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"weights/{name}": average for name, average in self._averages.items()}
        return state | {"steps_followed": torch.tensor(self._steps_followed)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._steps_followed = int(state["steps_followed"])
        for name, average in self._averages.items():
            self._weights[name].copy_(average.copy_(state[f"weights/{name}"]))


class Followers:
    """Those among a run's models."""

    def __init__(self, models: Mapping[str, Any]) -> None:
        self._by_role = {role: model for role, model in models.items() if isinstance(model, Follower)}

    def follow(self, steps_done: int) -> None:
        for follower in set(self._by_role.values()):
            follower.follow(steps_done)

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for role, follower in self._by_role.items():
            state |= {f"model/{role}/{name}": value for name, value in follower.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for role, follower in self._by_role.items():
            own_state = under_prefix(state, f"model/{role}/")
            require(own_state, f"The checkpoint has no weights for the {role}. Resume with the {role} that it had.")
            follower.load_state_dict(own_state)
