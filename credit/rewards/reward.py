"""`Reward`: the weighted sum of a run's reward functions, reward models and environment."""

import dataclasses
import hashlib
import logging
import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from credit.core.columns import ANNOTATIONS, EPISODE_ENDING, EPISODE_ERROR, EPISODE_START
from credit.core.costs import CostMeter, Costs
from credit.core.errors import CreditError, require, wrap_errors
from credit.core.protocols import Rescore
from credit.core.rollouts import Rollouts
from credit.core.row_values import weighted_rewards
from credit.core.tokenize import hidden_ids
from credit.envs.environment import EnvRunner
from credit.envs.replay import replayed_rewards
from credit.rewards import functions
from credit.rewards.automaton import Automaton, AutomatonReward
from credit.rewards.functions import ARGUMENTS, FINAL_TEXTS, PROMPT_TEXTS, DiscardedLogs, RewardLogs
from credit.rewards.means import Mean, logged_mean, mean_of
from credit.rewards.responses import Responses
from credit.rewards.reward_model import RewardModel
from credit.rewards.sources import load_function
from credit.rewards.verl_signature import VerlReward
from credit.text.annotations import as_annotations
from credit.text.messages import is_chat
from credit.text.prompts import Example, examples_of
from credit.text.replies import EPISODE_OBSERVATIONS

_ENVIRONMENT = "environment"
_COLUMNS_FROM_SCORING = ("reward/", ANNOTATIONS)
_REMEDY_FOR_EDITS = (
    "To be explained, a reward must score any part of a response, and an empty one: return a number for those."
)
logger = logging.getLogger("credit")


class Scored(NamedTuple):
    """Rollouts with rewards. `metrics` has each function's mean, if there are several, and their `log_metric`."""

    rollouts: Rollouts
    metrics: dict[str, Mean]


