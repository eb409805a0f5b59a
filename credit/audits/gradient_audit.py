"""The gradient audit: with the policy held fixed, every estimator judges the same batches."""

import dataclasses
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from credit.audits.cosines import batch_cosines, pooled_cosines, sketch
from credit.core.chain import Chain
from credit.core.costs import Costs
from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.estimation import run_chain
from credit.core.ppo import Clip
from credit.core.rollouts import Rollouts
from credit.core.signals import compute_signals
from credit.core.stages import Stage
from credit.sweeps.intervals import SHARE, SIGNED_UNIT, mean_interval, with_ends
from credit.text.prompts import Example, examples_of
from credit.training.build import Setup, set_up
from credit.training.collector import Collector
from credit.training.learner import Learner
from credit.training.plan import Plan
from credit.training.seeding import seed_everything

MAX_PROMPTS = 64
WARM_UP_BATCHES = 24
_SAMPLES_WITHOUT_ORACLE = 4  # how many times more responses the true gradient takes if it has no oracle to weigh them


class Measurement(NamedTuple):
    """One estimator on every batch.

    Attributes:
        credits, gradients: one per batch.
        costs: per response.
        truths: the ground-truth credit of the batches, if the estimator had batches of its own; otherwise empty.
    """

    credits: list[Credit]
    gradients: Tensor
    costs: dict[str, float]
    truths: list[Credit]


class _Batches(NamedTuple):
    """Those on which an estimator is scored, and those that it sees first if it learns."""

    scored: list[Rollouts]
    warm_up: list[Rollouts]


class _TokenScores(NamedTuple):
    """Pearson's r with the ground truth; and how well |A| finds the tokens where that exceeds its root mean square."""

    correlation: float
    auroc: float


class GradientAudit:
    """Samples the batches, and finds the true gradient from other responses to the same prompts.

    Attributes:
        reliability: the cosine between the true gradient's two independent halves.
    """

    def __init__(self, plan: Plan, batches: int, oracle: Chain) -> None:
        config = plan.config
        self._config = config
        self._oracle = oracle
        generator = np.random.default_rng(config.seed)
        with _fixed_policy(plan) as (setup, learner):
            seed_everything(config.seed, 0)
            pool = (setup.held_out or setup.examples)[:MAX_PROMPTS]
            self._scored_prompts = _draw(pool, batches * config.prompts_per_step, generator)
            self._warm_up_prompts = _draw(setup.examples, WARM_UP_BATCHES * config.prompts_per_step, generator)
            self._batches = self._sample_batches(setup)
            num_responses = batches * config.prompts_per_step * config.group_size
            self._true_halves = _true_gradient_halves(setup, learner, pool, num_responses)
        require(
            self._true_halves.any(),
            "The true gradient is 0: all responses to a prompt earn the same. Use prompts on which the model sometimes "
            "does better and sometimes worse.",
        )
        first_half, second_half = self._true_halves.chunk(2)
        self.reliability = float(batch_cosines(first_half, second_half)[0])

    def read(self, plan: Plan, name: str) -> Measurement:
        """A stage that learns, or a critic, first sees WARM_UP_BATCHES other batches, and goes on learning."""
        seed = plan.config.seed
        credits = []
        gradients = []
        seconds = 0.0
        costs = Costs()
        with _fixed_policy(plan) as (setup, learner):
            batches, truths = self._batches_for(setup, name)
            has_learning_stage = any(type(stage).update is not Stage.update for stage in plan.chain.stages)
            warm_up = batches.warm_up if setup.critic or has_learning_stage else []
            progress = partial(tqdm, leave=False, unit="batch", disable=not plan.config.progress)

            for step, batch in enumerate(progress(warm_up, f"{name}, warming up"), 1):
                seed_everything(seed, step)
                credit = _estimate_and_learn(setup, batch)
                if setup.critic:
                    _gradient(learner, credit)  # for the critic's update alone

            for step, batch in enumerate(progress(batches.scored, name), WARM_UP_BATCHES + 1):
                seed_everything(seed, step)
                started = time.perf_counter()
                credit, batch_costs = setup.policy.cost_meter.measure(partial(_estimate_and_learn, setup, batch))
                seconds += time.perf_counter() - started
                costs += batch_costs
                credits.append(credit)
                gradients.append(_gradient(learner, credit))

        num_responses = sum(map(len, batches.scored))
        costs_per_response = {
            "seconds": seconds / num_responses,
            "extra_samples": costs.responses / num_responses,
            "reward_calls": 1 + costs.reward_calls / num_responses,
        }
        return Measurement(credits, torch.stack(gradients), costs_per_response, truths)

    def score(self, measured: Measurement, grpo: Measurement, oracle: Measurement) -> dict[str, float]:
        cosines = batch_cosines(measured.gradients, self._true_halves)
        grpo_cosines = batch_cosines(grpo.gradients, self._true_halves)
        mean_cosine, limit_cosine = pooled_cosines(measured.gradients, self._true_halves)
        truths = measured.truths or oracle.credits
        all_scores = [_token_scores(credit, truth) for credit, truth in zip(measured.credits, truths, strict=True)]
        token_scores = [scores for scores in all_scores if scores is not None]
        return (
            with_ends("batch_cosine", mean_interval(cosines, SIGNED_UNIT))
            | with_ends("over_grpo", mean_interval(cosines - grpo_cosines, (-2, 2)))
            | with_ends("mean_cosine", mean_cosine)
            | with_ends("limit_cosine", limit_cosine)
            | with_ends("correlation", mean_interval([scores.correlation for scores in token_scores], SIGNED_UNIT))
            | with_ends("auroc", mean_interval([scores.auroc for scores in token_scores], SHARE))
            | measured.costs
            | {"gradient_reliability": self.reliability, "oracle_reliability": _reliability(oracle)}
        )

    def _sample_batches(self, setup: Setup) -> _Batches:
        scored = _sample_in_batches(setup, self._scored_prompts)
        warm_up = _sample_in_batches(setup, self._warm_up_prompts)
        return _Batches(scored, warm_up)

    def _batches_for(self, setup: Setup, name: str) -> tuple[_Batches, list[Credit]]:
        """The shared batches, annotated if it has a reward of its own; or trees on their prompts, and their truth."""
        config = setup.config
        batches = self._batches
        if config.reward != self._config.reward:
            batches = _Batches(_score_again(setup, batches.scored), _score_again(setup, batches.warm_up))
            for new, old in zip(batches.scored, self._batches.scored, strict=True):
                require(
                    torch.allclose(new.rewards, old.rewards, equal_nan=True),
                    f"The reward of {name} gives other outcomes than the audit's. It may only add scores for their "
                    "parts.",
                )
        shape_keys = ("branching", "branch_tokens", "group_size")
        if all(getattr(config, key) == getattr(self._config, key) for key in shape_keys):
            return batches, []
        seed_everything(config.seed, 0)
        batches = self._sample_batches(setup)
        return batches, [run_chain(batch, self._oracle, setup.models) for batch in batches.scored]


