"""Calls one reward function that is written in TRL's signature, and checks what it returns."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from credit.core.errors import CreditError, require
from credit.core.row_values import reward_tensor
from credit.text.prompts import Example, find_column, is_chat

# What a function may take, beside the columns of the data.
ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class RewardLogs:
    """Collects what reward functions give to their arguments `log_extra` and `log_metric`."""

    def __init__(self) -> None:
        self.columns: dict[str, Any] = {}
        self.metrics: dict[str, list[float]] = {}

    def log_extra(self, column: str, values: Any) -> None:
        self.columns[column] = values

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))


class DiscardedLogs(RewardLogs):
    """For edited responses, which are no part of the batch."""

    def log_extra(self, *args: Any, **kwargs: Any) -> None:
        pass

    def log_metric(self, *args: Any, **kwargs: Any) -> None:
        pass


def offered_arguments(
    examples: Sequence[Example],
    texts: Sequence[Any],
    ids: Sequence[Sequence[int]],
    trainer_state: Any,
    logs: RewardLogs,
) -> dict[str, Any]:
    """Every argument that a function may take, as new lists, which it is free to change."""
    completions = []
    for example, text in zip(examples, texts, strict=True):
        completions.append([{"role": "assistant", "content": text}] if is_chat(example["prompt"]) else text)
    columns = {name: [example[name] for example in examples] for name in examples[0]}
    # A lone `prompt` would be a list, and a function written for one response would misread it.
    prompts = columns.pop("prompt")
    return columns | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(response) for response in ids],
        "trainer_state": trainer_state,
        "log_extra": logs.log_extra,
        "log_metric": logs.log_metric,
    }


def match_parameters(name: str, function: Callable[..., Any], offered: Collection[str]) -> dict[str, str]:
    """For each keyword to call `function` with, the name among `offered` of its value. Letter case may differ."""
    matches: dict[str, str] = {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            return {key: key for key in offered} | matches
        match = find_column(parameter.name, offered)
        if match is not None:
            matches[parameter.name] = match
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            columns = [key for key in offered if key not in ARGUMENTS]
            raise CreditError(
                f"The reward function {name} takes {parameter.name!r}, but the data has no such column (it has "
                f"{columns}). Write it as {name}(prompts, completions, **kwargs), taking and returning lists, "
                "with a further argument for any column that it reads."
            )
    return matches


def call_function(name: str, function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """What the function, sync or async, returns for those of the `offered` arguments that it takes."""
    arguments = {keyword: offered[key] for keyword, key in match_parameters(name, function, offered).items()}
    result = function(**arguments)
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread already runs an event loop
        return pool.submit(asyncio.run, result).result()


def one_per_response(name: str, result: Any, count: int) -> Sequence[Any]:
    if hasattr(result, "tolist"):
        result = result.tolist()
    is_list = isinstance(result, list | tuple)
    got = f"{len(result)} values" if is_list else f"a {type(result).__name__}"
    require(
        is_list and len(result) == count,
        f"The reward function {name} returned {got} for {count} completions. Return a list with one number for each.",
    )
    return result


def as_scores(name: str, results: Sequence[Any]) -> Tensor:
    """[B] float64, with NaN for None. A dict of annotations counts as its "reward", or as 0."""
    with checking_result_of(name):
        return reward_tensor([item.get("reward", 0.0) if isinstance(item, Mapping) else item for item in results])


@contextmanager
def checking_result_of(name: str) -> Iterator[None]:
    try:
        yield
    except CreditError as error:
        raise CreditError(f"The reward function {name} returned a bad value. {error}") from None
