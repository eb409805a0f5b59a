"""A language model trained so that its log-ratio to a reference acts as a reward, as in DPO and PRIME."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor

from credit.core.rollouts import Rollouts
from credit.dpo.full_kl import Divergence
from credit.models.capabilities import recomputing_layers
from credit.models.network import Network
from credit.models.optimizer import Optimizer, trainable_weights


class ImplicitRewardModel:
    """Trains `network` in place on any loss of its log-probabilities at temperature 1, and of its `divergence`."""

    def __init__(
        self,
        network: Network,
        lr: float,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        gradient_checkpointing: bool = False,
        divergence: Divergence | None = None,
    ) -> None:
        self.network, self._checkpointing, self._divergence = network, gradient_checkpointing, divergence
        parts = {"policy": trainable_weights(network.model)}
        parts |= {"masks": trainable_weights(divergence.masks)} if divergence and divergence.masks else {}
        self.optimizer = Optimizer(parts, dict.fromkeys(parts, lr), weight_decay, max_grad_norm)

    def state_dict(self) -> dict[str, Tensor]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.optimizer.load_state_dict(state)

    @torch.no_grad()
    def read(self, rollouts: Rollouts, temperature: float = 1.0) -> dict[str, Tensor]:
        return self.network.read(rollouts, temperature, self._divergence)

    @torch.enable_grad()
    def step(
        self, rollouts: Rollouts, read: Mapping[str, Tensor], loss_of: Callable[[Mapping[str, Tensor]], Tensor]
    ) -> dict[str, float]:
        """One update on `loss_of(read)`, where `read` holds [B, T] values as `read` gives them now.

        Such a loss couples whole responses. Its slope for each token is found first, so that the backward pass can
        still go a micro-batch at a time through the fused head.
        """
        read = {name: values.detach().requires_grad_() for name, values in read.items()}
        loss = loss_of(read)
        slopes = dict(zip(read, torch.autograd.grad(loss, list(read.values()), materialize_grads=True), strict=True))
        for batch in self.network.micro_batches(
            rollouts, rollouts.action_mask & torch.stack([*slopes.values()]).any(0)
        ):
            own = {name: batch.pick(values) for name, values in slopes.items()}

            def linear(logprobs: Tensor, entropy: Tensor, part: slice, own: Tensor = own["logprobs"]) -> Tensor:
                return logprobs * own[part]

            with recomputing_layers(self.network.model) if self._checkpointing else nullcontext():
                states = self.network.states(batch)
            total = self.network.loss(states, batch.pick(rollouts.response_ids), 1.0, linear, local=True)[0]
            for name, values in self._divergence(batch, states).items() if self._divergence else ():
                total = total + (values * own[name]).sum()
            total.backward()
        metrics = {"loss": float(loss.detach())}
        self.optimizer.step(metrics)
        return metrics
