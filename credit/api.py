"""`credit.estimate` and `credit.advantages`: run a chain on a batch, with whatever models it reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.estimation import run_chain
from credit.core.rollouts import Rollouts
from credit.core.signals import alias_signals


def estimate(rollouts: Rollouts, estimator: Any = "grpo", *, tokenizer: Any = None, **models: Any) -> Credit:
    """Assign credit to the tokens of a batch. The batch must hold whole groups. No state changes.

    Args:
        estimator: a string such as "tempo | entropy_forks(top_ratio=0.2)", a stage or a chain.
        tokenizer: that of the batch's ids, if the batch does not know it; by default the policy's.
        models: `policy=`, `reference=`, `reward=`, `dpo=` and any others that the chain reads, as objects or by
            name. A batch from `Policy.sample` knows its reward, and its policy until that is trained further.
    """
    chain = Chain(estimator)
    rollouts, models = ready_for([chain], rollouts, tokenizer, models)
    return run_chain(rollouts, chain, models)


def advantages(
    responses: Tensor, mask: Tensor, rewards: Tensor, groups: Any, estimator: Any = "grpo", **more: Any
) -> Tensor:
    """[B, T] float32 advantages for another trainer's padded tensors, on their device. They must hold whole groups.

    The first four arguments are those of `Rollouts.from_tensors`. Of the others, tensors and `temperature` go there
    too, and the rest to `estimate`. Tokens that the estimator takes out of the loss get 0.
    """
    own = {key: more.pop(key) for key, value in list(more.items()) if isinstance(value, Tensor) or key == "temperature"}
    return estimate(Rollouts.from_tensors(responses, mask, rewards, groups, **own), estimator, **more).advantages


def ready_for(
    chains: Sequence[Chain], rollouts: Rollouts, tokenizer: Any, given: Mapping[str, Any]
) -> tuple[Rollouts, dict[str, Any]]:
    """The batch and the models that `chains` read, loaded once, after checking that none lacks anything."""
    require(isinstance(rollouts, Rollouts), f"Give credit.Rollouts first, not a {type(rollouts).__name__}.")
    models = {role: model for role, model in given.items() if model is not None}

    def roles() -> set[str]:
        return {role for chain in chains for role in chain.roles(models, rollouts.signals)}

    if roles() - models.keys():
        models = rollouts.origin.models() | models
    for chain in chains:
        chain.check(alias_signals(rollouts, chain.needs, models).signals, rollouts.columns, models)
    if not roles() and tokenizer is None and (rollouts.tokenizer is not None or not models):
        return rollouts, {}
    from credit.roles import prepare  # brings in transformers, which most estimators do without

    return prepare(rollouts, roles(), models, tokenizer)
