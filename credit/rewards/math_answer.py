"""`math_answer`: grades a final answer against the gold one, with math-verify."""

import re
import threading
from collections.abc import Sequence
from typing import Any

from credit.core.errors import require
from credit.text.messages import as_plain, parse_literal

_THOUGHT_TAGS = re.compile(r"<(/?)think(?:ing)?>|\[(/?)THINK\]")
_ANSWER_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
# Not after a number, a letter or a bracket, where ** is a power.
_BOLD = re.compile(r"(?<![\w)}])(\*\*|__)(?=\S)(.+?)(?<=\S)\1")
_MARKED_ANSWER = re.compile(r"(answer(?: is|:)[:\s]*)(?:<([^<>,\n]+)>|`([^`\n]+)`|\*([^*\n]+)\*)", re.IGNORECASE)


def math_answer(
    completions: Sequence[Any], answer: Sequence[Any], prompt_texts: Sequence[str] | None = None
) -> list[float | None]:
    """1 if the final answer equals the column `answer` (its part after any ####), else 0; None if that is unreadable.

    Only what follows the model's thinking is graded, so a thought that was cut off earns 0. `prompt_texts` shows
    whether the chat template has opened the thought.
    """
    from math_verify import parse, verify

    # math-verify times out by a signal, which only the main thread may set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    rewards: list[float | None] = []
    for row, (completion, solution) in enumerate(zip(completions, answer, strict=True)):
        starts_in_thought = prompt_texts is not None and _ends_with_opening_tag(prompt_texts[row])
        final_text = _after_thinking(completion_text(completion), starts_in_thought)
        gold_answer = gold_text(solution)
        gold = parse(f"${gold_answer}$", parsing_timeout=seconds) if gold_answer else []
        predicted = parse(_without_markup(final_text), parsing_timeout=seconds)
        rewards.append(float(verify(gold, predicted, timeout_seconds=seconds)) if gold else None)
    return rewards


def completion_text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def gold_text(solution: Any) -> str:
    """Many files keep an answer as a list of one, which a CSV file spells as text."""
    solution = as_plain(solution)
    spelled = parse_literal(solution)
    if isinstance(spelled, list) and spelled and all(isinstance(item, str) for item in spelled):
        solution = spelled  # but not "[1, 2]", which is an interval
    if isinstance(solution, list | tuple):
        require(
            len(solution) <= 1,
            f"The answer {solution!r:.60} is a list, which could mean all of these or any one. Write it as one text, "
            "such as '1, 2', or grade with a function of your own.",
        )
        solution = solution[0] if solution else None
    if solution is None or solution != solution:
        return ""
    _, _, final_answer = str(solution).rpartition("####")
    return final_answer.strip().strip("$")


def _ends_with_opening_tag(prompt: str) -> bool:
    return prompt.rstrip().endswith(("<think>", "<thinking>", "[THINK]"))


def _after_thinking(text: str, starts_in_thought: bool) -> str:
    tags = list(_THOUGHT_TAGS.finditer(text))
    if not tags:
        return "" if starts_in_thought else text
    is_closed = "/" in tags[-1][0]
    return text[tags[-1].end() :] if is_closed else ""


def _without_markup(text: str) -> str:
    """math-verify knows \\boxed{...} and a bare "answer is 12". Behind other marks, it takes the last number."""
    tagged = _ANSWER_TAGS.findall(text)
    if tagged:
        text = tagged[-1] if re.search(r"\$|\\boxed|[a-z]{3} ", tagged[-1]) else f"${tagged[-1].strip()}$"
    text = _BOLD.sub(r"\2", text.replace("\\fbox{", "\\boxed{"))
    return _MARKED_ANSWER.sub(lambda match: match[1] + (match[2] or match[3] or match[4]), text)
