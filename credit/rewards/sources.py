"""Turns what names a reward into a function, and finds the columns that it reads."""

from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from credit.core.errors import likely_meant, require, unknown
from credit.core.user_code import load_object
from credit.rewards import functions
from credit.rewards.reward_model import RewardModel
from credit.rewards.verl_signature import GROUND_TRUTH_COLUMNS, VerlReward, has_verl_signature
from credit.text.prompts import find_column

# The rewards that a name is enough for, each with its module.
_BUILT_IN = {"math_answer": "credit.rewards.math_answer", "answer_format": "credit.tasks.gsm8k"}


def names_model(source: Any) -> bool:
    """Return whether a reward is a model that has yet to be loaded."""
    is_name = isinstance(source, str | Path) and source not in _BUILT_IN
    return is_name and ".py:" not in str(source) and not str(source).endswith(".py")


def refuse_misspelt(source: Any, task_rewards: Collection[str]) -> None:
    """Raise for a likely typo of a reward's name, which would otherwise be looked for on the hub."""
    known = {*_BUILT_IN, *task_rewards}
    is_bare_name = names_model(source) and str(source).isidentifier() and not Path(source).exists()
    if is_bare_name and source not in known and likely_meant(source, known):
        raise unknown("reward", source, known)


def columns_named(sources: Sequence[Any], columns: Collection[str]) -> tuple[dict[str, str], set[str]]:
    """Return those of `columns` that a function requires, each with that function's name; and all that any names."""
    required: dict[str, str] = {}
    named: set[str] = set()
    for source in sources:
        if names_model(source) or isinstance(source, torch.nn.Module | RewardModel):
            continue
        function = load_function(source, label=None, device=None)
        if isinstance(function, VerlReward):
            is_required = dict.fromkeys(GROUND_TRUTH_COLUMNS, function.needs_ground_truth)
        else:
            is_required = functions.named_parameters(function)
        for parameter, needed in is_required.items():
            column = find_column(parameter, columns)
            if column is not None:
                named.add(column)
                if needed:
                    required[column] = getattr(function, "__name__", type(function).__name__)
    return required, named


def load_function(source: Any, label: str | None, device: torch.device | None) -> Callable[..., Any]:
    if isinstance(source, str) and source in _BUILT_IN:
        return getattr(import_module(_BUILT_IN[source]), source)
    if isinstance(source, str | Path):
        name = str(source)
        source = RewardModel(name, label=label, device=device) if names_model(name) else load_object(name)
    if isinstance(source, torch.nn.Module):
        source = RewardModel(source, label=label)
    require(
        callable(source),
        f"A reward is a function, file.py:name, or a reward model or its name; not a {type(source).__name__}.",
    )
    return VerlReward(source) if has_verl_signature(source) else source
