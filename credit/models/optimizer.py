"""AdamW at a constant rate, with clipping, a guard against non-finite updates, and state that is only tensors."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from credit.core.errors import require

logger = logging.getLogger("credit")
_MAX_SKIPS_IN_A_ROW = 5


def trainable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class Optimizer:
    """`parts` holds the named weights of each model, and `rates` its learning rate. Each is clipped apart."""

    def __init__(
        self,
        parts: Mapping[str, Mapping[str, nn.Parameter]],
        rates: Mapping[str, float],
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        self.parts, self._max_grad_norm = parts, max_grad_norm
        groups: list[dict[str, Any]] = [{"params": list(parts[part].values()), "lr": rates[part]} for part in parts]
        self._adam = torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)
        self._adam.zero_grad()
        self._skips_in_a_row = 0

    def step(self, metrics: dict[str, float]) -> bool:
        """Clip and step, unless a loss or a norm is not finite. Adds the gradient norms to `metrics`."""
        norms = {}
        for part, weights in self.parts.items():
            for weight in weights.values():
                if weight.grad is None:  # skipped work means a zero gradient, on which Adam still takes its step
                    weight.grad = torch.zeros_like(weight)
            norms[part] = nn.utils.get_total_norm([w.grad for w in weights.values() if w.grad is not None])
            metrics["grad_norm" if part == "policy" else f"{part}_grad_norm"] = float(norms[part])
        bad = [name for name, value in metrics.items() if name.endswith(("loss", "norm")) and not math.isfinite(value)]
        if not bad:
            for part, weights in self.parts.items():
                if self._max_grad_norm and norms[part] > self._max_grad_norm:
                    nn.utils.clip_grads_with_norm_(weights.values(), self._max_grad_norm, norms[part])
            self._adam.step()
        self._adam.zero_grad()
        self._skips_in_a_row = self._skips_in_a_row + 1 if bad else 0
        require(
            self._skips_in_a_row < _MAX_SKIPS_IN_A_ROW,
            f"{' and '.join(bad)} came out non-finite in {_MAX_SKIPS_IN_A_ROW} updates in a row; none reached the "
            "weights. Lower lr, or check the objective and the scale of the rewards.",
        )
        if bad:
            logger.warning("Skipped an update: its %s came out non-finite.", " and ".join(bad))
        return not bad

    def state_dict(self) -> dict[str, Tensor]:
        state = {}
        for key, weight in self._weights():
            state[f"weights/{key}"] = weight.detach()
            state |= {f"{name}/{key}": value for name, value in self._adam.state.get(weight, {}).items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, weight in self._weights():
            stored = state.get(f"weights/{key}")
            require(
                stored is not None and stored.shape == weight.shape,
                f"The checkpoint does not fit this model at {key}. Resume with the model that the run began with.",
            )
        for key, weight in self._weights():
            weight.detach().copy_(state[f"weights/{key}"])
            if f"step/{key}" in state:
                moments = ("step", "exp_avg", "exp_avg_sq")
                self._adam.state[weight] = {n: state[f"{n}/{key}"].to(weight.device, copy=True) for n in moments}

    def _weights(self) -> list[tuple[str, nn.Parameter]]:
        return [(f"{part}/{name}", weight) for part, weights in self.parts.items() for name, weight in weights.items()]
