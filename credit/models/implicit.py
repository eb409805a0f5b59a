"""A language model trained so that its log-ratio to a reference acts as a reward, as in DPO and PRIME."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from credit.core.rollouts import Rollouts
from credit.models.architecture import recomputing_layers
from credit.models.network import Network
from credit.models.optimizer import Optimizer, trainable_weights


class ImplicitRewardModel:
    """Trains `network` in place on any loss of its log-probabilities at temperature 1."""

    def __init__(
        self,
        network: Network,
        lr: float,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        gradient_checkpointing: bool = False,
    ) -> None:
        self.network, self._checkpointing = network, gradient_checkpointing
        weights = trainable_weights(network.model)
        self.optimizer = Optimizer({"policy": weights}, {"policy": lr}, weight_decay, max_grad_norm)

    def read(self, rollouts: Rollouts, temperature: float = 1.0) -> dict[str, Tensor]:
        return self.network.read(rollouts, temperature)

    @torch.enable_grad()
    def step(self, rollouts: Rollouts, logprobs: Tensor, loss_of: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """One update on `loss_of(logprobs)`, where `logprobs` ([B, T]) is what `read` gives now.

        Such a loss couples whole responses. Its slope for each token is found first, so that the backward pass can
        still go a micro-batch at a time through the fused head.
        """
        logprobs = logprobs.detach().requires_grad_()
        loss = loss_of(logprobs)
        (slopes,) = torch.autograd.grad(loss, logprobs)
        for batch in self.network.micro_batches(rollouts, rollouts.action_mask & (slopes != 0)):

            def linear(logprobs: Tensor, entropy: Tensor, part: slice, own: Tensor = batch.pick(slopes)) -> Tensor:  # noqa: B008
                return logprobs * own[part]

            with recomputing_layers(self.network.model) if self._checkpointing else nullcontext():
                states = self.network.states(batch)
            self.network.loss(states, batch.pick(rollouts.response_ids), 1.0, linear, local=True)[0].backward()
        metrics = {"loss": float(loss.detach())}
        self.optimizer.step(metrics)
        return metrics
