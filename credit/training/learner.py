"""Turns a batch's credit into optimiser steps."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require, wrap_errors
from credit.core.objective import Objective, Tokens, value_loss
from credit.distributed import DistContext
from credit.models.capabilities import recomputing_layers
from credit.models.critic import Critic
from credit.models.network import Network
from credit.models.optimizer import Optimizer, trainable_weights
from credit.models.packing import MicroBatch
from credit.training.config import Config


class Learner:
    """Updates the policy, and the critic if there is one."""

    def __init__(
        self,
        network: Network,
        critic: Critic | None,
        objective: Objective,
        config: Config,
        team: DistContext | None = None,
    ) -> None:
        self.network, self.critic, self.objective, self.config = network, critic, objective, config
        self.team = team or DistContext()
        parts = {"policy": trainable_weights(network.model)} | ({"critic": critic.named_parameters()} if critic else {})
        rates = {"policy": config.lr, "critic": config.effective_critic_lr}
        self.optimizer = Optimizer(parts, rates, config.weight_decay, config.max_grad_norm)

    @property
    def needs(self) -> tuple[str, ...]:
        """With one update a batch, the old log-probabilities are the update's own, and need no pass."""
        one_update = self.config.epochs * self.config.minibatches == 1 and not self.objective.several_passes
        return () if one_update and "recorded_signals" not in self.network.disabled else ("logprobs",)

    def update(self, credit: Credit) -> dict[str, float]:
        """Take `epochs` * `minibatches` optimiser steps in each pass, and return their mean metrics."""
        if self.critic and credit.value_targets is None:
            require(
                not credit.loss_mask.any(),
                "The estimator reads the critic's values but gives it nothing to learn from. Use gae, or have the "
                "baseline return credit.Output(advantages, value_targets=...).",
            )
        history, skipped = defaultdict(list), 0
        for part in (part for each in self.objective.passes(credit) for part in self._minibatches(each)):
            metrics = self.team.total({name: float(value) for name, value in self.backward(part).items()})
            self.team.sum_gradients(weight for weights in self.optimizer.parts.values() for weight in weights.values())
            skipped += not self.optimizer.step(metrics)
            for name, value in metrics.items():
                history[name].append(value)
        return {name: fmean(values) for name, values in history.items()} | {"skipped_updates": skipped}

    def backward(self, credit: Credit) -> dict[str, Tensor]:
        """Add one optimiser step's gradient to the weights' `.grad`, a micro-batch at a time.

        Every process prepares the whole step's denominators and constants, and then computes its own rows' part.
        """
        credit = self._with_current(credit) if self.objective.reads_current else credit
        rollouts, network, objective, critic = credit.rollouts, self.network, self.objective, self.critic
        with wrap_errors(f"The objective {objective.name} failed"):
            weights, constants = objective.weights(credit.loss_mask), objective.constants(credit)
            active = rollouts.action_mask if "skipping" in network.disabled else objective.active(credit)
        if not objective.local:
            active = rollouts.action_mask & active.any(-1, keepdim=True)
        # The critic learns every scored token's value, even where a modifier masks the policy: GAE reads them all.
        valued = rollouts.action_mask & ~credit.outcomes.isnan()[:, None] & (credit.value_targets is not None)
        value_weights = objective.weights(valued)
        sums: dict[str, Tensor] = defaultdict(lambda: weights.new_zeros(()))
        sums["loss"] += 0

        def critic_loss(batch: MicroBatch, hidden: Tensor) -> Tensor:
            assert critic
            assert credit.value_targets is not None
            old, targets = batch.pick(rollouts.signals["values"]), batch.pick(credit.value_targets)
            losses = value_loss(critic.values(hidden), old, targets, self.config.value_clip)
            loss = (losses * batch.pick(value_weights)).sum()
            sums["value_loss"] += loss.detach()
            return self.config.value_coef * loss

        one_pass = bool(critic and critic.shared and credit.value_targets is not None)
        wanted = active | valued if one_pass else active
        own = self.team.own_rows(rollouts.groups, (wanted | valued).sum(-1))[:, None]
        for batch in network.micro_batches(rollouts, wanted & own):
            with self._memory_saving(network):
                states = network.states(batch)
            loss, metrics = self._policy_loss(batch, states, credit, weights, constants)
            sums["loss"] += loss.detach()
            for name, values in metrics.items():
                sums[name] += values.sum() / wanted.sum()
            (loss + critic_loss(batch, states) if one_pass else loss).backward()
        if critic and not critic.shared:
            for batch in critic.network.micro_batches(rollouts, valued & own):
                with self._memory_saving(critic.network):
                    hidden = critic.network.hidden_states(batch)
                critic_loss(batch, hidden).backward()
        return dict(sums)

    def _with_current(self, credit: Credit) -> Credit:
        rollouts = credit.rollouts
        own = self.team.own_rows(rollouts.groups, credit.loss_mask.sum(-1))[:, None]
        wanted = dataclasses.replace(rollouts, action_mask=credit.loss_mask & own)
        read = self.network.read(wanted, rollouts.temperature)
        whole = self.team.total({f"current_{name}": values.cpu() for name, values in read.items()})
        return dataclasses.replace(credit, rollouts=rollouts.with_signals(**whole))

    def _policy_loss(
        self, batch: MicroBatch, states: Tensor, credit: Credit, weights: Tensor, constants: Mapping[str, Tensor]
    ) -> tuple[Tensor, Mapping[str, Tensor]]:
        rollouts, objective = credit.rollouts, self.objective
        weights, advantages = batch.pick(weights), batch.pick(credit.advantages)
        constants = {name: batch.pick(values) for name, values in constants.items()}
        old = batch.pick(rollouts.signals["logprobs"]) if "logprobs" in rollouts.signals else None

        def tokens(logprobs: Tensor, entropy: Tensor, part: slice) -> Tokens:
            old_logprobs = logprobs.detach() if old is None else old[part]
            own = {name: values[part] for name, values in constants.items()}
            return Tokens(logprobs, entropy, old_logprobs, advantages[part], batch.rows[part], own)

        def token_loss(logprobs: Tensor, entropy: Tensor, part: slice) -> Tensor:
            with wrap_errors(f"The objective {objective.name} failed"):
                losses = objective.token_loss(tokens(logprobs, entropy, part))
            require(losses.shape == logprobs.shape, f"{objective.name}.token_loss must return one loss for each token.")
            return losses.where(weights[part] != 0, 0) * weights[part]

        ids = batch.pick(rollouts.response_ids)
        loss, logprobs, entropy = self.network.loss(
            states, ids, rollouts.temperature, token_loss, local=objective.local
        )
        return loss, objective.metrics(tokens(logprobs, entropy, slice(None)))

    def _minibatches(self, credit: Credit) -> Iterator[Credit]:
        """Random parts of each epoch that keep groups together, so that their prefixes can be shared."""
        groups = credit.rollouts.groups.cpu().unique(return_inverse=True)[1]
        for _ in range(self.config.epochs):
            if self.config.minibatches == 1:
                yield credit
            else:
                order = torch.randperm(len(groups))[groups].argsort(stable=True)
                yield from (credit[rows] for rows in order.tensor_split(self.config.minibatches))

    def _memory_saving(self, network: Network) -> AbstractContextManager[None]:
        return recomputing_layers(network.model) if self.config.gradient_checkpointing else nullcontext()
