"""KTAE's bonus on the tokens of right and wrong answers to one problem."""

from typing import Any

import numpy as np

import credit
from credit.paper_figures.claims import Finding
from credit.paper_figures.common import Data, rollouts_from_data, rollouts_to_data


def compute(source: Any) -> Data:
    group = source.first_mixed_group
    right_rows = (group.rewards == 1).nonzero()[:, 0].tolist()
    wrong_rows = (group.rewards == 0).nonzero()[:, 0].tolist()
    rows = right_rows[:2] + wrong_rows[:2]
    bonus = credit.estimate(group, "ktae").details["ktae_bonus"]
    shown = rollouts_to_data(group[rows], bonus=bonus[rows])
    return {"model": source.model_name, "right": group.rewards.sum(), **shown}


def draw(data: Data) -> Any:
    return rollouts_from_data(data).show("bonus", limit=1).figure()


def judge(data: Data) -> Finding:
    sizes = np.abs(np.concatenate(data["values"]["bonus"]))
    return Finding(
        paper="the bonus picks out the key tokens of a response (a case study; models of 1.5B and 7B).",
        model=data["model"],
        scale=f"the first right and wrong answers of a group in which {data['right']:.0f} are right.",
        remark=f"{(sizes > 0.5).mean():.0%} of these tokens get a bonus beyond ±0.5. An id seen on one side only can "
        "get the full bonus, whatever it means.",
    )
