"""Loads the reward that a plan names, and checks it against the data."""

from collections.abc import Sequence
from typing import Any

import torch

from credit.core.columns import ANNOTATIONS
from credit.core.dataflow import replaces_reward
from credit.core.errors import require
from credit.core.time_limit import can_limit_time
from credit.envs.environment import EnvRunner
from credit.planning.plan import Plan
from credit.planning.run_roles import check_roles
from credit.rewards.reward import Reward
from credit.rewards.reward_model import RewardModel
from credit.rewards.sources import refuse_misspelt
from credit.text.context import SIBLING
from credit.text.prompts import Example


def load_reward(plan: Plan, device: torch.device, sources: Sequence[Any] | None = None) -> Reward:
    """Load the run's reward. `sources` stand in for the plan's own."""
    config = plan.config
    sources = resolved_reward_sources(plan) if sources is None else sources
    env_runner = None
    if plan.environment:
        env_runner = EnvRunner(
            plan.environment,
            max_turns=config.max_turns,
            max_new_tokens=config.max_new_tokens,
            chat=config.chat is True,
            timeout=config.environment_timeout,
            stop=config.stop,
        )
    reward = Reward(sources, config.reward_weights, config.reward_label, device, env_runner)
    reward.max_steps = config.steps
    reward.progress = config.progress
    require(
        config.reward_timeout is None or can_limit_time(),
        "reward_timeout works by a signal, which takes Unix and the main thread. Train there, or drop it.",
    )
    reward.timeout = config.reward_timeout
    return reward


def resolved_reward_sources(plan: Plan) -> list[Any]:
    """Return the reward's sources, with the task's own rewards in place of their names."""
    sources = reward_sources(plan)
    resolved = [plan.task.reward(source) if isinstance(source, str) else source for source in sources]
    for source in resolved:
        refuse_misspelt(source, plan.task.rewards)
    return resolved


def reward_sources(plan: Plan) -> Sequence[Any]:
    """Return what scores the responses, beside any environment."""
    sources = plan.reward_sources()
    if sources or plan.environment:
        return sources
    if not plan.batches.generates:
        return [unscored]
    needs_none = not plan.chain.needs_reward or any(map(replaces_reward, plan.chain.stages))
    require(
        needs_none,
        "Say how responses are scored: reward=file.py:name, or reward=MODEL for a reward model. A stage of your own "
        "that reads no reward declares needs_reward=False.",
    )
    reads_siblings = any(getattr(part, "context", None) == SIBLING for part in (*plan.chain.stages, plan.objective))
    require(not reads_siblings, "context=sibling shows the teacher a response that was right. Give a reward=.")
    require(not plan.config.dynamic_sampling, "dynamic_sampling compares a group's rewards. Give a reward=.")
    return [unscored]


def unscored(completions: Sequence[Any]) -> list[None]:
    """Return the reward of a run whose estimator needs none."""
    return [None] * len(completions)


def check_reward(plan: Plan, reward: Reward, examples: list[Example], held_out: list[Example]) -> None:
    """Check that the data has the columns that the reward reads, and that together they give those that the chain
    reads.
    """
    if not reward.may_add_columns:  # otherwise the first batch shows which there are
        check_roles(plan, [*examples[0], "completion", ANNOTATIONS, *reward.own_columns])
    if plan.batches.generates:
        reward.check(examples[0])
    if held_out:
        reward.check(held_out[0])


def reward_models(reward: Reward) -> list[Any]:
    return [function.model for function in reward.functions.values() if isinstance(function, RewardModel)]
