"""The ground-truth credit, computed exactly or by sampling."""

from dataclasses import dataclass

from credit.core.errors import require
from credit.core.protocols import OracleMethod, PolicyLike, RewardLike
from credit.core.rollouts import Rollouts
from credit.core.stages import Output
from credit.estimators.utils.rescoring import RescoringBaseline


@dataclass(frozen=True)
class Oracle(RescoringBaseline, name="oracle"):
    """The ground-truth credit: how far each token moved the reward that the policy can expect.

    A[t] = V(prefix + token) - V(prefix). On the built-in synthetic tasks, "exact" enumerates every prefix that can
    still earn reward, and "states" merges the prefixes that reach the same state of the task's automaton. "monte_carlo"
    takes V from `samples` continuations of each prefix, for any model and reward, and adds the detail
    `standard_error`. "auto" is "states" where it applies, and otherwise "monte_carlo".
    """

    evidence = "the definition; the exact and the sampled values agree"

    method: OracleMethod = "auto"
    samples: int = 256
    seed: int = 0
    max_new_tokens: int | None = None

    def check(self) -> None:
        require(self.samples >= 2 and self.seed >= 0, "oracle: samples must be at least 2, and seed at least 0.")

    def from_models(self, rollouts: Rollouts, policy: PolicyLike, reward: RewardLike) -> Output:
        credit, errors = policy.true_credit(reward, rollouts, self.method, self.samples, self.seed, self.max_new_tokens)
        details = {} if errors is None else {"standard_error": errors.to(rollouts.device)}
        return Output(credit.to(rollouts.device), details=details)
