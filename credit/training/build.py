"""Loads what a plan names and checks it, cheapest first, before any step is taken."""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from credit.core.columns import ANNOTATIONS
from credit.core.dataflow import replaces_reward
from credit.core.digests import weight_samples, weights_digest, without_addresses
from credit.core.errors import CreditError, require, require_known
from credit.core.signals import Signal, require_available, resolve
from credit.core.time_limit import can_limit_time
from credit.distributed import DistContext, is_sharded
from credit.envs.environment import EnvRunner
from credit.models.checkpointing import checkpointable_layers
from credit.models.critic import Critic
from credit.models.loading import default_device
from credit.policy import Policy
from credit.rewards.reward import Reward
from credit.roles import Host, check_chain, load_models, start_stages
from credit.sampling.sampler import Sampler
from credit.text.prompts import Example
from credit.training.checkpoint_file import RunInputs
from credit.training.config import Config
from credit.training.data import load_examples
from credit.training.plan import Plan
from credit.training.provenance import Provenance, data_digests
from credit.training.run_folder import fixed_settings
from credit.training.seeding import seed_everything
from credit.training.trainable import trainable
from credit.training.unused_settings import warn_of_unused_settings

logger = logging.getLogger("credit")

_TRAINER = Host(
    provides=("policy", "reference", "critic", "reward"),
    trains=True,
    remedies={"dpo": "Train one with `credit dpo`; set dpo=DIR."},
    default_remedy="Training has no such model, unless a stage makes it: see makes_models in docs/extending.md.",
)
_ROLES_IN_CONFIG = ("dpo", "dpo_reference")
_EPISODE_SIGNALS = ("state", "turn", "turn_rewards")
_RECORDED_SIGNALS = ("sampler_logprobs", "node", *_EPISODE_SIGNALS)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The loaded parts of a run.

    Attributes:
        chat: whether text prompts go through the chat template.
        needs: the signals that the chain and the objective read.
        models: by role, what computes those signals and what stages are given.
        inputs: what a checkpoint leaves out.
    """

    plan: Plan
    dist: DistContext
    policy: Policy
    sampler: Sampler
    critic: Critic | None
    reward: Reward
    examples: list[Example]
    held_out: list[Example]
    chat: bool
    needs: list[Signal]
    models: dict[str, Any]
    inputs: RunInputs

    @property
    def config(self) -> Config:
        return self.plan.config


@contextmanager
def set_up(plan: Plan, dist: DistContext | None = None, *, warn: bool = False) -> Iterator[Setup]:
    """The user's model is trained in place. On leaving, it has its own modules and `requires_grad` flags again.

    With `warn`, it warns of data and settings that do less than they seem to.
    """
    config = plan.config
    _refuse_sharding(config.model)
    examples, held_out = load_examples(plan, warn=warn)
    roles = check_roles(plan)
    device = choose_device(config)
    reward = load_reward(plan, device)
    if not reward.may_add_columns:  # otherwise the first batch shows which there are
        check_roles(plan, [*examples[0], "completion", ANNOTATIONS, *reward.own_columns])
    if warn:
        warn_of_unused_settings(plan, roles, reward, held_out)
    reward.check(examples[0])
    if held_out:
        reward.check(held_out[0])

    policy = load_policy(plan, device)
    reward.cost_meter = policy.cost_meter
    given_models = load_models(_given_models(config), device=device, tokenizer=policy.tokenizer, reference=policy)
    chat = uses_chat(config, policy)
    if reward.env_runner:
        reward.env_runner.chat = chat
        prompts: list[Any] = [examples, held_out]
    else:
        prompts = [policy.encode(split, config.max_new_tokens, chat) for split in (examples, held_out)]

    provenance = Provenance.of(plan, data_digests(examples, held_out))

    seed_everything(config.seed, 0)
    with trainable(policy, config):
        critic = Critic(policy.network, shared=config.critic == "shared") if "critic" in roles else None
        fixed_weights = _fixed_weights(policy, given_models, has_reference="reference" in roles)
        inputs = RunInputs(
            settings=fixed_settings(plan.settings()),
            provenance=provenance,
            fingerprint=_fingerprint(prompts, fixed_weights),
            fixed_weights=weights_digest(fixed_weights),
        )
        models = {"policy": policy, "reward": reward, "critic": critic, **given_models}
        yield Setup(
            plan=plan,
            dist=dist or DistContext(),
            policy=policy,
            sampler=policy.builtin_sampler(),
            critic=critic,
            reward=reward,
            examples=examples,
            held_out=held_out,
            chat=chat,
            needs=resolve([*plan.chain.needs, *plan.objective.needs]),
            models=start_stages(plan.chain, roles, models, vars(config)),
            inputs=inputs,
        )


def check_roles(plan: Plan, columns: Sequence[str] | None = None) -> set[str]:
    """The roles of the models that a run would read, having checked that it can have them. Loads nothing.

    Without `columns`, the data is taken to have those that the chain needs.
    """
    chain = plan.chain
    needed = {signal.name for signal in resolve([*chain.needs, *plan.objective.needs])}
    require(
        plan.config.branching or "node" not in needed,
        "The estimator reads a sampled tree. Give its shape, as in branching=2,2,2 with group_size=8.",
    )
    require(
        plan.environment or needed.isdisjoint(_EPISODE_SIGNALS),
        "The estimator reads the turns of episodes. Give an environment=file.py:name, or use the preset maze.",
    )
    require(not (plan.environment and plan.config.branching), "Episodes cannot be sampled as trees. Drop branching.")

    given = _given_models(plan.config)
    roles = check_chain(
        _TRAINER,
        chain,
        given=given,
        signals=_RECORDED_SIGNALS,
        columns=chain.needs_columns if columns is None else columns,
        other_needs=resolve(plan.objective.needs),
    )
    available = _TRAINER.available_roles(chain, given)
    require_available(plan.objective.name, plan.objective.needs, _RECORDED_SIGNALS, available)
    return roles


def choose_device(config: Config) -> torch.device:
    if config.device is None:
        return getattr(config.model, "device", None) or default_device()
    devices = ["cpu"]
    if torch.cuda.device_count():
        devices += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    require_known("or absent device", [config.device], devices)
    return torch.device(config.device)


def uses_chat(config: Config, policy: Policy) -> bool:
    if config.chat == "auto":
        return bool(getattr(policy.tokenizer, "chat_template", None))
    return bool(config.chat)


def load_policy(plan: Plan, device: torch.device) -> Policy:
    config = plan.config
    model = plan.task.model() if config.model is None else config.model
    require(config.tokenizer is None or not isinstance(model, Policy), "A Policy has its tokenizer. Drop tokenizer=.")
    policy = model if isinstance(model, Policy) else Policy.load(model, config.tokenizer, device=device)
    if policy.model.dtype.itemsize < 4:
        logger.warning("Converting the weights from %s to fp32, or small updates would round away.", policy.model.dtype)
        policy.model.float()
    policy.model.to(device)
    policy.sample_batch = config.sample_batch
    if config.gradient_checkpointing and not checkpointable_layers(policy.model):
        raise CreditError(f"{type(policy.model).__name__} marks no layers for gradient_checkpointing. Turn it off.")
    return policy


def load_reward(plan: Plan, device: torch.device) -> Reward:
    config = plan.config
    sources = [plan.task.reward(source) if isinstance(source, str) else source for source in reward_sources(plan)]
    env_runner = None
    if plan.environment:
        env_runner = EnvRunner(
            plan.environment,
            max_turns=config.max_turns,
            max_new_tokens=config.max_new_tokens,
            chat=config.chat is True,
            timeout=config.environment_timeout,
        )
    reward = Reward(sources, config.reward_weights, config.reward_label, device, env_runner)
    reward.trainer_state.max_steps = config.steps
    reward.progress = config.progress
    require(
        config.reward_timeout is None or can_limit_time(),
        "reward_timeout works by a signal, which takes Unix and the main thread. Train there, or drop it.",
    )
    reward.timeout = config.reward_timeout
    return reward


def reward_sources(plan: Plan) -> Sequence[Any]:
    """What scores the responses, beside any environment."""
    sources = plan.reward_sources()
    if sources or plan.environment:
        return sources
    needs_none = any(map(replaces_reward, plan.chain.stages))
    require(needs_none, "Say how responses are scored: reward=file.py:name, or reward=MODEL for a reward model.")
    require(not plan.config.dynamic_sampling, "dynamic_sampling compares a group's rewards. Give a reward=.")
    return [unscored]


def unscored(completions: Sequence[Any]) -> list[None]:
    """The reward of a run whose estimator needs none."""
    return [None] * len(completions)


def _given_models(config: Config) -> dict[str, Any]:
    return {role: getattr(config, role) for role in _ROLES_IN_CONFIG if getattr(config, role) is not None}


def _fixed_weights(policy: Policy, given_models: Mapping[str, Any], *, has_reference: bool) -> list[torch.Tensor]:
    """Those that a checkpoint leaves out. The reference is a copy of all the policy's starting weights."""
    weights = [weight for weight in policy.model.parameters() if has_reference or not weight.requires_grad]
    for model in given_models.values():
        weights += model.model.parameters()
    return weights


def _fingerprint(prompts: Sequence[Any], fixed_weights: Sequence[torch.Tensor]) -> str:
    """Checkpoints store this, so how it is computed must not change."""
    digest = hashlib.sha256()
    for split in prompts:
        digest.update(without_addresses(repr(split)).encode())
    for sample in weight_samples(fixed_weights):
        digest.update(sample)
    return digest.hexdigest()


def _refuse_sharding(model: Any) -> None:
    asked = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    require(
        not (asked or (isinstance(model, torch.nn.Module) and is_sharded(model))),
        "This trainer keeps the whole model in each process, so it cannot use FSDP or DeepSpeed. For sharded weights, "
        "use credit.trl.GRPOTrainer, which takes the same estimators: see docs/scaling.md.",
    )
