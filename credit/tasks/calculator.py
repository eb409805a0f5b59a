"""`calculator`: a chat model multiplies two numbers, and may ask a tool first."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from credit.tasks.task import Task

_SUM = re.compile(r"CALC\s*(\d{1,20})\s*([-+*])\s*(\d{1,20})\s*$")
_ANSWER = re.compile(r"ANSWER\s*(-?\d+)\.?\s*$")
_RULES = "To use the calculator, write CALC and a sum. To finish, write ANSWER and the number."
# With two worked examples, SmolLM2 has nothing left to learn.
_EXAMPLE = ("What is 12 * 34?", "CALC 12 * 34", "Result: 408", "ANSWER 408")


class Calculator:
    """Pays 1 for the right answer, and ends at the first answer."""

    def reset(self, *, seed: int, options: Mapping[str, Any]) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.answer = str(options["answer"])
        roles = ["system", *("user", "assistant") * (len(_EXAMPLE) // 2), "user"]
        texts = [_RULES, *_EXAMPLE, options["prompt"]]
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if asked := _SUM.search(action):
            first, second = int(asked[1]), int(asked[3])
            result = {"+": first + second, "-": first - second, "*": first * second}[asked[2]]
            return f"Result: {result}", 0.0, False, False, {}
        if given := _ANSWER.search(action):
            return "", float(given[1] == self.answer), True, False, {}
        return _RULES, 0.0, False, False, {}


@dataclass(frozen=True)
class CalculatorTask(Task, name="calculator"):
    defaults = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "steps": 20,
        "lr": 1e-5,
        "prompts_per_step": 2,
        "group_size": 4,
        "max_turns": 3,
        "max_new_tokens": 16,
        "eval_prompts": 8,
        "eval_samples": 2,
    }

    def environment(self) -> Any:
        return Calculator

    def data(self) -> tuple[Any, Any]:
        generator = random.Random(0)
        sums = dict.fromkeys(tuple(generator.sample(range(13, 100), 2)) for _ in range(1088))
        rows = [{"prompt": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in sums]
        return rows[64:], rows[:64]
