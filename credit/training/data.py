"""Loads a run's training prompts and held-out prompts."""

import os
import random
from typing import Any

from credit.core.errors import require
from credit.interop.parquet import encode_column
from credit.interop.tables import read_rows
from credit.text.prompts import Example, as_examples, as_starts
from credit.training.plan import Plan

# What an environment starts from when there is no data.
_TRAINING_SEEDS = range(64, 4160)
_HELD_OUT_SEEDS = range(64)


def load_examples(plan: Plan) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to evaluate on."""
    config = plan.config
    data, eval_data = _sources(plan)
    examples = _load(plan, data, "the data")
    held_out = [] if eval_data is None else _load(plan, eval_data, "eval_data")
    if config.held_out:
        examples, held_out = _set_aside(examples, config.held_out)

    remedy = "needs held-out prompts: set eval_data=FILE or held_out=N."
    require(held_out or not config.eval_every, f"eval_every {remedy}")
    require(held_out or config.target is None, f"target {remedy}")
    if config.rollouts_every:  # a column that cannot be saved is refused now, and not after the first step
        for name in examples[0]:
            encode_column(name, [example[name] for example in examples])
    return examples, held_out[: config.eval_prompts]


def _sources(plan: Plan) -> tuple[Any, Any]:
    """The data and the held-out data or None, from the settings or else the task."""
    config = plan.config
    eval_data: Any = None
    if config.data is not None:
        data = config.data
    elif config.environment is not None and plan.task.name == "custom":
        data = _TRAINING_SEEDS
        eval_data = None if config.held_out else _HELD_OUT_SEEDS
    else:
        data, eval_data = plan.task.data()
    return data, eval_data if config.eval_data is None else config.eval_data


def _load(plan: Plan, data: Any, name: str) -> list[Example]:
    """`name` is what messages call the data, unless it is a file."""
    prompt_column = plan.config.prompt_column
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        data = read_rows(data, prompt_column)
    convert = as_starts if plan.environment else as_examples
    return plan.task.prepare(convert(data, prompt_column, name))


def _set_aside(examples: list[Example], count: int) -> tuple[list[Example], list[Example]]:
    """By prompt, not by row, so that a repeated prompt is not on both sides; and the same for every seed."""
    prompts = list(dict.fromkeys(repr(example["prompt"]) for example in examples))
    require(count < len(prompts), f"held_out must leave some of the {len(prompts)} prompts to train on.")
    chosen = set(random.Random(0).sample(prompts, count))
    training = [example for example in examples if repr(example["prompt"]) not in chosen]
    held_out = [example for example in examples if repr(example["prompt"]) in chosen]
    return training, held_out
