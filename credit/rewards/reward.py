"""Calls reward functions written in TRL's signature, and checks what they return."""

import asyncio
import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from credit.core.columns import ANNOTATIONS
from credit.core.errors import CreditError, require, wrap_errors
from credit.core.rollouts import Rollouts
from credit.core.row_values import reward_tensor
from credit.core.user_code import load_object
from credit.envs.environment import EnvRunner
from credit.envs.episode import START
from credit.envs.replay import replayed_rewards
from credit.rewards.automaton import Automaton, AutomatonReward
from credit.rewards.reward_model import RewardModel
from credit.text.annotations import as_annotations
from credit.text.prompts import Example, examples_of, find_column, is_chat, readable

_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_ENVIRONMENT = "environment"
_OUTPUTS = ("reward/", ANNOTATIONS)
_EDITED = "To be explained, a reward must score any part of a response, and an empty one: return a number for those."


class Reward:
    """The weighted sum of reward functions and reward models. A None from one of them leaves it out of the sum.

    Attributes:
        trainer_state: handed to the functions; the trainer keeps its `global_step` and `max_steps` current.
        metrics: of the last call: each function's mean, if there are several, and what they gave to `log_metric`.
        arena: where episodes are played. Its rewards are part of the sum, and where it failed there is no verdict.
        calls: how many responses it has scored, edited ones included.
        progress: whether long work with it shows a bar.
    """

    def __init__(
        self,
        sources: Any,
        weights: Sequence[float] = (),
        label: str | None = None,
        device: torch.device | None = None,
        arena: EnvRunner | None = None,
    ) -> None:
        from transformers import TrainerState

        sources = sources if isinstance(sources, list | tuple) else [sources]
        require(len(weights) in (0, len(sources)), f"reward_weights must have one weight for each of {len(sources)}.")
        self.arena = arena
        self.functions: dict[str, Any] = {_ENVIRONMENT: arena} if arena else {}
        for function in (_load(source, label, device) for source in sources):
            name = getattr(function, "__name__", type(function).__name__)
            self.functions[f"{name}_{len(self.functions)}" if name in self.functions else name] = function
        self.weights = torch.tensor([1.0] * bool(arena) + list(weights or [1.0] * len(sources)), dtype=torch.float64)
        self.trainer_state = TrainerState()
        self.metrics: dict[str, float] = {}
        self.calls, self.progress = 0, True

    @property
    def has_environment(self) -> bool:
        return self.arena is not None

    def count_calls(self, calls: int) -> None:
        self.calls += calls

    def check(self, columns: Collection[str]) -> None:
        """Raise if a function asks for a column that the data lacks."""
        for name in set(columns) & set(_ARGUMENTS):
            raise CreditError(f"The data has a column {name!r}, which is also a reward function's argument. Rename it.")
        for name in (name for name, function in self.functions.items() if function is not self.arena):
            self._arguments_of(name, dict.fromkeys([*_ARGUMENTS, *columns]))

    def score(self, rollouts: Rollouts, examples: Sequence[Example]) -> Rollouts:
        """The rollouts with rewards. `examples` has the data of each response, and the column `completion` its text."""
        extras: dict[str, Any] = {}
        logged: dict[str, list[float]] = {}
        logs = {
            "log_extra": lambda column, values: extras.update({column: values}),
            "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
        }
        responses = _Responses(rollouts, range(len(rollouts)), examples, rollouts.unpad(rollouts.response_ids))
        remedy = f"It was given the columns {list(examples[0])}. Mend it, or return None where it has no verdict."
        responses.texts = rollouts.columns["completion"]  # the sampler has decoded them already
        results = {
            name: _with_none(rollouts.rewards) if function is self.arena else self._call(name, responses, logs, remedy)
            for name, function in self.functions.items()
        }
        scores = {name: _checked(name, result) for name, result in results.items()}
        if any(isinstance(each, Mapping) for result in results.values() for each in result):
            require(ANNOTATIONS not in examples[0], f"The data has a column {ANNOTATIONS!r} of its own. Rename it.")
            extras[ANNOTATIONS] = self._annotations(results)
        self.calls += len(rollouts)
        self.metrics = {f"reward/{name}": fmean(values) for name, values in logged.items()}
        if len(scores) > 1:
            extras |= {f"reward/{name}": _with_none(score) for name, score in scores.items()}
            self.metrics |= {f"reward/{name}": float(score.nanmean()) for name, score in scores.items()}
        scored = rollouts.with_rewards(self._total(scores).tolist()).with_columns(**extras)
        return dataclasses.replace(scored, origin=scored.origin.with_model("reward", self))

    def rescorer(self, rollouts: Rollouts) -> Callable[[int, Sequence[Sequence[int]]], list[float]]:
        """`(row, edited responses) -> rewards`: what other ids would have earned in that row. None is scored twice."""
        examples, known = examples_of(rollouts), dict[tuple[str, tuple[int, ...]], float]()
        self.check(examples[0])
        if START in rollouts.columns:
            self.arena_of(rollouts)
        names = [name for name, weight in zip(self.functions, self.weights, strict=True) if weight]
        require(names, "Every reward has the weight 0, so there is nothing to explain. Correct reward_weights.")
        logs = dict.fromkeys(("log_extra", "log_metric"), lambda *args, **kwargs: None)

        def rescore(row: int, edits: Sequence[Sequence[int]]) -> list[float]:
            data = repr({key: value for key, value in examples[row].items() if not key.startswith(_OUTPUTS)})
            keys = [(data, tuple(ids)) for ids in edits]
            if new := list(dict.fromkeys(key for key in keys if key not in known)):
                edited = _Responses(rollouts, [row] * len(new), [examples[row]] * len(new), [ids for _, ids in new])
                totals = self._total({name: _checked(name, self._call(name, edited, logs, _EDITED)) for name in names})
                require(
                    not totals.isnan().any(),
                    f"The reward gave no verdict on response {row} with tokens taken out or changed. {_EDITED}",
                )
                self.calls += len(new)
                known.update(zip(new, totals.tolist(), strict=True))
            return [known[key] for key in keys]

        return rescore

    def arena_of(self, episodes: Rollouts) -> EnvRunner:
        require(
            self.arena and "turn" in episodes.signals,
            "This estimator plays episodes again, which takes their environment. Use it in training, or on what "
            "policy.play returned, with no reward= of your own.",
        )
        assert self.arena
        return self.arena

    def model(self, reader: str) -> tuple[RewardModel, float]:
        """The one reward model among the functions, and its weight, for a stage that looks inside it."""
        pairs = zip(self.functions.values(), self.weights.tolist(), strict=True)
        found = [(function, weight) for function, weight in pairs if isinstance(function, RewardModel)]
        require(
            len(found) == 1,
            f"{reader} looks inside one reward model, but the reward is {', '.join(self.functions)}. Give one as the "
            "reward (on the task chain: reward=chain_model), or use shap, lime or red, which explain any function.",
        )
        return found[0]

    def causal_model(self) -> tuple[RewardModel, float] | None:
        """The model and its weight, if the whole reward is one that scores every prefix in a pass."""
        model, weight = self._sole()
        return (model, weight) if isinstance(model, RewardModel) and model.scores_every_prefix else None

    def known(self) -> tuple[Automaton, float] | None:
        """The rules and their weight, if the whole reward is one whose true values can be computed."""
        function, weight = self._sole()
        if isinstance(function, EnvRunner):
            return (rules, weight) if (rules := function.automaton()) else None
        return (function, weight) if isinstance(function, AutomatonReward) else None

    def _sole(self) -> tuple[Any, float]:
        counted = [pair for pair in zip(self.functions.values(), self.weights.tolist(), strict=True) if pair[1]]
        return counted[0] if len(counted) == 1 else (None, 0.0)

    def _call(self, name: str, responses: "_Responses", logs: Mapping[str, Any], remedy: str) -> Sequence[Any]:
        function, examples = self.functions[name], responses.examples
        if isinstance(function, EnvRunner):
            return replayed_rewards(function, responses.rollouts, responses.rows[0], responses.ids)
        if isinstance(function, RewardModel):
            with wrap_errors(f"The reward model {name} failed"):
                return _one_each(name, function(*responses.running_texts()), len(examples))
        # Built afresh for each function, which may change the lists that it is given.
        offered = {key: [example[key] for example in examples] for key in examples[0]} | {
            "prompts": [example["prompt"] for example in examples],
            "completions": [
                [{"role": "assistant", "content": text}] if is_chat(example["prompt"]) else text
                for example, text in zip(examples, responses.texts, strict=True)
            ],
            "completion_ids": [list(ids) for ids in responses.ids],
            "trainer_state": self.trainer_state,
            **logs,
        }
        with wrap_errors(f"The reward function {name} failed", remedy):
            return _one_each(name, _finish(function(**self._arguments_of(name, offered))), len(examples))

    def _annotations(self, results: Mapping[str, Sequence[Any]]) -> list[list[Any]]:
        """For each response, those of every function, with its weight in their scores."""
        parts = []
        for (name, result), weight in zip(results.items(), self.weights.tolist(), strict=True):
            with _blaming(name):
                parts.append([as_annotations(each, weight) if isinstance(each, Mapping) else [] for each in result])
        return [[part for cell in cells for part in cell] for cells in zip(*parts, strict=True)]

    def _total(self, scores: Mapping[str, torch.Tensor]) -> torch.Tensor:
        table = torch.stack(list(scores.values()), 1)
        weights = self.weights[[name in scores for name in self.functions]]
        return (table * weights).nansum(1).masked_fill(table.isnan()[:, : 1 if self.arena else None].all(1), torch.nan)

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


