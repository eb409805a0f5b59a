"""A sweep's description, and the runs that it stands for."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from credit.core.chain import Chain
from credit.core.errors import CreditError, require, unknown
from credit.core.stages import Stage
from credit.training.build import check_roles
from credit.training.config_file import read_settings
from credit.training.plan import Plan, make_plan

MAX_RUNS = 10_000
PARTS = ("preset", "base", "grid", "seeds")


@dataclass(frozen=True)
class Point:
    """One run: its folder's name, its value of each key of the grid as plain data, and all that it is given."""

    name: str
    values: dict[str, Any]
    settings: dict[str, Any]
    plan: Plan


def expand(source: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> list[Point]:
    """Every point, checked, with the seed changing slowest. `given` is laid over the file, key by key."""
    parts = {} if source is None else read_settings(Path(source).expanduser())
    parts = {"preset" if key == "task" else key: value for key, value in parts.items()}
    for key in sorted(parts.keys() - set(PARTS), key=str):
        raise CreditError(f"{unknown('part of a sweep:', key, PARTS)} Settings go under base or grid.")
    for key in ("base", "grid"):
        for part in (parts.get(key), given.get(key)):
            require(isinstance(part, Mapping | None), f"{key} must hold lines of `key: value`, not {part!r:.60}.")
    base, grid = ({**(parts.get(key) or {}), **(given.get(key) or {})} for key in ("base", "grid"))
    preset, seeds = (parts.get(key) if given.get(key) is None else given[key] for key in ("preset", "seeds"))
    if preset is not None:
        require("task" not in base, "The sweep sets both preset and task. Keep one.")
        base["task"] = preset
    if seeds is not None:
        require("seed" not in grid, "The sweep sets both seeds and a seed in its grid. Keep one.")
        counted = str(seeds).isdecimal()
        require(not counted or float(seeds) <= MAX_RUNS, f"seeds is over the limit of {MAX_RUNS:,} runs. Lower it.")
        grid["seed"] = range(int(seeds)) if counted else seeds
    require(grid, "The sweep has no grid. Give some keys a list of values, as in estimator: [grpo, tempo].")
    for key in sorted(base.keys() & grid.keys()):
        raise CreditError(f"{key} is in both base and grid. Keep one.")
    axes = {key: _axis(key, values) for key, values in grid.items()}
    count = math.prod(map(len, axes.values()))
    require(count <= MAX_RUNS, f"The grid has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    order = sorted(axes, key=lambda key: key != "seed")  # so that a sweep cut short has every method on its first seeds
    points = [
        _point(base, {key: choices[order.index(key)] for key in axes})
        for choices in itertools.product(*(axes[key] for key in order))
    ]
    seen: set[str] = set()
    for point in points:
        require(point.name not in seen, f"The grid has {point.values} twice. Drop one, or give them different names.")
        seen.add(point.name)
    return points


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def _axis(key: Any, values: Any) -> list[tuple[str | None, Mapping[str, Any]]]:
    """Each choice's name, if it has one of its own, and its settings."""
    if isinstance(values, Mapping):
        require(
            values and all(isinstance(settings, Mapping) for settings in values.values()),
            f"In the grid, {key} must be a list of values, or names that each have settings.",
        )
        return [(str(name), settings) for name, settings in values.items()]
    values = values.tolist() if isinstance(values, np.ndarray) else values
    require(
        isinstance(values, list | tuple | range) and len(values),
        f"In the grid, {key} must be a list, as in {key}: [a, b]; not {values!r:.60}. One value goes in base.",
    )
    return [(None, {key: value}) for value in values]


def _point(base: Mapping[str, Any], choices: Mapping[str, tuple[str | None, Mapping[str, Any]]]) -> Point:
    varied: dict[str, Any] = {}
    for _, settings in choices.values():
        for key in sorted(settings.keys() & varied.keys()):
            raise CreditError(f"Two parts of the grid both set {key}. Keep one.")
        varied |= settings
    settings = {**base, **varied, "progress": False}
    try:
        plan = make_plan(None, settings)
        check_roles(plan)
    except CreditError as error:
        raise CreditError(f"At {describe(varied)}: {error}") from error
    resolved = plan.settings()

    def plain(key: str) -> Any:
        """As the trainer understood it, so that 1e-4 and 0.0001 are one point."""
        if key in ("task", "objective", "estimator") and isinstance(varied[key], str | Stage | Chain):
            return str(varied[key])
        value = str(getattr(plan, key)) if key in ("task", "objective") else resolved[key]
        return ",".join(map(str, value)) if isinstance(value, list) else value

    values = {key: plain(key) if name is None else name for key, (name, _) in choices.items()}
    words = (f"{key}{value}" if not isinstance(value, str) else value for key, value in sorted(values.items()))
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
    slug = re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(words))[:80].strip("-.")
    return Point(f"{slug}-{digest}".lstrip("-"), values, settings, plan)
