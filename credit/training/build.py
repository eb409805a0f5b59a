"""Loads the parts that settings name: the prompts, the reward and the policy, made ready to train."""

import logging
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from credit.core.errors import CreditError, require, unknown
from credit.envs.environment import EnvRunner
from credit.interop.parquet import encode_column
from credit.interop.tables import read_rows
from credit.models.capabilities import checkpointable_layers, unwrapped
from credit.models.network import Network
from credit.policy import Policy
from credit.rewards.reward import Reward
from credit.text.prompts import Example, as_examples, as_starts
from credit.training.config import Config, Plan

logger = logging.getLogger("credit")
# What an environment starts from when there is no data.
_SEEDS, _HELD_OUT_SEEDS = range(64, 4160), range(64)


def uses_chat(config: Config, policy: Policy) -> bool:
    return bool(getattr(policy.tokenizer, "chat_template", None) if config.chat == "auto" else config.chat)


def load_examples(plan: Plan) -> tuple[list[Example], list[Example]]:
    config = plan.config

    def load(data: Any, name: str) -> list[Example]:
        if isinstance(data, str | os.PathLike):
            data, name = read_rows(data, config.prompt_column), os.fspath(data)
        return plan.task.prepare((as_starts if plan.environment else as_examples)(data, config.prompt_column, name))

    if config.data is None and config.environment is not None and plan.task.name == "custom":
        data, eval_data = _SEEDS, None if config.held_out else _HELD_OUT_SEEDS
    else:
        data, eval_data = plan.task.data() if config.data is None else (config.data, None)
    eval_data = eval_data if config.eval_data is None else config.eval_data
    examples, held_out = load(data, "the data"), [] if eval_data is None else load(eval_data, "eval_data")
    if config.held_out:
        # By prompt, not by row, so that a repeated prompt is not on both sides; and the same for every seed.
        prompts = list(dict.fromkeys(repr(example["prompt"]) for example in examples))
        require(config.held_out < len(prompts), f"held_out must leave some of the {len(prompts)} prompts to train on.")
        aside = set(random.Random(0).sample(prompts, config.held_out))
        held_out = [example for example in examples if repr(example["prompt"]) in aside]
        examples = [example for example in examples if repr(example["prompt"]) not in aside]
    for key, wanted in (("eval_every", config.eval_every), ("target", config.target is not None)):
        require(held_out or not wanted, f"{key} needs held-out prompts: set eval_data=FILE or held_out=N.")
    if config.rollouts_every:
        for name in examples[0]:
            encode_column(name, [example[name] for example in examples])
    return examples, held_out[: config.eval_prompts]


def choose_device(config: Config) -> torch.device:
    if config.device is None:
        return getattr(config.model, "device", None) or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if config.device not in devices:
        raise unknown("or absent device", config.device, devices)
    return torch.device(config.device)


def unscored(completions: Sequence[Any]) -> list[None]:
    return [None] * len(completions)


def reward_sources(plan: Plan) -> Sequence[Any]:
    sources = plan.config.reward
    if not sources and plan.environment:
        return []
    if not sources and any(getattr(stage, "replaces_reward", False) for stage in plan.chain.stages):
        require(not plan.config.dynamic_sampling, "dynamic_sampling compares a group's rewards. Give a reward=.")
        return [unscored]
    require(sources, "Say how responses are scored: reward=file.py:name, or reward=MODEL for a reward model.")
    if isinstance(sources, str):
        sources = [source.strip() for source in sources.strip("[]").split(",")]
    return sources if isinstance(sources, list | tuple) else [sources]


def load_reward(plan: Plan, device: torch.device) -> Reward:
    config = plan.config
    sources = [plan.task.reward(source) if isinstance(source, str) else source for source in reward_sources(plan)]
    limits = (config.max_turns, config.max_new_tokens, config.chat is True, config.environment_timeout)
    arena = EnvRunner(plan.environment, *limits) if plan.environment else None
    reward = Reward(sources, config.reward_weights, config.reward_label, device, arena)
    reward.trainer_state.max_steps, reward.progress = config.steps, config.progress
    return reward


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


@contextmanager
def trainable(policy: Policy, config: Config) -> Iterator[None]:
    model, plain = policy.model, policy.network
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if policy.device.type == "cuda" and torch.cuda.is_bf16_supported(False) else "fp32"
    with ExitStack() as stack:
        stack.callback(
            lambda: setattr(
                policy, "network", Network(model, plain.precision, plain.micro_batch_tokens, plain.disabled)
            )
        )
        stack.callback(lambda: [weight.requires_grad_(flag) for weight, flag in flags])
        trained = stack.enter_context(_with_lora(model, config)) if config.lora_rank else model
        if config.freeze_embeddings:
            tables = [module for module in trained.modules() if isinstance(module, torch.nn.Embedding)]
            for module in (*tables, unwrapped(trained).get_output_embeddings()):
                module.requires_grad_(False)
        require(
            any(w.requires_grad for w in trained.parameters()), "Every weight is frozen. Unfreeze some, or use LoRA."
        )
        policy.network = Network(trained, precision, config.micro_batch_tokens, config.disable)
        yield


@contextmanager
def _with_lora(model: Any, config: Config) -> Iterator[Any]:
    """Adapters on every linear layer but the head: merged into the model on success, and dropped on failure."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    require(not hasattr(model, "peft_config"), "This model has adapters already, and they will train. Drop lora_rank.")
    settings = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    adapted = get_peft_model(model, settings)
    try:
        yield adapted
    except BaseException:
        adapted.unload()
        raise
    adapted.merge_and_unload()
