"""Token rewards from an explanation of the reward. `attributions.py` computes the explanations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

import torch

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import on_last_token
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, read_by
from credit.core.stages import Output, RewardStage
from credit.estimators.attention_credit import ATTENTION, attention_weights
from credit.estimators.utils.attributions import (
    Game,
    GradientIntegrals,
    LimeWeights,
    Omissions,
    PrefixGains,
    ShapleyValues,
)
from credit.estimators.utils.shaping import softmax_weights, with_remainder
from credit.text.units import Unit

_READERS: dict[str, Any] = {
    "shap": ShapleyValues,
    "lime": LimeWeights,
    "integrated_gradients": GradientIntegrals,
    "red": PrefixGains,
    "leave_one_out": Omissions,
}


@dataclass(frozen=True)
class Explained(RewardStage):
    """Mixes explanations phi_k by weights W_k, which sum to at most 1. W_0 is the rest.

        "signed":   r[t] = sum_k W_k phi_k[t] + W_0 R [t is last]
        "softmax":  r[t] = R (sum_k W_k softmax(phi_k)[t] + W_0 [t is last])

    With `keep_sum`, the last token also takes whatever the signed rewards lack of R. Each phi is a detail.
    """

    redistributes = True

    players: Unit = "tokens"
    placeholder: str | None = None
    shaping: Literal["signed", "softmax"] = "signed"
    keep_sum: bool = True

    def weights(self) -> Mapping[str, float]:
        raise NotImplementedError

    def check(self) -> None:
        weights, settings = self.weights().values(), self.settings()
        require(
            min(weights) >= 0 and sum(weights) <= 1 + 1e-9,
            f"{self.name}: {'beta' if 'beta' in settings else 'the weights and their sum'} must be between 0 and 1.",
        )
        for key, lowest in {"budget": 1, "seed": 0, "ridge": 0, "kernel_width": 1e-3}.items():
            require(settings.get(key, lowest) >= lowest, f"{self.name}: {key} must be at least {lowest}.")

    @property
    def needs(self) -> Sequence[Signal]:
        return list(self._signals().values())

    def start(self, models: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        for signal in self.needs:
            if not isinstance(signal.reader, Game):
                models["reward"].model(self.name)
            elif self.players == "tokens":
                signal.reader.require_room(settings["max_new_tokens"])
        return {}

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask, outcomes, weights = rollouts.action_mask, so_far.outcomes, self.weights()
        rewards, details = on_last_token((1 - sum(weights.values())) * outcomes, mask), {}
        for name, signal in self._signals().items():
            details[signal.quantity] = values = rollouts.signals[signal.name]
            if self.shaping == "softmax":
                values = outcomes[:, None] * softmax_weights(values, mask)
            elif name == "attention":  # which has no sign or scale of its own
                values = outcomes[:, None] * attention_weights(rollouts, signal.name)
            rewards = rewards + weights[name] * values.to(torch.float64)
        return Output(with_remainder(rewards, so_far) if self.keep_sum else rewards, details=details)

    def _signals(self) -> dict[str, Signal]:
        signals, settings = {}, self.settings()
        for name in (name for name, weight in self.weights().items() if weight):
            if name == "attention":
                signals[name] = ATTENTION["reward"]
            else:
                shared = {
                    field.name: settings[field.name] for field in fields(_READERS[name]) if field.name in settings
                }
                signals[name] = read_by(_READERS[name](**shared), _READERS[name].quantity, "reward")
        return signals


@dataclass(frozen=True)
class OneExplanation(Explained):
    explanation: ClassVar[str]

    beta: float = 1.0

    def weights(self) -> Mapping[str, float]:
        return {self.explanation: self.beta}


@dataclass(frozen=True)
class Shap(OneExplanation, name="shap"):
    """Pays each token its Shapley value in the reward, through the shap library.

    phi[t] = sum over S without t of (v(S + t) - v(S)) / (n C(n - 1, |S|)), which sums to R - v(nothing). It takes
    at most `budget` evaluations a response, and at least 2 n + 1 for n players. See `Explained` for the shaping.
    """

    paper = "2504.16272"
    evidence = "the values match the shap library; the shaping is our reading of a summary"
    explanation = "shap"

    budget: int = 128
    seed: int = 0


@dataclass(frozen=True)
class Lime(OneExplanation, name="lime"):
    """Pays each token its weight in a local linear model of the reward, through captum.

    phi minimises sum over `budget` samples S of closeness(S) (v(S) - phi_0 - sum of phi in S)^2 + ridge |phi|^2.
    See `Explained` for the shaping.
    """

    paper = "2504.16272"
    evidence = "the weights match the lime library; the shaping is our reading of a summary"
    explanation = "lime"

    budget: int = 128
    seed: int = 0
    kernel_width: float = 25.0
    ridge: float = 1.0


@dataclass(frozen=True)
class IntegratedGradients(OneExplanation, name="integrated_gradients"):
    """Pays each token its integrated gradient in the reward model, through captum.

    phi[t] = (x[t] - b) . the mean of dR/dx[t] on the path from b to x, at `budget` points. x is the word embedding.
    See `Explained` for the shaping.
    """

    paper = "1703.01365"
    evidence = "follows the paper, through captum; using it as a reward is our own"
    explanation = "integrated_gradients"

    budget: int = 32


@dataclass(frozen=True)
class RED(OneExplanation, name="red"):
    """Pays each token the change that it made to the score of the prefix.

    r[t] = beta (S[t] - S[t - 1]) + (1 - beta) R [t is last], which sums to R - beta S[0] unless `keep_sum`.
    """

    paper = "2411.08302"
    evidence = "our reading of a summary"
    explanation = "red"

    keep_sum: bool = False


@dataclass(frozen=True)
class LeaveOneOut(OneExplanation, name="leave_one_out"):
    """Pays each token what the reward loses without it.

    r[t] = R - R without token t, which takes a reward call for each player. See `Explained` for the shaping.
    """

    evidence = "our own; equals the Shapley value where the reward is a sum"
    explanation = "leave_one_out"

    keep_sum: bool = False


@dataclass(frozen=True)
class Mix(Explained, name="mix"):
    """Mixes SHAP, LIME, attention and the sparse reward by weights, which `credit search` can choose.

    See `Explained`. The weights default to 0, and the sparse reward has the rest.
    """

    paper = "2504.16272"
    evidence = "our reading of a summary"

    shaping: Literal["signed", "softmax"] = "softmax"
    shap: float = 0.0
    lime: float = 0.0
    attention: float = 0.0
    budget: int = 128
    seed: int = 0

    def weights(self) -> Mapping[str, float]:
        return {"shap": self.shap, "lime": self.lime, "attention": self.attention}
