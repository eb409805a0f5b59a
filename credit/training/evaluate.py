"""`credit eval`: measures a saved model as a run measures its policy."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from credit.core.errors import require
from credit.distributed import DistContext, init_distributed
from credit.models.memory import ModelSize
from credit.policy import Policy
from credit.rewards.reward import Reward
from credit.text.prompts import Example, as_examples, as_starts
from credit.training import build
from credit.training.collector import Collector
from credit.training.config_file import FORMAT_VERSION, given_settings, read_settings
from credit.training.data import load_examples, load_held_out
from credit.training.eval_metrics import Evaluation, evaluate_sets
from credit.training.plan import Plan, make_plan
from credit.training.policy_loading import choose_device, load_policy
from credit.training.prompt_checks import uses_chat
from credit.training.run_folder import CONFIG, EVALUATIONS, RunFolder
from credit.training.samplers import check_sampler_settings, started_sampler
from credit.training.seeding import seed_everything
from credit.training.trainable import choose_precision, computing

# What a training config may hold that would only stand in the way here.
_NOT_TRAINING = {"max_prompt_tokens": None, "keep_best": False, "target": None, "eval_every": 0}
_SETTINGS_FILE = "settings.yaml"


def evaluate(
    source: str | os.PathLike[str] | None = None, /, *, out: str | os.PathLike[str] | None = None, **settings: Any
) -> dict[str, float]:
    """The metrics of one evaluation, as a row of a run's eval.jsonl. Every set is evaluated whole by default.

    Args:
        source: a run folder, whose final model is measured with its settings; or a preset or a YAML file.
        out: a new or empty folder for the metrics, the settings and the responses. Without it nothing is written.
        settings: keys of docs/settings.md. `data` is evaluated if nothing is held out.
    """
    dist = init_distributed()
    plan = make_plan(None, dist.run_on_main(lambda: _source_settings(source, settings)) | _NOT_TRAINING | settings)
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        dist.run_on_main(lambda: _require_empty(folder))
    with dist.fail_together():
        check_sampler_settings(plan, warn=False)
        plan, held_out = _with_prompts(plan)
        device = choose_device(plan.config)
        reward = build.load_reward(plan, device)
        reward.check(held_out[0])
        policy = load_policy(plan, device, choose_precision(plan.config, device))
        evaluation = _evaluate(plan, dist, policy, reward, held_out)
        if folder is not None and dist.is_main:
            _save(RunFolder(folder), plan, evaluation)
    return evaluation.metrics


def _source_settings(source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    config_file = Path(source or "").expanduser() / CONFIG
    if source is None or not config_file.is_file():
        return {"eval_prompts": "all"} | given_settings(source, {})
    settings = read_settings(config_file) | {"model": os.fspath(source), "tokenizer": None, "eval_prompts": "all"}
    # The saved model has its own revision and quantisation, and the models that its estimator read are not needed.
    settings |= {"model_kwargs": None, "quantization": None, "device": None, "dpo": None, "dpo_reference": None}
    settings["models"] = None
    settings |= {"recipe": None, "estimator": "grpo"}
    if "eval_data" in overrides:
        settings |= {"data": None, "held_out": 0}
    return settings


def _with_prompts(plan: Plan) -> tuple[Plan, list[Example]]:
    """The training data is read only if the held-out prompts are a part of it."""
    config = plan.config
    if config.eval_data is None and config.data is not None and not config.held_out:
        plan = dataclasses.replace(plan, config=dataclasses.replace(config, eval_data=config.data))
    if plan.config.eval_data is None:
        require(
            plan.task.name != "custom" or config.data is not None or plan.environment,
            "Say what to evaluate on: a run folder, a preset, or model=NAME eval_data=FILE reward=file.py:name.",
        )
        _, held_out = load_examples(plan)
    else:
        held_out = load_held_out(plan, as_starts if plan.environment else as_examples)
    require(held_out, "There are no prompts to evaluate on. Give eval_data=FILE, and an eval_prompts above 0.")
    return plan, held_out


def _evaluate(plan: Plan, dist: DistContext, policy: Policy, reward: Reward, held_out: list[Example]) -> Evaluation:
    config = plan.config
    precision = choose_precision(config, policy.device)
    prompts = build.prepare_prompts(plan, reward, [], held_out, policy.model, policy.tokenizer, warn=dist.is_main)
    size = ModelSize.of(policy.model, precision)
    workload = build.workload_of(plan, size, (), prompts, held_out, build.reward_models(reward))
    memory = build.fit_to_memory(config, workload, policy, dist)
    with (
        computing(policy, policy.model, config, precision, memory),
        started_sampler(plan, policy, workload, memory) as sampler,
    ):
        setup = build.SamplingSetup(
            plan=plan,
            dist=dist,
            policy=policy,
            sampler=sampler,
            reward=reward,
            held_out=held_out,
            chat=uses_chat(config, policy.tokenizer),
            models={},
        )
        seed_everything(config.seed, 0)
        return evaluate_sets(setup, Collector(setup))


def _require_empty(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{folder} already exists and holds other files. Choose a new or an empty folder.")


def _save(folder: RunFolder, plan: Plan, evaluation: Evaluation) -> None:
    settings = {"format_version": FORMAT_VERSION, **plan.settings()}
    folder.write(_SETTINGS_FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    if plan.config.rollouts_every:
        folder.save_responses(0, evaluation.responses)
    folder.log(EVALUATIONS, {"step": 0, **evaluation.metrics})
