"""Turns an environment's observations into token ids. What the policy wrote is never encoded again."""

from typing import Any

from credit.core.errors import require, wrap_errors

_ACTION_MARKER = "\ue000action\ue000"  # private-use characters, which no template or observation holds


class ObservationEncoder:
    """Holds what a batch of episodes needs to know of the model.

    Attributes:
        chat: whether text observations go through the chat template.
        stop_ids: the tokens that end a turn.
        context_length: the most tokens in an episode, its first observation included.
    """

    def __init__(self, tokenizer: Any, chat: bool, stop_ids: set[int], context_length: int) -> None:
        require(tokenizer is not None, "An environment reads text, but this model has no tokenizer. Pass tokenizer=.")
        self.tokenizer = tokenizer
        self.chat = chat
        self.stop_ids = stop_ids
        self.context_length = context_length
        self._encoded: dict[str, list[int]] = {}

    def between_turns(self, observation: Any, action: list[int], chat: bool) -> list[int]:
        """The ids that follow an action. In a chat, they are all that the template puts before the next action."""
        stop_id = action[-1] if action and action[-1] in self.stop_ids else None
        key = repr((observation, stop_id, chat))
        if key not in self._encoded:
            require(
                chat or isinstance(observation, str), "An observation is messages, but the first was not. Set chat."
            )
            with wrap_errors(f"The tokenizer failed on the observation {observation!r:.60}"):
                text = self._templated(observation, stop_id) if chat else observation
                self._encoded[key] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return self._encoded[key]

    def _templated(self, observation: Any, stop_id: int | None) -> str:
        reply = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        messages = [{"role": "user", "content": "."}, {"role": "assistant", "content": _ACTION_MARKER}, *reply]
        whole = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        _, marker, after_action = whole.partition(_ACTION_MARKER)
        require(marker, "The chat template drops earlier answers, so it cannot hold an episode.")
        # If the policy has written the template's end-of-turn token itself, it is not written again.
        stop_text = "" if stop_id is None else self.tokenizer.decode([stop_id])
        if stop_text and after_action.lstrip(" ").startswith(stop_text):
            return after_action.lstrip(" ").removeprefix(stop_text)
        return after_action
