"""Evaluation on held-out prompts: when it runs, and what it measures. docs/training.md explains each number."""

import math
from typing import Any

import torch

from credit.core.columns import EVAL_SET
from credit.core.ops import group_index
from credit.core.rollouts import Rollouts
from credit.core.stopping import interruptible
from credit.training.build import Setup
from credit.training.collector import Collector, Round
from credit.training.recorder import Recorder
from credit.training.run import steps_to_reach
from credit.training.run_folder import EVALUATIONS, METRICS
from credit.training.seeding import seed_everything


class Evaluator:
    """Evaluates at the start, at the end and every `eval_every` steps. Near a `target`, it also checks for that."""

    def __init__(self, setup: Setup, collector: Collector, recorder: Recorder) -> None:
        self._setup = setup
        self._config = setup.config
        self._collector = collector
        self._recorder = recorder
        self._history: list[dict[str, Any]] = []

    @property
    def reached_target(self) -> bool:
        return steps_to_reach(self._config.target, self._history) is not None

    def begin(self, step: int) -> None:
        """Start or resume after `step`. A killed run may have saved that step without evaluating it."""
        self._history = self._recorder.read_log(EVALUATIONS)
        metrics = self._recorder.read_log(METRICS)
        training_reward = metrics[step - 1]["reward"] if 0 < step <= len(metrics) else None
        self.evaluate_if_due(step, training_reward)

    def evaluate_if_due(self, step: int, training_reward: float | None) -> None:
        """`training_reward` is the mean reward of that step's batch."""
        if not self._setup.held_out or any(row["step"] == step for row in self._history):
            return
        scheduled = step == 0 or self._config.is_due(self._config.eval_every, step)
        if not scheduled and not self._is_near_target(step, training_reward):
            return
        seed_everything(self._config.seed, step)
        self._setup.reward.trainer_state.global_step = step
        with interruptible():
            results = self._evaluate() if scheduled else {"reward": _mean_reward(self._sample().rollouts)}
        self._history.append({"step": step, **results})
        self._recorder.log_evaluation(step, results)

    def _evaluate(self) -> dict[str, float]:
        """Over all held-out prompts; and if they come in several sets, over each, as NAME/reward and so on."""
        greedy = self._collect(group_size=1, greedy=True).rollouts
        sampled, reward_metrics, _ = self._sample()
        results = self._measure(greedy, sampled) | reward_metrics
        for name in dict.fromkeys(sampled.columns.get(EVAL_SET, ())):
            set_results = self._measure(_of_set(greedy, name), _of_set(sampled, name))
            results |= {f"{name}/{key}": value for key, value in set_results.items()}
        return results

    def _measure(self, greedy: Rollouts, sampled: Rollouts) -> dict[str, float]:
        threshold = self._config.pass_threshold
        num_samples = self._config.eval_samples
        results = {
            "reward": _mean_reward(sampled),
            "greedy_reward": _mean_reward(greedy),
            "greedy_accuracy": pass_at_k(greedy, 1, threshold),
            "unscored": int(greedy.rewards.isnan().sum() + sampled.rewards.isnan().sum()),
        }
        powers_of_two = {2**power for power in range(num_samples.bit_length())}
        for k in sorted(powers_of_two | {num_samples}):
            results[f"pass@{k}"] = pass_at_k(sampled, k, threshold)
        return results

    def _sample(self) -> Round:
        """With the same noise every time, so that evaluations differ by the weights alone."""
        return self._collect(group_size=self._config.eval_samples, seed=self._config.seed)

    def _collect(self, **changes: Any) -> Round:
        params = self._collector.params(branching=(), branch_tokens=None, **changes)
        return self._collector.score(self._collector.generate(self._setup.held_out, params))

    def _is_near_target(self, step: int, training_reward: float | None) -> bool:
        """At a milestone, if the training reward has come half of the way from the first held-out reward."""
        if self._config.target is None or not _is_milestone(step):
            return False
        first_reward = self._history[0]["reward"]
        if first_reward is None or training_reward is None:
            return True
        half_way = (first_reward + self._config.target) / 2
        return not training_reward < half_way  # NaN counts as near, as None does


def pass_at_k(rollouts: Rollouts, k: int, threshold: float) -> float:
    """The probability that one of k responses scores above `threshold` (arXiv 2107.03374).

    It is 1 - C(n - c, k) / C(n, k), where c of a prompt's n scored responses pass. Prompts with n < k are left out.
    """
    groups = group_index(rollouts.groups)
    num_scored = torch.zeros_like(groups).index_add_(0, groups, (~rollouts.rewards.isnan()).long()).tolist()
    num_passed = torch.zeros_like(groups).index_add_(0, groups, (rollouts.rewards > threshold).long()).tolist()
    probs = [1 - math.comb(n - c, k) / math.comb(n, k) for n, c in zip(num_scored, num_passed, strict=True) if n >= k]
    return sum(probs) / len(probs) if probs else math.nan


def _of_set(rollouts: Rollouts, name: str) -> Rollouts:
    return rollouts[[row for row, set_name in enumerate(rollouts.columns[EVAL_SET]) if set_name == name]]


def _mean_reward(rollouts: Rollouts) -> float:
    return float(rollouts.rewards.nanmean())


def _is_milestone(step: int) -> bool:
    """Every early step, and later ones 15% apart: the same relative precision however long the run takes."""
    return step < 2 or int(math.log(step, 1.15)) > int(math.log(step - 1, 1.15))
