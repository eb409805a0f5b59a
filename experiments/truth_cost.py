"""What the adaptive oracle saves: the sampled tokens that plain Monte Carlo needs for the same error, over its own.

    python -m experiments.truth_cost [TASK ...] --out truth-cost.json

On the synthetic tasks the error is against the exact oracle. On word_problems it is against the benchmark's truth,
whose own noise cancels. Plain Monte Carlo's squared error falls as 1 / samples, which gives its cost at any error.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import credit
from credit.audits.benchmark import HALVES, open_benchmark
from credit.audits.store import with_tokenizer_of
from credit.core.estimation import run_chain
from credit.planning.plan import make_plan
from credit.runtime.build import Setup, set_up
from credit.runtime.collector import Collector
from credit.sweeps.intervals import with_ends
from experiments.measuring import write

SYNTHETIC = ("chain", "chain(fillers=3)", "memo", "lookup", "relay")
METHODS = ("monte_carlo", "adaptive")
SAMPLES = 16
SEED = 100  # not one of the benchmark's
RESPONSES = {"synthetic": 128, "word_problems": 24}


def with_references(setup: Setup, task: str) -> list[tuple[credit.Rollouts, Any, Any]]:
    """Responses to different prompts, each with two estimates of its true credit whose errors are independent."""
    if task == "word_problems":
        stored = with_tokenizer_of(setup.policy, open_benchmark(task).measured)
        group_size = setup.config.group_size
        responses = [stored[number * group_size] for number in range(RESPONSES[task])]
        return [(each, *(each.signals[f"{half}_credit"] for half in HALVES)) for each in responses]
    rollouts = Collector(setup).collect(setup.held_out[: RESPONSES["synthetic"]], group_size=1, seed=0)
    exact = run_chain(rollouts, credit.Chain("oracle"), setup.models)
    return [(exact[row].rollouts, exact[row].advantages, exact[row].advantages) for row in range(len(rollouts))]


def measure(setup: Setup, method: str, responses: list[tuple[credit.Rollouts, Any, Any]]) -> dict[str, np.ndarray]:
    """Per response."""
    oracle = credit.Chain(f"oracle(method={method}, samples={SAMPLES}, seed={SEED})")
    rows = []
    for response, first, second in responses:
        started = time.perf_counter()
        result, costs = setup.policy.cost_meter.measure(partial(run_chain, response, oracle, setup.models))
        estimate = result.advantages
        rows.append(
            {
                "seconds": time.perf_counter() - started,
                "tokens": costs.tokens,
                "squared_error": float(((estimate - first) * (estimate - second)).sum()),
                "stated_squared_error": float(result.details["standard_error"].square().sum()),
                "squared_truth": float((first * second).sum()),
                "product_with_truth": float((estimate * (first + second) / 2).sum()),
            }
        )
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def saving(plain: dict[str, np.ndarray], adaptive: dict[str, np.ndarray], cost: str) -> dict[str, float]:
    """With a 95% bootstrap interval over responses."""

    def ratio(rows: np.ndarray) -> float:
        products = [method[cost][rows].sum() * method["squared_error"][rows].sum() for method in (plain, adaptive)]
        return products[0] / products[1]

    count = len(plain[cost])
    resamples = np.random.default_rng(0).integers(count, size=(2000, count))
    low, high = np.quantile([ratio(rows) for rows in resamples], [0.025, 0.975])
    return with_ends(f"{cost}_saving", (ratio(np.arange(count)), low, high))


def summary(measured: dict[str, np.ndarray]) -> dict[str, float]:
    totals = {name: values.sum() for name, values in measured.items()}
    return {
        "tokens": measured["tokens"].mean(),
        "seconds": measured["seconds"].mean(),
        "relative_squared_error": totals["squared_error"] / totals["squared_truth"],
        "actual_over_stated_error": np.sqrt(totals["squared_error"] / totals["stated_squared_error"]),
        "slope_on_truth": totals["product_with_truth"] / totals["squared_truth"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=(*SYNTHETIC, "word_problems"))
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    for task in args.tasks:
        with set_up(make_plan(task, {"progress": False})) as setup:
            responses = with_references(setup, task)
            plain, adaptive = (measure(setup, method, responses) for method in METHODS)
        results[task] = {"responses": len(responses), "monte_carlo": summary(plain), "adaptive": summary(adaptive)}
        results[task] |= saving(plain, adaptive, "tokens") | saving(plain, adaptive, "seconds")
        print(task, results[task], flush=True)
        write(results, args.out)


if __name__ == "__main__":
    main()
