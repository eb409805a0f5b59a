"""Seconds and peak memory of `credit.estimate` for the model-free stages, and their growth with the input.

    python -m experiments.estimator_benchmark --out estimators.json [ESTIMATOR ...]

Ids are uniform over 151,936, which gives KTAE the most distinct tokens, and responses fork at any depth, which gives
TEMPO the deepest trees. Every response has the full length.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

import credit
from experiments.measuring import DEVICE, median_seconds, peak_mib, restart_with_tuned_allocator, write

GROUP_SIZE = 16
VOCAB_SIZE = 151_936
MODEL_FREE = (
    "gae",
    "grpo",
    "ktae",
    "rloo",
    "dr_grpo",
    "entropy_forks",
    "group_returns",
    "kl_penalty",
    "reinforce_pp",
    "tempo",
)
# The number of groups, and the tokens per response.
SIZES = {"full": (512, 1024), "base": (51, 1024), "10x responses": (510, 1024), "10x length": (51, 10_240)}


def make_rollouts(num_groups: int, length: int) -> credit.Rollouts:
    """Each response follows its group's stem up to a random fork, and is random from there."""
    torch.manual_seed(0)
    count = num_groups * GROUP_SIZE
    stems = torch.randint(VOCAB_SIZE, (num_groups, length)).repeat_interleave(GROUP_SIZE, 0)
    forks = torch.randint(length, (count, 1))
    ids = stems.where(torch.arange(length) < forks, torch.randint_like(stems, VOCAB_SIZE))
    signals = {name: torch.rand(count, length) for name in ("entropy", "values", "logprobs", "ref_logprobs")}
    rewards = torch.randint(2, (count,)).tolist()
    groups = (torch.arange(count) // GROUP_SIZE).tolist()
    return credit.Rollouts.from_lists(list(ids), rewards, groups).with_signals(**signals).to(DEVICE)


def run_estimator(rollouts: credit.Rollouts, estimator: str) -> None:
    """Returns nothing, so that freeing the result is part of the measurement."""
    credit.estimate(rollouts, estimator)


def benchmark(estimator: str, batches: dict[str, credit.Rollouts], repeats: int) -> dict[str, Any]:
    costs = {}
    for size, rollouts in batches.items():
        work = partial(run_estimator, rollouts, estimator)
        costs[size] = {"mib": peak_mib(work), "seconds": median_seconds(work, repeats)}

    full = costs["full"]
    base = costs["base"]
    line = f"{estimator:<14} {full['seconds']:.3f} s, {full['mib']:.0f} MiB"
    growth = {}
    for size in ("10x responses", "10x length"):
        growth[size] = {unit: costs[size][unit] / base[unit] for unit in base}
        line += f"; {size}: {growth[size]['seconds']:.1f}x time, {growth[size]['mib']:.1f}x memory"
    print(line, flush=True)
    return {"full": full, "base": base, "growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("estimators", nargs="*", metavar="ESTIMATOR")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    restart_with_tuned_allocator()
    torch.set_num_threads(args.threads)
    batches = {size: make_rollouts(*shape) for size, shape in SIZES.items()}
    results = {name: benchmark(name, batches, args.repeats) for name in args.estimators or MODEL_FREE}
    write({"threads": args.threads, "sizes": SIZES, **results}, args.out)


if __name__ == "__main__":
    main()
