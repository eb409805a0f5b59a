"""The gradient audit: with the policy held fixed, every estimator judges the same batches."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from tqdm.auto import tqdm

from credit.audits.cosines import batch_cosines, pooled_cosines
from credit.audits.ground_truth import GroundTruth, sample_in_batches
from credit.audits.measurement import (
    Measurement,
    estimate_and_learn,
    fixed_policy,
    measure,
    measure_without_models,
    update_critic,
)
from credit.audits.results import Row
from credit.audits.settings import own_group_settings
from credit.audits.store import with_tokenizer_of
from credit.audits.token_scores import Score, token_scores
from credit.audits.verdicts import MARGIN, WITHIN_MARGIN, verdict
from credit.config.seeding import seed_everything
from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.estimation import run_chain
from credit.core.ops import tied
from credit.core.rollouts import Rollouts
from credit.core.stages import Stage
from credit.estimators import Oracle
from credit.models.loading import load_tokenizer
from credit.planning.plan import Plan
from credit.roles import start_stages
from credit.runtime.build import Setup
from credit.sweeps.intervals import SHARE, SIGNED_UNIT, Interval, mean_interval, with_ends
from credit.text.prompts import examples_of

_UNKNOWN = Interval(np.nan, np.nan, np.nan)
_ORACLE_SEEDS = 1000  # above those from which a ground truth is drawn


class GradientAudit:
    """Measures estimators against one ground truth. `plan` is GRPO's."""

    def __init__(self, plan: Plan, ground_truth: GroundTruth) -> None:
        self._plan = plan
        self._truth = ground_truth
        self._grpo = ground_truth.references["grpo"]
        self._grpo_score = Score(self._grpo.credits, ground_truth.truths)

    def read(self, plan: Plan, name: str) -> Measurement:
        """A stage that learns, or a critic, first sees the warm-up batches, and goes on learning."""
        plan = self._with_own_random_numbers(plan)
        has_gradients = self._truth.true_halves is not None
        has_learning_stage = any(type(stage).update is not Stage.update for stage in plan.chain.stages)
        if not (has_gradients or has_learning_stage or self._needs_models(plan)):
            return _measure_on_stored(plan, self._truth.batches)

        warm_up_without_model = self._truth.warm_up_without_model
        if warm_up_without_model is not None and plan.config.model is None and not self._needs_models(plan):
            start_stages(plan.chain, (), {}, vars(plan.config))
            return _measure_on_stored(plan, self._truth.batches, warm_up_without_model)

        progress = partial(tqdm, leave=False, unit="batch", disable=not plan.config.progress)
        with fixed_policy(plan) as (setup, learner):
            self._truth.check_models(setup)
            batches, truths = self._batches_for(setup, name)
            warm_up = self._warm_up_for(setup, name) if setup.critic or has_learning_stage else []
            for step, batch in enumerate(progress(warm_up, f"{name}, warming up"), 1):
                seed_everything(plan.config.seed, step)
                update_critic(learner, estimate_and_learn(setup, plan.chain, batch))
            measured = measure(setup, learner, plan.chain, progress(batches, name), gradients=has_gradients)
        return measured._replace(truths=truths)

    def score(self, measured: Measurement, plan: Plan) -> Row:
        """A sampled oracle would agree with its own noise, so its row has no score, and no verdict."""
        batches = self._truth.batches
        row: Row = (
            self._token_scores(measured)
            | self._cosines(measured)
            | measured.costs_per_response()
            | {"gradient_reliability": self._gradient_reliability(), "oracle_reliability": self._oracle_reliability()}
            | {"mixed_groups": sum(map(_mixed_groups, batches))}
        )
        return row if self._is_sampled_truth(measured) else row | self._within_verdict(row) | self._verdict(row, plan)

    def _is_sampled_truth(self, measured: Measurement) -> bool:
        return self._truth.is_sampled and measured.credits is self._truth.truths

    def _with_own_random_numbers(self, plan: Plan) -> Plan:
        """An oracle among the estimators must not draw the continuations that the ground truth drew."""
        if not (self._truth.is_sampled and any(isinstance(stage, Oracle) for stage in plan.chain.stages)):
            return plan
        stages = [
            stage(seed=stage.seed + _ORACLE_SEEDS) if isinstance(stage, Oracle) else stage
            for stage in plan.chain.stages
        ]
        return dataclasses.replace(plan, chain=Chain(*stages))

    def _token_scores(self, measured: Measurement) -> Row:
        if self._is_sampled_truth(measured):
            names = ("within", "score", "score_over_grpo", "correlation", "auroc")
            return {column: value for name in names for column, value in with_ends(name, _UNKNOWN).items()}
        truths = measured.truths or self._truth.truths
        all_scores = [token_scores(credit, truth) for credit, truth in zip(measured.credits, truths, strict=True)]
        scores = [scores for scores in all_scores if scores is not None]
        score = Score(measured.credits, truths)
        return (
            with_ends("within", Score(measured.credits, truths, within=True).interval())
            | with_ends("score", score.interval())
            | with_ends("score_over_grpo", score.lead_over(self._grpo_score))
            | with_ends("correlation", mean_interval([score.correlation for score in scores], SIGNED_UNIT))
            | with_ends("auroc", mean_interval([score.auroc for score in scores], SHARE))
        )

    def _within_verdict(self, row: Row) -> Row:
        within = Interval(row["within"], row["within_low"], row["within_high"])
        columns = verdict(within, WITHIN_MARGIN, len(self._truth.truths), row["mixed_groups"])
        return {f"within_{name}": value for name, value in columns.items()}

    def _verdict(self, row: Row, plan: Plan) -> Row:
        """Judge a row by the score, unless the estimator has an objective of its own, which only its gradients show."""
        column, grpo = "score_over_grpo", self._grpo_score.value
        if plan.objective != self._plan.objective and self._truth.true_halves is not None:
            column, grpo = "over_grpo", self._cosines(self._grpo)["batch_cosine"]
        lead = Interval(row[column], row[f"{column}_low"], row[f"{column}_high"])
        return {"verdict_by": column} | verdict(lead, MARGIN * abs(grpo), len(self._truth.truths), row["mixed_groups"])

    def _cosines(self, measured: Measurement) -> dict[str, float]:
        halves = self._truth.true_halves
        batch_cosine = over_grpo = mean_cosine = limit_cosine = _UNKNOWN
        if halves is not None:
            gradients = torch.stack(measured.gradients)
            cosines = batch_cosines(gradients, halves)
            batch_cosine = mean_interval(cosines, SIGNED_UNIT)
            over_grpo = mean_interval(cosines - batch_cosines(torch.stack(self._grpo.gradients), halves), (-2, 2))
            mean_cosine, limit_cosine = pooled_cosines(gradients, halves)
        return (
            with_ends("batch_cosine", batch_cosine)
            | with_ends("over_grpo", over_grpo)
            | with_ends("mean_cosine", mean_cosine)
            | with_ends("limit_cosine", limit_cosine)
        )

    def _gradient_reliability(self) -> float:
        """Return the cosine between the true gradient's two halves."""
        halves = self._truth.true_halves
        return np.nan if halves is None else float(batch_cosines(*halves.chunk(2))[0])

    def _oracle_reliability(self) -> float:
        """Return the share of the sampled credit's variance that is not sampling noise. NaN if it was computed."""
        sampled = [credit for credit in self._truth.truths if "standard_error" in credit.details]
        noise = sum(float(credit.details["standard_error"].square().sum()) for credit in sampled)
        total = sum(float(credit.advantages.square().sum()) for credit in sampled)
        return 1 - noise / total if total else np.nan

    def _needs_models(self, plan: Plan) -> bool:
        signals = self._truth.batches[0].signals
        lacks_signal = any(signal.name not in signals for signal in plan.chain.needs)
        has_own_batches = self._has_own_shape(plan) or plan.config.reward != self._plan.config.reward
        return lacks_signal or has_own_batches or any(stage.needs_models for stage in plan.chain.stages)

    def _has_own_shape(self, plan: Plan) -> bool:
        return bool(own_group_settings(plan, self._plan))

    def _batches_for(self, setup: Setup, name: str) -> tuple[list[Rollouts], list[Credit]]:
        """Return the shared batches; or groups of its own on their prompts, and the ground truth of those."""
        if not self._has_own_shape(setup.plan):
            return self._as_scored_by(setup, name, self._truth.batches), []
        self._as_scored_by(setup, name, self._truth.batches[:1])  # for its check alone
        seed_everything(setup.config.seed, 0)
        batches = sample_in_batches(setup, self._truth.prompts)
        return batches, [run_chain(batch, self._truth.chain, setup.models) for batch in batches]

    def _warm_up_for(self, setup: Setup, name: str) -> list[Rollouts]:
        if self._has_own_shape(setup.plan):
            return sample_in_batches(setup, self._truth.warm_up.prompts)
        if setup.config.reward != self._plan.config.reward:  # whose annotations are not for the other estimators
            with fixed_policy(self._plan) as (shared_setup, _):
                return self._as_scored_by(setup, name, self._truth.warm_up(shared_setup))
        return [with_tokenizer_of(setup.policy, batch) for batch in self._truth.warm_up(setup)]

    def _as_scored_by(self, setup: Setup, name: str, batches: list[Rollouts]) -> list[Rollouts]:
        """Return the batches, annotated if the estimator has a reward of its own."""
        batches = [with_tokenizer_of(setup.policy, batch) for batch in batches]
        if setup.config.reward == self._plan.config.reward:
            return batches
        annotated = [setup.reward.score(batch, examples_of(batch)).rollouts for batch in batches]
        for new, old in zip(annotated, batches, strict=True):
            require(
                torch.allclose(new.rewards, old.rewards, equal_nan=True),
                f"The reward of {name} gives other outcomes than the audit's. It may only add scores for their parts.",
            )
        return annotated


def _measure_on_stored(plan: Plan, batches: Sequence[Rollouts], warm_up: Sequence[Rollouts] = ()) -> Measurement:
    """Measure without loading a model. The batches get a tokenizer only if the settings name one."""
    tokenizer = load_tokenizer(plan.config.tokenizer)
    if tokenizer is not None:
        batches = [batch.with_tokenizer(tokenizer) for batch in batches]
        warm_up = [batch.with_tokenizer(tokenizer) for batch in warm_up]
    return measure_without_models(plan.chain, batches, plan.config.seed, warm_up)


def _mixed_groups(batch: Rollouts) -> int:
    scored = ~batch.rewards.isnan()
    groups = batch.groups[scored]
    return len(groups[~tied(batch.rewards[scored], groups)].unique())
