"""Kills training, a sweep and a search at random moments, and watches the memory of a long run. For Linux.

    python -m experiments.stress kills [train sweep search] --out kills.json
    python -m experiments.stress stops [train sweep search] --out stops.json
    python -m experiments.stress memory --out memory.json

After every kill, each stored file must open. Every job is resumed until it ends, and must then have the metrics and
the weights of one that was never stopped. A job that ends before enough kills is begun again in a new folder.

`kills` sends SIGKILL, with a checkpoint at every step. `stops` sends SIGTERM, with none but the last. Both count the
steps that were begun and not saved.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

import credit
from experiments.measuring import write

SMALL = {"eval_prompts": 16, "progress": False}


def train(out: Path, settings: dict[str, Any]) -> None:
    credit.train("chain", estimator="kl_penalty | gae", steps=40, eval_every=5, out=out, resume=True, **settings)


def sweep(out: Path, settings: dict[str, Any]) -> None:
    grid = {"estimator": ["dcpo", "prime"]}
    credit.sweep(preset="chain", base=settings | {"steps": 10}, grid=grid, seeds=3, workers=2, out=out)


def search(out: Path, settings: dict[str, Any]) -> None:
    own = {"reward": "chain_model", "signals": "attention", "steps": 4, "trials": 6, "random_trials": 3}
    credit.search("chain", out=out, resume=True, **settings, **own)


JOBS = {"train": train, "sweep": sweep, "search": search}


def start(job: str, out: Path, number: int) -> Any:
    def work() -> None:
        os.setsid()  # a process group of its own, so that one signal also kills its workers
        JOBS[job](out, SMALL | {"save_every": 1 if number == signal.SIGKILL else 0})

    process = multiprocessing.get_context("fork").Process(target=work)  # so that imports are not what gets killed
    process.start()
    return process


def read_stored(folder: Path) -> dict[str, Any]:
    """The contents of every file that is not a draft. Times are left out."""
    contents: dict[str, Any] = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if any(part.startswith(".") for part in name.parts):
            continue
        if path.suffix == ".safetensors":
            contents[str(name)] = {key: value.double().numpy().tobytes() for key, value in load_file(path).items()}
        elif path.suffix == ".parquet":
            contents[str(name)] = repr(pq.read_table(path).to_pydict())  # as text, in which NaN equals NaN
        elif path.suffix == ".jsonl":
            *complete_lines, _ = path.read_text().split("\n")
            contents[str(name)] = [json.loads(line) | {"seconds": 0} for line in complete_lines]
        elif path.suffix in (".yaml", ".json"):
            contents[str(name)] = yaml.safe_load(path.read_text())
    return contents


def last_run_start(folder: Path) -> float:
    """When a run in `folder` last wrote its config, or 0."""
    times = [0.0]
    with suppress(OSError):
        times += [path.stat().st_mtime for path in folder.rglob("config.yaml")]
    return max(times)


def steps_lost(folder: Path) -> int:
    """The most steps that a run in `folder` has sampled and scored beyond its checkpoint."""
    losses = [0]
    for rollouts in folder.rglob("rollouts"):
        saved_step = 0
        checkpoint = rollouts.with_name("checkpoint.safetensors")
        if checkpoint.exists():
            with safe_open(checkpoint, "pt") as file:
                saved_step = int(file.metadata()["step"])
        losses.append(len(list(rollouts.glob("step-*.parquet"))) - saved_step)
    return max(losses)


def run_or_kill(job: str, out: Path, number: int, rng: random.Random, may_kill: bool) -> bool:
    """Start or resume the job, and perhaps kill it at a random moment. Returns whether it was killed."""
    previous_start = last_run_start(out)
    process = start(job, out, number)
    while process.is_alive() and last_run_start(out) == previous_start and rng.random() > 5e-4:
        time.sleep(0.01)  # most kills wait until work has begun
    process.join(timeout=rng.uniform(0, 2) if may_kill else None)
    if not process.is_alive():
        assert process.exitcode == 0, f"{job} did not resume"
        return False
    os.killpg(process.pid, number)
    process.join()
    time.sleep(0.2)
    return process.exitcode != 0  # it may have ended just before


def assert_same_files(job: str, out: Path, expected: dict[str, Any]) -> None:
    actual = read_stored(out)
    different = [name for name in actual.keys() | expected.keys() if actual.get(name) != expected.get(name)]
    drafts = [path for path in out.rglob(".*") if path.name != ".lock"]
    assert not different and not drafts, f"{job}: {different} differ, and {drafts} were left behind"


def kills(job: str, number: int, num_kills: int, rng: random.Random) -> dict[str, int]:
    counts = {"kills": 0, "during_a_write": 0, "jobs_compared": 0, "most_steps_lost": 0}
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = start(job, Path(scratch, "unbroken"), number)
        unbroken.join()
        assert unbroken.exitcode == 0
        expected = read_stored(Path(scratch, "unbroken"))

        while counts["kills"] < num_kills:
            out = Path(scratch, f"job-{counts['jobs_compared']}")
            while True:
                killed = run_or_kill(job, out, number, rng, may_kill=counts["kills"] < num_kills)
                if not killed:
                    break
                counts["kills"] += 1
                counts["during_a_write"] += any(out.rglob(".*.partial"))
                counts["most_steps_lost"] = max(counts["most_steps_lost"], steps_lost(out))
                read_stored(out)  # every file must open
            assert_same_files(job, out, expected)
            counts["jobs_compared"] += 1
    return counts


def memory(steps: int) -> dict[int, int]:
    """Resident MiB at each tenth of a run."""
    readings = {}
    grade = credit.Task.build("chain").reward("chain_answer")

    def reward(prompts: list[str], completion_ids: list[list[int]], trainer_state: Any) -> list[float]:
        step = trainer_state.global_step
        if step % (steps // 10) == 0:
            readings[step] = psutil.Process().memory_info().rss // 2**20
        return grade(prompts, completion_ids)

    with tempfile.TemporaryDirectory() as out:
        credit.train("chain", reward=reward, estimator="tempo", steps=steps, progress=False, out=out)
    return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("kills", "stops", "memory"))
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.what == "memory":
        results: dict[str, Any] = {"resident_mib": memory(args.steps)}
    else:
        credit.RewardModel(credit.Task.build("chain").reward("chain_model"))  # trains both tiny models, once
        assert credit.train and credit.search and credit.sweep  # loads their modules before any fork
        number = signal.SIGKILL if args.what == "kills" else signal.SIGTERM
        results = {job: kills(job, number, args.kills, random.Random(0)) for job in args.jobs}
    print(results)
    write(results, args.out)


if __name__ == "__main__":
    main()
