"""Finds the prompt, response, reward and group in each row of a table: a plain one, or a dump of TRL or verl."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from credit.core.errors import CreditError, require
from credit.interop.tables import DataFile
from credit.text.prompts import find_column, is_chat

MAX_CHARACTERS = 1_000_000
# The first of each is taken if it is there. Of the others, there may be only one.
NAMES = {
    "prompt": ("prompt", "input", "question"),
    "response": ("response", "completion", "output"),
    "reward": ("reward", "score"),
    "group": ("group", "group_id"),
}
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(("", "nan", "na", "n/a", "#n/a", "none", "null"), math.nan)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Columns(NamedTuple):
    """The user's names for the columns, where they gave any."""

    prompt: str | None = None
    response: str | None = None
    reward: str | Sequence[str] | None = None
    group: str | None = None
    reward_weights: tuple[float, ...] = ()


class Record(NamedTuple):
    prompt: Any
    response: Any
    reward: float
    group: Hashable
    others: dict[str, Any]


def read_records(table: DataFile, given: Columns) -> list[Record]:
    require(table.rows, f"There are no responses in {table.path}.")
    for index, row in enumerate(table.rows):
        if not isinstance(row, Mapping):
            raise CreditError(
                f"{table.place(index)} is {row!r:.40}. Give an object with a prompt, response and reward."
            )
    names = list(dict.fromkeys(name for row in table.rows for name in row))
    if given.prompt is None and given.response is None and "messages" in names and "prompt" not in names:
        table = table._replace(rows=[_split_conversation(table, index) for index in range(len(table.rows))])
        names = ["prompt", "response", *(name for name in names if name != "messages")]
    prompt, response = (str(_column(kind, getattr(given, kind), names, table)) for kind in ("prompt", "response"))
    prompts, responses = (_texts(table, name) for name in (prompt, response))
    group = _column("group", given.group, names, table)
    groups = _groups(table, group, find_column("step", names), prompts)
    summed = _reward_columns(table, given, names, groups)
    weights = given.reward_weights or [1.0] * len(summed)
    require(len(weights) == len(summed), f"Give one reward weight for each of the columns {summed}.")
    rewards = _total(table, summed, weights)
    others = [
        name for name in names if name not in (prompt, response) and (name.casefold() != "reward" or [name] != summed)
    ]
    extras = ({name: row.get(name) for name in others} for row in table.rows)
    return list(map(Record, prompts, responses, rewards.tolist(), groups, extras))


def _column(kind: str, given: str | None, names: Sequence[str], table: DataFile) -> str | None:
    found = [name for wanted in ([given] if given else NAMES[kind]) if (name := find_column(wanted, names))]
    option = f"--{kind} NAME, or {kind}= from Python"
    require(
        len(found) < 2 or found[0].casefold() == kind,
        f"In {table.path}, the columns {found} could each be the {kind}. Name one with {option}.",
    )
    require(
        found or (kind == "group" and not given),
        f"There is no column {given or kind!r} in {table.path}, only {names}. Name the one that holds the {kind} with "
        f"{option}.",
    )
    return next(iter(found), None)


def _cells(table: DataFile, name: str) -> list[Any]:
    try:
        return [row[name] for row in table.rows]
    except KeyError:
        index = next(index for index, row in enumerate(table.rows) if name not in row)
        raise CreditError(f"{table.place(index)} has no {name!r}, only {list(table.rows[index])}. Add it.") from None


def _texts(table: DataFile, name: str) -> list[Any]:
    """Text, or chat messages, which a CSV cell holds as JSON."""
    cells = _cells(table, name)
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and cell.startswith("[") and '"role"' in cell:
            with suppress(ValueError, RecursionError):
                cell = cells[index] = messages if is_chat(messages := json.loads(cell)) else cell
        parts = [message["content"] or "" for message in cell] if is_chat(cell) else [cell]
        if not all(isinstance(part, str) for part in parts):
            raise CreditError(
                f"{table.place(index)}: {name} is {cell!r:.60}. It must be text, in quotes, or a list of "
                "{'role': ..., 'content': TEXT} messages."
            )
        if sum(map(len, parts)) > MAX_CHARACTERS:
            raise CreditError(f"{table.place(index)}: {name} is over {MAX_CHARACTERS:,} characters, the limit. Cut it.")
        try:
            "".join(parts).encode()
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise CreditError(f"{table.place(index)}: {name} holds {half!r}, half of a character. Remove it.") from None
    return cells


