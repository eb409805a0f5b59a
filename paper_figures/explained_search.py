"""The trace of the Bayesian search over the weights of SHAP, LIME and attention."""

from typing import Any

import numpy as np
from loky import get_reusable_executor

import credit
from credit.paper_figures.claims import Finding, reward_claim
from credit.paper_figures.common import COLOURS, TINY_MODEL, Data, panels, plot_band

SETTINGS: Data = {
    "reward": "chain_model",
    "estimator": "mix(budget=27) | gae",
    "steps": 15,
    "prompts_per_step": 4,
    "trials": 10,
    "random_trials": 5,
    "eval_every": 0,
    "eval_prompts": 256,
    "rollouts_every": 0,
    "progress": False,
}
SMALL_SETTINGS = {"steps": 2, "trials": 3, "random_trials": 2, "eval_prompts": 16}
SEEDS = 4


def compute(source: Any) -> Data:
    settings = dict(SETTINGS)
    if source.small:
        settings.update(SMALL_SETTINGS)
    settings.update(source.settings)
    folder = source.folder  # so that the workers are not sent the source and its model

    def search(seed: int) -> Any:
        return credit.search("chain", out=folder / f"search-{seed}", resume=True, **settings, seed=seed)

    seeds = range(2 if source.small else SEEDS)
    searches = list(get_reusable_executor(env={"OMP_NUM_THREADS": "1"}).map(search, seeds))
    return {
        "steps": settings["steps"],
        "random": int(settings["random_trials"]),
        "scores": [[trial["score"] for trial in trials] for trials in searches],
        "weights": [trial["weights"] for trial in searches[0]],
    }


def draw(data: Data) -> Any:
    figure, (left, right) = panels(1, 2)
    scores = np.array(data["scores"])
    trials = np.arange(1, len(data["weights"]) + 1)
    plot_band(left, trials, scores, COLOURS[0], label="each trial")
    plot_band(left, trials, np.maximum.accumulate(scores, axis=1), COLOURS[1], label="best so far")
    left.axvline(data["random"] + 0.5, color="0.5", linestyle="--", linewidth=0.8, label="random trials end")
    left.set(xlabel="trial", ylabel="held-out score", xticks=trials)
    left.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=0.8, handlelength=1.2)

    below = np.zeros(len(trials))
    for name, colour in zip(data["weights"][0], COLOURS[2:], strict=False):
        heights = [weights[name] for weights in data["weights"]]
        right.bar(trials, heights, bottom=below, color=colour, label=name)
        below = below + heights
    right.bar(trials, 1 - below, bottom=below, color="0.8", label="sparse")
    right.set(xlabel="trial of the first seed", ylabel="weight", xticks=trials)
    right.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, columnspacing=0.8, handlelength=1.2)
    return figure


def judge(data: Data) -> Finding:
    scores = np.array(data["scores"])
    num_random = data["random"]
    gains = scores[:, num_random:].mean(1) - scores[:, :num_random].mean(1)
    return Finding(
        paper="the search finds better weights, though weakly with few trials (about 1B; we could obtain no numbers).",
        model=TINY_MODEL,
        scale=f"{len(scores)} searches of {scores.shape[1]} trials, each {data['steps']} steps of PPO on chain_model.",
        results=(reward_claim("The search's guided trials beat its random ones").judge(gains),),
        remark="The best so far would rise under any search.",
    )
