"""The papers' objectives. Importing this package registers each under its name."""

from credit.estimators.objectives import paired, ratio, token_selective

__all__ = ["paired", "ratio", "token_selective"]
