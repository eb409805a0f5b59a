"""`estimate`, and the loading of the models that it is given by role."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from credit.core.chain import Chain, run_chain
from credit.core.errors import require
from credit.core.result import Credit
from credit.core.rollouts import Rollouts
from credit.models.policy import Policy
from credit.models.rewards import Reward

LANGUAGE_MODELS = ("policy", "reference", "dpo", "dpo_reference", "prm")
# The key in a DPO model's config.json under which `credit dpo` keeps the fingerprint of its reference.
DPO_RECORD = "token_credit_dpo"


def estimate(rollouts: Rollouts, estimator: Any = "grpo", *, tokenizer: Any = None, **models: Any) -> Credit:
    """Assign credit to the tokens of a batch. The batch must hold whole groups. No state changes.

    Args:
        estimator: a string such as "tempo | entropy_forks(top_ratio=0.2)", a stage or a chain.
        tokenizer: that of the batch's ids, if the batch does not know it; by default the policy's.
        models: `policy=`, `reference=`, `reward=`, `dpo=` and any others that the chain reads, as objects or by
            name. A batch from `Policy.sample` knows its reward, and its policy until that is trained further.
    """
    require(isinstance(rollouts, Rollouts), f"estimate takes credit.Rollouts first, not {type(rollouts).__name__}.")
    chain = Chain(estimator)
    models = {role: model for role, model in models.items() if model is not None}
    if chain.roles(models) - models.keys():
        models = rollouts.origin.models() | models
    read = chain.roles(models)
    models |= load_models({role: model for role, model in models.items() if role in read}, rollouts.device)
    if tokenizer is None and rollouts.tokenizer is None and "reward" in read:
        policy = models.get("policy")
        tokenizer = policy if isinstance(policy, str | os.PathLike) else getattr(policy, "tokenizer", None)
    if tokenizer is not None:
        rollouts = rollouts.with_tokenizer(Policy.load_tokenizer(tokenizer))
    require_compatible({role: models[role] for role in read & models.keys()}, rollouts.tokenizer)
    return run_chain(rollouts, chain, models)


def load_models(models: Mapping[str, Any], device: torch.device | None = None) -> dict[str, Any]:
    """Names, folders, transformers models and reward functions as the objects that stages read."""
    loaded = dict(models)
    for role, model in models.items():
        named = isinstance(model, str | os.PathLike)
        if role == "reward" and not isinstance(model, Reward):
            loaded[role] = Reward(model)
        elif role in LANGUAGE_MODELS and (named or hasattr(model, "get_output_embeddings")):
            loaded[role] = Policy.load(
                model_in(model), device=device if named and device != torch.device("cpu") else None
            )
    return loaded


def model_in(source: Any) -> Any:
    """A run folder stands for the model in it."""
    in_run = isinstance(source, str | os.PathLike) and (Path(source) / "model" / "config.json").is_file()
    return Path(source) / "model" if in_run else source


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