@dataclasses.dataclass
class _Responses:
    """Token ids to score, each in the place of a row of `rollouts`."""

    rollouts: Rollouts
    rows: Sequence[int]
    examples: Sequence[Example]
    ids: Sequence[Sequence[int]]

    @cached_property
    def texts(self) -> Sequence[Any]:
        """As TRL decodes completions."""
        ids, tokenizer = list(map(list, self.ids)), self.rollouts.tokenizer
        return ids if tokenizer is None else tokenizer.batch_decode(ids, skip_special_tokens=True)

    def running_texts(self) -> tuple[list[Any], list[str]]:
        """The prompts, and the responses as they read after them."""
        detokenizer = self.rollouts.detokenizer()
        examples = dict(zip(self.rows, self.examples, strict=True))
        shown = {row: readable(example["prompt"], self.rollouts, row) for row, example in examples.items()}
        prompts = [shown[row] for row in self.rows]
        return prompts, [detokenizer.text(row, ids) for row, ids in zip(self.rows, self.ids, strict=True)]


def _load(source: Any, label: str | None, device: torch.device | None) -> Callable[..., Any]:
    if isinstance(source, str | Path):
        name = str(source)
        is_file = ".py:" in name or name.endswith(".py")
        source = load_object(name) if is_file else RewardModel(name, label=label, device=device)
    if isinstance(source, torch.nn.Module):
        source = RewardModel(source, label=label)
    require(
        callable(source),
        f"A reward is a function, file.py:name, or a reward model or its name; not a {type(source).__name__}.",
    )
    return source


def _finish(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread already runs an event loop
        return pool.submit(asyncio.run, result).result()


def _one_each(name: str, result: Any, count: int) -> Sequence[Any]:
    result = result.tolist() if hasattr(result, "tolist") else result
    got = f"{len(result)} values" if isinstance(result, list | tuple) else f"a {type(result).__name__}"
    require(
        isinstance(result, list | tuple) and len(result) == count,
        f"The reward function {name} returned {got} for {count} completions. Return a list with one number for each.",
    )
    return result


def _checked(name: str, result: Sequence[Any]) -> torch.Tensor:
    with _blaming(name):
        return reward_tensor([each.get("reward", 0.0) if isinstance(each, Mapping) else each for each in result])


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except CreditError as error:
        raise CreditError(f"The reward function {name} returned a bad value. {error}") from None


def _with_none(scores: torch.Tensor) -> list[float | None]:
    return [None if math.isnan(score) else score for score in scores.tolist()]
