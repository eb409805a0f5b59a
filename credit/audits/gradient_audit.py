"""The gradient screen: with the policy held fixed, every estimator judges the same batches."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from credit.audits.cosines import batch_cosines, pooled_cosines, sketch
from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.estimation import run_chain
from credit.core.ppo import Clip
from credit.core.rollouts import Rollouts
from credit.core.signals import compute_signals
from credit.core.stages import Stage
from credit.sweeps.intervals import mean_interval, with_ends
from credit.text.prompts import examples_of
from credit.training.config import Plan
from credit.training.learner import Learner
from credit.training.setup import Setup, seed_everything, set_up

PROMPTS, WARM_UP = 64, 24
_PLAIN_SAMPLES = 4  # how many times more responses the true gradient takes if it has no oracle to weigh them


class Measurement(NamedTuple):
    """One estimator on every batch. The costs are for each response. `truths` is set if the batches are its own."""

    credits: list[Credit]
    gradients: Tensor
    costs: dict[str, float]
    truths: list[Credit]


class GradientAudit:
    """Samples the batches, and finds the true gradient from other responses to the same prompts.

    Attributes:
        reliability: the cosine between the true gradient's two independent halves.
    """

    def __init__(self, plan: Plan, batches: int, oracle: Chain) -> None:
        self._config, self._oracle = plan.config, oracle
        config, generator = plan.config, np.random.default_rng(plan.config.seed)
        with _fixed(plan) as (setup, learner):
            seed_everything(config.seed, 0)
            pool, size = (setup.held_out or setup.examples)[:PROMPTS], config.prompts_per_step

            self._prompts = [
                [examples[index] for index in generator.integers(len(examples), size=count * size)]
                for examples, count in ((pool, batches), (setup.examples, WARM_UP))
            ]
            self.batches, self._warm_up = self._sample(setup)
            self.known = setup.reward.known() is not None
            responses = batches * size * config.group_size * (1 if self.known else _PLAIN_SAMPLES)
            group_size = max(2, -(-responses // len(pool)))
            halves = run_chain(
                setup.sample(pool * 2, group_size, None), Chain("oracle" if self.known else "rloo"), setup.models
            )
            learner.objective = Clip(aggregation="sequence_sum")
            parts = torch.arange(len(halves.rollouts)).chunk(2)
            self._halves = torch.stack([_gradient(learner, halves[rows]) for rows in parts])
        require(
            self._halves.any(),
            "The true gradient is 0: all responses to a prompt earn the same. Use prompts on which the model sometimes "
            "does better and sometimes worse.",
        )
        self.reliability = float(batch_cosines(self._halves[:1], self._halves[1:])[0])

    def read(self, plan: Plan, name: str) -> Measurement:
        """A stage that learns, or a critic, first sees WARM_UP other batches, and goes on learning."""
        credits, gradients, seconds = [], [], 0.0
        with _fixed(plan) as (setup, learner):
            learns = setup.critic or any(type(stage).update is not Stage.update for stage in plan.chain.stages)
            (scored, warm_up), truths = self._as_it_needs(setup, name)
            batches = [*(warm_up if learns else ()), *scored]
            calls, samples = 0, 0
            bar = tqdm(batches, name, leave=False, unit="batch", disable=not plan.config.progress)
            for number, batch in enumerate(bar, 1 + len(self.batches) - len(batches)):
                seed_everything(plan.config.seed, number + WARM_UP)
                before = time.perf_counter(), setup.reward.calls, setup.policy.sampled["responses"]
                credit = run_chain(compute_signals(batch, setup.needs, setup.models), plan.chain, setup.models)
                plan.chain.update(credit)
                if batch.device.type == "cuda":
                    torch.cuda.synchronize(batch.device)
                if number > 0:
                    seconds += time.perf_counter() - before[0]
                    calls += setup.reward.calls - before[1]
                    samples += setup.policy.sampled["responses"] - before[2]
                    credits.append(credit)
                    gradients.append(_gradient(learner, credit))
                elif setup.critic:
                    _gradient(learner, credit)
        count = sum(map(len, scored))
        costs = {"seconds": seconds / count, "extra_samples": samples / count, "reward_calls": 1 + calls / count}
        return Measurement(credits, torch.stack(gradients), costs, truths)

    def score(self, reading: Measurement, grpo: Measurement, oracle: Measurement) -> dict[str, float]:
        cosines = batch_cosines(reading.gradients, self._halves)
        mean, limit = pooled_cosines(reading.gradients, self._halves)
        by_token = [
            _token_scores(*pair) for pair in zip(reading.credits, reading.truths or oracle.credits, strict=True)
        ]
        return (
            with_ends("batch_cosine", mean_interval(cosines))
            | with_ends("over_grpo", mean_interval(cosines - batch_cosines(grpo.gradients, self._halves)))
            | with_ends("mean_cosine", mean)
            | with_ends("limit_cosine", limit)
            | with_ends("correlation", mean_interval([scores[0] for scores in by_token if scores]))
            | with_ends("auroc", mean_interval([scores[1] for scores in by_token if scores]))
            | reading.costs
            | {"gradient_reliability": self.reliability, "oracle_reliability": _reliability(oracle)}
        )

    def _sample(self, setup: Setup) -> list[list[Rollouts]]:
        """The batches to score, and those to warm up on."""
        size, parts = setup.config.prompts_per_step, map(setup.batch, self._prompts)
        return [[part[part.groups // size == n] for n in (part.groups // size).unique()] for part in parts]

    def _as_it_needs(self, setup: Setup, name: str) -> tuple[list[list[Rollouts]], list[Credit]]:
        """The shared batches, annotated if it has a reward of its own; or trees on their prompts, and their truth."""
        own, common, parts = setup.config, self._config, [self.batches, self._warm_up]
        if own.reward != common.reward:
            parts = [[setup.reward.score(batch, examples_of(batch)) for batch in part] for part in parts]
            pairs = zip(parts[0], self.batches, strict=True)
            require(
                all(torch.allclose(new.rewards, old.rewards, equal_nan=True) for new, old in pairs),
                f"The reward of {name} gives other outcomes than the audit's. It may only add scores for their parts.",
            )
        if all(getattr(own, key) == getattr(common, key) for key in ("branching", "branch_tokens", "group_size")):
            return parts, []
        seed_everything(own.seed, 0)
        parts = self._sample(setup)
        return parts, [run_chain(batch, self._oracle, setup.models) for batch in parts[0]]


@contextmanager
def _fixed(plan: Plan) -> Iterator[tuple[Setup, Learner]]:
    """A run whose policy cannot move, though its critic learns."""
    config = dataclasses.replace(plan.config, critic="separate")
    with set_up(dataclasses.replace(plan, config=config)) as setup, torch.enable_grad():
        still = dataclasses.replace(config, lr=0, critic_lr=config.effective_critic_lr)
        yield setup, Learner(setup.policy.network, setup.critic, plan.objective, still)


def _gradient(learner: Learner, credit: Credit) -> Tensor:
    """The direction that training would climb."""
    learner.backward(credit)
    weights = learner.optimizer.parts["policy"].values()
    gradient = -sketch([torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights])
    if learner.critic:
        learner.optimizer.step({})
    learner.network.model.zero_grad()
    return gradient


def _token_scores(credit: Credit, truth: Credit) -> tuple[float, float] | None:
    """Pearson's r; and how well |A| finds the tokens whose true credit exceeds its root mean square."""
    from scipy.stats import mannwhitneyu

    own, true = (each.advantages[truth.loss_mask].double().cpu() for each in (credit, truth))
    decisive = true.abs() > true.square().mean().sqrt()
    if decisive.all() or not decisive.any():
        return None
    wins = mannwhitneyu(own[decisive].abs(), own[~decisive].abs(), method="asymptotic").statistic
    correlation = torch.corrcoef(torch.stack([own, true]))[0, 1].nan_to_num(0)
    return float(correlation), float(wins / (decisive.sum() * (~decisive).sum()))


def _reliability(oracle: Measurement) -> float:
    """The share of the sampled credit's variance that is not sampling noise. NaN if it was computed."""
    sampled = [credit for credit in oracle.credits if "standard_error" in credit.details]
    noise = sum(float(credit.details["standard_error"].square().sum()) for credit in sampled)
    total = sum(float(credit.advantages.square().sum()) for credit in sampled)
    return 1 - noise / total if total else np.nan
