"""The trace of the Bayesian search over the weights of SHAP, LIME and attention, and its result on fresh seeds."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from loky import get_reusable_executor
from matplotlib.ticker import MaxNLocator

import credit
from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import COLOURS, TINY_MODEL, Data, panels, plot_band
from credit.paper_figures.finished_runs import FinishedRuns
from credit.sweeps.search import BEST

METHODS = ("search",)
SETTINGS: Data = {
    "reward": "chain_model",
    "estimator": "mix(budget=27) | gae",
    "steps": 40,
    "prompts_per_step": 4,
    "trials": 25,
    "random_trials": 5,
    "eval_every": 0,
    "eval_prompts": 256,
    "rollouts_every": 0,
    "progress": False,
}
SMALL_SETTINGS = {"steps": 2, "trials": 3, "random_trials": 2, "eval_prompts": 16}
SEARCHES = 4
FRESH_SEEDS = 3  # per search


def compute(source: Any) -> Data:
    if isinstance(source, FinishedRuns):
        return source.searches()
    settings = SETTINGS | (SMALL_SETTINGS if source.small else {}) | source.settings
    folders = [source.folder / f"search-{seed}" for seed in range(2 if source.small else SEARCHES)]

    def search_and_confirm(seed: int) -> float:
        credit.search("chain", out=folders[seed], resume=True, **settings, seed=seed)
        first_fresh_seed = SEARCHES + seed * FRESH_SEEDS
        return _gain_over_sparse(folders[seed], range(first_fresh_seed, first_fresh_seed + FRESH_SEEDS))

    executor = get_reusable_executor(env={"OMP_NUM_THREADS": "1"})
    confirmed_gains = list(executor.map(search_and_confirm, range(len(folders))))
    data = FinishedRuns(folders=[("search", str(folder)) for folder in folders]).searches()
    return data | {
        "model": TINY_MODEL,
        "user_scale": f"{data['user_scale']} PPO on chain with its tiny reward model.",
        "confirmed_gains": confirmed_gains,
    }


def _gain_over_sparse(search: Path, seeds: range) -> float:
    """The mean difference in final held-out reward between the search's best weights and the sparse reward."""

    def final_reward(name: str, seed: int, **changes: Any) -> float:
        out = search.with_name(f"{search.name}-{name}-{seed}")
        return credit.train(search / BEST, out=out, resume=True, seed=seed, **changes).evaluations[-1]["reward"]

    return fmean(final_reward("best", seed) - final_reward("sparse", seed, estimator="gae") for seed in seeds)


def draw(data: Data) -> Any:
    figure, (left, right) = panels(1, 2)
    scores = np.array(data["scores"])
    trials = np.arange(1, len(data["weights"]) + 1)
    plot_band(left, trials, scores, COLOURS[0], label="each trial")
    plot_band(left, trials, np.maximum.accumulate(scores, axis=1), COLOURS[1], label="best so far")
    left.axvline(data["random"] + 0.5, color="0.5", linestyle="--", linewidth=0.8, label="random trials end")
    left.set(xlabel="trial", ylabel="held-out score")
    left.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=0.8, handlelength=1.2)

    below = np.zeros(len(trials))
    for name, colour in zip(data["weights"][0], COLOURS[2:], strict=False):
        heights = [weights[name] for weights in data["weights"]]
        right.bar(trials, heights, bottom=below, color=colour, label=name)
        below = below + heights
    right.bar(trials, 1 - below, bottom=below, color="0.8", label="sparse")
    right.set(xlabel="trial of the first search", ylabel="weight")
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    right.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, columnspacing=0.8, handlelength=1.2)
    return figure


def judge(data: Data) -> Finding:
    scores = np.array(data["scores"])
    num_random = data["random"]
    gains = scores[:, num_random:].mean(1) - scores[:, :num_random].mean(1)
    results = [reward_claim("The search's guided trials beat its random ones", data).judge(gains)]
    remark = "The best so far would rise under any search."
    if "confirmed_gains" in data:
        claim = reward_claim("The weights that a search finds beat the sparse reward on fresh seeds", data)
        results.insert(0, claim.judge(data["confirmed_gains"]))
        remark += f" Each search's best weights were trained again on {FRESH_SEEDS} seeds that no search used."
    return Finding(
        paper="the search finds better weights, though weakly with few trials (about 1B; we could obtain no numbers).",
        model=TINY_MODEL,
        scale=f"{len(scores)} searches of {scores.shape[1]} trials, each {data['steps']} steps.",
        results=tuple(results),
        remark=remark,
    )
