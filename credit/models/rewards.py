"""Calls reward functions written in TRL's signature, and checks what they return."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from credit.core.errors import CreditError, blamed_on, require
from credit.core.registry import load_object
from credit.core.rollouts import Rollouts, reward_tensor
from credit.models.prompts import Example, find_column, is_chat
from credit.models.reward_model import RewardModel

_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class Reward:
    """The weighted sum of reward functions and reward models. A None from one of them leaves it out of the sum.

    Attributes:
        trainer_state: handed to the functions; the trainer keeps its `global_step` and `max_steps` current.
        metrics: of the last call: each function's mean, if there are several, and what they gave to `log_metric`.
    """

    def __init__(
        self, sources: Any, weights: Sequence[float] = (), label: str | None = None, device: torch.device | str = "cpu"
    ) -> None:
        from transformers import TrainerState

        sources = sources if isinstance(sources, list | tuple) else [sources]
        require(len(weights) in (0, len(sources)), f"reward_weights must have one weight for each of {len(sources)}.")
        self.functions: dict[str, Callable[..., Any]] = {}
        for function in (_load(source, label, torch.device(device)) for source in sources):
            name = getattr(function, "__name__", type(function).__name__)
            self.functions[f"{name}_{len(self.functions)}" if name in self.functions else name] = function
        self.weights = torch.tensor(weights or [1.0] * len(sources), dtype=torch.float64)
        self.trainer_state = TrainerState()
        self.metrics: dict[str, float] = {}

    def check(self, columns: Collection[str]) -> None:
        """Raise if a function asks for a column that the data lacks."""
        for name in set(columns) & set(_ARGUMENTS):
            raise CreditError(f"The data has a column {name!r}, which is also a reward function's argument. Rename it.")
        for name in self.functions:
            self._arguments_of(name, dict.fromkeys([*_ARGUMENTS, *columns]))

    def score(self, rollouts: Rollouts, examples: Sequence[Example]) -> Rollouts:
        """The rollouts with rewards. `examples` has the data of each response, and the column `completion` its text."""
        prompts, extras = [example["prompt"] for example in examples], {}
        logged: dict[str, list[float]] = {}
        scores = {}
        for name, function in self.functions.items():
            # Built afresh for each function, which may change the lists that it is given.
            offered = {key: [example[key] for example in examples] for key in examples[0]} | {
                "prompts": list(prompts),
                "completions": [
                    [{"role": "assistant", "content": text}] if is_chat(prompt) else text
                    for prompt, text in zip(prompts, rollouts.columns["completion"], strict=True)
                ],
                "completion_ids": rollouts.unpad(rollouts.response_ids),
                "trainer_state": self.trainer_state,
                "log_extra": lambda column, values: extras.update({column: values}),
                "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
            }
            remedy = f"It was given the columns {list(examples[0])}. Mend it, or return None where it has no verdict."
            with blamed_on(f"The reward function {name} failed", remedy):
                scores[name] = _checked(name, _finish(function(**self._arguments_of(name, offered))), len(rollouts))
        self.metrics = {f"reward/{name}": fmean(values) for name, values in logged.items()}
        if len(scores) > 1:
            extras |= {f"reward/{name}": _with_none(score) for name, score in scores.items()}
            self.metrics |= {f"reward/{name}": float(score.nanmean()) for name, score in scores.items()}
        table = torch.stack(list(scores.values()), 1)
        totals = (table * self.weights).nansum(1).masked_fill(table.isnan().all(1), torch.nan)
        return rollouts.with_rewards(totals.tolist()).with_columns(**extras)

    def _arguments_of(self, name: str, offered: Mapping[str, Any]) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for parameter in inspect.signature(self.functions[name]).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                return {key: value for key, value in offered.items() if key != "prompt"} | arguments
            # A lone `prompt` would be a list, and a function written for one response would misread it.
            found = find_column(parameter.name, offered.keys() - {"prompt"})
            if found is not None:
                arguments[parameter.name] = offered[found]
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                columns = [key for key in offered if key not in (*_ARGUMENTS, "prompt")]
                raise CreditError(
                    f"The reward function {name} takes {parameter.name!r}, but the data has no such column (it has "
                    f"{columns}). Write it as {name}(prompts, completions, **kwargs), taking and returning lists, "
                    "with a further argument for any column that it reads."
                )
        return arguments


def _load(source: Any, label: str | None, device: torch.device) -> Callable[..., Any]:
    if isinstance(source, str | Path):
        name = str(source)
        source = load_object(name) if ".py:" in name or name.endswith(".py") else RewardModel(name, label, device)
    require(
        callable(source) and not isinstance(source, torch.nn.Module),
        f"A reward is a function, file.py:name, or a reward model's name or folder; not a {type(source).__name__}.",
    )
    return source


def _finish(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread already runs an event loop
        return pool.submit(asyncio.run, result).result()


def _checked(name: str, result: Any, count: int) -> torch.Tensor:
    result = result.tolist() if hasattr(result, "tolist") else result
    got = f"{len(result)} values" if isinstance(result, list | tuple) else f"a {type(result).__name__}"
    require(
        isinstance(result, list | tuple) and len(result) == count,
        f"The reward function {name} returned {got} for {count} completions. Return a list with one number for each.",
    )
    try:
        return reward_tensor(result)
    except CreditError as error:
        raise CreditError(f"The reward function {name} returned a bad value. {error}") from None


def _with_none(scores: torch.Tensor) -> list[float | None]:
    return [None if math.isnan(score) else score for score in scores.tolist()]
