"""`Rollouts.load`: our own files as they are, and other people's text as token ids."""

import dataclasses
import gc
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from credit.core.detokenize import encode_texts
from credit.core.errors import CreditError, require, wrap_errors
from credit.core.rollouts import Rollouts
from credit.interop.export import DETAIL, FORMAT_VERSION, JSONL_KEYS
from credit.interop.parquet import is_ours, read_rollouts
from credit.interop.records import NAMES, Columns, Record, read_records
from credit.interop.tables import read_table, require_few_rows
from credit.models.loading import load_tokenizer
from credit.text.prompts import encode, is_chat

MAX_CELLS = 500_000_000  # responses x the longest, since a batch is padded
_ID_COLUMNS = ("response_ids", "completion_ids", "ids")
_DUMP = re.compile(r"(?:completions_)?(\d+)\.(?:parquet|jsonl)")
logger = logging.getLogger("credit")


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Loading makes millions of objects and no cycles. The collector would walk them all, again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collecting()
def load_rollouts(file: str | os.PathLike[str], tokenizer: Any, columns: Columns, chat: bool) -> Rollouts:
    path = Path(file).expanduser()
    if path.is_file() and is_ours(path):
        require(
            columns == Columns() and not chat, f"{path} holds ids, rewards and groups of its own. Drop the options."
        )
        rollouts = read_rollouts(path)
        return rollouts if tokenizer is None else _with_own_tokenizer(rollouts, load_tokenizer(tokenizer), path)
    records: list[Record] = []
    for number, part in enumerate(_files(path)):
        table = read_table(
            part, [columns.prompt] if columns.prompt else [*NAMES["prompt"], "messages"], "--prompt NAME"
        )
        found = read_records(table, columns)
        records += [record._replace(group=(number, record.group)) for record in found]
        require_few_rows(len(records), path)
    if "tokens" in records[0].others and isinstance(version := records[0].others.get("format_version"), int):
        require(version <= FORMAT_VERSION, f"{path} has format version {version}. Upgrade token-credit to read it.")
    require(
        tokenizer is not None,
        f"{path} holds text, so it needs the tokenizer of the model that wrote it: --model NAME, or "
        "Rollouts.load(path, tokenizer=NAME).",
    )
    return _encoded(records, load_tokenizer(tokenizer), chat)


def _files(path: Path) -> list[Path]:
    """The file itself, or a folder's dumps in the order of their steps."""
    if not path.is_dir():
        return [path]
    folder = path / "completions" if (path / "completions").is_dir() else path
    steps = {file: int(match[1]) for file in folder.iterdir() if (match := _DUMP.fullmatch(file.name))}
    require(
        steps,
        f"{path} holds no dumps of TRL (completions_00001.parquet) or verl (1.jsonl). Name one file. For a run of our "
        "own, that is rollouts/step-000001.parquet, or use credit.load_run.",
    )
    return sorted(steps, key=steps.__getitem__)


def _with_own_tokenizer(rollouts: Rollouts, tokenizer: Any, path: Path) -> Rollouts:
    rollouts = rollouts.with_tokenizer(tokenizer)
    if rollouts.spelling is not None:
        some = rollouts[:8]
        texts, ids = list(map("".join, some.tokens())), some.unpad(some.response_ids)
        require(
            texts == list(map("".join, some.decode_tokens()))
            or (some.retokenized and _same(encode_texts(tokenizer, texts)[0], ids)),
            f"{path} holds the ids of another tokenizer. Name the model that wrote it.",
        )
    return rollouts


