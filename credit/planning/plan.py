"""`Plan`: how a preset, a recipe, a file and overrides combine into a run's config, task, chain and objective."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from credit.batches.parts import Batches, Curriculum
from credit.batches.stored import Stored
from credit.config.config import CONFIG_KEYS, Config
from credit.config.config_file import given_settings
from credit.config.data_files import names_files, parse_named_sets
from credit.core.chain import Chain
from credit.core.digests import without_addresses
from credit.core.errors import CreditError, require, unknown
from credit.core.objective import Objective
from credit.core.recipes import recipes, with_own_objective
from credit.core.registry import Named
from credit.core.signals import resolve
from credit.interop.batch_size import MAX_CELLS
from credit.sampling.tree import Branching
from credit.tasks import Task

NamedT = TypeVar("NamedT", bound=Named)
_OURS_FOR_TRLS = {
    "beta": "kl_coef",
    "delta": "dual_clip",
    "epsilon": "eps_low",
    "epsilon_high": "eps_high",
    "eval_steps": "eval_every",
    "generation_batch_size": "prompts_per_step, which counts prompts",
    "gradient_accumulation_steps": "minibatches, the optimiser steps per batch",
    "learning_rate": "lr",
    "loss_type": "objective, with aggregation",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_generations": "group_size",
    "num_iterations": "epochs",
    "per_device_train_batch_size": "micro_batch_tokens, which counts tokens",
    "save_steps": "save_every",
    "scale_rewards": "estimator, such as dr_grpo",
    "steps_per_generation": "minibatches, the optimiser steps per batch",
    "top_entropy_quantile": "estimator=entropy_forks",
    "use_vllm": "sampler=vllm",
    "vllm_importance_sampling_correction": "mismatch",
}
# In stored settings, an object that came from Python is only named, as in "<my_reward>".
_OBJECT_MARK = "<"
_MAY_BE_OBJECTS = (
    "model",
    "tokenizer",
    "data",
    "eval_data",
    "rollouts",
    "reward",
    "environment",
    "model_kwargs",
    "models",
)
_KNOWN_ROLES = ("teacher", "process_reward", "reference", "dpo", "dpo_reference")
_RUNS_OWN_ROLES = ("policy", "reward", "critic")


@dataclass(frozen=True)
class Plan:
    """A config with its task, estimator and objective built. Nothing is loaded yet."""

    config: Config
    task: Task
    chain: Chain
    objective: Objective
    curriculum: Curriculum | None = None
    batches: Batches = dataclasses.field(default_factory=Batches)

    @property
    def environment(self) -> Any:
        return self.task.environment() if self.config.environment is None else self.config.environment

    def reward_sources(self) -> Sequence[Any]:
        """Return the setting `reward` as a list."""
        return reward_list(self.config.reward)

    def settings(self) -> dict[str, Any]:
        """Return every setting as plain data. An object that came from Python is only named, in angle brackets."""
        config = self.config
        settings = vars(config) | self.task.settings() | self.objective.settings()
        if not isinstance(config.estimator, str):
            settings["estimator"] = without_addresses(str(self.chain))
        settings["task"] = _stored_name(config.task, self.task)
        settings["objective"] = _stored_name(config.objective, self.objective)
        for key in ("data", "eval_data"):
            if settings[key] is not None and not names_files(settings[key]):
                settings[key] = "<prompts from Python>"
        return {key: _plain(value) for key, value in settings.items()}


def reward_list(sources: Any) -> Sequence[Any]:
    if isinstance(sources, str) and sources:
        return [source.strip() for source in sources.strip("[]").split(",")]
    if isinstance(sources, list | tuple):
        return sources
    return [sources] if sources else []


def task_keys(stored: Mapping[str, Any]) -> list[str]:
    """Return which of a run's stored settings are its task's. None, for a task from Python that is not defined here."""
    with suppress(CreditError):
        return list(Task.build(stored.get("task", "custom")).settings())
    return []


def make_plan(source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Plan:
    """Return the plan of a run.

    Later ones win: the defaults, the task's, the recipe's, those in the file `source`, and `overrides`.
    """
    user_settings = given_settings(source, overrides)
    recipe_settings = _recipe_settings(user_settings)
    settings = recipe_settings | user_settings

    task = Task.build(settings.get("task", "custom"))
    objective = Objective.build(settings.get("objective", "clip"))
    batches = _batches(Config(batches=settings.get("batches"), rollouts=settings.get("rollouts")))
    corrects_sampler = settings.get("sampler") == "vllm" and batches.generates and batches.has_sampler_logprobs
    if corrects_sampler and objective.settings().get("mismatch", "absent") is None:
        settings.setdefault("mismatch", "token")
    task = _with_its_settings(task, settings)
    objective = _with_its_settings(objective, settings)
    _gather_models(settings, recipe_settings.get("models", {}))
    _refuse_stored_objects(settings)

    unknown_keys = sorted(settings.keys() - set(CONFIG_KEYS), key=str)
    if unknown_keys:
        key = unknown_keys[0]
        recipe = settings.get("recipe")
        require(
            key in user_settings,
            f"recipe={recipe} sets {key}, which the objective {objective.name} lacks. Drop one, or write out the "
            f"settings that you want: see `credit methods {recipe}`.",
        )
        require(
            key not in _OURS_FOR_TRLS,
            f"Unknown setting {key!r}. That is TRL's name; ours is {_OURS_FOR_TRLS.get(key)}.",
        )
        raise unknown("setting", key, [*CONFIG_KEYS, *task.settings(), *objective.settings()], "credit train --help")

    if "eval_data" in settings:
        settings["eval_data"] = parse_named_sets(settings["eval_data"])
    config = Config(**{**task.presets(), **settings})
    has_own_set = settings.get("eval_data") is not None or (settings.get("held_out") and config.held_out)
    if has_own_set and "eval_prompts" not in settings:
        config = dataclasses.replace(config, eval_prompts="all")
    _check_batch_shape(config)
    if objective.aggregation == "constant" and objective.max_length is None:
        objective = dataclasses.replace(objective, max_length=config.max_new_tokens)
    curriculum = None if config.curriculum is None else Curriculum.build(config.curriculum)
    plan = Plan(config, task, Chain(config.estimator), objective, curriculum, batches)
    _check_parts(plan)
    return plan


def _batches(config: Config) -> Batches:
    if config.rollouts is None:
        return Batches() if config.batches is None else Batches.build(config.batches)
    require(config.batches is None, f"rollouts= is what each step trains on, and so is {config.batches}. Drop one.")
    return Stored()


def _check_parts(plan: Plan) -> None:
    """Check that the objective, the curriculum and the batches suit the other settings."""
    plan.objective.check_run(vars(plan.config))
    for part in (plan.curriculum, plan.batches):
        if part is not None:
            part.check_run(plan.config, plan.objective, has_environment=bool(plan.environment))


def named_roles(settings: Mapping[str, Any]) -> set[str]:
    """Return the roles under which a run with these settings could read a model.

    Their faults are left to `make_plan`.
    """
    roles: set[str] = set()
    with suppress(CreditError):
        settings = _recipe_settings(settings) | dict(settings)
        roles |= Chain(settings.get("estimator", "grpo")).named_roles
        objective = Objective.build(settings.get("objective", "clip"))
        objective = objective.build(
            objective, **{key: settings[key] for key in objective.settings() if key in settings}
        )
        roles |= {signal.model for signal in resolve(objective.needs) if signal.model}
        roles.update(objective.needs_models)
    return roles - {*CONFIG_KEYS, *_RUNS_OWN_ROLES}


def without_roles(settings: Mapping[str, Any], roles: Collection[str]) -> dict[str, Any]:
    """Runs that share their settings, as in a sweep, each drop the models that only the others read."""
    kept = {key: value for key, value in settings.items() if key not in roles}
    if roles and kept.get("models"):
        models = Config(models=kept["models"]).models or {}
        kept["models"] = {role: model for role, model in models.items() if role not in roles} or None
    return kept


def _gather_models(settings: dict[str, Any], recipe_models: Mapping[str, Any]) -> None:
    """Move the keys that are roles, as in teacher=NAME, into `models`."""
    models = {**recipe_models, **(Config(models=settings.get("models")).models or {})}
    other_keys = settings.keys() - set(CONFIG_KEYS)
    roles = {*_KNOWN_ROLES, *models, *named_roles(settings)} if other_keys else set()
    models |= {role: settings.pop(role) for role in sorted(other_keys & roles)}
    for role in models:
        require(role not in _RUNS_OWN_ROLES, f"The {role} is the run's own, and cannot be given in models.")
    models = {role: model for role, model in models.items() if model is not None and model != "none"}
    if models or "models" in settings:
        settings["models"] = models or None


def _recipe_settings(user_settings: Mapping[str, Any]) -> dict[str, Any]:
    name = str(user_settings.get("recipe"))
    if name.lower() not in ("none", "null"):
        if name not in recipes():
            raise unknown("recipe", name, recipes(), "credit methods")
        recipe = recipes()[name]
        return {"estimator": recipe.estimator, **recipe.settings}
    estimator = user_settings.get("estimator")
    if isinstance(estimator, str) and "objective" not in user_settings:
        names = with_own_objective(estimator)
        if names:
            raise CreditError(
                f"{names[0]} is more than a chain: it has its own objective or batches. Write recipe={names[0]}."
            )
    return {}


def _refuse_stored_objects(settings: Mapping[str, Any]) -> None:
    for key in _MAY_BE_OBJECTS:
        value = settings.get(key)
        items = value if key == "reward" and isinstance(value, list) else [value]
        if key in ("model_kwargs", "models") and isinstance(value, Mapping):
            items = list(value.values())
        for item in items:
            if is_stored_object(item):
                raise CreditError(
                    f"{key} was {item}, an object that a file cannot hold. Pass it again from Python, as {key}=..."
                )


def is_stored_object(setting: Any) -> bool:
    return isinstance(setting, str) and setting.startswith(_OBJECT_MARK)


def _with_its_settings(named: NamedT, settings: dict[str, Any]) -> NamedT:
    """Return a task or an objective with its own keys, which are removed from `settings`.

    So each can be swept alone.
    """
    clashes = sorted(named.settings().keys() & set(CONFIG_KEYS))
    require(not clashes, f"{named.name} has the settings {clashes}, which are the trainer's too. Rename them.")
    its_settings = {key: settings.pop(key) for key in named.settings() if key in settings}
    return named.build(named, **its_settings)


def _check_batch_shape(config: Config) -> None:
    cells = config.prompts_per_step * config.group_size * config.max_new_tokens
    require(
        cells <= MAX_CELLS,
        f"prompts_per_step x group_size x max_new_tokens is {cells:,}, over the limit of {MAX_CELLS:,}. Lower one.",
    )
    tree = Branching.of(config.branching, config.branch_tokens, config.group_size, config.max_new_tokens)
    responses = config.prompts_per_step * tree.widths[0]  # the fewest that a tree can have
    require(config.minibatches <= responses, f"minibatches cannot exceed the {responses} responses of a step.")


def _stored_name(given: Any, built: Named) -> str:
    """Return the name as it was typed, without its settings. An alias is stored as the name that it stands for."""
    if not isinstance(given, str):
        return built.name
    name, _, _ = given.partition("(")
    return built.registry.aliases.get(name, name)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"{_OBJECT_MARK}{getattr(value, '__name__', type(value).__name__)}>"
