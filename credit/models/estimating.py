"""`credit.estimate`: runs a chain on a batch, with whatever models it reads."""

from typing import Any

from credit.core.chain import Chain, run_chain
from credit.core.errors import require
from credit.core.result import Credit
from credit.core.rollouts import Rollouts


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
    if models or tokenizer is not None:
        from credit.models.roles import prepare  # brings in transformers, which most estimators do without

        rollouts, models = prepare(rollouts, chain.roles(models), models, tokenizer)
    return run_chain(rollouts, chain, models)
