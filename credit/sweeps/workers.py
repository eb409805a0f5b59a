"""Runs training jobs side by side, in local processes or on Ray. Each yields (name, error or None) as jobs end."""

import os
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from credit.core.errors import CreditError, require, wrap_errors

Outcomes = Iterator[tuple[str, str | None]]
_DIED = "Its process died, perhaps for lack of memory."


class Job(NamedTuple):
    """`classes` are the user's own stages, objectives and tasks, which the settings may refer to by name."""

    folder: Path
    settings: dict[str, Any]
    classes: Sequence[Any]
    directory: Path
    threads: int


def run_job(job: Job) -> str | None:
    """In a worker. The error comes back as text, since not every exception can be sent between processes."""
    try:
        from transformers.utils.logging import disable_progress_bar

        from credit.training.train import train

        disable_progress_bar()
        os.chdir(job.directory)
        torch.set_num_threads(job.threads)
        for cls in job.classes:
            cls.registry.add(cls.name, cls)
        train(out=job.folder, resume=True, **job.settings)
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, CreditError) else f"{type(error).__name__}: {error}"
        return f"{cause}\n\n{traceback.format_exc()}"
    finally:
        torch.cuda.empty_cache()
    return None


def visible_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def run_locally(jobs: Sequence[Job], workers: int, gpus: Sequence[str]) -> Outcomes:
    """Each worker is a pool of one, so that it keeps its GPU, and its death costs one job."""
    from loky import ProcessPoolExecutor
    from loky.process_executor import TerminatedWorkerError

    def start(slot: int) -> Any:
        env = {"OMP_NUM_THREADS": str(jobs[0].threads)}
        env |= {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
        return ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),), env=env)

    waiting, running = list(reversed(jobs)), dict[Any, tuple[int, Job]]()
    pools = {slot: start(slot) for slot in range(min(workers, len(jobs)))}
    try:
        while waiting or running:
            for slot in sorted(pools.keys() - {slot for slot, _ in running.values()})[: len(waiting)]:
                job = waiting.pop()
                running[pools[slot].submit(run_job, job)] = slot, job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, job = running.pop(future)
                if failure := future.exception():
                    pools[slot].shutdown(kill_workers=True)
                    pools[slot] = start(slot)
                    died = isinstance(failure, TerminatedWorkerError)
                    yield job.folder.name, f"{_DIED if died else 'It could not be sent to a worker.'}\n\n{failure}"
                else:
                    yield job.folder.name, future.result()
    finally:
        for pool in pools.values():  # killing an idle worker would end the command with a warning of leaked locks
            pool.shutdown(kill_workers=bool(running))


def require_ray() -> None:
    require(find_spec("ray"), 'Running on Ray needs it installed: pip install "token-credit[ray]"')


def run_on_ray(jobs: Sequence[Job], workers: int | None, use_gpus: bool) -> Outcomes:
    """On the cluster that this process has joined or RAY_ADDRESS names, or else on a new local one."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    ours = not ray.is_initialized()
    with wrap_errors("Cannot start or join Ray"):
        ray.init(include_dashboard=False, ignore_reinit_error=True)
    waiting, running = list(reversed(jobs)), dict[Any, Job]()
    try:
        cpus, gpus = jobs[0].threads, int(use_gpus and ray.cluster_resources().get("GPU", 0) > 0)
        most = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
        require(cpus == 1 or cpus <= most, f"No node of Ray has {cpus} CPUs, so no run could start. Lower threads.")
        remote = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(_run_on_shared_disk)
        while waiting or running:
            while waiting and len(running) < (workers or len(jobs)):
                job = waiting.pop()
                running[remote.remote(job)] = job
            (ended,), _ = ray.wait(list(running))
            try:
                error = ray.get(ended)
            except ray.exceptions.RayError as failure:
                died = isinstance(failure, ray.exceptions.WorkerCrashedError)
                error = f"{_DIED if died else 'Ray lost it.'}\n\n{failure}"
            yield running.pop(ended).folder.name, error
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if ours:
            ray.shutdown()


def _run_on_shared_disk(job: Job) -> str | None:
    if not job.folder.parent.is_dir():
        return f"{job.folder.parent} is not on the node that got this run. Put it on a disk that all nodes share."
    return run_job(job)


def _end_with(parent: int) -> None:
    """A worker that outlived a killed sweep would hold its run's folder against the next one."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
