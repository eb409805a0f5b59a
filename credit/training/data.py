"""Loads a run's training prompts and held-out prompts."""

import logging
import os
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from credit.core.columns import EVAL_SET
from credit.core.errors import require
from credit.interop.parquet import encode_column
from credit.interop.tables import read_rows
from credit.text.prompts import Example, as_examples, as_starts, find_column
from credit.training.data_files import files_in
from credit.training.plan import Plan

logger = logging.getLogger("credit")
# (rows, the prompt column, what messages call them) -> examples
Convert = Callable[[Any, str, str], list[Example]]
# What an environment starts from when there is no data.
_TRAINING_SEEDS = range(64, 4160)
_HELD_OUT_SEEDS = range(64)


def load_examples(
    plan: Plan, convert: Convert | None = None, *, warn: bool = False
) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to evaluate on. Of several held-out sets, the column `eval_set` names each.

    Args:
        convert: by default `as_examples`, or `as_starts` for an environment.
        warn: of whatever makes an evaluation measure less than it seems to.
    """
    config = plan.config
    convert = convert or (as_starts if plan.environment else as_examples)
    data, eval_data = _sources(plan)
    examples = _load(plan, convert, data, "the data")
    eval_sets = {name: _load(plan, convert, source, name) for name, source in _named_sets(plan, eval_data).items()}
    if config.held_out:
        examples, set_aside = _set_aside(examples, config.held_out)
        eval_sets = {"held_out": set_aside}

    for key, is_set in {"eval_every": config.eval_every > 0, "target": config.target is not None}.items():
        require(eval_sets or not is_set, f"{key} needs held-out prompts: set eval_data=FILE or held_out=N.")
    require(config.eval_prompts or config.target is None, "target needs held-out prompts. Raise eval_prompts above 0.")
    if config.rollouts_every:  # a column that cannot be saved is refused now, and not after the first step
        for name in examples[0]:
            encode_column(name, [example[name] for example in examples])
    if warn and config.eval_prompts and (config.eval_data is not None or config.held_out):
        for name, rows in eval_sets.items():
            _warn_about_set(name, rows, examples, config.eval_prompts)
    return examples, _pooled({name: rows[: config.eval_prompts] for name, rows in eval_sets.items()})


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


def _named_sets(plan: Plan, eval_data: Any) -> dict[str, Any]:
    """Several files are named after themselves."""
    if eval_data is None:
        return {}
    if isinstance(eval_data, Mapping):
        require(
            not find_column(plan.config.prompt_column, eval_data),
            "eval_data is a dict of columns. Give a list of rows, a Dataset or a DataFrame; a dict names several sets.",
        )
        return {str(name): source for name, source in eval_data.items()}
    files = files_in(eval_data)
    if len(files) < 2:
        return {"eval_data": eval_data}
    names = [Path(file).name.partition(".")[0] for file in files]
    if len(set(names)) < len(names):  # as with aime/test.parquet and math/test.parquet
        names = [os.fspath(file) for file in files]
    require(len(set(names)) == len(names), "eval_data names a file twice. Drop one.")
    return dict(zip(names, files, strict=True))


def _load(plan: Plan, convert: Convert, data: Any, name: str) -> list[Example]:
    """`name` is what messages call the data, unless it is in files."""
    prompt_column = plan.config.prompt_column
    tables = [(os.fspath(file), read_rows(file, prompt_column)) for file in files_in(data)] or [(name, data)]
    parts = [plan.task.prepare(convert(rows, prompt_column, source)) for source, rows in tables]
    return parts[0] if len(parts) == 1 else _with_same_columns([example for part in parts for example in part])


def _pooled(eval_sets: Mapping[str, list[Example]]) -> list[Example]:
    if len(eval_sets) < 2:
        return next(iter(eval_sets.values()), [])
    rows = [example | {EVAL_SET: name} for name, examples in eval_sets.items() for example in examples]
    return _with_same_columns(rows)


def _with_same_columns(examples: list[Example]) -> list[Example]:
    blank = dict.fromkeys(name for example in examples for name in example)
    return [blank | example for example in examples]


def _warn_about_set(name: str, held_out: list[Example], examples: list[Example], limit: int) -> None:
    if len(held_out) > limit:
        logger.warning(
            f"Only the first {limit} of the {len(held_out)} prompts in {name} are evaluated. For all of them, set "
            f"eval_prompts={len(held_out)}."
        )
    training_prompts = {repr(example["prompt"]) for example in examples}
    evaluated = held_out[:limit]
    shared = sum(repr(example["prompt"]) in training_prompts for example in evaluated)
    if shared:
        logger.warning(
            f"{shared} of the {len(evaluated)} prompts evaluated in {name} are also training prompts, so its reward "
            "does not show that the model generalises."
        )


def _set_aside(examples: list[Example], count: int) -> tuple[list[Example], list[Example]]:
    """By prompt, not by row, so that a repeated prompt is not on both sides; and the same for every seed."""
    prompts = list(dict.fromkeys(repr(example["prompt"]) for example in examples))
    require(count < len(prompts), f"held_out must leave some of the {len(prompts)} prompts to train on.")
    chosen = set(random.Random(0).sample(prompts, count))
    training = [example for example in examples if repr(example["prompt"]) not in chosen]
    held_out = [example for example in examples if repr(example["prompt"]) in chosen]
    return training, held_out
