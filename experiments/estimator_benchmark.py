"""Seconds and peak memory of `credit.estimate` for the model-free stages, and their growth with the input.

    python -m experiments.estimator_benchmark --out estimators.json [ESTIMATOR ...]

Ids are uniform over 151,936, which gives KTAE the most distinct words, and responses fork at any depth, which gives
TEMPO the deepest trees. Every response has the full length.
"""

import argparse
from pathlib import Path

import torch

import credit
from experiments.measuring import DEVICE, median_seconds, peak_mib, restart_with_tuned_allocator, write

GROUP, VOCABULARY = 16, 151_936
MODEL_FREE = (
    *("gae", "grpo", "ktae", "rloo", "dr_grpo", "entropy_forks"),
    *("group_returns", "kl_penalty", "reinforce_pp", "tempo"),
)
# groups, tokens
SIZES = {"full": (512, 1024), "base": (51, 1024), "10x responses": (510, 1024), "10x length": (51, 10_240)}


def make_rollouts(groups: int, tokens: int) -> credit.Rollouts:
    torch.manual_seed(0)
    count = groups * GROUP
    stems = torch.randint(VOCABULARY, (groups, tokens)).repeat_interleave(GROUP, 0)
    ids = stems.where(torch.arange(tokens) < torch.randint(tokens, (count, 1)), torch.randint_like(stems, VOCABULARY))
    signals = {name: torch.rand(count, tokens) for name in ("entropy", "values", "logprobs", "ref_logprobs")}
    rewards = torch.randint(2, (count,)).tolist()
    rollouts = credit.Rollouts.from_lists(list(ids), rewards, (torch.arange(count) // GROUP).tolist())
    return rollouts.with_signals(**signals).to(DEVICE)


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
    results = {}
    for name in args.estimators or MODEL_FREE:
        measured = {}
        for size, rollouts in batches.items():

            def work(rollouts: credit.Rollouts = rollouts, name: str = name) -> None:
                credit.estimate(rollouts, name)

            measured[size] = {"mib": peak_mib(work), "seconds": median_seconds(work, args.repeats)}
        base = measured["base"]
        growth = {size: {key: measured[size][key] / base[key] for key in base} for size in SIZES if "10x" in size}
        results[name] = {"full": measured["full"], "base": base, "growth": growth}
        factors = "; ".join(f"{size}: {g['seconds']:.1f}x time, {g['mib']:.1f}x memory" for size, g in growth.items())
        print(
            f"{name:<14} {measured['full']['seconds']:.3f} s, {measured['full']['mib']:.0f} MiB; {factors}", flush=True
        )
    write({"threads": args.threads, "sizes": SIZES, **results}, args.out)


if __name__ == "__main__":
    main()
