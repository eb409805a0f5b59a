"""A reward in verl's signature: 1 for the right final answer, by math-verify."""

from typing import Any

import credit

math_answer = credit.Task.build("gsm8k").reward("math_answer")


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> dict[str, Any]:
    (score,) = math_answer([solution_str], [ground_truth])
    return {"score": score, "boxed": "\\boxed{" in solution_str}
