"""Checks that token ids fit a model's context and vocabulary, before it is run on them."""

from collections.abc import Sequence
from typing import Any

from credit.core.errors import CreditError, require
from credit.core.rollouts import Rollouts
from credit.models.capabilities import context_length, describe_context, vocab_size


def require_prompts_fit(
    model: Any, prompt_ids: Sequence[list[int]], max_new_tokens: int, prompts: Sequence[Any] | None = None
) -> None:
    """Each prompt must leave room for a response. A message quotes `prompts`, as they were before encoding."""
    context = context_length(model)
    vocabulary = vocab_size(model)
    for index, ids in enumerate(prompt_ids):
        if not ids:
            fault = "has no tokens. Remove it."
        elif len(ids) + max_new_tokens > context:
            fault = (
                f"is too long: its {len(ids)} tokens and max_new_tokens={max_new_tokens} exceed the "
                f"model's context of {describe_context(model)}. Shorten or remove it, or lower max_new_tokens. "
                "In training, max_prompt_tokens drops such prompts."
            )
        elif min(ids) < 0 or max(ids) >= vocabulary:
            fault = f"has ids outside the model's {vocabulary}. Use the model's own tokenizer."
        else:
            continue
        shown = ids if prompts is None else prompts[index]
        raise CreditError(f"Prompt {index + 1} ({shown!r:.60}) {fault}")


def require_rollouts_fit(model: Any, rollouts: Rollouts) -> None:
    longest = int((rollouts.prompt_lengths + rollouts.response_lengths).max())
    if longest > context_length(model):
        raise CreditError(
            f"A prompt and response of {longest} tokens exceed the model's context of {describe_context(model)}."
        )
    vocabulary = vocab_size(model)
    require(
        (rollouts.prompt_ids < vocabulary).all() and (rollouts.response_ids < vocabulary).all(),
        f"The rollouts hold ids beyond this model's {vocabulary}. Use a model with their tokenizer.",
    )
