"""KTAE's bonus on the tokens of right and wrong answers to one problem."""

from typing import Any

import numpy as np

import credit
from paper_figures.common import UNTOLD, Data, Finding, as_text, from_text


def compute(source: Any) -> Data:
    whole = source.arithmetic
    group = whole[whole.groups == source.mixed.groups[0]]
    rows = [row for side in (1, 0) for row in (group.rewards == side).nonzero()[:2, 0].tolist()]
    bonus = credit.estimate(group, "ktae").details["ktae_bonus"]
    return {"model": source.model_name, "right": group.rewards.sum(), **as_text(group[rows], bonus=bonus[rows])}


def draw(data: Data) -> Any:
    return from_text(data).show("bonus", limit=1).figure()


def judge(data: Data) -> Finding:
    sizes = np.abs(np.concatenate(data["values"]["bonus"]))
    return Finding(
        "the bonus picks out the key tokens of a response (a case study; models of 1.5B and 7B).",
        f"{data['model']}: the first right and wrong answers of a group of 16, in which {data['right']:.0f} are right.",
        f"{(sizes > 0.5).mean():.0%} of these tokens get a bonus beyond ±0.5. An id seen on one side only can get "
        "the full bonus, whatever it means.",
        UNTOLD,
    )
