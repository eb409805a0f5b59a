"""`credit.sweep`: trains every point of a grid that is not finished yet."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from credit.core.errors import CreditError, require, wrap_errors
from credit.core.files import lock_dir, remove
from credit.core.user_code import load_object
from credit.distributed import require_single_process
from credit.sweeps import workers as executors
from credit.sweeps.grid import Point, describe, expand
from credit.sweeps.results import FORMAT_VERSION, MANIFEST, Entry, Sweep, failure_file
from credit.training.build import reward_sources
from credit.training.data import load_examples
from credit.training.plan import Plan
from credit.training.run_folder import RESUMABLE_CHANGES, RunFolder

logger = logging.getLogger("credit")
_DATA_KEYS = ("data", "eval_data", "held_out", "prompt_column", "eval_every", "target")


def sweep(
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    preset: Any = None,
    base: Mapping[str, Any] | None = None,
    grid: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    threads: int | None = None,
    ray: bool = False,
    dry_run: bool = False,
) -> Sweep:
    """Train each point of a grid in a folder of its own under `out`. Called again, it finishes what is left.

    Args:
        source: a YAML file with any of `preset`, `base`, `grid` and `seeds`. Those arguments are laid over it.
        base, grid: settings of `credit.train` that every run has; and those that vary, each with its values.
        out: by default runs/NAME, after the file.
        workers, threads: runs at once, by default one for each GPU or else each core; and threads for each.
        ray: run on Ray in place of local processes.
        dry_run: check and list the runs, and start none.
    """
    require_single_process("credit sweep")
    require(
        min(workers or 1, threads or 1) >= 1 and 0 not in (workers, threads), "workers and threads must be 1 or more."
    )
    points = expand(source, {"preset": preset, "base": base, "grid": grid, "seeds": seeds})
    require(out is not None or source is not None or dry_run, "Say where the runs go: out=DIR.")
    folder = Path("runs", Path(source or "sweep").stem) if out is None else Path(out).expanduser()
    _require_usable(folder, points)
    entries = [Entry(point.name, point.values, point.plan.config.steps) for point in points]
    if dry_run:
        return Sweep(folder, entries)
    if ray:
        executors.require_ray()
    check_inputs(points)
    with lock_dir(folder, "sweep"):
        manifest = {"format_version": FORMAT_VERSION, "runs": [entry._asdict() for entry in entries]}
        RunFolder(folder).write(MANIFEST, json.dumps(manifest, indent=1) + "\n")
        finished = {name for name, status in Sweep(folder, entries).status.items() if status == "finished"}
        if len(finished) < len(points):
            _run(folder, points, finished, workers, threads, ray)
    return Sweep(folder, entries)


def _run(
    folder: Path, points: Sequence[Point], finished: set[str], workers: int | None, threads: int | None, ray: bool
) -> None:
    use_gpus = any(point.plan.config.device != "cpu" for point in points)
    gpus = executors.visible_gpus() if use_gpus else []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # From the whole grid and not from what is left of it: another number of threads would round differently.
    at_once = workers or min(len(gpus) or max(1, cores // (threads or 1)), len(points))
    threads = threads or (1 if ray else max(1, cores // at_once))
    jobs = [
        executors.Job(folder.resolve() / point.name, point.settings, _own_classes(point.plan), Path.cwd(), threads)
        for point in points
        if point.name not in finished
    ]
    for job in jobs:
        remove(failure_file(folder, job.folder.name))
    values = {point.name: point.values for point in points}
    outcomes: Any = executors.run_on_ray(jobs, workers, use_gpus) if ray else executors.run_locally(jobs, at_once, gpus)
    with closing(outcomes):
        for name, error in tqdm(outcomes, initial=len(finished), total=len(points), unit="run"):
            if error is not None:
                RunFolder(folder).write(failure_file(folder, name).name, error)
                logger.warning("Failed at %s: %s", describe(values[name]), error.partition("\n")[0])


def _own_classes(plan: Plan) -> list[type]:
    """Those that a worker would not find by importing the package or the file that a setting names."""
    classes = map(type, (*plan.chain.stages, plan.objective, plan.task))
    return [cls for cls in classes if not cls.__module__.startswith(("credit.", "_credit_user_"))]


def _require_usable(folder: Path, points: Sequence[Point]) -> None:
    require(not folder.is_file(), f"{folder} is a file. Name a folder for the sweep.")
    others = [entry for entry in folder.glob("*") if not entry.name.startswith(".")]
    require(
        not others or (folder / MANIFEST).exists(),
        f"{folder} already exists and holds other files. Choose a new or an empty folder.",
    )
    for point in points:
        RunFolder(folder / point.name).require_usable(point.plan.settings(), True, RESUMABLE_CHANGES)


def check_inputs(points: Sequence[Point]) -> None:
    """Read each distinct set of prompts and import each reward's file, so that a wrong path stops everything."""
    import cloudpickle

    checked: set[Any] = set()
    for point in points:
        config = point.plan.config
        try:
            if (data := (point.plan.task, *(id(getattr(config, key)) for key in _DATA_KEYS))) not in checked:
                checked.add(data)
                load_examples(point.plan)
            for source in (*reward_sources(point.plan), config.environment):
                if isinstance(source, str) and ".py:" in source:
                    load_object(source)
            for key, value in point.settings.items():
                if id(value) not in checked:
                    checked.add(id(value))
                    with wrap_errors(f"{key} cannot be sent to another process", "Give it as a path or file.py:name."):
                        cloudpickle.dumps(value)
        except CreditError as error:
            raise CreditError(f"At {describe(point.values)}: {error}") from error