@contextmanager
def _fixed_policy(plan: Plan) -> Iterator[tuple[Setup, Learner]]:
    """A run whose policy cannot move, though its critic learns."""
    config = dataclasses.replace(plan.config, critic="separate")
    with set_up(dataclasses.replace(plan, config=config)) as setup, torch.enable_grad():
        only_critic_learns = dataclasses.replace(config, lr=0, critic_lr=config.effective_critic_lr)
        yield (
            setup,
            Learner(setup.policy.network, setup.critic, plan.objective, only_critic_learns, models=setup.models),
        )


def _draw(examples: list[Example], count: int, generator: np.random.Generator) -> list[Example]:
    return [examples[index] for index in generator.integers(len(examples), size=count)]


def _sample_in_batches(setup: Setup, examples: list[Example]) -> list[Rollouts]:
    """Generated all at once, and then split into batches of a training step's size."""
    rollouts = Collector(setup).collect(examples)
    batch_of_row = rollouts.groups // setup.config.prompts_per_step
    return [rollouts[batch_of_row == number] for number in batch_of_row.unique()]


def _score_again(setup: Setup, batches: list[Rollouts]) -> list[Rollouts]:
    return [setup.reward.score(batch, examples_of(batch)).rollouts for batch in batches]


def _true_gradient_halves(setup: Setup, learner: Learner, pool: list[Example], num_responses: int) -> Tensor:
    """[2, sketch size]: two independent estimates, each from at least `num_responses` new responses to the pool."""
    has_oracle = setup.reward.automaton() is not None
    if not has_oracle:
        num_responses *= _SAMPLES_WITHOUT_ORACLE
    group_size = max(2, math.ceil(num_responses / len(pool)))
    rollouts = Collector(setup).collect(pool + pool, group_size=group_size, branching=(), branch_tokens=None)
    credit = run_chain(rollouts, Chain("oracle" if has_oracle else "rloo"), setup.models)
    learner.objective = Clip(aggregation="sequence_sum")
    return torch.stack([_gradient(learner, credit[rows]) for rows in torch.arange(len(rollouts)).chunk(2)])


def _estimate_and_learn(setup: Setup, batch: Rollouts) -> Credit:
    chain = setup.plan.chain
    credit = run_chain(compute_signals(batch, setup.needs, setup.models), chain, setup.models)
    chain.update(credit)
    if batch.device.type == "cuda":
        torch.cuda.synchronize(batch.device)
    return credit


def _gradient(learner: Learner, credit: Credit) -> Tensor:
    """The direction that training would climb. A critic also takes its step."""
    learner.backward(credit)
    weights = learner.optimizer.param_groups["policy"].values()
    gradient = -sketch([torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights])
    if learner.critic:
        learner.optimizer.step(losses={})
    learner.network.model.zero_grad()
    return gradient


def _token_scores(credit: Credit, truth: Credit) -> _TokenScores | None:
    """None if the ground truth does not set some tokens apart from the others."""
    from scipy.stats import mannwhitneyu

    estimated = credit.advantages[truth.loss_mask].double().cpu()
    true = truth.advantages[truth.loss_mask].double().cpu()
    decisive = true.abs() > true.square().mean().sqrt()
    if decisive.all() or not decisive.any():
        return None
    wins = mannwhitneyu(estimated[decisive].abs(), estimated[~decisive].abs(), method="asymptotic").statistic
    num_pairs = decisive.sum() * (~decisive).sum()
    correlation = torch.corrcoef(torch.stack([estimated, true]))[0, 1].nan_to_num(0)
    return _TokenScores(float(correlation), float(wins / num_pairs))


def _reliability(oracle: Measurement) -> float:
    """The share of the sampled credit's variance that is not sampling noise. NaN if it was computed."""
    sampled = [credit for credit in oracle.credits if "standard_error" in credit.details]
    noise = sum(float(credit.details["standard_error"].square().sum()) for credit in sampled)
    total = sum(float(credit.advantages.square().sum()) for credit in sampled)
    return 1 - noise / total if total else np.nan
