"""The papers' objectives. Importing this package registers each under its name."""

from credit.estimators.objectives import distill, paired, ratio, targeted_kl, token_selective

__all__ = ["distill", "paired", "ratio", "targeted_kl", "token_selective"]
