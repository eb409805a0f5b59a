"""`Context`: the prompt that a teacher reads in place of the one that the policy was given."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from credit.core.errors import require, require_known, warn_once, wrap_errors
from credit.core.rollouts import Rollouts
from credit.core.user_code import load_object
from credit.text.encoding import encode_prompt
from credit.text.messages import as_plain, is_chat, is_ids, message_text
from credit.text.prompts import Example, examples_of

SIBLING = "sibling"
DEFAULT_FORMAT = "\n\nHere is a reference:\n{}\n\nNow answer the question yourself."
_RIGHT_REWARD = 0.5
_FEEDBACK_COLUMNS = ("feedback", "reward/feedback")
# The chat template may have opened the thought.
_THOUGHT = re.compile(r"^.*</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Context:
    """Makes another prompt for each response.

    Attributes:
        source: a function `(example, group)`, or "file.py:name", that returns the new prompt or None; or the name of
            a column whose text is added to the prompt; or "sibling", which adds another response that was right.
        format: of that added text, with {} in its place.
    """

    source: Any
    format: str = DEFAULT_FORMAT

    def check(self, owner: str) -> None:
        require(
            isinstance(self.source, str) or callable(self.source),
            f"{owner}: context must be a column, sibling, a function of (example, group) or file.py:name.",
        )
        require(self.format.count("{}") == 1, f"{owner}: context_format needs one {{}}, where the added text goes.")
        if self._is_function:
            require(
                self.format == DEFAULT_FORMAT,
                f"{owner}: a context function writes the whole prompt. Drop context_format.",
            )
            require(callable(self._function()), f"{owner}: {self.source} is not a function.")

    @property
    def columns(self) -> list[str]:
        return [] if self._is_function or self.source == SIBLING else [self.source]

    def prompt_ids(self, rollouts: Rollouts) -> list[list[int] | None]:
        """None for a response that has no context. The batch must hold whole groups."""
        require(rollouts.tokenizer is not None, "A context is text, so it needs the policy's tokenizer=.")
        examples = examples_of(rollouts)
        require_known("column for the context:", self.columns, examples[0])
        as_chat = [_restore_prompt(example, rollouts, row) for row, example in enumerate(examples)]
        completions = rollouts.columns.get("completion") or ["".join(tokens) for tokens in rollouts.tokens()]
        rewards = [None if reward != reward else reward for reward in rollouts.rewards.tolist()]
        rows_of_group = defaultdict(list)
        for row, group in enumerate(rollouts.groups.tolist()):
            examples[row] |= {"completion": completions[row], "reward": rewards[row]}
            rows_of_group[group].append(row)

        function = self._function()
        prompt_ids: list[list[int] | None] = []
        for row, group in enumerate(rollouts.groups.tolist()):
            others = [dict(examples[other]) for other in rows_of_group[group] if other != row]
            with wrap_errors("The context function failed", f"Its example has {list(examples[row])}."):
                prompt = as_plain(function(dict(examples[row]), others))
            is_prompt = (isinstance(prompt, str) and prompt) or is_chat(prompt) or is_ids(prompt)
            require(
                prompt is None or is_prompt,
                f"A context must give text, messages, token ids or None, not {prompt!r:.60}.",
            )
            prompt_ids.append(
                None
                if prompt is None
                else encode_prompt(examples[row] | {"prompt": prompt}, rollouts.tokenizer, as_chat[row])
            )
        return prompt_ids

    @property
    def _is_function(self) -> bool:
        return not isinstance(self.source, str) or ".py:" in self.source

    def _function(self) -> Any:
        if not self._is_function:
            return self._with_added_text
        return load_object(self.source) if isinstance(self.source, str) else self.source

    def _with_added_text(self, example: Example, group: Sequence[Example]) -> Any:
        text = _sibling_or_feedback(example, group) if self.source == SIBLING else example[self.source]
        if text is None or text == "" or text != text:  # pandas' missing value is NaN
            return None
        added = self.format.replace("{}", str(text))
        prompt = example["prompt"]
        if isinstance(prompt, str):
            return prompt + added
        last = max(index for index, message in enumerate(prompt) if message["role"] == "user")
        return [*prompt[:last], {**prompt[last], "content": message_text(prompt[last]) + added}, *prompt[last + 1 :]]


def _sibling_or_feedback(example: Example, group: Sequence[Example]) -> Any:
    """SDPO's: the first other response that was right, without its thought; or else the feedback on this one."""
    feedback_columns = [name for name in _FEEDBACK_COLUMNS if name in example]
    if not feedback_columns and all(each["reward"] is None for each in (example, *group)):
        warn_once("context=sibling found a group with no reward and no column feedback, so it learns nothing there.")
    for other in group:
        if other["reward"] is not None and other["reward"] >= _RIGHT_REWARD:
            return _THOUGHT.sub("", other["completion"])
    return example[feedback_columns[0]] if feedback_columns else None


def _restore_prompt(example: Example, rollouts: Rollouts, row: int) -> bool:
    """Whether the example's prompt went through the chat template.

    If neither way gives the ids that the policy read, the example gets their text as its prompt.
    """
    tokenizer = rollouts.tokenizer
    ids = rollouts.prompt_of(row)
    prompt = example["prompt"]
    if isinstance(prompt, str) and encode_prompt(example, tokenizer, chat=False) == ids:
        return False
    if not is_ids(prompt) and tokenizer.chat_template and encode_prompt(example, tokenizer, chat=True) == ids:
        return True
    if tokenizer.chat_template:
        warn_once(
            "The batch's prompts do not give its ids, so a context gets them decoded, with any markers of the chat "
            "template, and added text comes after those."
        )
    example["prompt"] = tokenizer.decode(ids)
    return False
