"""A `Credit` as files with a row a response. See docs/formats.md."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from credit.core.credit import Credit
from credit.core.errors import require, unknown
from credit.core.files import atomic
from credit.core.rollouts import Rollouts
from credit.views.tokens import prompt_texts
from credit.views.view import DRAWINGS

FORMAT_VERSION = 1
TABLES = (".parquet", ".jsonl")
DETAIL = "details/"
JSONL_KEYS = (
    *("format_version", "reward", "group", "retokenized", "tokens"),
    *("advantages", "token_rewards", "loss_mask", "response_ids", "action_mask"),
)
# Not "token_rewards": estimating on the saved batch would add those to its rewards.
_STORED_AS = {
    "advantages": "advantages",
    "loss_mask": "loss_mask",
    "token_rewards": "used_rewards",
    "value_targets": "value_targets",
}


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in (*TABLES, *DRAWINGS):
        raise unknown("kind of output file", path.suffix.lower(), (*TABLES, *DRAWINGS))
    require(not path.is_dir(), f"{path} is a folder. Name a file.")


def save_credit(credit: Credit, file: str | os.PathLike[str]) -> None:
    path = Path(file).expanduser()
    require_writable(path)
    if path.suffix.lower() == ".parquet":
        with_credit(credit).save(path)
    elif path.suffix.lower() == ".jsonl":
        _write_jsonl(credit, path)
    else:
        credit.show().save(path)


def with_credit(credit: Credit) -> Rollouts:
    """The batch, holding this credit in the place of any that it was saved with before."""
    rollouts = _without_credit(credit.rollouts)
    used = {stored: values for name, stored in _STORED_AS.items() if (values := getattr(credit, name)) is not None}
    rollouts = rollouts.with_signals(**used, **{DETAIL + name: values for name, values in credit.details.items()})
    same = torch.allclose(credit.outcomes, rollouts.rewards, 0, 0, equal_nan=True)
    return rollouts if same else rollouts.with_columns(used_outcome=credit.outcomes.tolist())


def stored_credit(rollouts: Rollouts) -> Credit:
    """Undoes `with_credit`."""
    signals = rollouts.signals
    used = {name: signals[stored] for name, stored in _STORED_AS.items() if stored in signals}
    details = {name.removeprefix(DETAIL): values for name, values in signals.items() if name.startswith(DETAIL)}
    changed = rollouts.columns.get("used_outcome")
    outcomes = rollouts.rewards if changed is None else rollouts.rewards.new_tensor(changed)
    totals = used["token_rewards"].sum(-1, dtype=torch.float64).where(~outcomes.isnan(), torch.nan)
    return Credit(_without_credit(rollouts), outcomes, totals, **used, details=details)


def _without_credit(rollouts: Rollouts) -> Rollouts:
    signals = {k: v for k, v in rollouts.signals.items() if k not in _STORED_AS.values() and not k.startswith(DETAIL)}
    columns = {name: values for name, values in rollouts.columns.items() if name != "used_outcome"}
    return dataclasses.replace(rollouts, signals=signals, columns=columns)


def _write_jsonl(credit: Credit, path: Path) -> None:
    rollouts = credit.rollouts
    own = {"advantages": credit.advantages, "token_rewards": credit.token_rewards, "loss_mask": credit.loss_mask}
    own |= {"response_ids": rollouts.response_ids, "action_mask": rollouts.action_mask}
    own |= {DETAIL + name: values for name, values in credit.details.items()}
    fields: dict[str, Any] = {
        "format_version": [FORMAT_VERSION] * len(rollouts),
        "reward": rollouts.rewards.tolist(),
        "group": rollouts.groups.tolist(),
        "retokenized": [rollouts.retokenized] * len(rollouts),
        "tokens": rollouts.tokens(),
    }
    fields |= {name: rollouts.unpad(values) for name, values in own.items()}
    texts = {"prompt": prompt_texts(rollouts), "completion": list(map("".join, fields["tokens"]))}
    for name, values in (texts | dict(rollouts.columns)).items():
        while name in fields:
            name += "_"
        fields[name] = values
    with atomic(path) as draft, draft.open("w", encoding="utf-8") as file:
        for row in zip(*fields.values(), strict=True):
            cells = (None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row)
            file.write(json.dumps(dict(zip(fields, cells, strict=True)), default=str) + "\n")
