"""Puts a run together and checks it, cheapest first, before any step is taken."""

import hashlib
import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from credit.core.columns import ANNOTATIONS
from credit.core.errors import CreditError, require, wrap_errors
from credit.core.origin import Origin
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, compute_signals, require_available, resolve
from credit.core.stages import as_list
from credit.distributed import DistContext, is_sharded
from credit.envs.rollout import play
from credit.models.critic import Critic
from credit.policy import Policy
from credit.rewards.reward import Reward
from credit.roles import load_models, require_compatible
from credit.sampling.builtin import respond
from credit.text.prompts import Example, examples_of
from credit.training.build import choose_device, load_examples, load_policy, load_reward, trainable, uses_chat
from credit.training.config import Config, Plan

_SUPPLIED_MODELS = ("policy", "reference", "critic", "reward")
_GIVEN_MODELS = ("dpo", "dpo_reference")


@dataclass(frozen=True)
class Setup:
    """The loaded parts of a run.

    Attributes:
        models: what computes the signals that the chain and the objective need, by role.
        fingerprint: a digest of what a checkpoint leaves out: the prompts, the frozen weights and the reference.
    """

    config: Config
    policy: Policy
    critic: Critic | None
    reward: Reward
    examples: list[Example]
    held_out: list[Example]
    chat: bool
    needs: list[Signal]
    models: dict[str, Any]
    fingerprint: str
    team: DistContext

    def sample(
        self, examples: list[Example], group_size: int, seed: int | None, *, needs: Any = (), **options: Any
    ) -> Rollouts:
        """The whole batch, with the signals `needs`. Each process samples, scores and reads its own prompts."""
        config, part = self.config, self.team.share(len(examples))
        arena, options = self.reward.arena, options | {"temperature": config.temperature, "seed": seed, "part": part}

        limit = config.max_new_tokens * (config.max_turns if arena else 1)

        def own() -> Rollouts:
            if arena:
                rollouts = play(self.policy, arena, examples, group_size, **options)
            else:
                rollouts = respond(self.policy, examples, group_size, max_new_tokens=limit, chat=self.chat, **options)
            if not self.team.leads:  # or a random reward would repeat its draws in every process
                seed_everything(int(torch.randint(2**31, ())), self.team.rank)
            answered = examples_of(rollouts) if arena else [examples[number] for number in rollouts.groups.tolist()]
            return compute_signals(self.reward.score(rollouts, answered), needs, self.models)

        origin, self.reward.metrics = Origin(self.policy.tokenizer, max_new_tokens=limit), {}
        rollouts = self.team.gather(own if part else lambda: None, origin, self.policy.device)
        logged = {name: value for name, value in self.reward.metrics.items() if not math.isnan(value)}
        sums, counts = (self.team.total({k: len(part) * v**power for k, v in logged.items()}) for power in (1, 0))
        self.reward.metrics = self.reward.metrics | {name: sums[name] / counts[name] for name in sums}
        return rollouts

    def batch(self, examples: list[Example], needs: Any = (), seed: int | None = None) -> Rollouts:
        """As training samples it, which may be as trees."""
        tree: dict[str, Any] = {"branching": self.config.branching, "branch_tokens": self.config.branch_tokens}
        return self.sample(examples, self.config.group_size, seed, needs=needs, **tree if self.config.branching else {})

    def with_signals(self, rollouts: Rollouts, needs: Any) -> Rollouts:
        """Each process reads its own share of the rows."""
        rows = self.team.share(len(rollouts))
        return self.team.gather(
            lambda: compute_signals(rollouts[rows], needs, self.models) if rows else None,
            rollouts.origin,
            rollouts.device,
        )


