"""`Rollouts.load`: our own files as they are, and other people's text as token ids."""

import dataclasses
import gc
import logging
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from credit.core.detokenize import encode_texts
from credit.core.errors import CreditError, require
from credit.core.rollouts import Rollouts
from credit.interop.conversations import ResponseText, join_messages, response_text
from credit.interop.export import DETAIL_PREFIX, FORMAT_VERSION, JSONL_KEYS
from credit.interop.parquet import is_rollouts_file, read_rollouts
from credit.interop.records import COLUMN_NAMES, Columns, Record, read_records
from credit.interop.tables import read_table, require_few_rows
from credit.models.loading import load_tokenizer
from credit.text.prompts import encode, is_chat

MAX_CELLS = 500_000_000  # responses x the longest, since a batch is padded
_ID_COLUMNS = ("response_ids", "completion_ids", "ids")
_EXPORT_COLUMNS = {"format_version", "tokens", "response_ids", "retokenized"}  # these tell a .jsonl of `Credit.save`
_DUMP_NAME = re.compile(r"(?:completions_)?(?P<step>\d+)\.(?:parquet|jsonl)")
_ROWS_TO_CHECK_TOKENIZER = 8
logger = logging.getLogger("credit")

Extras = Mapping[str, list[Any]]  # a table's other columns, by name


class _Tokenization(NamedTuple):
    """The responses as tokens. The fields are as in `Rollouts`; `from_file` if the file itself holds these ids."""

    ids: Sequence[Any]
    spelling: tuple[tuple[str, ...], ...] | None
    retokenized: bool
    from_file: bool


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Loading makes millions of objects and no cycles. The garbage collector would walk them all, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_paused()
def load_rollouts(file: str | os.PathLike[str], tokenizer: Any, columns: Columns, chat: bool) -> Rollouts:
    path = Path(file).expanduser()
    if path.is_file() and is_rollouts_file(path):
        require(
            columns == Columns() and not chat, f"{path} holds ids, rewards and groups of its own. Drop the options."
        )
        rollouts = read_rollouts(path)
        if tokenizer is None:
            return rollouts
        return _with_checked_tokenizer(rollouts, load_tokenizer(tokenizer), path)

    records = _read_all_records(path, columns)
    first_row = records[0].extras
    version = first_row.get("format_version")
    if "tokens" in first_row and isinstance(version, int):
        require(version <= FORMAT_VERSION, f"{path} has format version {version}. Upgrade token-credit to read it.")
    require(
        tokenizer is not None,
        f"{path} holds text, so it needs the tokenizer of the model that wrote it: --model NAME, or "
        "Rollouts.load(path, tokenizer=NAME).",
    )
    return _to_rollouts(records, load_tokenizer(tokenizer), chat)


def _with_checked_tokenizer(rollouts: Rollouts, tokenizer: Any, path: Path) -> Rollouts:
    """If the file has the tokens' text, the tokenizer must map between that and the ids."""
    rollouts = rollouts.with_tokenizer(tokenizer)
    if rollouts.spelling is None:
        return rollouts
    sample = rollouts[:_ROWS_TO_CHECK_TOKENIZER]
    texts = ["".join(tokens) for tokens in sample.tokens()]
    decoded = ["".join(tokens) for tokens in sample.decode_tokens()]
    matches = texts == decoded
    if not matches and sample.retokenized:  # decoding loses whatever the tokenizer normalised, so try the other way
        encoded, _ = encode_texts(tokenizer, texts)
        matches = _same_ids(encoded, sample.unpad(sample.response_ids))
    require(matches, f"{path} holds the ids of another tokenizer. Name the model that wrote it.")
    return rollouts


def _read_all_records(path: Path, columns: Columns) -> list[Record]:
    """Of a file, or of a folder of dumps. A group never spans two files."""
    prompt_columns = [columns.prompt] if columns.prompt else [*COLUMN_NAMES["prompt"], "messages"]
    files = _list_dumps(path) if path.is_dir() else [path]
    records: list[Record] = []
    for file_number, file in enumerate(files):
        table = read_table(file, prompt_columns, option="--prompt NAME")
        for record in read_records(table, columns):
            records.append(record._replace(group=(file_number, record.group)))
        require_few_rows(len(records), path)
    return records


def _list_dumps(path: Path) -> list[Path]:
    """The dumps of TRL or verl in a folder, in the order of their steps."""
    folder = path / "completions" if (path / "completions").is_dir() else path
    steps = {}
    for file in folder.iterdir():
        match = _DUMP_NAME.fullmatch(file.name)
        if match:
            steps[file] = int(match["step"])
    require(
        steps,
        f"{path} holds no dumps of TRL (completions_00001.parquet) or verl (1.jsonl). Name one file. For a run of our "
        "own, that is rollouts/step-000001.parquet, or use credit.load_run.",
    )
    return sorted(steps, key=lambda file: steps[file])


