"""Preference pairs as rollouts: row 2 k is the chosen response of pair k, and row 2 k + 1 the rejected one."""

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.models.capabilities import context_length
from credit.policy import Policy
from credit.text.prompts import Example, encode_response, find_column, is_chat

SIDES = ("chosen", "rejected")


def holds_pairs(examples: list[Example]) -> bool:
    """Whether the data has the columns chosen and rejected. Raises unless each such cell is a response."""
    columns = _side_columns(examples)
    require(len(columns) != 1, "The data has only one of the columns chosen and rejected. Give both.")
    for number, example in enumerate(examples, 1):
        for column in columns:
            require(
                (isinstance(example[column], str) and example[column]) or is_chat(example[column]),
                f"In pair {number}, {column} is {example[column]!r:.60}. It must be text that is not empty, or a "
                "list of chat messages.",
            )
    return bool(columns)


def encode_pairs(examples: list[Example], policy: Policy, chat: bool) -> Rollouts:
    require(policy.tokenizer is not None, "This model came without a tokenizer, which pairs need. Pass tokenizer=.")
    encoded_prompts = policy.encode(examples, max_new_tokens=1, chat=chat)
    context = context_length(policy.model)
    columns = _side_columns(examples)
    prompts = []
    prompt_ids = []
    response_ids = []
    for number, (example, encoded_prompt) in enumerate(zip(examples, encoded_prompts, strict=True), 1):
        for column in columns:
            response = encode_response(example["prompt"], example[column], policy.tokenizer, chat)
            length = len(encoded_prompt) + len(response)
            require(
                length <= context,
                f"In pair {number}, the prompt and {column} have {length} tokens, and the model's context is "
                f"{context}. Shorten or remove the pair.",
            )
            prompts.append(example["prompt"])
            prompt_ids.append(encoded_prompt)
            response_ids.append(response)
    return as_pairs(prompt_ids, response_ids).with_columns(prompt=prompts)


def best_against_worst(rollouts: Rollouts) -> Rollouts:
    """One pair from each group whose rewards differ."""
    rows: list[int] = []
    rewards = rollouts.rewards.cpu()
    for group in rollouts.groups.unique():
        members = ((rollouts.groups == group).cpu() & ~rewards.isnan()).nonzero()[:, 0]
        if len(members) == 0:
            continue
        best = int(members[rewards[members].argmax()])
        worst = int(members[rewards[members].argmin()])
        if rewards[best] > rewards[worst]:
            rows += [best, worst]
    require(rows, "Every group of responses tied, so there are no pairs. Raise group_size, or change the reward.")
    picked = rollouts[rows]
    prompt_ids = [picked.prompt_of(row) for row in range(len(picked))]
    return as_pairs(prompt_ids, picked.unpad(picked.response_ids)).with_columns(prompt=picked.columns["prompt"])


def as_pairs(prompt_ids: list[list[int]], response_ids: list[list[int]]) -> Rollouts:
    """Each pair is a group, in which the chosen response has the reward 1 and the rejected one 0."""
    rows = range(len(response_ids))
    rewards = [1 - row % 2 for row in rows]
    groups = [row // 2 for row in rows]
    return Rollouts.from_lists(response_ids, rewards, groups, prompt_ids)


def _side_columns(examples: list[Example]) -> list[str]:
    """Those of chosen and rejected that the data has, in its own letter case."""
    columns = [find_column(side, examples[0]) for side in SIDES]
    return [column for column in columns if column]
