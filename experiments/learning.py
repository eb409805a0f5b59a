"""Held-out reward on `chain` before and after training, for each estimator over several seeds.

    python -m experiments.learning --out learning.json

All use the preset's learning rate, untuned, and one warm start: this shows that they learn, not which is best.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import credit
from experiments.measuring import write

ESTIMATORS = ("grpo", "gae", "tempo", "ktae", "entropy_forks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    results: dict[str, dict[str, object]] = {}
    for fillers, estimator in product((1, 3), ESTIMATORS):
        rewards = []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as out:
                settings = {"fillers": fillers, "estimator": estimator, "seed": seed}
                run = credit.train("chain", **settings, eval_every=0, rollouts_every=0, progress=False, out=out)
            rewards.append([row["reward"] for row in run.evaluations])
        before, after = zip(*rewards, strict=True)
        row = {"before": fmean(before), "after": fmean(after), "sd": stdev(after), "each_seed": list(after)}
        results.setdefault(f"fillers={fillers}", {})[estimator] = row
        print(fillers, estimator, row, flush=True)
        write(results, args.out)


if __name__ == "__main__":
    main()