def _split_conversation(table: DataFile, index: int) -> dict[str, Any]:
    """The response is whatever follows the user's last message."""
    row = dict(table.rows[index])
    (messages,) = _texts(table._replace(rows=[row], lines=table.lines[index : index + 1]), "messages")
    turns = [place for place, message in enumerate(messages) if message["role"] == "user"] if is_chat(messages) else []
    require(
        turns and turns[-1] < len(messages) - 1,
        f"{table.place(index)}: messages must be a conversation that ends with an answer to the user.",
    )
    del row["messages"]
    return {"prompt": messages[: turns[-1] + 1], "response": messages[turns[-1] + 1 :], **row}


def _groups(table: DataFile, column: str | None, step: str | None, prompts: Sequence[Any]) -> list[Hashable]:
    labels = list(map(repr, prompts))
    if column:
        cells = _cells(table, column)
        labels = [cell.strip() if isinstance(cell, str) else "" if cell is None else str(cell) for cell in cells]
        if missing := [index for index, cell in enumerate(cells) if not labels[index] or cell != cell]:
            raise CreditError(f"{table.place(missing[0])} has no {column}. Give every response its group.")
    elif {"uid", "input", "output", "score"} <= table.rows[0].keys():
        # verl's uid is <prompt id>_<rollout>_<output>. Without those endings, it is the prompt's id itself.
        labels = [re.sub(r"_\d+_\d+$", "", str(uid)) for uid in _cells(table, "uid")]
    steps = [str(cell).strip() for cell in _cells(table, step)] if step else [""] * len(labels)
    return list(zip(steps, labels, strict=True))


def _reward_columns(table: DataFile, given: Columns, names: Sequence[str], groups: Sequence[Hashable]) -> list[str]:
    if given.reward is not None:
        whole = isinstance(given.reward, str) and find_column(given.reward, names)
        wanted = [whole] if whole else given.reward.split(",") if isinstance(given.reward, str) else given.reward
        return [str(_column("reward", name.strip(), names, table)) for name in wanted]
    if not (names[:3] == ["step", "prompt", "completion"] and names[-1] == "advantage"):
        verl = {"input", "output", "score", "step"} <= set(names)
        return [str(_column("reward", "score" if verl else None, names, table))]
    # TRL writes each reward function's column but not their sum, and nothing tells them from other numbers logged.
    numeric = [name for name in names[3:-1] if all(_reward(row.get(name), table) is not None for row in table.rows)]
    weights = given.reward_weights or [1.0] * len(numeric)
    require(
        numeric and len(weights) == len(numeric) and (len(numeric) == 1 or _explains(table, numeric, weights, groups)),
        f"{table.path} is a dump of TRL, which leaves out the total reward, and the sum of {numeric} does not give its "
        "advantages. Name the rewards with --reward A,B and --reward-weights, or reward= and reward_weights=.",
    )
    return numeric


def _explains(table: DataFile, columns: Sequence[str], weights: Sequence[float], groups: Sequence[Hashable]) -> bool:
    """Whether, in each group, the logged advantage is a positive multiple of the centred total."""
    totals, logged, members = _total(table, columns, weights), _total(table, ["advantage"], [1]), defaultdict(list)
    for index in np.flatnonzero(~np.isnan(totals)).tolist():
        members[groups[index]].append(index)
    for rows in members.values():
        centred, theirs = totals[rows] - totals[rows].mean(), logged[rows]
        scale = max(centred @ theirs, 0) / max(centred @ centred, 1e-12)
        if not np.allclose(scale * centred, theirs, atol=1e-2) or (centred.std() > 1e-3 and not scale):
            return False
    return True


def _total(table: DataFile, columns: Sequence[str], weights: Sequence[float]) -> np.ndarray:
    """The weighted sum of the columns that have a verdict; NaN where none has."""
    scores = np.empty((len(table.rows), len(columns)))
    for place, name in enumerate(columns):
        for index, cell in enumerate(_cells(table, name)):
            if (score := _reward(cell, table)) is None:
                raise CreditError(
                    f"{table.place(index)}: {name} is {cell!r:.40}. A reward is a finite number such as 0.5 or 1200, "
                    "true or false, or empty for no verdict."
                )
            scores[index, place] = score
    return np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * weights, 1))


def _reward(cell: Any, table: DataFile) -> float | None:
    """NaN for no verdict, and None if the cell is not a reward."""
    if isinstance(cell, str):
        text = cell.strip().lower().replace("\u2212", "-")
        if table.delimiter not in (None, ",") and not _THOUSANDS.fullmatch(text):
            text = text.replace(",", ".")  # the spreadsheets that avoid commas between cells write decimal commas
        cell = _WORDS.get(text, float(text) if _NUMBER.fullmatch(text) else text)
    with suppress(TypeError, OverflowError):
        return math.nan if cell is None else None if isinstance(cell, str) or math.isinf(cell) else float(cell)
    return None
