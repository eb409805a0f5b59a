"""Four papers' methods beside GRPO, in training a pretrained model until it reaches a held-out reward."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from credit.paper_figures.claims import Claim, Finding
from credit.paper_figures.common import COLOURS, Data, panels
from credit.paper_figures.recorded_runs import reported_runs

FILE = Path("experiments/results/pretrained/word_problems.jsonl")  # in a checkout
COMMAND = "python -m experiments.pretrained_training word_problems --verdicts"
# The name of each method in the records, and in the figure.
PAPER_METHODS = {"entropy_forks": "The top 20% by entropy", "tempo": "TEMPO", "thr": "THR", "ktae": "KTAE"}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.5
MAX_STEPS = 48
RESPONSES_PER_STEP = 16
# GRPO's log responses have a standard deviation of 0.25 over seeds. So a difference of two runs has about 0.35,
# and eight seeds detect this gain four times in five.
SMALLEST_GAIN = 1.5
logger = logging.getLogger("credit")


def gain_claim(method: str) -> Claim:
    """Its samples are log(GRPO's responses / the method's), one per seed."""
    return Claim(f"{method} needs fewer responses than GRPO (log of the ratio)", math.log(SMALLEST_GAIN), form="+.2f")


def compute(source: Any) -> Data:
    if source.settings:
        logger.warning("word_problem_training reads recorded runs, so key=value does not change it.")
    runs = {}
    for estimator in ("grpo", *PAPER_METHODS):
        records = reported_runs(source.checkout / FILE, estimator, COMMAND)
        runs[estimator] = [{key: record[key] for key in ("lr", "responses", "held_out")} for record in records]
    return {"model": Path(MODEL).name, "runs": runs}


def draw(data: Data) -> Any:
    figure, all_axes = panels(2, 2, sharex=True, sharey=True)
    for axes, colour, (estimator, method) in zip(all_axes, COLOURS, PAPER_METHODS.items(), strict=False):
        axes.axhline(TARGET, color="0.3", linestyle="--", linewidth=0.6)
        _plot_runs(axes, data["runs"]["grpo"], "0.65", "GRPO")
        _plot_runs(axes, data["runs"][estimator], colour, method)
        axes.set(xlabel="responses", ylabel="held-out reward", ylim=(0, 0.75))
        axes.label_outer()
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure


def _plot_runs(axes: Any, runs: list[Data], colour: str, label: str) -> None:
    """A line per seed, with a dot at its end. Runs end at different steps, so they have no mean curve."""
    for run in runs:
        responses = [int(step) * RESPONSES_PER_STEP for step in run["held_out"]]
        rewards = list(run["held_out"].values())
        (line,) = axes.plot(responses, rewards, color=colour, linewidth=0.8, marker="o", markevery=[-1])
    line.set_label(label)


def judge(data: Data) -> Finding:
    runs = data["runs"]
    results = []
    for estimator, method in PAPER_METHODS.items():
        log_gains = _log_responses(runs["grpo"]) - _log_responses(runs[estimator])
        results.append(gain_claim(method).judge(log_gains))
    rates = ", ".join(f"`{estimator}` {own[0]['lr']:g}" for estimator, own in runs.items())
    reached = ", ".join(
        f"`{estimator}` {sum(run['responses'] is not None for run in own)}" for estimator, own in runs.items()
    )
    return Finding(
        paper="each of the four reports a higher accuracy than GRPO or DAPO on mathematics. We measure the responses "
        "to reach one accuracy.",
        model=data["model"],
        scale=f"one-step word problems, {len(runs['grpo'])} seeds. A line is a run, which stops at the dashed target.",
        results=tuple(results),
        remark=f"Learning rates: {rates}. Runs that reached the target: {reached}.",
        main_results=len(results),
    )


def _log_responses(runs: list[Data]) -> np.ndarray:
    """A run that missed the target counts with all that it was allowed, which flatters it."""
    return np.log([run["responses"] or MAX_STEPS * RESPONSES_PER_STEP for run in runs])
