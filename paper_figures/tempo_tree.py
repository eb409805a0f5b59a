"""A group's prefix tree, with the mean reward under each node."""

from typing import Any

import credit
from credit.paper_figures.claims import Finding
from credit.paper_figures.common import Data, rollouts_from_data, rollouts_to_data


def compute(source: Any) -> Data:
    return {"model": source.model_name, **rollouts_to_data(source.first_mixed_group)}


def draw(data: Data) -> Any:
    return rollouts_from_data(data).tree().figure()


def judge(data: Data) -> Finding:
    td_errors = credit.estimate(rollouts_from_data(data), "tempo").details["td"]
    num_credited = int((td_errors.abs() > 1e-6).sum())
    num_tokens = sum(len(ids) for ids in data["ids"])
    return Finding(
        paper="responses share prefixes, whose values give credit to the tokens where they diverge (Qwen3-1.7B and "
        "4B).",
        model=data["model"],
        scale="the first word problem with both right and wrong answers among eight.",
        remark=f"{num_credited} of {num_tokens} tokens get credit from the tree.",
    )