@contextmanager
def set_up(plan: Plan, team: DistContext | None = None) -> Iterator[Setup]:
    """The user's model is trained in place. On leaving, it has its own modules and `requires_grad` flags again."""
    config = plan.config
    _refuse_sharding(config.model)
    examples, held_out = load_examples(plan)
    roles = check_roles(plan, [*examples[0], "completion", ANNOTATIONS])
    device = choose_device(config)
    reward = load_reward(plan, device)
    for part in filter(None, (examples, held_out)):
        reward.check(part[0])

    policy = load_policy(plan, device)
    given = load_models(_given_models(config), device)
    require_compatible({"reference": policy, **given}, policy.tokenizer)
    chat, digest = uses_chat(config, policy), hashlib.sha256()
    if reward.arena:
        reward.arena.chat = chat
    for part in (examples, held_out):
        digest.update(repr(part if reward.arena else policy.encode(part, config.max_new_tokens, chat)).encode())

    seed_everything(config.seed, 0)
    with trainable(policy, config):
        critic = Critic(policy.network, shared=config.critic == "shared") if "critic" in roles else None
        models: dict[str, Any] = {"policy": policy, "reward": reward, "critic": critic, **given}
        fixed = [weight for weight in policy.model.parameters() if not weight.requires_grad]
        if "reference" in roles:
            models["reference"] = policy.frozen_copy()
            fixed = list(models["reference"].model.parameters())
        fixed += [weight for model in given.values() for weight in model.model.parameters()]
        for weight in fixed:  # a thousand values of each tell one model from another
            digest.update(weight.detach().flatten()[:: max(1, weight.numel() // 1000)].float().cpu().numpy().tobytes())
        for stage in plan.chain.stages:
            with wrap_errors(f"The stage {stage.name} failed to start"):
                models |= stage.start(models, vars(config))
        needs = resolve([*plan.chain.needs, *plan.objective.needs])
        yield Setup(
            config,
            policy,
            critic,
            reward,
            examples,
            held_out,
            chat,
            needs,
            models,
            digest.hexdigest(),
            team or DistContext(),
        )


def check_roles(plan: Plan, columns: Sequence[str] | None = None) -> set[str | None]:
    """The roles of the models that a run would read, having checked that it can have them. Loads nothing."""
    if columns is None:
        columns = [column for stage in plan.chain.stages for column in as_list(stage.needs_columns)]
    signals = ("sampler_logprobs", "node", "state", "turn", "turn_rewards")
    given = _given_models(plan.config)
    at_hand = [*_SUPPLIED_MODELS, *given, *(role for stage in plan.chain.stages for role in stage.makes_models)]
    needs = resolve([*plan.chain.needs, *plan.objective.needs])
    roles = plan.chain.roles(at_hand) | {signal.role(at_hand) for signal in needs}
    require(
        "dpo" in given or "dpo" not in roles,
        "The estimator reads a DPO model. Train one with `credit dpo`; set dpo=DIR.",
    )
    require(
        plan.config.branching or all(need.name != "node" for need in needs),
        "The estimator reads a sampled tree. Give its shape, as in branching=2,2,2 with group_size=8.",
    )
    require(
        plan.environment or all(need.name not in signals[2:] for need in needs),
        "The estimator reads the turns of episodes. Give an environment=file.py:name, or use the preset maze.",
    )
    require(not (plan.environment and plan.config.branching), "Episodes cannot be sampled as trees. Drop branching.")
    for role in given.keys() - roles:
        raise CreditError(f"{role} is set, but nothing reads it. Add dpo_reward to the estimator, or use recipe=rto.")
    plan.chain.check(signals, columns, at_hand)
    require_available(plan.objective.name, plan.objective.needs, signals, at_hand)
    return roles


def _refuse_sharding(model: Any) -> None:
    asked = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    require(
        not (asked or (isinstance(model, torch.nn.Module) and is_sharded(model))),
        "This trainer keeps the whole model in each process, so it cannot use FSDP or DeepSpeed. For sharded weights, "
        "use credit.trl.GRPOTrainer, which takes the same estimators: see docs/scaling.md.",
    )


def _given_models(config: Config) -> dict[str, Any]:
    return {role: model for role in _GIVEN_MODELS if (model := getattr(config, role)) is not None}


def seed_everything(seed: int, step: int) -> None:
    """Seed the global generators from the run's seed and the step, so that a checkpoint needs no random state."""
    state = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.manual_seed(state)