class Reward:
    """A None from one function leaves it out of the sum. Stages see it as a `credit.RewardLike`.

    Attributes:
        functions, weights: by name. A function may also be a `RewardModel`, or the `EnvRunner`.
        env_runner: plays the episodes, if there are any. One whose environment failed is unscored.
        max_steps: the length of the run, for `trainer_state`.
        cost_meter: is charged for each response that is scored.
        progress: whether long work with it shows a bar.
        timeout: the most seconds for one call of a function.
        parse_message: `(prompt ids, response ids) -> message`, if a chat's completions are not to be plain text.
    """

    def __init__(
        self,
        sources: Any,
        weights: Sequence[float] = (),
        label: str | None = None,
        device: torch.device | None = None,
        env_runner: EnvRunner | None = None,
    ) -> None:
        sources = sources if isinstance(sources, list | tuple) else [sources]
        require(len(weights) in (0, len(sources)), f"reward_weights must have one weight for each of {len(sources)}.")
        self.env_runner = env_runner
        self.functions: dict[str, Any] = {}
        self.weights: dict[str, float] = {}
        if env_runner:
            self._add(_ENVIRONMENT, env_runner, 1.0)
        for source, weight in zip(sources, weights or [1.0] * len(sources), strict=True):
            function = load_function(source, label, device)
            self._add(getattr(function, "__name__", type(function).__name__), function, weight)
        self.max_steps = 0
        self.cost_meter = CostMeter()
        self.progress = True
        self.timeout: float | None = None
        self.parse_message: Callable[[list[int], list[int]], Mapping[str, Any]] | None = None
        self._warned_of_hidden_tokens = False

    @cached_property
    def trainer_state(self) -> Any:
        """The `TrainerState` that the functions are given. The trainer keeps its `global_step` current."""
        from transformers import TrainerState  # on first use, since it loads peft

        return TrainerState(max_steps=self.max_steps)

    @property
    def has_environment(self) -> bool:
        return self.env_runner is not None

    @property
    def is_costly(self) -> bool:
        return self.has_environment or any(isinstance(self.functions[name], RewardModel) for name in self._counted())

    @property
    def may_add_columns(self) -> bool:
        """Whether a function can call `log_extra`."""
        own_functions = [function for function in self.functions.values() if function is not self.env_runner]
        return any(functions.takes(function, "log_extra") for function in own_functions)

    @property
    def own_columns(self) -> list[str]:
        """The columns that scoring adds in any case."""
        names = [f"reward/{name}" for name in self.functions] if len(self.functions) > 1 else []
        return (
            [*names, EPISODE_START, EPISODE_ENDING, EPISODE_ERROR, EPISODE_OBSERVATIONS] if self.env_runner else names
        )

    def check(self, columns: Collection[str]) -> None:
        """Raise if a function asks for a column that the data lacks."""
        clashes = [name for name in columns if name in ARGUMENTS]
        if clashes:
            raise CreditError(
                f"The data has a column {clashes[0]!r}, which is also a reward function's argument. Rename it."
            )
        offered = [*ARGUMENTS, PROMPT_TEXTS, FINAL_TEXTS, *(name for name in columns if name != "prompt")]
        for name, function in self.functions.items():
            if function is not self.env_runner:
                functions.match_parameters(name, function, offered)
            if isinstance(function, VerlReward):
                function.check(columns)

    def score(self, rollouts: Rollouts, examples: Sequence[Example]) -> Scored:
        """Score the responses. `examples` has the data of each response, and the column `completion` its text."""
        responses = Responses(rollouts, range(len(rollouts)), examples, rollouts.unpad(rollouts.response_ids))
        responses.texts = rollouts.columns["completion"]  # the sampler has decoded them already
        self._warn_of_hidden_tokens(responses)
        logs = RewardLogs()
        remedy = f"It was given the columns {list(examples[0])}. Fix it, or return None for what it cannot score."
        results: dict[str, Sequence[Any]] = {}
        for name, function in self.functions.items():
            if function is self.env_runner:  # it gave its rewards as the episodes were played
                results[name] = _nan_as_none(rollouts.rewards)
            else:
                results[name] = self._call(name, responses, logs, remedy)
        scores = {name: functions.as_scores(name, result) for name, result in results.items()}
        self.count_calls(len(rollouts))

        columns = _logged_columns(logs, rollouts)
        if any(isinstance(item, Mapping) for result in results.values() for item in result):
            require(ANNOTATIONS not in examples[0], f"The data has a column {ANNOTATIONS!r} of its own. Rename it.")
            columns[ANNOTATIONS] = self._annotations(results, len(rollouts))
        metrics = {
            f"reward/{name}": logged_mean(values, columns.get(f"reward/{name}"))
            for name, values in logs.metrics.items()
        }
        if len(scores) > 1:
            for name, score in scores.items():
                columns[f"reward/{name}"] = _nan_as_none(score)
                metrics[f"reward/{name}"] = mean_of(score.tolist())

        rollouts = rollouts.with_rewards(self._weighted_sum(scores).tolist()).with_columns(**columns)
        return Scored(dataclasses.replace(rollouts, origin=rollouts.origin.with_model("reward", self)), metrics)

    def rescorer(self, rollouts: Rollouts) -> Rescore:
        """Return `(row, edited responses) -> rewards`: what other ids would have earned in that row.

        None is scored twice.
        """
        examples = examples_of(rollouts)
        self.check(examples[0])
        if EPISODE_START in rollouts.columns:
            self.env_runner_for(rollouts)
        require(
            self._counted(), "Every reward has the weight 0, so there is nothing to explain. Correct reward_weights."
        )
        cache: dict[bytes, float] = {}  # by digest, since the edits of a batch of long responses would fill the memory

        def rescore(row: int, edits: Sequence[Sequence[int]]) -> list[float]:
            data = {key: value for key, value in examples[row].items() if not key.startswith(_COLUMNS_FROM_SCORING)}
            data_key = hashlib.sha256(repr(data).encode()).digest()
            keys = [hashlib.sha256(data_key + array("q", ids).tobytes()).digest() for ids in edits]
            new_edits = {key: tuple(ids) for key, ids in zip(keys, edits, strict=True) if key not in cache}
            if new_edits:
                rewards = self._score_edits(rollouts, row, examples[row], list(new_edits.values()))
                cache.update(zip(new_edits, rewards, strict=True))
            return [cache[key] for key in keys]

        return rescore

    def count_calls(self, calls: int) -> None:
        self.cost_meter.charge(Costs(reward_calls=calls))

    def env_runner_for(self, episodes: Rollouts) -> EnvRunner:
        """Return what plays these episodes again."""
        if self.env_runner is None or "turn" not in episodes.signals:
            raise CreditError(
                "This estimator plays episodes again, which takes their environment. Use it in training, or on what "
                "policy.play returned, with no reward= of your own."
            )
        return self.env_runner

    def model(self, reader: str) -> tuple[RewardModel, float]:
        """Return the one reward model among the functions, and its weight, for a stage that looks inside it."""
        names = [name for name, function in self.functions.items() if isinstance(function, RewardModel)]
        require(
            len(names) == 1,
            f"{reader} looks inside one reward model, but the reward is {', '.join(self.functions)}. Give one as the "
            "reward (on the task chain: reward=chain_model), or use shap, lime or red, which explain any function.",
        )
        return self.functions[names[0]], self.weights[names[0]]

    def causal_model(self) -> tuple[RewardModel, float] | None:
        """Return the model and its weight, if the whole reward is one that scores every prefix in a pass."""
        function, weight = self._only_function()
        if isinstance(function, RewardModel) and function.scores_every_prefix:
            return function, weight
        return None

    def automaton(self) -> tuple[Automaton, float] | None:
        """Return the automaton and its weight, if the whole reward is one whose true values can be computed."""
        function, weight = self._only_function()
        if isinstance(function, AutomatonReward):
            return function, weight
        automaton = function.automaton() if isinstance(function, EnvRunner) else None
        return (automaton, weight) if automaton else None

    def _add(self, name: str, function: Any, weight: float) -> None:
        if name in self.functions:
            name = f"{name}_{len(self.functions)}"
        self.functions[name] = function
        self.weights[name] = float(weight)

    def _counted(self) -> list[str]:
        """Return the names of the functions whose weight is not 0."""
        return [name for name, weight in self.weights.items() if weight]

    def _only_function(self) -> tuple[Any, float]:
        """Return the function and its weight if just one counts, and otherwise None."""
        names = self._counted()
        if len(names) != 1:
            return None, 0.0
        return self.functions[names[0]], self.weights[names[0]]

    def _score_edits(self, rollouts: Rollouts, row: int, example: Example, edits: list[Any]) -> list[float]:
        responses = Responses(rollouts, [row] * len(edits), [example] * len(edits), edits)
        scores = {}
        for name in self._counted():
            scores[name] = functions.as_scores(name, self._call(name, responses, DiscardedLogs(), _REMEDY_FOR_EDITS))
        totals = self._weighted_sum(scores)
        require(
            not totals.isnan().any(),
            f"The reward was None for response {row} with tokens taken out or changed. {_REMEDY_FOR_EDITS}",
        )
        self.count_calls(len(edits))
        return totals.tolist()

    def _call(self, name: str, responses: Responses, logs: RewardLogs, remedy: str) -> Sequence[Any]:
        function = self.functions[name]
        if isinstance(function, EnvRunner):
            return replayed_rewards(function, responses.rollouts, responses.rows[0], responses.ids)
        if isinstance(function, RewardModel):
            with wrap_errors(f"The reward model {name} failed"):
                skip_long = self.has_environment and not isinstance(logs, DiscardedLogs)
                result = function.score_replies(responses.readable_prompts(), responses.replies, skip_long=skip_long)
        else:
            _require_text_for(name, function, responses.rollouts)
            offered = functions.offered_arguments(
                responses.examples, responses.texts, responses.ids, self.trainer_state, logs
            )
            if self.parse_message and is_chat(responses.examples[0]["prompt"]):
                prompts = map(responses.rollouts.prompt_of, responses.rows)
                offered["completions"] = [
                    [message] for message in map(self.parse_message, prompts, offered["completion_ids"])
                ]
            if PROMPT_TEXTS not in offered and functions.takes(function, PROMPT_TEXTS, by_name=True):
                offered[PROMPT_TEXTS] = responses.prompt_texts()
            if FINAL_TEXTS not in offered and functions.takes(function, FINAL_TEXTS, by_name=True):
                offered[FINAL_TEXTS] = responses.final_texts()
            result = functions.call_function(name, function, offered, self.timeout, remedy)
        return functions.one_per_response(name, result, len(responses.ids))

    def _warn_of_hidden_tokens(self, responses: Responses) -> None:
        """Warn once, if a response holds a special token, before its end, that is not one of the tokenizer's usual
        ones.
        """
        tokenizer = responses.rollouts.tokenizer
        readers = [function for function in self.functions.values() if callable(function)]
        is_unaware = any(
            not isinstance(function, RewardModel) and not functions.takes(function, FINAL_TEXTS, by_name=True)
            for function in readers
        )
        if self._warned_of_hidden_tokens or tokenizer is None or not is_unaware:
            return
        usual = {getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")}
        unusual = hidden_ids(tokenizer) - usual
        if not unusual or self.env_runner:  # an episode holds the chat template's markers
            return
        found = unusual.intersection(token for ids in responses.ids for token in ids[:-1])
        if found:
            self._warned_of_hidden_tokens = True
            logger.warning(
                "Responses hold the special tokens %s, which are left out of completions. A reward that needs them "
                "can read completion_ids, and final_texts has each completion without its thought.",
                tokenizer.convert_ids_to_tokens(sorted(found)),
            )

    def _annotations(self, results: Mapping[str, Sequence[Any]], count: int) -> list[list[Any]]:
        """Return each response's annotations from every function, with the function's weight in their scores."""
        cells: list[list[Any]] = [[] for _ in range(count)]
        for name, result in results.items():
            for cell, item in zip(cells, result, strict=True):
                if isinstance(item, Mapping):
                    with functions.checking_result_of(name):
                        cell.extend(as_annotations(item, self.weights[name]))
        return cells

    def _weighted_sum(self, scores: Mapping[str, Tensor]) -> Tensor:
        """Return [B], and NaN if all the functions that count, the environment or a reward model gave no score."""
        table = torch.stack(list(scores.values()), 1)
        weights = table.new_tensor([self.weights[name] for name in scores])
        totals = weighted_rewards(table, weights)
        for name, score in scores.items():
            function = self.functions[name]
            if function is self.env_runner or (isinstance(function, RewardModel) and self.weights[name]):
                totals = totals.masked_fill(score.isnan(), torch.nan)
        return totals


def _require_text_for(name: str, function: Callable[..., Any], rollouts: Rollouts) -> None:
    """Without a tokenizer, `completions` are token ids. That suits a model that has none, but not saved text."""
    lost_its_tokenizer = rollouts.tokenizer is None and rollouts.spelling
    if lost_its_tokenizer and functions.takes(function, "completions", by_name=True):
        require(
            functions.takes(function, "completion_ids", by_name=True),
            f"The reward function {name} reads text, but these rollouts were loaded without their tokenizer. Pass "
            "tokenizer= or policy= to credit.estimate, or --model NAME to the command.",
        )


def _logged_columns(logs: RewardLogs, rollouts: Rollouts) -> dict[str, Any]:
    """Return what went to `log_extra`.

    It never replaces a column of the batch, from which responses are scored again.
    """
    columns = {}
    for name, values in logs.columns.items():
        is_taken = name in rollouts.columns
        columns[f"reward/{name}" if is_taken else name] = values
    return columns


def _nan_as_none(scores: Tensor) -> list[float | None]:
    return [None if math.isnan(score) else score for score in scores.tolist()]
