"""Prompts held in memory: checking their form and turning them into token ids."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from credit.core.errors import CreditError, require, wrap_errors
from credit.core.rollouts import Rollouts

# "prompt" holds text, chat messages or token ids. The other keys are the task's own columns.
Example = dict[str, Any]


def as_examples(prompts: Any, prompt_column: str = "prompt", source: str = "the data") -> list[Example]:
    """One dict per prompt, all with the same keys, from a list of prompts or of dicts, a `Dataset` or a DataFrame."""
    prompts = _as_records(prompts)
    require(
        _is_table(prompts),
        f"Prompts must be a list or a datasets.Dataset (one split of it), not a {type(prompts).__name__}.",
    )
    rows = [row if isinstance(row, Mapping) else {prompt_column: row} for row in prompts]
    require(rows, f"There are no prompts in {source}.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    column = find_column(prompt_column, names)
    if column is None:
        raise CreditError(
            f"There is no column {prompt_column!r} in {source}, only {names}. "
            "Name the one that holds the prompts with prompt_column=NAME."
        )
    examples = []
    for number, row in enumerate(rows, 1):
        prompt = _plain(row.get(column))
        require(
            (isinstance(prompt, str) and prompt) or is_chat(prompt) or _is_ids(prompt),
            f"Prompt {number} of {source} is {prompt!r:.80}. A prompt is text that is not empty, "
            "a list of {'role': ..., 'content': ...} messages, or a list of token ids.",
        )
        cells = {str(name): row.get(name) for name in names}
        examples.append(cells | {"prompt": prompt})
    return examples


def as_starts(starts: Any, prompt_column: str = "prompt", source: str = "the data") -> list[Example]:
    """As `as_examples`, for an environment: rows need no prompt, and a number or a range stands for those seeds."""
    if isinstance(starts, int):
        starts = range(starts)
    if isinstance(starts, range):
        starts = [{"seed": seed} for seed in starts]
    rows = _as_records(starts)
    if _is_table(rows):
        rows = [_with_prompt(row, prompt_column) for row in rows]
    return as_examples(rows, prompt_column, source)


def as_columns(examples: Sequence[Example]) -> dict[str, list[Any]]:
    """The data as columns of `Rollouts`, where `completion` means the sampled text. `examples_of` undoes it."""
    columns = {}
    for name in examples[0]:
        column = "data_completion" if name == "completion" else name
        columns[column] = [example[name] for example in examples]
    return columns


def examples_of(rollouts: Rollouts) -> list[Example]:
    """The data that each response answered, from the batch's columns. Without a prompt there, its ids are decoded."""
    columns: dict[str, Sequence[Any]] = {}
    for name, values in rollouts.columns.items():
        if name != "completion":
            columns["completion" if name == "data_completion" else name] = values
    rows = range(len(rollouts))
    if "prompt" not in columns:
        prompt_of = rollouts.prompt_of if rollouts.tokenizer is None else rollouts.detokenizer().prompt
        columns["prompt"] = [prompt_of(row) for row in rows]
    return [{name: values[row] for name, values in columns.items()} for row in rows]


def readable(prompt: Any, rollouts: Rollouts, row: int) -> Any:
    """The prompt as text or messages, for a model with a tokenizer of its own. Text sent as a chat is a message."""
    if _is_ids(prompt):
        return rollouts.detokenizer().prompt(row)
    could_be_chat = isinstance(prompt, str) and rollouts.tokenizer.chat_template
    if could_be_chat and rollouts.prompt_of(row) == _encode_one(prompt, rollouts.tokenizer, chat=True):
        return [{"role": "user", "content": prompt}]
    return prompt


def find_column(name: str, names: Iterable[str]) -> str | None:
    """The column called `name`, in that letter case if there is one and otherwise in any."""
    matches = [candidate for candidate in names if str(candidate).casefold() == name.casefold()]
    require(name in matches or len(matches) < 2, f"The columns {matches} could each be {name!r}. Rename one.")
    return name if name in matches else next(iter(matches), None)


def is_chat(prompt: Any) -> bool:
    return _is_list_of(prompt, Mapping) and all({"role", "content"} <= message.keys() for message in prompt)


def encode(prompts: Sequence[Any], tokenizer: Any, chat: bool) -> list[list[int]]:
    """Token ids. Messages go through the chat template, and so does text if `chat`, as one user message."""
    return [_encode_one(prompt, tokenizer, chat) for prompt in prompts]


def encode_response(prompt: Any, response: Any, tokenizer: Any, chat: bool) -> list[int]:
    """The ids that follow `encode`'s for a finished response, text or chat messages, up to its stop token."""
    if not is_chat(response):
        with wrap_errors(f"The tokenizer failed on {response!r:.60}"):
            ids = tokenizer(response, add_special_tokens=False, verbose=False)["input_ids"]
        eos = tokenizer.eos_token_id
        lacks_eos = eos is not None and ids[-1:] != [eos]
        return [*ids, eos] if lacks_eos else ids
    require(
        [message["role"] for message in response] == ["assistant"],
        f"The response {response!r:.60} is not one assistant message, so text that the model did not write would be "
        "trained on. Move the earlier turns into the prompt.",
    )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) and chat else prompt
    require(is_chat(messages), "A response given as chat messages needs its prompt as messages too, or chat=true.")
    with wrap_errors(f"The chat template failed on {response!r:.80}"):
        opening = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        whole = tokenizer.apply_chat_template([*messages, *response], tokenize=False)
    require(whole.startswith(opening), "The chat template rewrites the prompt once it is answered. Give plain text.")
    ids = tokenizer(whole[len(opening) :], add_special_tokens=False, verbose=False)["input_ids"]
    stops = [position for position, token in enumerate(ids) if token == tokenizer.eos_token_id]
    return ids[: stops[-1] + 1] if stops else ids  # a template may add a line break that no model samples


def _encode_one(prompt: Any, tokenizer: Any, chat: bool) -> list[int]:
    if _is_ids(prompt):
        return list(map(int, prompt))
    require(
        tokenizer is not None, "This model came without a tokenizer. Pass tokenizer=, or give token ids as prompts."
    )
    if isinstance(prompt, str) and not chat:
        with wrap_errors(f"The tokenizer failed on {prompt!r:.60}"):
            return tokenizer(prompt, verbose=False)["input_ids"]
    require(tokenizer.chat_template, "The tokenizer has no chat template. Use plain text prompts, or a chat model.")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    with wrap_errors(f"The chat template failed on {messages!r:.80}"):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]  # the template has written them


def _as_records(table: Any) -> Any:
    """A pandas DataFrame as a list of dicts. Anything else stays as it is."""
    is_data_frame = hasattr(table, "iloc") and table.ndim == 2
    return table.to_dict("records") if is_data_frame else table


def _is_table(rows: Any) -> bool:
    return isinstance(rows, Iterable) and not isinstance(rows, str | Mapping)


def _with_prompt(row: Any, prompt_column: str) -> Any:
    """A row that has no prompt gets its own repr as one, by which rows are told apart."""
    if isinstance(row, Mapping) and not find_column(prompt_column, row):
        return {prompt_column: repr(row), **row}
    return row


def _plain(prompt: Any) -> Any:
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def _is_ids(prompt: Any) -> bool:
    return _is_list_of(prompt, numbers.Integral)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(item, kind) for item in value)
