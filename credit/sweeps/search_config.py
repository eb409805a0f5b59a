"""The settings of `credit search`. This imports nothing heavy, so that its help comes at once."""

from dataclasses import dataclass

from credit.core.errors import require
from credit.core.settings import coerce_fields, setting


@dataclass(frozen=True)
class SearchConfig:
    """The keys of `credit search` beside those of `credit train`."""

    signals: tuple[str, ...] = setting(
        ("shap", "lime", "attention"), "the weights of mix to search; the sparse reward has the rest"
    )
    trials: int = setting(25, "how many runs to train in all")
    random_trials: int = setting(5, "how many of them come before the Gaussian process is used")

    def __post_init__(self) -> None:
        coerce_fields(self, "Bad setting")
        require(0 < len(self.signals) == len(set(self.signals)), "signals must name at least one, and each once.")
        require(min(self.trials, self.random_trials) >= 1, "trials and random_trials must be at least 1.")
