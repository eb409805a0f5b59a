"""The settings of a run, and how a preset, a file and overrides combine into them."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from credit.core.chain import Chain
from credit.core.errors import CreditError, require, unknown, wrap_errors
from credit.core.objective import Objective
from credit.core.recipes import recipes, with_own_objective
from credit.core.registry import Named
from credit.core.settings import coerce_fields
from credit.interop.loading import MAX_CELLS
from credit.interop.tables import read_text
from credit.models.speedups import Speedup
from credit.sampling.tree import Branching
from credit.tasks import Task

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Config:
    """Every key of `credit train`, beside the task's and the objective's own. docs/settings.md explains each."""

    task: Any = "custom"
    model: Any = None
    tokenizer: Any = None
    data: Any = None
    eval_data: Any = None
    held_out: int = 0
    prompt_column: str = "prompt"
    chat: bool | Literal["auto"] = False
    reward: Any = None
    reward_weights: tuple[float, ...] = ()
    reward_label: str | None = None
    dpo: Any = None
    dpo_reference: Any = None
    environment: Any = None
    max_turns: int = 16
    environment_timeout: float | None = 60.0

    recipe: str | None = None
    estimator: Any = "grpo"
    objective: Any = "clip"
    critic: Literal["separate", "shared"] = "separate"
    critic_lr: float | None = None
    value_clip: float | None = 0.5
    value_coef: float = 1.0

    steps: int = 100
    seed: int = 0
    prompts_per_step: int = 8
    group_size: int = 8
    max_new_tokens: int = 64
    temperature: float = 1.0
    dynamic_sampling: int = 0
    branching: tuple[int, ...] = ()
    branch_tokens: int | None = None
    epochs: int = 1
    minibatches: int = 1
    lr: float = 1e-6
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    lora_rank: int = 0
    lora_alpha: float | None = None
    freeze_embeddings: bool = False

    device: str | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    micro_batch_tokens: int | None = None
    sample_batch: int = 512
    gradient_checkpointing: bool = False
    disable: tuple[Speedup, ...] = ()

    eval_every: int = 0
    eval_prompts: int = 64
    eval_samples: int = 4
    pass_threshold: float = 0.5
    target: float | None = None
    save_every: int = 50
    rollouts_every: int = 1
    progress: bool = True
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = ()

    def __post_init__(self) -> None:
        coerce_fields(self, "Bad setting")
        for key, value in vars(self).items():
            if isinstance(value, str):
                with wrap_errors(f"Bad setting: {key} holds half of a character", "Remove it."):
                    os.fsencode(value)
            if type(value) in (int, float) and key not in ("pass_threshold", "target"):
                zero_allowed = key not in _POSITIVE
                require(
                    math.isfinite(value) and (value > 0 or (value == 0 and zero_allowed)),
                    f"Bad setting: {key} must be {'0 or more' if zero_allowed else 'above 0'}, not {value}.",
                )
                largest = 2**63 - 1 if key == "seed" else 10**9
                require(value <= largest, f"Bad setting: {key} must be at most {largest:,}, not {value}.")
        cells = self.prompts_per_step * self.group_size * self.max_new_tokens
        require(
            cells <= MAX_CELLS,
            f"prompts_per_step x group_size x max_new_tokens is {cells:,}, over the limit of {MAX_CELLS:,}. Lower one.",
        )
        tree = Branching.of(self.branching, self.branch_tokens, self.group_size, self.max_new_tokens)
        responses = self.prompts_per_step * tree.widths[0]  # the fewest that a tree can have
        require(self.minibatches <= responses, f"minibatches cannot exceed the {responses} responses of a step.")
        require(
            not self.dynamic_sampling or self.group_size > 1,
            "dynamic_sampling redraws groups whose rewards are all equal, so it needs a group_size of 2 or more.",
        )
        require(not self.held_out or self.eval_data is None, "Give held_out or eval_data, not both.")
        require(self.lora_rank or self.lora_alpha is None, "lora_alpha does nothing without lora_rank. Set that too.")

    @property
    def effective_critic_lr(self) -> float:
        return 3 * self.lr if self.critic_lr is None else self.critic_lr


_POSITIVE = {
    *("steps", "prompts_per_step", "group_size", "max_new_tokens", "temperature", "epochs", "minibatches"),
    *("max_grad_norm", "lora_alpha", "micro_batch_tokens", "sample_batch", "eval_samples", "value_clip"),
    *("max_turns", "environment_timeout"),
}
_KEYS = [field.name for field in dataclasses.fields(Config)]


@dataclass(frozen=True)
class Plan:
    """A config with its task, estimator and objective built."""

    config: Config
    task: Task
    chain: Chain
    objective: Objective

    @property
    def environment(self) -> Any:
        return self.task.environment() if self.config.environment is None else self.config.environment

    def settings(self) -> dict[str, Any]:
        """Every setting as plain data. An object that came from Python is only named, in angle brackets."""
        settings = vars(self.config) | self.task.settings() | self.objective.settings()
        if not isinstance(self.config.estimator, str):
            settings["estimator"] = str(self.chain)
        for key in ("task", "objective"):
            settings[key] = (
                settings[key].partition("(")[0] if isinstance(settings[key], str) else getattr(self, key).name
            )
        if not isinstance(self.config.data, str | os.PathLike | None):
            settings["data"] = "<prompts from Python>"
        if not isinstance(self.config.eval_data, str | os.PathLike | None):
            settings["eval_data"] = "<prompts from Python>"
        return {key: _plain(value) for key, value in settings.items()}


def make_plan(source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Plan:
    """Later ones win: the defaults, the task's, the recipe's, those in the file `source`, and `overrides`."""
    given, from_recipe = given_settings(source, overrides), set[str]()
    if (name := str(given.get("recipe"))).lower() not in ("none", "null"):
        if name not in recipes():
            raise unknown("recipe", name, recipes())
        from_recipe = recipes()[name].settings.keys() - given.keys()
        given = {"estimator": recipes()[name].estimator, **recipes()[name].settings} | given
    elif isinstance(given.get("estimator"), str) and "objective" not in given:
        for name in with_own_objective(given["estimator"]):
            raise CreditError(f"{name} is more than a chain: it has its own objective. Write recipe={name}.")
    for key in ("model", "tokenizer", "data", "eval_data", "reward", "dpo", "dpo_reference", "environment"):
        values = given.get(key) if key == "reward" and isinstance(given.get(key), list) else [given.get(key)]
        for value in values or ():
            require(
                not (isinstance(value, str) and value.startswith("<")),
                f"{key} was {value}, an object that a file cannot hold. Pass it again: credit.train(..., {key}=...).",
            )

    def take(part: Named) -> dict[str, Any]:
        # An objective's and a task's settings are keys too, so that each can be set, and swept, alone.
        clashes = sorted(part.settings().keys() & set(_KEYS))
        require(not clashes, f"{part.name} has the settings {clashes}, which are the trainer's too. Rename them.")
        return {key: given.pop(key) for key in part.settings() if key in given}

    task, objective = Task.build(given.get("task", "custom")), Objective.build(given.get("objective", "clip"))
    task, objective = Task.build(task, **take(task)), Objective.build(objective, **take(objective))
    for key in sorted(given.keys() - set(_KEYS), key=str):
        require(
            key not in from_recipe,
            f"recipe={name} sets {key}, which the objective {objective.name} lacks. Drop one, or write out the "
            f"settings that you want: see `credit methods {name}`.",
        )
        raise unknown("setting", key, [*_KEYS, *task.settings(), *objective.settings()])
    config = Config(**{**task.presets(), **given})
    if objective.aggregation == "constant" and objective.max_length is None:
        objective = dataclasses.replace(objective, max_length=config.max_new_tokens)
    return Plan(config, task, Chain(config.estimator), objective)


def given_settings(source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` laid over what `source` says: a preset's name or a file."""
    if source is None:
        return dict(overrides)
    is_file = Path(source).suffix.lower() in (".yaml", ".yml", ".json") or os.path.isfile(source)
    return (read_settings(Path(source)) if is_file else {"task": os.fspath(source)}) | dict(overrides)


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, which may be a run's own config.yaml. `preset` is another name for `task`."""
    require(os.path.isfile(path), f"The config file {path} does not exist. Correct the path, or name a preset.")
    require(path.stat().st_size <= _MAX_FILE_BYTES, f"{path} is over 1 MiB, too large for a config. Is it data=?")
    with wrap_errors(f"Cannot read {path} as YAML"):
        text = read_text(path)
        settings, root = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    require(isinstance(settings, dict), f"{path} must hold lines of `key: value`.")
    _refuse_repeated_keys(root, path)
    version = settings.pop("format_version", FORMAT_VERSION)
    require(version == FORMAT_VERSION, f"{path} has format version {version}. Upgrade token-credit to read it.")
    require(not {"preset", "task"} <= settings.keys(), f"{path} sets both preset and task. Keep one.")
    settings.pop("about", None)
    return {"task" if key == "preset" else key: value for key, value in settings.items()}


def _refuse_repeated_keys(root: Any, path: Path) -> None:
    """At any depth. YAML would keep the last without a word."""
    waiting, seen = [root], set()
    while waiting:
        if isinstance(node := waiting.pop(), yaml.MappingNode) and id(node) not in seen:
            seen.add(id(node))
            for key, count in Counter(str(key.value) for key, _ in node.value).items():
                require(count == 1, f"{path} sets {key} more than once. Keep one.")
            waiting += [value for _, value in node.value]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
