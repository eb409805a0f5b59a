"""The papers' objectives. Importing this package registers each under its name."""

from credit.estimators.objectives import (
    distill,
    distribution,
    likelihood,
    paired,
    per_response,
    ratio,
    targeted_kl,
    token_selective,
)

__all__ = ["distill", "distribution", "likelihood", "paired", "per_response", "ratio", "targeted_kl", "token_selective"]
