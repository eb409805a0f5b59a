"""Loads the models that stages read, by role, and checks that they fit together."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.models.loading import load_tokenizer
from credit.policy import Policy
from credit.rewards.reward import Reward

LANGUAGE_MODELS = ("policy", "reference", "dpo", "dpo_reference", "prm")
# The key in a DPO model's config.json under which `credit dpo` keeps the fingerprint of its reference.
DPO_RECORD = "token_credit_dpo"


def prepare(
    rollouts: Rollouts, read: Collection[str], models: Mapping[str, Any], tokenizer: Any
) -> tuple[Rollouts, dict[str, Any]]:
    """The batch with its tokenizer, and those of `models` whose roles are `read`, loaded and checked."""
    loaded = load_models({role: model for role, model in models.items() if role in read}, rollouts.device)
    if tokenizer is None and rollouts.tokenizer is None:
        policy = loaded.get("policy", models.get("policy"))
        tokenizer = policy if isinstance(policy, str | os.PathLike) else getattr(policy, "tokenizer", None)
    if tokenizer is not None:
        rollouts = rollouts.with_tokenizer(load_tokenizer(tokenizer))
    require_compatible(loaded, rollouts.tokenizer)
    return rollouts, loaded


def load_models(models: Mapping[str, Any], device: torch.device | None = None) -> dict[str, Any]:
    """Names, folders, transformers models and reward functions as the objects that stages read."""
    loaded = dict(models)
    for role, model in models.items():
        named = isinstance(model, str | os.PathLike)
        if role == "reward" and not isinstance(model, Reward):
            loaded[role] = Reward(model)
        elif role in LANGUAGE_MODELS and (named or hasattr(model, "get_output_embeddings")):
            loaded[role] = Policy.load(model, device=device if named and device != torch.device("cpu") else None)
    return loaded


def require_compatible(models: Mapping[str, Any], tokenizer: Any) -> None:
    """Language models read the batch's ids, so they must share its vocabulary; and DPO's ratio needs its own base."""
    for role, model in models.items():
        own = model.tokenizer if isinstance(model, Policy) else None
        if own is not None and tokenizer is not None and own is not tokenizer:
            theirs, ours = ({index: word for word, index in each.get_vocab().items()} for each in (own, tokenizer))
            require(
                all(theirs.get(index, word) == word for index, word in ours.items()),
                f"The {role} model has another tokenizer than the rollouts, so it would misread their ids. Use one "
                "with the same vocabulary.",
            )
    dpo, base = models.get("dpo"), models.get("dpo_reference", models.get("reference"))
    if isinstance(dpo, Policy) and isinstance(base, Policy) and (record := getattr(dpo.model.config, DPO_RECORD, None)):
        require(
            same_weights(record["reference_weights"], base.weight_sample()),
            f"The DPO model was trained from {record['reference']}, which is not the reference here, and its reward is "
            "its ratio to that model. Name it with dpo_reference=.",
        )


def same_weights(recorded: list[float], sample: torch.Tensor) -> bool:
    """Whether they agree to within the rounding of a half-precision copy."""
    return len(recorded) == len(sample) and torch.allclose(torch.tensor(recorded), sample.cpu(), rtol=2**-8, atol=1e-7)
