"""A batch's text and per-token values, as the views read them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from credit.core.errors import require, unknown
from credit.core.ops import length_mask
from credit.core.rollouts import Rollouts
from credit.text.prompts import examples_of, is_chat


def pick(available: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    for name in names:
        if name not in available:
            raise unknown("value to draw:", name, available)
        require(available[name].ndim == 2, f"{name} holds a vector for each token. Reduce it to one number first.")
    return {name: available[name].detach().float().cpu() for name in names}


def prompt_texts(rollouts: Rollouts) -> list[str]:
    def text(prompt: Any) -> str:
        if is_chat(prompt):
            return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
        return " ".join(map(str, prompt)) if isinstance(prompt, list | tuple) else str(prompt)

    return [text(example["prompt"]) for example in examples_of(rollouts)]


def token_frame(rollouts: Rollouts, values: Mapping[str, Tensor]) -> Any:
    """A row a token. A value whose name is taken by one of the first columns gets a trailing underscore."""
    import pandas as pd

    rollouts = rollouts.to("cpu")
    real = length_mask(rollouts.response_lengths, rollouts.response_ids.shape[1])
    rows, positions = real.nonzero(as_tuple=True)
    columns: dict[str, Any] = {
        "response": rows,
        "group": rollouts.groups[rows],
        "reward": rollouts.rewards[rows],
        "position": positions,
        "token": [token for tokens in rollouts.tokens() for token in tokens],
        "token_id": rollouts.response_ids[real],
        "action": rollouts.action_mask[real],
    }
    for name, tensor in values.items():
        flat = tensor.detach().cpu()[real]
        columns[name + "_" * (name in columns)] = flat.float() if flat.is_floating_point() else flat
    return pd.DataFrame({name: part.numpy() if isinstance(part, Tensor) else part for name, part in columns.items()})