def _to_rollouts(records: Sequence[Record], tokenizer: Any, chat: bool) -> Rollouts:
    prompts = [record.prompt for record in records]
    prompt_ids = _encode_prompts(prompts, tokenizer, chat)
    responses = [response_text(record.prompt, record.response, tokenizer) for record in records]
    texts = [response.text for response in responses]
    _require_room(len(records), max(map(len, prompt_ids)))
    # The longest text alone first, so that a batch that is too large is refused before all of it is encoded.
    (longest_ids,), _ = encode_texts(tokenizer, [max(texts, key=len)])
    _require_room(len(records), len(longest_ids))

    extras = _extras_by_column(records)
    is_export = extras.keys() >= _EXPORT_COLUMNS
    tokenization = _tokenize(texts, extras, is_export, tokenizer)
    _require_room(len(records), max(map(len, tokenization.ids)))
    rollouts = Rollouts.from_lists(
        responses=tokenization.ids,
        rewards=[record.reward for record in records],
        groups=_number_groups([record.group for record in records]),
        prompts=prompt_ids,
        action_mask=_action_masks(responses, tokenization, extras),
    )
    rollouts = rollouts.with_columns(**_data_columns(extras, is_export), prompt=prompts, completion=texts)
    rollouts = rollouts.with_tokenizer(tokenizer)
    return dataclasses.replace(rollouts, retokenized=tokenization.retokenized, spelling=tokenization.spelling)


def _encode_prompts(prompts: Sequence[Any], tokenizer: Any, chat: bool) -> list[list[int]]:
    """Each distinct prompt is encoded once."""
    distinct = {repr(prompt): prompt for prompt in prompts}  # by repr, since a list of messages is not hashable
    to_encode = list(distinct.values())
    if not tokenizer.chat_template and any(map(is_chat, to_encode)):
        logger.warning("The tokenizer has no chat template, so each conversation's messages are joined by line breaks.")
        to_encode = [join_messages(prompt) if is_chat(prompt) else prompt for prompt in to_encode]
    ids = dict(zip(distinct, encode(to_encode, tokenizer, chat), strict=True))
    return [ids[repr(prompt)] for prompt in prompts]


def _extras_by_column(records: Sequence[Record]) -> Extras:
    names = dict.fromkeys(name for record in records for name in record.extras)
    return {name: [record.extras.get(name) for record in records] for name in names}


def _tokenize(texts: Sequence[str], extras: Extras, is_export: bool, tokenizer: Any) -> _Tokenization:
    """The file's own ids if they fit the texts under this tokenizer; otherwise the texts, encoded."""
    encoded, spelling = encode_texts(tokenizer, texts)
    if is_export:
        _require_text_for_each_id(extras["tokens"], extras["response_ids"])

    file_ids: Sequence[Any] | None
    if is_export and _same_ids(encoded, extras["response_ids"]):
        file_ids = encoded
    else:
        file_ids = _logged_ids(extras, texts, tokenizer)

    if file_ids is None:
        return _Tokenization(encoded, spelling, retokenized=True, from_file=False)
    if is_export:
        spelling = tuple(map(tuple, extras["tokens"]))
        return _Tokenization(file_ids, spelling, retokenized=any(extras["retokenized"]), from_file=True)
    return _Tokenization(file_ids, spelling=None, retokenized=False, from_file=True)


def _logged_ids(extras: Extras, texts: Sequence[str], tokenizer: Any) -> list[list[int]] | None:
    """The ids that were logged beside the texts, if this tokenizer decodes them to those texts."""
    vocab_size = len(tokenizer)
    for name in _ID_COLUMNS:
        rows = extras.get(name)
        if rows is None or not all(_is_id_list(row, vocab_size) for row in rows):
            continue
        for skip_special_tokens in (True, False):
            if tokenizer.batch_decode(rows, skip_special_tokens=skip_special_tokens) == list(texts):
                return rows
        logger.warning("The column %s does not spell the responses under this tokenizer; encoding their text.", name)
    return None


def _is_id_list(cell: Any, vocab_size: int) -> bool:
    return isinstance(cell, list) and all(type(token) is int and 0 <= token < vocab_size for token in cell)


def _action_masks(responses: Sequence[ResponseText], tokenization: _Tokenization, extras: Extras) -> list[Any] | None:
    """None if the policy wrote every token."""
    if tokenization.from_file and "action_mask" in extras:
        return extras["action_mask"]
    if not any(response.observations for response in responses):
        return None
    if not tokenization.spelling:
        raise CreditError("The responses hold tools' messages, and this tokenizer cannot say which tokens those are.")
    return [response.action_mask(tokens) for response, tokens in zip(responses, tokenization.spelling, strict=True)]


def _number_groups(keys: Sequence[Hashable]) -> list[int]:
    """From 0, in the order in which they first appear."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return [numbers[key] for key in keys]


def _data_columns(extras: Extras, is_export: bool) -> dict[str, list[Any]]:
    """The columns that the batch keeps, under names that leave "prompt" and "completion" free."""
    columns = {}
    for name, cells in extras.items():
        if is_export and (name in JSONL_KEYS or name.startswith(DETAIL_PREFIX)):
            continue  # what an earlier estimate wrote is not the task's data
        column = f"data_{name}" if name in ("prompt", "completion") else name
        columns[column] = cells
    return columns


def _require_text_for_each_id(token_rows: Sequence[Any], id_rows: Sequence[Any]) -> None:
    for row, (tokens, ids) in enumerate(zip(token_rows, id_rows, strict=True), start=1):
        same_length = isinstance(tokens, list) and isinstance(ids, list) and len(tokens) == len(ids)
        require(
            same_length and all(isinstance(token, str) for token in tokens),
            f"In row {row}, tokens must hold a text for each of response_ids. Correct it, or remove both columns.",
        )


def _same_ids(arrays: Sequence[Any], lists: Sequence[Any]) -> bool:
    return [array.tolist() for array in arrays] == lists


def _require_room(response_count: int, max_length: int) -> None:
    require(
        response_count * max_length <= MAX_CELLS,
        f"{response_count:,} responses padded to {max_length:,} tokens are over the limit of {MAX_CELLS:,}. Load a "
        "part of them, or leave out the longest.",
    )
