"""A group's prefix tree, with the mean reward under each node."""

from typing import Any

import credit
from paper_figures.common import UNTOLD, Data, Finding, as_text, from_text


def compute(source: Any) -> Data:
    return {"model": source.model_name, **as_text(source.mixed[:8])}


def draw(data: Data) -> Any:
    return from_text(data).tree().figure()


def judge(data: Data) -> Finding:
    td = credit.estimate(from_text(data), "tempo").details["td"]
    return Finding(
        "responses share prefixes, whose values give credit to the tokens where they part (Qwen3-1.7B and 4B).",
        f"{data['model']}: the first word problem with both right and wrong answers among eight, at temperature 0.7.",
        f"{int((td.abs() > 1e-6).sum())} of {sum(map(len, data['ids']))} tokens get credit from the tree.",
        UNTOLD,
    )
