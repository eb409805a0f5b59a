"""`Recipe`: a paper as a named choice of settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """`recipe=NAME` lays the chain and `settings` over a preset's defaults. `estimator=NAME` takes the chain alone."""

    summary: str
    paper: str
    evidence: str
    estimator: str
    settings: Mapping[str, Any] = field(default_factory=dict)


def recipes() -> Mapping[str, Recipe]:
    return import_module("credit.estimators.recipes").RECIPES
