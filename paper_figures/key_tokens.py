"""Do the tokens that each paper's signal marks hold the true credit?"""

from typing import Any

import numpy as np

import credit
from credit.audits.benchmark import FILE, HALVES, MODEL
from credit.interop.parquet import read_rollouts
from credit.paper_figures.claims import Claim, Finding
from credit.paper_figures.common import COLOURS, Data, panels, plot_band

SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)
FIFTH = SHARES.index(0.2)
CONTROL = "surprisal (a control)"
# Each signal's estimator, and the detail whose size ranks the tokens.
SIGNALS = {
    "TEMPO's branches": ("tempo", "td"),
    "THR": ("thr", "thr"),
    "KTAE's bonus": ("ktae", "ktae_bonus"),
    "WAAD": ("preplan_anchor", "waad"),
    "FAI": ("preplan_anchor", "fai"),
    "attention (ABC)": ("abc(attention=policy)", "attention_weights"),
    "SHAP": ("shap(budget=256)", "shap"),
}


def shares_held(sizes: np.ndarray, squared_credit: np.ndarray) -> list[float]:
    """For each of SHARES, the part of the squared credit that so many of the largest sizes hold.

    Tokens of equal size share their credit evenly, which is the mean over all ways to break the tie.
    """
    _, tie, tie_counts = np.unique(-sizes, return_inverse=True, return_counts=True)
    credit_by_tie = np.bincount(tie, weights=squared_credit)
    tokens_so_far = np.append(0, tie_counts.cumsum()) / len(sizes)
    credit_so_far = np.append(0, credit_by_tie.cumsum()) / squared_credit.sum()
    return np.interp(SHARES, tokens_so_far, credit_so_far).tolist()


def compute(source: Any) -> Data:
    if source.model not in (None, MODEL):
        raise credit.CreditError(f"The true credit is that of {MODEL}. For another model, use `credit audit`.")
    rollouts = source.mixed
    stored = read_rollouts(FILE)[: len(source.word_problems)][source.in_mixed_group]
    # The two estimates' errors are independent, so their product does not count noise as credit.
    first, second = (stored.signals[f"{half}_credit"] for half in HALVES)
    squared_credit = first * second

    details = {}
    for estimator in dict.fromkeys(estimator for estimator, _ in SIGNALS.values()):
        details[estimator] = source.estimate(estimator).details
    sizes = {"entropy": rollouts.signals["entropy"]}
    sizes |= {name: details[estimator][detail].abs() for name, (estimator, detail) in SIGNALS.items()}
    sizes[CONTROL] = -rollouts.signals["logprobs"]

    masks = [rollouts.action_mask & (rollouts.groups == group)[:, None] for group in rollouts.groups.unique()]
    held = {}
    for name, values in sizes.items():
        held[name] = [shares_held(values[mask].numpy(), squared_credit[mask].numpy()) for mask in masks]
    return {"model": source.model_name, "held": held}


def draw(data: Data) -> Any:
    figure, all_axes = panels(3, 3, height=1.25, sharex=True, sharey=True)
    shares = 100 * np.array(SHARES)
    for axes, (name, held) in zip(all_axes, data["held"].items(), strict=True):
        plot_band(axes, shares, 100 * np.array(held), COLOURS[0])
        axes.plot(shares, shares, "--", color="0.5", label="chance")
        axes.set(title=name, ylim=(0, 105))
    all_axes[0].legend(loc="lower right")
    figure.supxlabel("top share of a group's tokens, by the signal's size (%)", size="medium")
    figure.supylabel("their share of the squared true credit (%)", size="medium")
    return figure


def judge(data: Data) -> Finding:
    held_by_top_fifth = {name: np.array(held)[:, FIFTH] for name, held in data["held"].items()}
    results = []
    for name, held in held_by_top_fifth.items():
        text = f"The top 20% by {name} hold more than their share of true credit"
        results.append(Claim(text, smallest_effect=0.1, level=0.2, form=".0%", samples="prompts").judge(held))
    return Finding(
        paper="each of these papers says that its signal marks the tokens that matter.",
        model=data["model"],
        scale=f"the {len(data['held']['entropy'])} problems of the benchmark that have both right and wrong answers. "
        "Credit is squared, so that its sign does not count. ABC reads the policy's attention, since the reward is "
        "no model.",
        results=tuple(results),
        remark="Surprisal is minus the token's log-probability, and never sees the reward. Only an unlikely token can "
        "change the chance of a right answer by much, so compare each signal with that control too. Whether a token "
        "helped or harmed is another question, which the benchmark's score asks.",
        main_results=len(results),
    )