def _encoded(records: Sequence[Record], tokenizer: Any, chat: bool) -> Rollouts:
    templated = bool(tokenizer.chat_template)
    if not templated and any(is_chat(record.prompt) for record in records):
        logger.warning("The tokenizer has no chat template, so each conversation's messages are joined by line breaks.")
    shown = {repr(r.prompt): r.prompt if templated or not is_chat(r.prompt) else _joined(r.prompt) for r in records}
    prompt_ids = dict(zip(shown, encode(list(shown.values()), tokenizer, chat), strict=True))
    texts, foreign = zip(*(_response_text(record, tokenizer) for record in records), strict=True)
    _require_room(len(records), max(map(len, prompt_ids.values())))
    _require_room(len(records), len(encode_texts(tokenizer, [max(texts, key=len)])[0][0]))

    others: dict[str, list[Any]] = {
        name: [r.others.get(name) for r in records] for name in dict.fromkeys(k for r in records for k in r.others)
    }
    ids, spelling = encode_texts(tokenizer, texts)
    ours = {"format_version", "tokens", "response_ids", "retokenized"} <= others.keys()
    if ours:
        _require_spelt(others["tokens"], others["response_ids"])
    exact = ids if ours and _same(ids, others["response_ids"]) else _sampled_ids(others, texts, tokenizer)
    if exact:
        ids, spelling = exact, tuple(map(tuple, others["tokens"])) if ours else None
    retokenized = not exact or (ours and any(others["retokenized"]))
    _require_room(len(records), max(map(len, ids)))
    mask: Any = others.get("action_mask") if exact else None
    if mask is None and any(foreign):
        require(spelling, "The responses hold tools' messages, and this tokenizer cannot say which tokens those are.")
        mask = list(map(_actions, spelling or (), foreign))
    numbers: dict[Any, int] = {}
    rollouts = Rollouts.from_lists(
        ids,
        [record.reward for record in records],
        [numbers.setdefault(record.group, len(numbers)) for record in records],
        [prompt_ids[repr(record.prompt)] for record in records],
        mask,
    )
    if ours:  # what an earlier estimate wrote is not the task's data
        others = {name: rows for name, rows in others.items() if name not in JSONL_KEYS and not name.startswith(DETAIL)}
    others = {f"data_{name}" if name in ("prompt", "completion") else name: values for name, values in others.items()}
    rollouts = rollouts.with_columns(**others, prompt=[record.prompt for record in records], completion=texts)
    return dataclasses.replace(rollouts.with_tokenizer(tokenizer), retokenized=retokenized, spelling=spelling)


def _require_spelt(tokens: Sequence[Any], ids: Sequence[Any]) -> None:
    for row, (texts, own) in enumerate(zip(tokens, ids, strict=True), 1):
        paired = isinstance(texts, list) and isinstance(own, list) and len(texts) == len(own)
        require(
            paired and all(isinstance(text, str) for text in texts),
            f"In row {row}, tokens must hold a text for each of response_ids. Correct it, or remove both columns.",
        )


def _same(arrays: Sequence[Any], lists: Sequence[Any]) -> bool:
    return [array.tolist() for array in arrays] == lists


def _require_room(count: int, longest: int) -> None:
    require(
        count * longest <= MAX_CELLS,
        f"{count:,} responses padded to {longest:,} tokens are over the limit of {MAX_CELLS:,}. Load a part of them, "
        "or leave out the longest.",
    )


def _joined(messages: Sequence[Any]) -> str:
    return "".join(f"{message['content'] or ''}\n" for message in messages)


def _response_text(record: Record, tokenizer: Any) -> tuple[str, list[tuple[int, int]]]:
    """The response as one text, and the spans of it that the policy did not write."""
    messages = record.response
    if isinstance(messages, str):
        return messages, []
    if len(messages) == 1 and not any(value for key, value in messages[0].items() if key not in ("role", "content")):
        return messages[0]["content"] or "", []
    before = record.prompt if is_chat(record.prompt) else [{"role": "user", "content": record.prompt}]

    def upto(count: int, opening: bool) -> str:
        so_far = [*before, *messages[:count]]
        if not tokenizer.chat_template:
            return _joined(so_far)
        with wrap_errors(f"The chat template failed on {messages!r:.80}"):
            return tokenizer.apply_chat_template(so_far, add_generation_prompt=opening, tokenize=False)

    whole, start = upto(len(messages), False), len(upto(0, True))
    cuts = [start]
    for place in (place for place, message in enumerate(messages) if message["role"] == "assistant"):
        for prefix in (upto(place, True), upto(place + 1, False)):
            if not whole.startswith(prefix):
                raise CreditError(
                    f"The chat template rewrites earlier turns of {messages!r:.60}, so what the policy wrote cannot be "
                    "told from the rest. Give the response as text."
                )
            cuts.append(len(prefix))
    cuts.append(len(whole))
    return whole[start:], [(a - start, b - start) for a, b in zip(cuts[::2], cuts[1::2], strict=True) if b > a]


def _actions(tokens: Sequence[str], foreign: Sequence[tuple[int, int]]) -> list[bool]:
    """A token is the policy's if its last character is."""
    return [not any(start < end <= stop for start, stop in foreign) for end in accumulate(map(len, tokens))]


def _sampled_ids(others: dict[str, list[Any]], texts: Sequence[str], tokenizer: Any) -> list[list[int]] | None:
    """The ids that were logged beside the text, if under this tokenizer they spell it."""
    words = len(tokenizer)
    for name in (name for name in _ID_COLUMNS if name in others):
        rows = others[name]
        if all(isinstance(ids, list) and all(type(i) is int and 0 <= i < words for i in ids) for ids in rows):
            if any(tokenizer.batch_decode(rows, skip_special_tokens=skip) == list(texts) for skip in (True, False)):
                return rows
            logger.warning(
                "The column %s does not spell the responses under this tokenizer; encoding their text.", name
            )
    return None
