"""Whether the audit's score can be trusted: on the benchmark's controls, and against gains in training.

The tables are those of docs/results.md, and `python -m experiments.leaderboard` writes them.
"""

import dataclasses

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import credit
from credit.audits.benchmark import FILE, HALVES, truth_from
from credit.audits.token_scores import Score, token_scores
from credit.core.ops import tied
from credit.views.tables import format_interval, markdown

PREDICTORS = {"score": "score", "batch cosine": "batch_cosine", "correlation": "correlation", "AUROC": "auroc"}


def benchmark_facts() -> str:
    stored = credit.Rollouts.load(FILE)
    mask = stored.action_mask
    first, second = (stored.signals[f"{half}_credit"][mask] for half in HALVES)
    large_share = float((((first + second) / 2).abs() > 0.1).float().mean())
    mixed_groups = stored.groups[~tied(stored.rewards, stored.groups)].unique()
    sentences = [
        f"Its responses have {stored.response_lengths.float().mean():.0f} tokens on average, "
        f"and {stored.rewards.mean():.0%} are right.",
        f"In {len(mixed_groups)} of its {len(stored.groups.unique())} groups the rewards differ.",
        f"{large_share:.0%} of the tokens have a true credit of more than 0.1 in size.",
        f"Its two estimates of that credit correlate at {np.corrcoef(first, second)[0, 1]:.2f}.",
    ]
    return "\n".join(sentences)


def control_credits() -> tuple[dict[str, credit.Credit], credit.Credit]:
    """By name; and the truth to score them against, which is the estimate that the oracle's rows are not made from."""
    stored = credit.Rollouts.load(FILE)
    oracle, truth = (truth_from(stored, [half]) for half in HALVES)
    rollouts = truth.rollouts
    grpo = credit.estimate(rollouts, "grpo")
    credits = {
        "oracle": oracle,
        "grpo": grpo,
        "oracle, shuffled": credit.estimate(rollouts.with_signals(oracle=oracle.advantages), "oracle | shuffle"),
        "oracle, sign flipped": dataclasses.replace(oracle, advantages=-oracle.advantages),
        "grpo, sign flipped": dataclasses.replace(grpo, advantages=-grpo.advantages),
        "reward_blind": credit.estimate(rollouts, "reward_blind"),
        # The score removes reward_blind by construction, but not this.
        "the token's probability": dataclasses.replace(grpo, advantages=rollouts.signals["logprobs"].exp()),
        # Unlikely tokens hold most of the true credit, and finding them takes no estimator.
        "grpo times surprisal": dataclasses.replace(grpo, advantages=grpo.advantages * -rollouts.signals["logprobs"]),
    }
    return credits, truth


def controls_table() -> str:
    credits, truth = control_credits()
    grpo = Score([credits["grpo"]], [truth])
    rows = [["credit", "score", "over GRPO", "plain correlation"]]
    for name, each in credits.items():
        score = Score([each], [truth])
        cells = [format_interval(*score.interval(), ".2f"), format_interval(*score.lead_over(grpo), "+.2f")]
        rows.append([name, *cells, f"{token_scores(each, truth).correlation:.2f}"])
    return markdown(rows, [])


def prediction_table(trained: dict[str, pd.DataFrame]) -> str:
    """Spearman's correlation, over a task's trained estimators, between each measure and the gain.

    An estimator that never reached the target ranks below the others, by its last reward. Intervals are by a bootstrap
    over estimators.
    """
    rows = [["task", "estimators", *PREDICTORS]]
    for task, frame in trained.items():
        outcome = frame["gain"].fillna(frame["last_reward"] - 2).to_numpy()
        resamples = np.random.default_rng(0).integers(len(frame), size=(1000, len(frame)))
        cells = []
        for column in PREDICTORS.values():
            measure = frame[column].to_numpy()
            resampled = [spearmanr(measure[chosen], outcome[chosen]).statistic for chosen in resamples]
            ends = np.nanquantile(resampled, [0.025, 0.975])
            cells.append(format_interval(spearmanr(measure, outcome).statistic, *ends, ".2f"))
        rows.append([task, str(len(frame)), *cells])
    return markdown(rows, [])
