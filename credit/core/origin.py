"""`Origin`: what made a batch, so that an estimator can read it without being handed it again."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Origin:
    """Kept in memory only. A deep copy or a pickle lets go of the models.

    Attributes:
        getters: by role, what returns the model, or None once it is no longer the one that made the batch.
        max_new_tokens: the sampler's limit.
        from_reward: the signals that were computed by reading the reward.
    """

    tokenizer: Any = None
    getters: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    max_new_tokens: int | None = None
    from_reward: frozenset[str] = frozenset()

    def models(self) -> dict[str, Any]:
        models = {role: get() for role, get in self.getters.items()}
        return {role: model for role, model in models.items() if model is not None}

    def with_model(self, role: str, model: Any) -> "Origin":
        return dataclasses.replace(self, getters={**self.getters, role: lambda: model})

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.tokenizer, {}, self.max_new_tokens, self.from_reward)
