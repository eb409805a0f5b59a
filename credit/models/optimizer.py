"""AdamW with gradient clipping, a guard against non-finite updates, and state that is only tensors."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from credit.core.errors import require

logger = logging.getLogger("credit")
_MAX_SKIPS_IN_A_ROW = 5
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def trainable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class StepResult(NamedTuple):
    """`grad_norms` are named as metrics, and taken before clipping. A skipped step changed no weight."""

    grad_norms: dict[str, float]
    skipped: bool


class Optimizer:
    """One AdamW for several models, whose gradients are clipped separately.

    Args:
        param_groups: for each model, such as "policy" and "critic", its trainable weights by name.
        lrs: each model's learning rate.

    Attributes:
        updates: how many steps it has begun or skipped in this process.
    """

    def __init__(
        self,
        param_groups: Mapping[str, Mapping[str, nn.Parameter]],
        lrs: Mapping[str, float],
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        self.param_groups = param_groups
        self.updates = 0
        self._max_grad_norm = max_grad_norm
        groups: list[dict[str, Any]] = [
            {"params": list(weights.values()), "lr": lrs[group]} for group, weights in param_groups.items()
        ]
        self._adam = torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)
        self._adam.zero_grad()
        self._skips_in_a_row = 0

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Every weight, under the name GROUP/NAME."""
        named = {}
        for group, weights in self.param_groups.items():
            for name, weight in weights.items():
                named[f"{group}/{name}"] = weight
        return named

    def step(self, losses: Mapping[str, float]) -> StepResult:
        """Clip and step, unless one of `losses` or a gradient norm is not finite. Clears the gradients."""
        norms = {group: _grad_norm(weights.values()) for group, weights in self.param_groups.items()}
        grad_norms = {}
        for group, norm in norms.items():
            grad_norms["grad_norm" if group == "policy" else f"{group}_grad_norm"] = float(norm)
        non_finite = [name for name, value in {**losses, **grad_norms}.items() if not math.isfinite(value)]
        if non_finite:
            self._skip(" and ".join(non_finite))
            self.updates += 1
            return StepResult(grad_norms, skipped=True)

        for group, weights in self.param_groups.items():
            if self._max_grad_norm and norms[group] > self._max_grad_norm:
                nn.utils.clip_grads_with_norm_(weights.values(), self._max_grad_norm, norms[group])
        self.updates += 1
        self._adam.step()
        self._adam.zero_grad()
        self._skips_in_a_row = 0
        return StepResult(grad_norms, skipped=False)

    def state_dict(self) -> dict[str, Tensor]:
        state = {}
        for key, weight in self.named_weights().items():
            state[f"weights/{key}"] = weight.detach()
            for name, value in self._adam.state.get(weight, {}).items():
                state[f"{name}/{key}"] = value
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, weight in self.named_weights().items():
            stored = state.get(f"weights/{key}")
            require(
                stored is not None and stored.shape == weight.shape,
                f"The checkpoint does not fit this model at {key}. Resume with the model that the run began with.",
            )
        for key, weight in self.named_weights().items():
            weight.detach().copy_(state[f"weights/{key}"])
            if f"step/{key}" in state:
                self._adam.state[weight] = {
                    name: state[f"{name}/{key}"].to(weight.device, copy=True) for name in _ADAM_STATE
                }

    def _skip(self, cause: str) -> None:
        self._adam.zero_grad()
        self._skips_in_a_row += 1
        require(
            self._skips_in_a_row < _MAX_SKIPS_IN_A_ROW,
            f"{cause} came out non-finite in {_MAX_SKIPS_IN_A_ROW} updates in a row; none reached the "
            "weights. Lower lr, or check the objective and the scale of the rewards.",
        )
        logger.warning("Skipped an update: its %s came out non-finite.", cause)


def _grad_norm(weights: Iterable[nn.Parameter]) -> Tensor:
    grads = []
    for weight in weights:
        if weight.grad is None:  # skipped work means a zero gradient, on which Adam still takes its step
            weight.grad = torch.zeros_like(weight)
        grads.append(weight.grad)
    return nn.utils.get_total_norm(grads)
