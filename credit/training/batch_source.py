"""Which prompts a step answers, and DAPO's redrawing of tied groups (arXiv 2503.14476)."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from credit.core.concatenate import concatenate
from credit.core.ops import tied
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal
from credit.text.prompts import Example
from credit.training.setup import Setup

logger = logging.getLogger("credit")


class Batches:
    """A step's batch depends on the seed, the step and the weights alone, so a checkpoint needs nothing of it."""

    def __init__(self, setup: Setup, needs: Sequence[str | Signal]) -> None:
        self._setup, self._config, self._needs, self._warned = setup, setup.config, needs, False

    def draw(self, step: int) -> tuple[Rollouts, dict[str, float]]:
        """The scored batch with its signals, and what to log about drawing it."""
        setup, config = self._setup, self._config
        if not config.dynamic_sampling:
            return setup.batch(self._prompts(step), self._needs), setup.reward.metrics
        size, parts = config.prompts_per_step, [setup.batch(self._prompts(step))]
        # The groups that are kept are no fair sample, so the first round is what is logged.
        logged = setup.reward.metrics | {"reward": float(parts[0].rewards.nanmean())}
        generator = np.random.default_rng([config.seed, step, 1])
        while len(parts) < config.dynamic_sampling and sum(len(_mixed_groups(part)) for part in parts) < size:
            prompts = [setup.examples[index] for index in generator.integers(len(setup.examples), size=size)]
            more = setup.batch(prompts, seed=int(generator.integers(2**31)))  # by now, processes' own generators differ
            parts.append(dataclasses.replace(more, groups=more.groups + size * len(parts)))
        drawn = concatenate(parts)
        mixed, groups = _mixed_groups(drawn), drawn.groups.unique()
        if len(mixed) < size and not self._warned and setup.team.leads:
            self._warned = True
            logger.warning(
                "Step %d: %d rounds found %d of %d groups that do not tie. Tied ones fill the batch, here and whenever "
                "it happens again: see tied_groups.",
                *(step, len(parts), len(mixed), size),
            )
        kept = drawn[torch.isin(drawn.groups, torch.cat([mixed, groups[~torch.isin(groups, mixed)]])[:size])]
        return setup.with_signals(kept, self._needs), logged | {"redrawn": len(drawn) - len(kept)}

    def _prompts(self, step: int) -> list[Example]:
        """Each pass over the data has its own order."""
        examples, size = self._setup.examples, self._config.prompts_per_step
        places = (divmod(index, len(examples)) for index in range((step - 1) * size, step * size))
        return [examples[_shuffled(len(examples), self._config.seed, epoch)[place]] for epoch, place in places]


def _mixed_groups(rollouts: Rollouts) -> Tensor:
    """By the reward itself: after shaping, wrong answers would differ in length alone."""
    scored = ~rollouts.rewards.isnan()
    groups = rollouts.groups[scored]
    return groups[~tied(rollouts.rewards[scored], groups)].unique()


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
