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
from credit.sweeps.grid import Point, describe, expand
from credit.sweeps.results import FORMAT_VERSION, MANIFEST, Entry, Sweep, failure_file
from credit.sweeps.workers import Job, require_ray, run_locally, run_on_ray, visible_gpus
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
    for count in (workers, threads):
        require(count is None or count >= 1, "workers and threads must be 1 or more.")
    points = expand(source, {"preset": preset, "base": base, "grid": grid, "seeds": seeds})
    require(out is not None or source is not None or dry_run, "Say where the runs go: out=DIR.")
    folder = Path("runs", Path(source or "sweep").stem) if out is None else Path(out).expanduser()
    _require_usable(folder, points)
    entries = [Entry(point.name, point.values, point.plan.config.steps) for point in points]
    if dry_run:
        return Sweep(folder, entries)
    if ray:
        require_ray()
    check_inputs(points)
    with lock_dir(folder, "sweep"):
        manifest = {"format_version": FORMAT_VERSION, "runs": [entry._asdict() for entry in entries]}
        RunFolder(folder).write(MANIFEST, json.dumps(manifest, indent=1) + "\n")
        finished = {name for name, status in Sweep(folder, entries).status.items() if status == "finished"}
        if len(finished) < len(points):
            _run_unfinished(folder, points, finished, workers=workers, threads=threads, ray=ray)
    return Sweep(folder, entries)


def check_inputs(points: Sequence[Point]) -> None:
    """Read each distinct set of prompts and import each reward's file, so that a wrong path stops everything."""
    # By id, since the points share their settings' objects, which may be large or unhashable.
    loaded_data: set[tuple[Any, ...]] = set()
    pickled_values: set[int] = set()
    for point in points:
        data_ids = [id(getattr(point.plan.config, key)) for key in _DATA_KEYS]
        data = (point.plan.task, *data_ids)
        try:
            if data not in loaded_data:
                loaded_data.add(data)
                load_examples(point.plan)
            _import_user_files(point.plan)
            for key, value in point.settings.items():
                if id(value) not in pickled_values:
                    pickled_values.add(id(value))
                    _require_picklable(key, value)
        except CreditError as error:
            raise CreditError(f"At {describe(point.values)}: {error}") from error


def _import_user_files(plan: Plan) -> None:
    for source in (*reward_sources(plan), plan.config.environment):
        if isinstance(source, str) and ".py:" in source:
            load_object(source)


def _require_picklable(key: str, value: Any) -> None:
    import cloudpickle

    with wrap_errors(f"{key} cannot be sent to another process", "Give it as a path or file.py:name."):
        cloudpickle.dumps(value)


def _require_usable(folder: Path, points: Sequence[Point]) -> None:
    require(not folder.is_file(), f"{folder} is a file. Name a folder for the sweep.")
    contents = [path for path in folder.glob("*") if not path.name.startswith(".")]
    require(
        not contents or (folder / MANIFEST).exists(),
        f"{folder} already exists and holds other files. Choose a new or an empty folder.",
    )
    for point in points:
        RunFolder(folder / point.name).require_usable(point.plan.settings(), True, RESUMABLE_CHANGES)


def _run_unfinished(
    folder: Path, points: Sequence[Point], finished: set[str], *, workers: int | None, threads: int | None, ray: bool
) -> None:
    use_gpus = any(point.plan.config.device != "cpu" for point in points)
    gpus = visible_gpus() if use_gpus else []
    cores = _available_cores()
    capacity = len(gpus) if gpus else max(1, cores // (threads or 1))
    # From the whole grid and not from what is left of it: another number of threads would round differently.
    local_workers = workers or min(capacity, len(points))
    if threads is None:
        threads = 1 if ray else max(1, cores // local_workers)

    unfinished = {point.name: point for point in points if point.name not in finished}
    jobs = []
    for name, point in unfinished.items():
        remove(failure_file(folder, name))
        jobs.append(Job(folder.resolve() / name, point.settings, _user_classes(point.plan), Path.cwd(), threads))

    outcomes = run_on_ray(jobs, workers, use_gpus) if ray else run_locally(jobs, local_workers, gpus)
    with closing(outcomes):
        for name, error in tqdm(outcomes, initial=len(finished), total=len(points), unit="run"):
            if error is not None:
                RunFolder(folder).write(failure_file(folder, name).name, error)
                cause, _, _ = error.partition("\n")
                logger.warning("Failed at %s: %s", describe(unfinished[name].values), cause)


def _available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _user_classes(plan: Plan) -> list[type]:
    """Those that a worker would not find by importing the package or the file that a setting names."""
    classes = map(type, (*plan.chain.stages, plan.objective, plan.task))
    return [cls for cls in classes if not cls.__module__.startswith(("credit.", "_credit_user_"))]
