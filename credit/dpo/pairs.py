"""Preference pairs as rollouts: row 2 k is the chosen response of pair k, and row 2 k + 1 the rejected one."""

import re

import torch

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.dpo.losses import TABPO, TREG, PairLoss
from credit.models.capabilities import context_length
from credit.policy import Policy
from credit.text.offsets import token_offsets
from credit.text.prompts import Example, encode, encode_response, find_column, is_chat
from credit.views.tokens import prompt_texts

SIDES = ("chosen", "rejected")


def holds_pairs(examples: list[Example]) -> bool:
    """Whether the data has the columns chosen and rejected. Raises unless each such cell is a response."""
    columns = [find_column(side, examples[0]) for side in SIDES]
    require(all(columns) or not any(columns), "The data has only one of the columns chosen and rejected. Give both.")
    for number, example in enumerate(examples, 1):
        for column in filter(None, columns):
            require(
                (isinstance(example[column], str) and example[column]) or is_chat(example[column]),
                f"In pair {number}, {column} is {example[column]!r:.60}. It must be text that is not empty, or a "
                "list of chat messages.",
            )
    return all(columns)


def encode_pairs(examples: list[Example], policy: Policy, chat: bool) -> Rollouts:
    require(policy.tokenizer is not None, "This model came without a tokenizer, which pairs need. Pass tokenizer=.")
    prompts, limit = policy.encode(examples, 1, chat), context_length(policy.model)
    columns, responses = [str(find_column(side, examples[0])) for side in SIDES], []
    for number, (example, prompt) in enumerate(zip(examples, prompts, strict=True), 1):
        for column in columns:
            responses.append(encode_response(example["prompt"], example[column], policy.tokenizer, chat))
            require(
                len(prompt) + len(responses[-1]) <= limit,
                f"In pair {number}, the prompt and {column} have {len(prompt) + len(responses[-1])} tokens, and the "
                f"model's context is {limit}. Shorten or remove the pair.",
            )
    pairs = _as_pairs([prompt for prompt in prompts for _ in SIDES], responses)
    return pairs.with_columns(prompt=[example["prompt"] for example in examples for _ in SIDES])


def best_against_worst(rollouts: Rollouts) -> Rollouts:
    """One pair from each group whose rewards differ."""
    rows: list[int] = []
    rewards = rollouts.rewards.cpu()
    for group in rollouts.groups.unique():
        members = ((rollouts.groups == group).cpu() & ~rewards.isnan()).nonzero()[:, 0]
        if len(members) and rewards[members].max() > rewards[members].min():
            rows += members[torch.stack([rewards[members].argmax(), rewards[members].argmin()])].tolist()
    require(rows, "Every group of responses tied, so there are no pairs. Raise group_size, or change the reward.")
    picked = rollouts[rows]
    prompts = [ids[:size] for ids, size in zip(picked.prompt_ids.tolist(), picked.prompt_lengths.tolist(), strict=True)]
    return _as_pairs(prompts, picked.unpad(picked.response_ids)).with_columns(prompt=picked.columns["prompt"])


def with_constants(pairs: Rollouts, loss: PairLoss, reference: Policy, guide: Policy | None, chat: bool) -> Rollouts:
    """The pairs with all that the loss reads and training does not change."""
    signals, tokenizer = {"ref_logprobs": reference.read(pairs)["logprobs"]}, reference.tokenizer
    if guide:
        signals["guide_logprobs"] = guide.read(pairs)["logprobs"]
    if isinstance(loss, TREG) or (isinstance(loss, TABPO) and loss.fields):
        require(tokenizer is not None, f"{loss.name} reads text, but the model has no tokenizer. Pass tokenizer=.")
        responses = pairs.unpad(pairs.response_ids)
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        pairs = pairs.with_tokenizer(tokenizer).with_columns(completion=texts)
    if isinstance(loss, TREG):
        for name, request in (("better", loss.better), ("worse", loss.worse)):
            asked = [_asked(request, prompt, text) for prompt, text in zip(prompt_texts(pairs), texts, strict=True)]
            prompts = encode(asked, tokenizer, chat or is_chat(pairs.columns["prompt"][0]))
            signals[f"{name}_logprobs"] = reference.read(_as_pairs(prompts, responses))["logprobs"]
    if isinstance(loss, TABPO) and loss.fields:
        signals["in_field"] = found = torch.zeros(pairs.action_mask.shape)
        for row, places in enumerate(token_offsets(pairs)):
            for match in re.finditer(loss.fields, places.text):
                found[row, places.covering(*match.span()).nonzero()[0]] = 1
        require(found.any(), f"tabpo: fields={loss.fields!r} matches nothing in any response. Correct it.")
    return pairs.with_signals(**signals)


def _asked(request: str, prompt: str, response: str) -> str:
    """In one pass, so that braces in the texts stay as they are."""
    return re.sub(r"\{(prompt|response)\}", lambda match: prompt if match[1] == "prompt" else response, request)


def _as_pairs(prompts: list[list[int]], responses: list[list[int]]) -> Rollouts:
    rows = range(len(responses))
    return Rollouts.from_lists(responses, [1 - row % 2 for row in rows], [row // 2 for row in rows], prompts)
